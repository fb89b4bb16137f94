"""Read a compiler's errors, and find the project's own line behind each."""

from __future__ import annotations

import itertools
import os
import re
import subprocess
from typing import IO, Callable, Mapping, NamedTuple

from .advice import TOOL_ERROR

# nvcc's own limit. Beyond it, a wrong standard alone makes gcc write for minutes.
_MOST_ERRORS = 100
KILLED_STATUSES = (-9, 137)  # after SIGKILL, as Python and as a shell give it
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_QUOTES = str.maketrans('\u2018\u2019"', "'''")
_PLACE = re.compile(
    r"^(?:In file included from | +from )?(?P<file>[^\s:(][^:(]*)[:(](?P<line>\d+)[:,)]"
    r"|at line (?P<its_line>\d+) of (?P<its_file>.+)"
)
_STARTS_ANOTHER = re.compile(r"^In file included|: (In |At global|warning\b)")


class Error(NamedTuple):
    text: str  # with its notes, and with ' for every quote
    place: str  # FILE:LINE, if it leads back to a file of the project's
    source_line: str
    start: int  # its first line among the messages


def errors(said: str, is_own: Callable[[str], bool]) -> list[Error]:
    lines = _COLOUR.sub("", said).splitlines()
    starts = [number for number, line in enumerate(lines) if TOOL_ERROR.search(line.strip())]
    found = []
    for earlier, start, later in zip([-1, *starts], starts, [*starts[1:], len(lines)]):
        notes = itertools.takewhile(lambda line: not _STARTS_ANOTHER.search(line), lines[start + 1 : later])
        block = [lines[start], *notes]
        # gcc says before an error what led to it, and the innermost comes first.
        before = itertools.takewhile(
            lambda line: " from " in line or ": In " in line, lines[earlier + 1 : start][::-1]
        )
        places = (
            (place["file"] or place["its_file"], place["line"] or place["its_line"])
            for place in map(_PLACE.search, [*block, *list(before)[::-1]])
            if place
        )
        file, line = next((place for place in places if is_own(place[0])), ("", "0"))
        text = "\n".join(block).translate(_QUOTES)
        found.append(Error(text, file and f"{file}:{line}", _line(file, line), start))
    return found


def _line(file: str, number: str) -> str:
    try:
        with open(file, errors="replace") as lines:  # noqa: PTH123
            return next(itertools.islice(lines, max(int(number) - 1, 0), None), "")
    except OSError:
        return ""


def run(command: list[str], variables: Mapping[str, str] | None = None) -> tuple[int, bytes]:
    """Run a compiler to its end or its hundredth error, and return its status and its messages.

    With `variables` it is a step of ours, whose stdout counts as messages too.
    """
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:  # noqa: PTH123
        try:
            stdout = None if variables is None else writing
            compiler = subprocess.Popen(
                command, env=variables, stdout=stdout, stderr=writing, close_fds=False
            )
        finally:
            os.close(writing)
        said = _up_to_the_last_error(pipe)
    return compiler.wait(), said  # one that goes on finds the pipe closed, and ends


def _up_to_the_last_error(pipe: IO[bytes]) -> bytes:
    lines, count = [], 0
    for line in pipe:
        count += bool(re.match(rb"\S.*?:\d+:\d+: error: ", line))
        if count > _MOST_ERRORS:
            break
        lines.append(line)
    return b"".join(lines)
