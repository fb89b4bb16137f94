"""Apply a unified diff as `patch -p1 --fuzz=0` would, on a machine that has neither patch nor git."""

import codecs
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from torchkiln.errors import BadInput

_HUNK = re.compile(rb"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_UNSUPPORTED = (b"GIT binary patch", b"Binary files ", b"rename from ", b"copy from ", b"old mode ")
_REMAKE = "make the patch again with `git diff --no-renames`, against this version of the source"


@dataclass
class _Hunk:
    start: int
    lines: list[tuple[bytes, bytes]] = field(default_factory=list)  # the sign, and the text without its end
    ends_without_newline: bool = False


@dataclass
class _Change:
    old: str | None
    new: str | None
    hunks: list[_Hunk] = field(default_factory=list)


def apply_patch(patch: Path, root: Path) -> None:
    if not patch.is_file():
        raise BadInput(f"the patch {patch} is not there", "correct source.patches")
    for change in _read(patch):
        names = [name for name in (change.new, change.old) if name]
        path = _locate(patch, root, names)
        shown = path.relative_to(root.resolve())
        creates = change.old is None or all(hunk.start == 0 for hunk in change.hunks)
        if (change.old is None and path.exists()) or not (creates or path.is_file()):
            state = "is already there" if change.old is None else "is not in the source"
            raise BadInput(f"the patch {patch.name} does not apply: {shown} {state}", _REMAKE)
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        content = _patched(lines, change.hunks, f"the patch {patch.name} does not apply to {shown}")
        if change.new is None and not content:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def _read(patch: Path) -> list[_Change]:
    lines = patch.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    changes: list[_Change] = []
    at = 0
    while at < len(lines):
        line, following = lines[at], lines[at + 1] if at + 1 < len(lines) else b""
        at += 1
        if line.startswith(b"--- ") and following.startswith(b"+++ "):
            changes.append(_Change(_file_name(line), _file_name(following)))
        elif line.startswith(_UNSUPPORTED):
            raise BadInput(f"the patch {patch.name} changes more than text (line {at})", _REMAKE)
        elif changes and (header := _HUNK.match(line)):
            hunk, at = _read_hunk(header, lines, at, patch)
            changes[-1].hunks.append(hunk)
    if not changes or not all(change.hunks and (change.old or change.new) for change in changes):
        raise BadInput(f"the patch {patch.name} is not a whole unified diff", _REMAKE)
    return changes


def _read_hunk(header: re.Match[bytes], lines: list[bytes], at: int, patch: Path) -> tuple[_Hunk, int]:
    hunk = _Hunk(int(header[1]))
    old, new = int(header[2] or 1), int(header[3] or 1)
    while old or new or (at < len(lines) and lines[at].startswith(b"\\")):
        # Editors strip the one space of an empty context line.
        sign = (lines[at][:1] or b" ") if at < len(lines) else b"?"
        if sign == b"\\" and hunk.lines:
            hunk.ends_without_newline |= hunk.lines[-1][0] != b"-"
        else:
            old, new = old - (sign != b"+"), new - (sign != b"-")
            if sign not in b" +-" or old < 0 or new < 0:
                raise BadInput(f"the patch {patch.name} is damaged at line {at + 1}", _REMAKE)
            hunk.lines.append((sign, lines[at][1:]))
        at += 1
    return hunk, at


def _file_name(line: bytes) -> str | None:
    name = os.fsdecode(line[4:].partition(b"\t")[0].strip().replace(b"\0", b""))
    return None if name == "/dev/null" else name


def _locate(patch: Path, root: Path, names: list[str]) -> Path:
    """The file less its first folder (`a/`), or as named when only that exists."""
    candidates = [root / (name.partition("/")[2] or name) for name in names] + [root / name for name in names]
    path = Path(os.path.realpath(next(filter(os.path.isfile, candidates), candidates[0])))
    if not path.is_relative_to(root.resolve()):
        raise BadInput(f"the patch {patch.name} names a file that leaves the source: {names[0]}", _REMAKE)
    return path


def _patched(lines: list[bytes], hunks: list[_Hunk], failure: str) -> bytes:
    ending = b"\r\n" if lines and lines[0].endswith(b"\r\n") else b"\n"
    bare = [line.rstrip(b"\r\n") for line in lines]
    result: list[bytes] = []
    done = drift = 0
    for number, hunk in enumerate(hunks, 1):
        old = [text for sign, text in hunk.lines if sign != b"+"]
        stated = hunk.start - 1 if old else hunk.start
        places = sorted(range(done, len(bare) - len(old) + 1), key=lambda at: abs(at - stated - drift))
        at = next((at for at in places if bare[at : at + len(old)] == old), None)
        if at is None:
            raise BadInput(f"{failure}: hunk {number} (line {hunk.start}) matches nothing", _REMAKE)
        drift = at - stated
        result += lines[done:at]
        for sign, text in hunk.lines:
            if sign != b"-":
                result.append(text + ending if sign == b"+" else lines[at])
            at += sign != b"+"
        if hunk.ends_without_newline:
            result[-1] = result[-1].rstrip(b"\r\n")
        done = at
    return b"".join(result + lines[done:])
