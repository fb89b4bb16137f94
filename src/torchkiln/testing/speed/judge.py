"""Compare each series with the best of its kind. Pure rules: no clock, file or process."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from torchkiln.model.evidence import SPEED_LIMIT
from torchkiln.model.results import CaseSpeed, SpeedResult
from torchkiln.testing.speed.samples import CPU, Series


@dataclass(frozen=True)
class Comparison:
    series: Series
    best: Series | None  # None when nothing else ran this case on this device
    against_baseline: bool = False

    @property
    def ratio(self) -> float:
        return self.series.median / self.best.median if self.best else 1.0

    @property
    def too_slow(self) -> bool:
        """Over the limit even when its own fast samples are set against the best's slow ones."""
        if self.best is None or self.ratio <= SPEED_LIMIT:
            return False
        own = sorted(seconds for samples in self.series.rounds for seconds in samples)
        best = sorted(self.best.calmest)
        usual_round = statistics.median(map(statistics.median, self.best.rounds))
        return own[len(own) // 4] > SPEED_LIMIT * max(best[-1 - len(best) // 4], usual_round)

    @property
    def too_noisy(self) -> bool:
        return self.ratio > SPEED_LIMIT and not self.too_slow

    @property
    def rival(self) -> str:
        return "the baseline" if self.against_baseline or not self.best else self.best.owner.artifact

    def __str__(self) -> str:
        return f"{self.series.case} on {self.series.device} takes {self.ratio:.2f}x the time of {self.rival}"


def compare(measured: Sequence[Series], baseline: Sequence[Series] = ()) -> list[Comparison]:
    """In groups of one recipe, device and case."""
    groups: dict[object, list[Series]] = {}
    for series in measured:
        groups.setdefault(kind(series), []).append(series)
    comparisons = []
    for key, group in groups.items():
        rivals = [*group, *(series for series in baseline if kind(series) == key)]
        best = min(rivals, key=lambda series: series.median) if len(rivals) > 1 else None
        from_baseline = best is not None and all(best is not series for series in group)
        comparisons += [Comparison(series, best, from_baseline) for series in group]
    return comparisons


def kind(series: Series) -> tuple[str, str, str]:
    hardware = series.owner.cpu if series.device == CPU else series.device
    return series.owner.recipe, hardware, series.case


def verdicts(comparisons: Sequence[Comparison], script: str, time: str, run: str = "") -> list[SpeedResult]:
    """One for each artifact and device. What met no rival, or only noise, gets none."""
    groups: dict[tuple[str, str, str], list[Comparison]] = {}
    for comparison in comparisons:
        if comparison.best:
            series = comparison.series
            groups.setdefault((series.owner.artifact, series.owner.sha256, series.device), []).append(
                comparison
            )
    return [
        SpeedResult(
            artifact=artifact,
            sha256=sha256,
            # A script's verdict stands beside the recipe's own, and does not replace it.
            device=f"{device} ({script})" if script else device,
            passed=not any(one.too_slow for one in group),
            cases=tuple(map(_case_speed, group)),
            detail="\n".join(str(one) for one in group if one.too_slow),
            time=time,
            rivals=tuple(
                sorted({one.series.owner.sha256 for one in comparisons if one.series.device == device})
            ),
            run=run,
        )
        for (artifact, sha256, device), group in groups.items()
        if any(one.too_slow for one in group) or not any(one.too_noisy for one in group)
    ]


def _case_speed(one: Comparison) -> CaseSpeed:
    rival = one.best.owner.sha256 if one.best and not one.against_baseline else ""
    return CaseSpeed(one.series.case, one.series.median, round(one.ratio, 4), rival)
