"""Match a failed compile's messages against the known failures."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Iterable, Mapping, NamedTuple, Sequence

PYTHON_FRAME = re.compile(r'(?m)^ *File "([^"]+)", line (\d+)')
TOOL_ERROR = re.compile(
    r"(:\d+(:\d+)?|\(\d+\)): (fatal |catastrophic )?error\b"
    r"|^(nvcc|ptxas|nvlink|nvidia-smi):? +(fatal|error)\b"
    r"|^ptxas .*; (fatal|error)\b|^CMake Error|^ninja: error|^make.*\*\*\* No rule|^fatal: not a git repo"
    r"|^\S*(cc1\w*|gcc|g\+\+|<command-line>): (fatal )?error\b"
    r"|^\S+\.(pyx|pxd|pxi):\d+:\d+: "
    r"|undefined reference to|multiple definition of|relocation truncated|ld: cannot find|Killed signal"
)
_BEFORE, _AFTER = 4, 12


class KnownFailure(NamedTuple):
    cause: str
    fix: str
    pattern: str = ""
    anywhere: bool = False  # it is searched in the whole output, and not only around the first error
    is_removal: bool = False
    lacks: str = ""  # "file" if it is about any missing file, "library" if about a known library's header


def around(lines: list[str], first_error: int) -> str:
    """Return the lines that may name the cause, so that no earlier warning passes for it."""
    return "\n".join(lines[max(first_error - _BEFORE, 0) : first_error + _AFTER])


def find(table: Iterable[KnownFailure], error: str, output: str = "") -> KnownFailure | None:
    for row in table:
        match = re.search(row.pattern, output if row.anywhere else error, re.MULTILINE)
        if match:
            found = next(filter(None, match.groups()), "")
            return row._replace(cause=row.cause.replace("{}", found), fix=row.fix.replace("{}", found))
    return None


def telling_error(table: Sequence[KnownFailure], lines: list[str], first: int) -> int:
    """Return the first error's line, or if no row explains that, a later one's about something removed."""
    if find(table, around(lines, first), "\n".join(lines)):
        return first
    removals = [row for row in table if row.is_removal]
    errors = (number for number, line in enumerate(lines) if TOOL_ERROR.search(line.strip()))
    return next((number for number in errors if find(removals, lines[number])), first)


def explain(file: Path, said: str, places: Mapping[int, str]) -> str:
    """Return the lines to add to a compiler's messages. `places` has the project's line for each error's."""
    lines, table = said.splitlines(), [KnownFailure(*row) for row in json.loads(file.read_bytes())]
    first = telling_error(table, lines, min(places, default=0))
    known = find(table, around(lines, first), said)
    where = f" ({places[first]})" if places.get(first) else ""
    return f"torchkiln: cause: {known.cause}{where}\ntorchkiln: fix:   {known.fix}\n" if known else ""
