"""How far a build's compiles have come."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchkiln.builders.shims import Shims
from torchkiln.report import Status

_NINJA_COMPILE = re.compile(r"^build [^\n]*?: (?:cuda_compile|compile|\w+_COMPILER\w*) ", re.MULTILINE)
_WAITING = {
    "slot": "waiting for a job slot, which other builds hold",
    "twin": "waiting for another build that compiles the same file",
}


class Progress:
    """Call it for a step's status."""

    def __init__(self, shims: Shims) -> None:
        self._shims = shims
        self._done: dict[Path, dict[str, Any]] = {}
        self._planned: dict[str, int] = {}  # by the folder that the compiler runs in

    def __call__(self) -> Status:
        calls = [self._read(file) for file in self._shims.progress.glob("*.json")]
        counted = [call for call in calls if call["counts"]]
        done = sum(call["state"] == "done" for call in counted)
        total = self._total({call["folder"] for call in counted})
        total = total and max(total, len(counted))
        parts = [f"{done} of {total} files" if total else f"{done} files so far"] if counted else []
        states = {call["state"] for call in calls}
        if "running" not in states:
            parts += [text for state, text in _WAITING.items() if state in states][:1]
        return Status(", ".join(parts), done / total if total else None)

    def _read(self, file: Path) -> dict[str, Any]:
        call: dict[str, Any] = self._done.get(file) or json.loads(file.read_bytes())
        if call["state"] == "done":
            self._done[file] = call
        return call

    def _total(self, folders: set[str]) -> int:
        """setuptools knows it for all its extensions. CMake and Meson write it into their ninja file."""
        for folder in folders - self._planned.keys():
            self._planned[folder] = 0
            with suppress(OSError):
                text = Path(folder, "build.ninja").read_text(errors="replace")
                self._planned[folder] = len(_NINJA_COMPILE.findall(text))
        declared = 0
        with suppress(OSError):
            declared = (self._shims.asked / "sources").read_bytes().count(0)
        return max(declared, sum(self._planned.values()))
