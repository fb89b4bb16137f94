"""The speed gate's report: every time, then the kernels of each outlier beside the best's."""

from collections.abc import Sequence
from itertools import groupby, zip_longest

from torchkiln import report
from torchkiln.model.evidence import SPEED_LIMIT
from torchkiln.testing.speed.judge import Comparison, kind
from torchkiln.testing.speed.samples import Series

_KERNELS_SHOWN = 8
_NAME_WIDTH = 60


def show(comparisons: Sequence[Comparison]) -> None:
    for (recipe, hardware, case), group in groupby(comparisons, key=lambda one: kind(one.series)):
        report.result(f"{recipe}: {case} on {hardware}")
        report.table(("  artifact", "median", "rounds", "ratio", ""), [_row(one) for one in group])
        report.result()
    for one in comparisons:
        if one.too_slow and one.best:
            report.result(f"{one.series.owner.artifact} is too slow: {one}, and the limit is {SPEED_LIMIT}x.")
            _show_kernels(one.series, one.best, "baseline" if one.against_baseline else one.best.owner.label)
            report.result()


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.3f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def _row(one: Comparison) -> tuple[str, ...]:
    series = one.series
    verdict = "TOO SLOW" if one.too_slow else "too noisy to tell" if one.too_noisy else ""
    return (
        f"  {series.owner.artifact}" + (" (kernels)" if series.owner.hosted else ""),
        duration(series.median),
        str(len(series.rounds)),
        f"{one.ratio:.2f}x" if one.best else "-",
        verdict if one.best else "nothing to compare with",
    )


def _show_kernels(slow: Series, best: Series, best_name: str) -> None:
    if not slow.kernels and not best.kernels:
        report.result("  The benchmark reports no kernels for this case.")
        return
    rows = zip_longest(_kernel_rows(slow), _kernel_rows(best), fillvalue=("", ""))
    report.table(
        (f"  kernels of {slow.owner.label}", "time", f"kernels of {best_name}", "time"),
        [(f"  {left[0]}", left[1], *right) for left, right in rows],
    )


def _kernel_rows(series: Series) -> list[tuple[str, str]]:
    longest = sorted(series.kernels.items(), key=lambda kernel: -kernel[1])[:_KERNELS_SHOWN]
    return [
        (name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "...", duration(seconds))
        for name, seconds in longest
    ]
