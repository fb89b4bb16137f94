"""Compile a CUDA file's host code while ptxas runs, and put the device code into its assembly afterwards.

nvcc makes gcc wait for ptxas only because the device code reaches it as data in a block of assembly.
"""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from .arguments import OUTPUT, last_value, sources_of, without
from .commands import CompilePlainly, CompilerCommands, CompilerStep

# Debug information tells the data's length, and only a shell expands the others.
_NEEDS_THE_USUAL_STEP = re.compile(r"""[\s"']-g|[$`]""")
_LENGTH = re.compile(rb"(?<=fatbinData\[)\d+")


class HostCode:
    """The steps after ptxas. `begin` may run beside it, and `finish` writes the object that gcc would."""

    def __init__(self, commands: CompilerCommands, steps: list[CompilerStep]) -> None:
        self._commands, self._packers, self._host = commands, steps[:-1], steps[-1]
        self._assembly = commands.scratch / "host-code.s"
        self._stand_in = b""

    def begin(self) -> None:
        """Compile to assembly, with a stand-in that holds no device code."""
        programs = [step.program for step in self._packers]
        if programs != ["fatbinary"] or _NEEDS_THE_USUAL_STEP.search(self._host.command[-1]):
            return
        with suppress(CompilePlainly, OSError):  # the usual step then tells what is wrong
            self._commands.run([one for one in self._packers[0].words if not one.startswith("--image")])
            stand_in = self._embedded()
            words = [*without(self._host.words, OUTPUT), "-S", "-o", str(self._assembly)]
            self._commands.messages.append(self._commands.run(words))
            self._stand_in = stand_in

    def finish(self) -> None:
        for step in self._packers:
            self._commands.messages.append(self._commands.run(step.command))
        command = self._host.command
        if self._stand_in and self._put_the_device_code_in():
            sources = sources_of(self._host.words)
            flags = [word for word in self._host.words if word not in sources]
            command = [*flags, "-x", "assembler", str(self._assembly)]
        self._commands.messages.append(self._commands.run(command))

    def _embedded(self) -> bytes:
        return Path(last_value(self._packers[0].words, ("--embedded-fatbin",)) or "").read_bytes()

    def _put_the_device_code_in(self) -> bool:
        """Tell whether that could be done: the data must be all that the stand-in lacked."""
        (around_empty, empty), (around_real, real) = map(_split, (self._stand_in, self._embedded()))
        assembly = self._assembly.read_bytes()
        # A section for link-time optimization holds the stand-in once more, packed.
        if around_empty != around_real or assembly.count(empty) != 1 or b".lto" in assembly:
            return False
        self._assembly.write_bytes(assembly.replace(empty, real))
        return True


def _split(embedded: bytes) -> tuple[bytes, bytes]:
    """Return fatbinary's C text without the data and its length, and the data as gcc writes it out."""
    start = embedded.find(b'"fatbinData:')
    end = embedded.find(b'".text', start)
    data = embedded[start:end].replace(b'\\n"', b"").replace(b'"', b"")
    return _LENGTH.sub(b"", embedded[:start] + embedded[end:]), data
