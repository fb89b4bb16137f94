"""What a build prints at its end."""

from collections.abc import Sequence

from torchkiln import report
from torchkiln.errors import KilnError
from torchkiln.index import instructions
from torchkiln.index.artifact import Artifact
from torchkiln.pipeline.jobs import Options
from torchkiln.pipeline.run import Outcome

_SLOWEST_SHOWN = 8
_HEAVY_HEADERS = ("torch/extension.h", "torch/torch.h", "torch/all.h", "torch/script.h", "ATen/ATen.h")


def show(outcomes: Sequence[Outcome], options: Options) -> None:
    report.result()
    report.table(("cell", "result", "builder", "size", "time"), [_row(outcome) for outcome in outcomes])
    for outcome in outcomes:
        if outcome.artifact and outcome.made:
            report.result(f"\n{options.dist / outcome.artifact.path}")
            for line in _details(outcome, options):
                report.result(f"  {line}")
    for outcome in outcomes:
        if outcome.artifact:
            index = str(options.dist)
            report.result(f"\nTo install {outcome.artifact.name} for {outcome.job.cell.label.local}:")
            for line in instructions.install_lines(outcome.artifact, index):
                report.result(f"  {line}")
    _show_errors(outcomes)


def _row(outcome: Outcome) -> tuple[str, ...]:
    result = "FAILED" if outcome.error else "unchanged" if outcome.reused else "built"
    builder = (
        outcome.made.record.builder if outcome.made else outcome.planned.builder if outcome.planned else "-"
    )
    size = report.size(outcome.artifact.size) if outcome.artifact else "-"
    return outcome.job.cell.id, result, builder, size, f"{outcome.seconds:.1f} s"


def _details(outcome: Outcome, options: Options) -> list[str]:
    assert outcome.made and outcome.artifact
    record = outcome.made.record
    compilers = ", ".join(f"{name} {version}" for name, version in record.compilers.items())
    lines = [f"compiled:      against torch {record.torch}, by {compilers}"]
    if record.cell.cuda:
        lines.append(f"archs:         {' '.join(record.archs) or 'as the project hard-codes them'}")
    lines += [f"substitution:  {substitution}" for substitution in record.substitutions] or [
        "substitutions: none"
    ]
    for found in outcome.made.findings:
        severity = "waived" if found.code in record.waivers else found.severity
        lines.append(f"audit {severity}: {found.code}: {found.path}: {found.message}")
    if not outcome.made.findings:
        lines.append("audit:         clean")
    lines += _tests(outcome.artifact, outcome)
    return lines + (_timings(outcome) if options.timings else [])


def _tests(artifact: Artifact, outcome: Outcome) -> list[str]:
    passed = [result for result in artifact.results if result.outcome == "passed"]
    lines = [
        f"tests passed:  level {result.level}, {result.passed} under torch {result.torch}"
        + (f" on {result.gpu}" if result.gpu else "")
        for result in passed
    ]
    if not passed:
        lines.append("tests not run: the smoke test (--no-test)")
    if outcome.job.cell.cuda and not any(result.gpu for result in passed):
        lines.append("tests not run: the GPU tests (run `torchkiln test` on a GPU host, or use its --bundle)")
    return lines


def _timings(outcome: Outcome) -> list[str]:
    assert outcome.made
    lines = [f"{timing.seconds:7.1f} s  {timing.step}" for timing in outcome.timings]
    compiles = [] if outcome.reused else sorted(outcome.made.compiles, key=lambda one: -one.seconds)
    if compiles:
        lines.append(
            f"compiles: {len(compiles)}, of which {sum(one.cached for one in compiles)} came from ccache"
        )
    for one in compiles[:_SLOWEST_SHOWN]:
        note = " (ccache)" if one.cached else ""
        if one.header and one.header_share >= 0.5:
            note = f": {one.header_share:.0%} of its code comes from <{one.header}>"
        lines.append(f"{one.seconds:7.1f} s  {one.source}{note}")
    if heavy := next((one.header for one in compiles if one.header in _HEAVY_HEADERS), None):
        lines.append(f"hint: <{heavy}> dominates. <ATen/core/Tensor.h> and <torch/library.h> are far lighter")
    return lines


def _show_errors(outcomes: Sequence[Outcome]) -> None:
    """Cells that failed for one cause share one message."""
    causes: dict[tuple[str, str | None], list[str]] = {}
    for outcome in outcomes:
        if outcome.error:
            causes.setdefault((outcome.error.message, outcome.error.fix), []).append(outcome.job.cell.id)
    for (message, fix), cells in causes.items():
        report.info("")
        report.error(KilnError(f"{', '.join(cells)}: {message}", fix))
