"""Run and describe a call that the project's build makes itself, and not by way of nvcc."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Callable

from .. import reports
from ..config import Config
from ..ports import table
from ..reports import Call
from . import advice, compiling, macros, modes, porting
from .arguments import (
    DEPENDENCY_FILE,
    OUTPUT,
    attached,
    inputs_of,
    last_value,
    links,
    source_of,
)
from .folders import Folders
from .toolkits import Toolkits

_CPU_FLAG = re.compile(r"(?<![^\s,='\"])-m(?!axrreg|inblocks|axntid)[a-z][\w.=-]*")
_ONLY_PREPROCESSES = {"-E", "-M", "-MM", "--preprocess", "--generate-dependencies"}
_PROBE_BYTES = 2000
_MAKES_NO_PROGRAM = re.compile(
    r"(?<!\S)--?(shared|r|dc|dlink|device-c|device-link|compile|lib|ptx|cubin|fatbin)\b"
)


def run(config: Config, command: list[str], given: list[str], call: Call) -> int:
    """Run `command`, which the project's arguments `given` became, and report it as `call`."""
    source, kind, output = source_of(given), call.compiler, last_value(given, OUTPUT)
    call.source, call.output = (os.path.realpath(name) if name else "" for name in (source, output))
    call.is_trial = _is_trial(config, source or output or "a.out", given)
    call.makes_a_program = links(given) and not _MAKES_NO_PROGRAM.search(" ".join(given))
    call.by_build_tool = "MAKELEVEL" in os.environ or ".dir/" in (output or "")
    call.cpu_flags = _CPU_FLAG.findall(" ".join(command[1:]))
    call.reads = _libraries_read(config, given) if links(given) and config.project.source else {}
    nvcc, tries = Toolkits(config).foreign_nvcc(), _Tries(config, given, call)
    if nvcc:
        call.source, call.is_trial = nvcc, False
        status = compiling.refuse(call, f"{nvcc}:1: error: it is of another CUDA toolkit than this build's")
    elif source and _ONLY_PREPROCESSES.isdisjoint(given):
        if "-c" in given and not call.is_trial and modes.is_of_another_part(config, given, source, kind):
            return _leave_empty(config, given)
        status = tries.run(command, compiling.Compilation(config, command, call, tries.has_port).run)
    else:
        status = tries.run(command, lambda ported: compiling.run_noting_messages(ported, call))
        if status and config.project.part and (config.layout.asked / "left-out").exists():
            return _leave_empty(config, given)
    sys.stderr.buffer.write(os.fsencode(call.said))
    if not config.project.source:
        _tell_the_user(config, call, status)
        return status
    call.command = command if config.project.note_commands else []
    call.failed, call.said, call.ended = status != 0, call.said if status else "", time.time()
    call.target = [call.source, call.output, *(word for word in given if "EXTENSION_NAME=" in word)]
    reports.write(config.layout.calls / os.urandom(8).hex(), call)
    return status


class _Tries:
    """Tries a command again with the ports that its errors call for, so that what compiles gets none."""

    def __init__(self, config: Config, given: list[str], call: Call) -> None:
        self._config, self._given, self._call = config, given, call

    def has_port(self, command: list[str], said: str) -> bool:
        return self._may_port() and bool(porting.amended(self._config, command, said).places)

    def run(self, command: list[str], attempt: Callable[[list[str]], int]) -> int:
        status = attempt(command)
        if not status or not self._may_port():
            return status
        used: dict[str, list[str]] = {}
        with tempfile.TemporaryDirectory() as scratch:
            while True:
                places: dict[str, list[str]] = {}
                if status:
                    command, places = porting.amended(self._config, command, self._call.said)
                if status and not places and links(self._given):
                    command, places = porting.with_kernels_shown(
                        self._config, command, self._call.said, Path(scratch)
                    )
                if not places:
                    try:
                        tried, command = (
                            command,
                            macros.around_ports(self._config, command, self._call.compiler),
                        )
                    except macros.Unsound as error:
                        return status or self._refuse(str(error))
                    if command == tried:
                        break
                for name, found in places.items():
                    used[name] = list(dict.fromkeys([*used.get(name, ()), *found]))
                status = attempt(command)
        for name, found in used.items() if status == 0 else ():
            table.tell(self._config, name, found)
        return status

    def _refuse(self, error: str) -> int:
        """Take back what the last try made, since make would count it as up to date."""
        made = Path(last_value(self._given, OUTPUT) or Path(self._call.source).stem + ".o")
        if made.is_file():
            made.unlink()
        return compiling.refuse(self._call, error)

    @functools.lru_cache(maxsize=None)  # noqa: B019 (one call is all that this process handles)
    def _may_port(self) -> bool:
        """A probe must get the true answer, since the project chooses its code by that."""
        source, output = self._call.source, last_value(self._given, OUTPUT)
        text = Path(source).read_bytes() if Path(source).is_file() else b""
        # A build tool may list a source's headers before it compiles.
        lists_headers = source and output and not {"-M", "-MM"}.isdisjoint(self._given)
        is_trial = _is_trial(self._config, source, ["-c", source]) if lists_headers else self._call.is_trial
        is_small_program = (
            len(text) < _PROBE_BYTES and b"<<<" not in text and re.search(rb"\b(int|void)\s+main\s*\(", text)
        )
        return self._config.port and not (is_trial or is_small_program or output == os.devnull)


def _tell_the_user(config: Config, call: Call, status: int) -> None:
    """Print what torchkiln would have, since none runs beside a user's own command."""
    if call.adjustment and not call.is_trial:
        print(
            "torchkiln: " + call.adjustment.replace("the cell's archs", " ".join(config.cuda.archs)),
            file=sys.stderr,
        )
    if status and not call.is_trial:
        places = {error.start: error.place for error in porting.errors_in(config, call.said)}
        sys.stderr.write(advice.explain(config.layout.advice, call.said, places))


def _leave_empty(config: Config, arguments: list[str]) -> int:
    """Write an empty object for another part's file or link, so that the build goes on to this part's."""
    (config.layout.asked / "left-out").touch()
    output = last_value(arguments, OUTPUT) or Path(source_of(arguments) or "a").stem + ".o"
    listing = last_value(arguments, DEPENDENCY_FILE)
    if listing:
        Path(listing).write_text(f"{output}:\n")
    return subprocess.call([config.programs["gcc"], "-c", "-x", "c", os.devnull, "-o", output])


def _is_trial(config: Config, file: str, arguments: list[str]) -> bool:
    """Tell whether this is a small program by which a build tool tries the compiler."""
    name = os.path.realpath(file)
    # Outside the build's own folders, a path such as /tmp/library/a.cpp says nothing.
    folder = next(
        (one for one in (config.project.source, config.work) if one and name.startswith(f"{one}/")), name
    )
    is_named_so = re.search(r"/CMakeFiles/|/meson-private/|/tmp(\w{8})?/|/conftest\b", name[len(folder) :])
    in_trial = re.search(r"/CMakeFiles/(CMake(Tmp|Scratch)|[\d.]+/)", f"{Path.cwd()}/")
    reads_no_file = not (source_of(arguments) or any(map(os.path.isfile, inputs_of(arguments))))
    return bool(is_named_so or in_trial or reads_no_file or not _ONLY_PREPROCESSES.isdisjoint(arguments))


def _libraries_read(config: Config, arguments: list[str]) -> dict[str, str]:
    """Hash what a link takes code from, apart from the toolchain's files and the objects just compiled."""
    folders = [*attached(arguments, "-L"), *filter(None, os.environ.get("LIBRARY_PATH", "").split(":"))]
    names = [word.rpartition("=")[2] for word in arguments if not word.endswith(".o")]
    names += [
        f"{one}/lib{name}.{kind}"
        for name in attached(arguments, "-l")
        for one in folders
        for kind in ("so", "a")
    ]
    source, toolchain = Folders([config.project.source]), Folders(config.toolchain)
    files = {os.path.realpath(name) for name in filter(os.path.isfile, names)}
    return {
        file: hashlib.sha256(Path(file).read_bytes()).hexdigest()
        for file in files - {os.path.realpath(last_value(arguments, OUTPUT) or "")}
        if source.hold(file) or not toolchain.hold(file)
    }
