"""How far a build's compiles have come, and about how long the rest will take."""

import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import mean

from torchkiln.inject import config, costs, reports
from torchkiln.inject.reports import Compile
from torchkiln.report import Status

_NINJA_COMPILE = re.compile(r"^build [^\n]*?: (?:cuda_compile|compile|\w+_COMPILER\w*) ", re.MULTILINE)
_WAITING = {
    "slot": "waiting for a job slot, which other builds hold",
    "twin": "waiting for another build that compiles the same file",
}


class Progress:
    """Gives a step's status each time that it is called."""

    def __init__(self, work: Path) -> None:
        self._layout = config.Layout(work)
        self._config = config.read(str(self._layout.config))
        self._stated_seconds = 60 * self._config.project.cpu_minutes * max(len(self._config.cuda.archs), 1)
        self._planned: dict[str, int] = {}  # by the folder that the compiler runs in
        self._started: dict[str, float] = {}

    def __call__(self) -> Status:
        calls = reports.compiles(self._layout.compiles)
        counted = [call for call in calls if not call.is_trial]
        declared = reports.declared_sources(self._layout.asked)
        done = sum(call.state == "done" for call in counted)
        total = max(len(declared), self._listed_for_ninja({call.folder for call in counted}))
        total = total and max(total, len(counted))
        parts = [f"{done} of {total} files" if total else f"{done} files so far"] if counted else []
        if minutes := round(self._seconds_left(counted, declared, total) / 60):
            parts.append(f"about {minutes} min left")
        states = {call.state for call in calls}
        if "running" not in states:
            parts += [text for state, text in _WAITING.items() if state in states][:1]
        return Status(", ".join(parts), done / total if total else None)

    def _listed_for_ninja(self, folders: set[str]) -> int:
        for folder in folders - self._planned.keys():
            self._planned[folder] = 0
            with suppress(OSError):
                text = Path(folder, "build.ninja").read_text(errors="replace")
                self._planned[folder] = len(_NINJA_COMPILE.findall(text))
        return sum(self._planned.values())

    def _seconds_left(self, calls: list[Compile], declared: list[str], total: int) -> float:
        """Expect of a file what it took before on this machine, and otherwise what is usual in this build."""
        done = [call for call in calls if call.state == "done"]
        left = list((Counter(declared) - Counter(call.path for call in done)).elements())
        left += [""] * (total - len(done) - len(left))
        now, cores = time.monotonic(), self._config.pool.cores or 1
        spent = sum(now - self._started.setdefault(one.path, now) for one in calls if one.state == "running")
        if not total:
            return max(self._stated_seconds - sum(call.seconds for call in done) - spent, 0) / cores
        if not left:
            return 0
        usual = self._usual_seconds([call.seconds for call in done if not call.cached], total)
        known = (costs.recorded(self._config, path) if path else None for path in left)
        expected = [cost.seconds if cost else usual for cost in known]
        return max(sum(expected) - spent, 0) / min(cores, len(left))

    def _usual_seconds(self, finished: list[float], total: int) -> float:
        """The quick files finish first, so the recipe's figure gives way to theirs only by degrees."""
        stated = self._stated_seconds / total
        if not finished:
            return stated
        share = len(finished) / total if stated else 1
        return share * mean(finished) + (1 - share) * stated
