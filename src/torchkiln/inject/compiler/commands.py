"""Split a compiler's call into its steps, and run those that preprocess.

Their output is the text that the other steps compile, so it is what a cache's key is made of.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shlex
from pathlib import Path

from .. import pool, resources
from ..config import Config
from . import messages, preprocessed
from .arguments import (
    DEPENDENCY_FILE,
    DEPENDENCY_FLAGS,
    DEPENDENCY_TARGET,
    OUTPUT,
    sources_of,
    without,
)
from .cache import Cache
from .flags import NATIVE, NVCC_VARIABLES
from .folders import Folders
from .toolkits import Toolkits

_SEARCH_PATHS = ("-I", "-isystem", "-iquote", "-idirafter")
# The assembler's directives, in lower case, and gcc's mark for a precompiled header.
_READS_ANOTHER_FILE = (rb"incbin", rb'\.include[\s"\\]', rb"pch_preprocess")
# What the code that nvcc generates for the host includes.
_STUBS_HEADERS = '#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__\n#include "crt/host_runtime.h"\n'


class CompilePlainly(Exception):
    """Raised with the reason why a file must be compiled by the project's own command."""

    def __init__(self, reason: str, said: bytes = b"") -> None:
        super().__init__(reason)
        self.said = os.fsdecode(said)  # by the step that failed


class CompilerStep:
    def __init__(self, words: list[str], files: list[Path], command: list[str] | None = None) -> None:
        self.words, self.command = words, command or words
        self.files = files  # those that it names in the scratch folder; the last is its output
        self.program = Path(words[0]).name
        self._is_for_a_shell = bool(command)

    def add(self, flag: str) -> None:
        self.words = [*self.words, flag]
        self.command = (
            [*self.command[:2], f"{self.command[2]} {flag}"] if self._is_for_a_shell else self.words
        )

    def remove(self, flag: str) -> None:
        self.words = [word for word in self.words if word != flag]
        self.command = [word.replace(f" {flag} ", " ") for word in self.command if word != flag]


class CompilerCommands:
    """The programs that one call of gcc or nvcc comes down to, and what they have read."""

    def __init__(self, config: Config, command: list[str], kind: str, scratch: Path) -> None:
        self.config, self.scratch, self.cache = config, scratch, Cache(config, kind, scratch)
        self.messages: list[bytes] = []
        self.passes: list[CompilerStep] = []  # the preprocessor's runs
        self.later: list[CompilerStep] = []
        self.included: set[str] = set()
        self.own_files: dict[str, bytes] = {}  # the content of those files that are not the toolchain's
        self.reads_unseen_files = False
        self._command, self._kind = command, kind
        self._variables = dict(os.environ)
        self._digests: dict[Path, str] = {}
        self._own_states: list[object] = []
        self._toolkits, self._holds_the_prefix = Toolkits(config), False

    def run(self, command: list[str]) -> bytes:
        status, said = messages.run(command, self._variables)
        if status:
            if status in messages.KILLED_STATUSES:
                said += b"Killed\n"
            errors = [line for line in said.decode(errors="replace").splitlines() if "error" in line.lower()]
            raise CompilePlainly(errors[0] if errors else f"a step ended with status {status}", said)
        return said

    def preprocess(self) -> None:
        words = without(self._command, (*DEPENDENCY_FILE, *DEPENDENCY_TARGET))
        words = [word for word in words if word not in {*DEPENDENCY_FLAGS, "-MP"}]
        if self._kind == "nvcc":
            self._list_nvccs(words)
        else:
            self._list_gccs(words)
        passes = [functools.partial(self._pass, one) for one in self.passes]
        pool.side_by_side(self.config.pool, passes, memory=1)
        if self._holds_the_prefix:
            for name in self._own_names():
                self._toolkits.take_the_prefix_out(Path(name))
            pool.side_by_side(self.config.pool, passes, memory=1)
        for name in self._own_names():
            self._own_states.append(_state(name))
            self.own_files[name] = Path(name).read_bytes()

    def key(self, mode: str) -> str:
        """Hash all that decides the output: each pass's text, and the words of the later steps."""
        texts = [self._digests[one.files[-1]] for one in self.passes]
        words = [(step.program, _flags(step)) for step in self.later]
        # A plain compile sees what the text has lost, such as columns.
        return self.cache.key(
            mode, texts, words, self.own_digests(), self.named_files(self.later), self._unseen_inputs()
        )

    def own_digests(self) -> list[str]:
        texts = (self.cache.without_folders(os.fsdecode(content)) for content in self.own_files.values())
        return sorted(hashlib.sha256(os.fsencode(text)).hexdigest() for text in texts)

    def named_files(self, steps: list[CompilerStep]) -> list[str]:
        """Hash the files outside the scratch folder that these steps' flags name."""
        names = sorted({word.rpartition("=")[2] for step in steps for word in _flags(step)})
        files = [Path(name) for name in filter(os.path.isfile, names) if Path(name).parent != self.scratch]
        return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]

    def own_files_have_changed(self) -> bool:
        return self._own_states != list(map(_state, self.own_files))

    def _unseen_inputs(self) -> list[str]:
        """Return what the object takes from this machine and folder, where a build has not fixed that."""
        if self.config.project.source:
            return []
        flags = " ".join([*self._command, *(os.environ.get(name, "") for name in NVCC_VARIABLES)])
        names_its_folder = re.search(r"[\s,=]-(g|G|lineinfo|-generate-line-info)", flags) and not all(
            map(os.path.isabs, [*sources_of(self._command), *self.included])
        )
        return [
            resources.processor() if NATIVE.search(flags) else "",
            str(Path.cwd()) if names_its_folder else "",
        ]

    def _list_gccs(self, words: list[str]) -> None:
        sources = sources_of(words)
        for source in sources:
            self.passes.append(self._pass_for(words, source, source))
        text = str(self.passes[0].files[-1])
        self.later = [CompilerStep([text if word in sources else word for word in words], [])]

    def _list_nvccs(self, words: list[str]) -> None:
        words = [word for word in without(words, ("--threads", "-t")) if not re.fullmatch(r"-t\d+", word)]
        listing = self.run([*words, "--dryrun", "--keep", "--keep-dir", str(self.scratch)])
        for text in os.fsdecode(listing).splitlines():
            variable = re.match(r"#\$ (\w+)=(.*)", text)
            if variable:
                self._variables[variable[1]] = variable[2]
            elif not text.startswith("#$ "):
                self.messages.append(os.fsencode(text) + b"\n")
            elif not text.startswith("#$ rm "):
                step = self._nvcc_step(text[3:])
                (self.passes if "-E" in step.words else self.later).append(step)
        # The host's compiler preprocesses once more, and the file that it gets may not be made yet.
        stand_in = self.scratch / "stubs-headers.cpp"
        stand_in.write_text(_STUBS_HEADERS)
        for step in self.later:
            for source in sources_of(step.words) if "-c" in step.words else ():
                read = str(stand_in) if Path(source).parent == self.scratch else source
                self.passes.append(self._pass_for(step.words, source, read))

    def _nvcc_step(self, text: str) -> CompilerStep:
        # nvcc makes the names of file-local symbols from the source's path, which is new in each build.
        text = text.replace(f'_path_name "{self.config.work}/', '_path_name "/build/')
        named = re.findall(re.escape(f"{self.scratch}/") + r'([^"]+)"', text)
        try:
            return CompilerStep(
                shlex.split(text), [self.scratch / name for name in named], ["/bin/sh", "-c", text]
            )
        except ValueError as error:
            raise CompilePlainly("nvcc's steps are not the known ones") from error

    def _pass_for(self, words: list[str], source: str, read: str) -> CompilerStep:
        """Turn a call of gcc that compiles `source` into one that only preprocesses the file `read`."""
        others = {"-c", *sources_of(words)} - {source}
        flags = [read if word == source else word for word in without(words, OUTPUT) if word not in others]
        text = self.scratch / f"{Path(read).name}.{len(self.passes)}.ii"
        return CompilerStep([*flags, "-E", "-fpch-preprocess", "-o", str(text)], [text])

    def _pass(self, step: CompilerStep) -> None:
        self.messages.append(self.run(step.command))
        content = step.files[-1].read_bytes()
        text = content.decode("latin-1")
        self._digests[step.files[-1]] = self.cache.digest(text)
        self.included.update(preprocessed.included_files(text))
        lower = content.lower()
        if any(re.search(pattern, lower) for pattern in _READS_ANOTHER_FILE):  # quicker than one pattern
            self.reads_unseen_files = True
        if self._toolkits.prefix in content:
            self._holds_the_prefix = True

    def _own_names(self) -> list[str]:
        project = Folders([self.config.project.source, f"{self.config.work}/tmp"])
        toolchain = Folders(self.config.toolchain)
        names = sorted({*sources_of(self._command), *self.included})
        return [
            name
            for name in names
            if (project.hold(name) or not toolchain.hold(name)) and Path(name).is_file()
        ]


def _state(name: str) -> object:
    try:
        status = Path(name).stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _flags(step: CompilerStep) -> list[str]:
    """Leave out the output's name, and the search paths: all that those do shows in the text."""
    words = without(step.words[1:], (*OUTPUT, *_SEARCH_PATHS))
    return [word for word in words if not word.startswith(_SEARCH_PATHS)]
