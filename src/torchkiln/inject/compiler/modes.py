"""Whether a compile's result is cached, whether it is made in a faster way, and whether at all."""

from __future__ import annotations

import hashlib
import os
import re

from ..config import Config
from .arguments import OUTPUT, last_value, sources_of, without
from .commands import CompilerCommands
from .folders import Folders

# UNCACHED and PLAIN run the project's own command. STEPS runs nvcc's steps on the whole text.
UNCACHED, PLAIN, STEPS, PRUNED = "uncached", "plain", "steps", "pruned"

_MAKES_ONE_FILE = {
    "gcc": {"-c"},
    "nvcc": {
        "-c",
        "--compile",
        "-dc",
        "--device-c",
        "-ptx",
        "--ptx",
        "-cubin",
        "--cubin",
        "-fatbin",
        "--fatbin",
    },
}
_FLAG = r"""(?:^|[\s,='"])--?"""
# With these, the compiler reads or writes files that no key covers, or its output is not just that file.
_UNCACHEABLE = re.compile(
    rf"^@|{_FLAG}(?:keep|save-temps|time\b|coverage|fprofile|fauto-profile|fbranch-prob|ftest-coverage|gsplit"
    r"|fplugin|specs|wrapper|fmodules|fdump|fopt-info|fstack-usage|fcallgraph-info|aux-info|fdirectives-only"
    r"|B|Wp,(?!-[DU])|Wa,|Xassembler|Xpreprocessor|dryrun|verbose$|M[FTQJ].|o[./]|(?:[vPCHESM]|MM|CC|d[DMNI])$)"
)
# With these, unused code matters, or the source's own text does.
_NEEDS_THE_WHOLE = re.compile(
    rf"{_FLAG}(?:Werror(?!=(?:return-type|format|implicit))|pedantic-errors|G\b|device-debug|g3|ggdb3|fkeep"
    r"|flto|dlto|fsanitize|finput-charset|rdc|dc\b|device-c\b|relocatable-device-code|src-in-ptx|source-in-ptx)"
)
# gcc's own preprocessor run loses columns, and does not define the macros that these pragmas do.
_LOST_IN_TEXT = re.compile(rb"source_location|__builtin_COLUMN|GCC\s+optimize")
_CHANGES_MACROS = re.compile(rb"GCC\s+target")
_ALL_OPERATORS = ("/ATen/Functions.h", "/ATen/NativeFunctions.h")


def is_cacheable(command: list[str], kind: str) -> bool:
    """Tell whether the command turns one source into one named file, and reads only what its text shows."""
    return (
        len(sources_of(command)) == 1
        and not _MAKES_ONE_FILE[kind].isdisjoint(command)
        and last_value(command, OUTPUT) not in (None, "-", os.devnull)
        and os.access(os.path.dirname(str(last_value(command, OUTPUT))) or ".", os.W_OK)  # noqa: PTH120
        and not any(map(_UNCACHEABLE.search, _flags(command)))
    )


def choose_compile_mode(command: list[str], kind: str, commands: CompilerCommands) -> str:
    """Choose how to compile a file that has been preprocessed."""
    own = commands.own_files.values() if kind == "gcc" else ()
    later = [word for step in commands.later if "-c" in step.words for word in step.words]
    if (
        not is_cacheable(command, kind)
        or commands.reads_unseen_files
        or any(map(_CHANGES_MACROS.search, own))
    ):
        return UNCACHED
    if any(map(_UNCACHEABLE.search, later)):  # from a response file or a variable that only nvcc has read
        return UNCACHED
    if (
        not commands.config.fast
        or "-c" not in command
        or not sources_of(command)[0].endswith((".cu",) if kind == "nvcc" else (".cc", ".cpp", ".cxx"))
        or (kind == "gcc" and any(word.startswith("-x") for word in command))
        or any(map(_NEEDS_THE_WHOLE.search, [*_flags(command), *later]))
        or any(map(_LOST_IN_TEXT.search, own))
    ):
        return PLAIN
    torch = Folders(commands.config.torch_headers)
    if any(name.endswith(_ALL_OPERATORS) and torch.hold(name) for name in commands.included):
        return PRUNED
    return STEPS if kind == "nvcc" else PLAIN


def _flags(command: list[str]) -> list[str]:
    """Leave out ptxas's own, whose `-v` only prints, and add those of nvcc's variables."""
    words = without(command[1:], ("-Xptxas", "--ptxas-options"))
    return words + [os.environ.get(f"NVCC_{place}_FLAGS", "") for place in ("PREPEND", "APPEND")]


def is_of_another_part(config: Config, command: list[str], source: str, kind: str) -> bool:
    """Tell whether `build --part` skips this file. It never skips plain C++, which may be a build's tool."""
    if not config.project.part or not (kind == "nvcc" or any("torch/include" in word for word in command)):
        return False
    number, count = config.project.part
    name = os.path.relpath(os.path.realpath(source), config.project.source)
    if name in config.project.largest_first:
        place = config.project.largest_first.index(name)
    else:  # generated, into a folder that may be named after the Python
        place = hashlib.sha256(os.fsencode(name.rpartition("/")[2])).digest()[0]
    return bool(place % count != number - 1)
