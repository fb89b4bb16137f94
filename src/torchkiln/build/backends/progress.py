"""How far a build's compiles have come."""

import re
from contextlib import suppress
from pathlib import Path

from torchkiln.inject import reports
from torchkiln.inject.config import Layout
from torchkiln.report import Status

_NINJA_COMPILE = re.compile(r"^build [^\n]*?: (?:cuda_compile|compile|\w+_COMPILER\w*) ", re.MULTILINE)
_WAITING = {
    "slot": "waiting for a job slot, which other builds hold",
    "twin": "waiting for another build that compiles the same file",
}


class Progress:
    """Gives a step's status each time that it is called."""

    def __init__(self, work: Path) -> None:
        self._layout = Layout(work)
        self._planned: dict[str, int] = {}  # by the folder that the compiler runs in

    def __call__(self) -> Status:
        calls = reports.compiles(self._layout.compiles)
        counted = [call for call in calls if not call.is_trial]
        done = sum(call.state == "done" for call in counted)
        total = self._total({call.folder for call in counted})
        total = total and max(total, len(counted))
        parts = [f"{done} of {total} files" if total else f"{done} files so far"] if counted else []
        states = {call.state for call in calls}
        if "running" not in states:
            parts += [text for state, text in _WAITING.items() if state in states][:1]
        return Status(", ".join(parts), done / total if total else None)

    def _total(self, folders: set[str]) -> int:
        """Count the files to compile, as setuptools declares them or as a ninja file lists them."""
        for folder in folders - self._planned.keys():
            self._planned[folder] = 0
            with suppress(OSError):
                text = Path(folder, "build.ninja").read_text(errors="replace")
                self._planned[folder] = len(_NINJA_COMPILE.findall(text))
        declared = 0
        with suppress(OSError):
            declared = (self._layout.asked / "sources").read_bytes().count(0)
        return max(declared, sum(self._planned.values()))
