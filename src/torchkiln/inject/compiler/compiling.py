"""Compile one source: preprocess it, look for that text in the cache, and otherwise make the output."""

from __future__ import annotations

import gc
import hashlib
import json
import os
import re
import resource
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterable, Iterator

from .. import costs, pool, reports
from ..config import Config
from ..reports import Call, Compile
from . import fast, messages, modes, preprocessed
from .arguments import (
    DEPENDENCY_FILE,
    DEPENDENCY_FLAGS,
    DEPENDENCY_TARGET,
    OUTPUT,
    attached,
    last_value,
    sources_of,
    values,
)
from .commands import CompilePlainly, CompilerCommands
from .toolkits import Toolkits

_OUTPUT, _MESSAGES, _ERRORS = "output", "messages", "errors"
# As a shell and gcc report it, when the kernel ends a program for lack of memory.
_KILLED = re.compile(r"^(?:\S+: .*[: ] )?Killed\b|fatal error: Killed", re.MULTILINE)


class Compilation:
    """Compiles one source, and notes in `call` its messages and what torchkiln is told about it.

    `has_port` tells whether a port answers a command's messages, which spares the plain compile.
    """

    def __init__(
        self, config: Config, command: list[str], call: Call, has_port: Callable[[list[str], str], bool]
    ) -> None:
        self._config, self._command, self._kind, self._call = config, command, call.compiler, call
        self._has_port = has_port
        self._sources = sources_of(command[1:])
        self._output = Path(last_value(command, OUTPUT) or "")
        self._name = os.urandom(8).hex()
        self._report = Compile(Path(self._sources[0]).name, str(Path.cwd()), call.is_trial)
        self._report.path = os.path.realpath(self._sources[0])
        self._memory = 0  # the pool's units, once the file really has to be compiled

    def run(self, command: list[str]) -> int:
        """Run the command, which may have gained ports since the last try."""
        self._command = command
        gc.disable()  # many objects, no garbage
        if not self._config.project.source and not modes.is_cacheable(self._command, self._kind):
            return self._run_plainly()
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # a compiler goes before the user's programs
        status = self._compile_in_scratch()
        if self._was_killed(status) and self._memory < self._config.pool.memory:
            self._memory = self._config.pool.memory
            status = self._compile_in_scratch()
        if self._memory and status == 0 and not self._call.is_trial:
            costs.record(self._config, self._report.path, _cost_so_far())
        self._show("done")
        return status

    def _compile_in_scratch(self) -> int:
        parent = self._config.layout.scratch if self._config.project.source else None
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            return self._compile(CompilerCommands(self._config, self._command, self._kind, Path(scratch)))

    def _was_killed(self, status: int) -> bool:
        return status in messages.KILLED_STATUSES or bool(status and _KILLED.search(self._call.said))

    def _reserve(self) -> int:
        self._memory = self._memory or costs.memory_to_reserve(self._config, self._report.path, self._kind)
        return self._memory

    def _compile(self, commands: CompilerCommands) -> int:
        try:
            with self._slot(memory=1):
                commands.preprocess()
        except CompilePlainly as failure:
            return 1 if self._waits_for_a_port(failure.said) else self._run_plainly()
        refusal = self._describe(commands)
        if refusal:
            return refuse(self._call, f"{self._sources[0]}:1: error: {refusal}")
        mode = modes.choose_compile_mode(self._command, self._kind, commands)
        status = self._run_plainly() if mode == modes.UNCACHED else self._obtain(commands, mode)
        if status == 0 and modes.is_cacheable(self._command, self._kind):
            # nvcc's own list covers one arch. The config is new in each build, and holds flags.
            inputs = [*self._sources, *sorted(commands.included), str(self._config.layout.config)]
            _write_dependency_file(self._command, inputs)
        return status

    def _describe(self, commands: CompilerCommands) -> str:
        """Note what was read. Returns why the file must not be compiled, if there is a reason."""
        reads = {os.path.realpath(name): _sha256(content) for name, content in commands.own_files.items()}
        macros = attached(self._command, "-D") + attached(self._command, "-U")
        facts = [self._report.source, sorted(macros), commands.own_digests()]
        self._call.reads.update(reads)
        self._call.signature = _sha256(commands.cache.without_folders(json.dumps(facts)).encode())
        if self._call.is_trial:
            return ""
        if (
            self._config.project.expected is not None
            and self._call.signature not in self._config.project.expected
        ):
            return "it is compiled with other macros or headers, or only then"
        header = Toolkits(self._config).foreign_header(commands.included)
        return f"it includes {header}, of another CUDA toolkit than this build's" if header else ""

    def _obtain(self, commands: CompilerCommands, mode: str) -> int:
        key = commands.key(mode)
        self._show("twin")
        with commands.cache.wait_for_twin(key):
            found = commands.cache.get(key)
            work = os.fsencode(self._config.work)
            if found and _ERRORS in found:
                if self._waits_for_a_port(os.fsdecode(found[_ERRORS].replace(b"\0", work))):
                    return 1
            elif found:
                if os.path.lexists(self._output):
                    self._output.unlink()  # it may be a link to somebody's other file
                self._output.write_bytes(found[_OUTPUT])
                self._call.said = os.fsdecode(found[_MESSAGES])
                self._report.cached = True
                return 0
            self._weigh_headers(commands)
            status = None if mode == modes.PLAIN else self._run_in_steps(commands, mode)
            if status is None:
                status = self._run_plainly()
                if status:  # then the fault is the project's
                    self._report.why_plain = ""
                # That read the files again, so after an edit it did not compile the key's text.
                if commands.own_files_have_changed():
                    return status
            said = os.fsencode(self._call.said)
            if status == 0 and self._output.is_file():
                commands.cache.put(key, {_OUTPUT: self._output.read_bytes(), _MESSAGES: said})
            elif status and self._has_port(self._command, self._call.said):
                commands.cache.put(key, {_ERRORS: said.replace(work, b"\0")})
        return status

    def _waits_for_a_port(self, said: str) -> bool:
        self._call.said = said
        return self._has_port(self._command, said)

    def _run_in_steps(self, commands: CompilerCommands, mode: str) -> int | None:
        """Return the status, or None if the file has to be compiled plainly."""
        try:
            with self._slot(self._reserve()):
                fast.compile_in_steps(commands, self._output, self._memory, prunes=mode == modes.PRUNED)
        except CompilePlainly as reason:
            if self._waits_for_a_port(reason.said) or _KILLED.search(reason.said):
                return 1
            self._report.why_plain = str(reason)
            return None
        self._report.pruned = mode == modes.PRUNED
        self._call.said = os.fsdecode(b"".join(dict.fromkeys(commands.messages)))
        return 0

    def _run_plainly(self) -> int:
        with self._slot(self._reserve()):
            return run_noting_messages(self._command, self._call)

    def _weigh_headers(self, commands: CompilerCommands) -> None:
        if self._config.project.weigh_headers and commands.passes:
            text = commands.passes[0].files[-1].read_text(errors="replace")
            self._report.header, self._report.header_share = preprocessed.heaviest_header(
                text, self._config.project.source
            )

    @contextmanager
    def _slot(self, memory: int) -> Iterator[None]:
        self._show("slot")
        with ExitStack() as held:
            for lock in pool.wait_for_room(self._config.pool, memory, self._config.work):
                held.enter_context(lock)
            self._show("running")
            started = time.monotonic()
            try:
                yield
            finally:
                self._report.seconds += time.monotonic() - started

    def _show(self, state: str) -> None:
        self._report.state = state
        if self._config.project.source:
            reports.write(self._config.layout.compiles / self._name, self._report)


def _cost_so_far() -> costs.Cost:
    own, steps = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = sum(one.ru_utime + one.ru_stime for one in (own, steps))
    return costs.Cost(round(seconds, 1), (own.ru_maxrss + steps.ru_maxrss) * 1024)


def run_noting_messages(command: list[str], call: Call) -> int:
    status, said = messages.run(command)
    call.said = os.fsdecode(said)
    return status


def refuse(call: Call, error: str) -> int:
    call.said = f"{error}\n"
    return 1


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _write_dependency_file(command: list[str], inputs: Iterable[str]) -> None:
    """Write the list of inputs by which make and ninja decide to compile again, if the command asks."""
    output = last_value(command, OUTPUT)
    if DEPENDENCY_FLAGS.isdisjoint(command) or not output:
        return
    names = list(map(_escaped, inputs))
    lines = [
        " ".join(values(command, DEPENDENCY_TARGET) or [_escaped(output)]) + ": " + " \\\n  ".join(names)
    ]
    if "-MP" in command:
        lines += [f"{name}:" for name in names[1:]]
    listing = last_value(command, DEPENDENCY_FILE) or Path(output).with_suffix(".d")
    Path(listing).write_bytes(os.fsencode("\n".join(lines) + "\n"))


def _escaped(name: str) -> str:
    return name.replace("$", "$$").replace(" ", "\\ ").replace("#", "\\#")
