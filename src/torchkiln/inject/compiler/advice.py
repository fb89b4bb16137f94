"""Match a failed compile's messages against the known failures."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Iterable, NamedTuple

TOOL_ERROR = re.compile(
    r"(:\d+(:\d+)?|\(\d+\)): (fatal |catastrophic )?error\b"
    r"|^(nvcc|ptxas|nvlink|nvidia-smi):? +(fatal|error)\b"
    r"|^ptxas .*; (fatal|error)\b|^CMake Error|^ninja: error|^make.*\*\*\* No rule|^fatal: not a git repo"
    r"|^\S*(cc1\w*|gcc|g\+\+|<command-line>): (fatal )?error\b"
    r"|undefined reference to|multiple definition of|relocation truncated|ld: cannot find|Killed signal"
)
_BEFORE, _AFTER = 4, 12


class KnownFailure(NamedTuple):
    cause: str
    fix: str
    pattern: str = ""
    anywhere: bool = False  # it is searched in the whole output, and not only around the first error


def around(lines: list[str], first_error: int) -> str:
    """Return the lines that may name the cause, so that no earlier warning passes for it."""
    return "\n".join(lines[max(first_error - _BEFORE, 0) : first_error + _AFTER])


def find(table: Iterable[KnownFailure], error: str, output: str = "") -> KnownFailure | None:
    for row in table:
        match = re.search(row.pattern, output if row.anywhere else error, re.MULTILINE)
        if match:
            found = next(filter(None, match.groups()), "")
            return KnownFailure(row.cause.replace("{}", found), row.fix.replace("{}", found))
    return None


def explain(table: Path, said: str, place: str) -> str:
    """Return the lines to add to a compiler's messages. `table` is a JSON file of known failures."""
    lines = said.splitlines()
    first = next((number for number, line in enumerate(lines) if TOOL_ERROR.search(line.strip())), 0)
    known = find((KnownFailure(*row) for row in json.loads(table.read_bytes())), around(lines, first), said)
    where = place and f" ({place})"
    return f"torchkiln: cause: {known.cause}{where}\ntorchkiln: fix:   {known.fix}\n" if known else ""
