"""What a build prints at its end."""

from collections.abc import Sequence

from torchkiln import report
from torchkiln.audit import secrets
from torchkiln.build.job import Options
from torchkiln.build.plan import PlannedCell
from torchkiln.errors import KilnError
from torchkiln.formats import instructions
from torchkiln.model import cpu, layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.records import BuildRecord
from torchkiln.model.results import TestResult

_SLOWEST_SHOWN = 8
_HEAVY_HEADERS = ("torch/extension.h", "torch/torch.h", "torch/all.h", "torch/script.h", "ATen/ATen.h")


def show(outcomes: Sequence[PlannedCell], options: Options) -> None:
    report.result()
    report.table(("cell", "result", "builder", "size", "time"), [_row(outcome) for outcome in outcomes])
    for outcome in outcomes:
        if outcome.artifact and outcome.built:
            report.result(f"\n{options.dist / outcome.artifact.path}")
            for line in _details(outcome, options):
                report.result(f"  {line}")
    artifacts = [outcome.artifact for outcome in outcomes if outcome.artifact]
    if artifacts:
        report.result(
            f"\nTo install, beside the torch that each names ({options.dist / layout.PAGE} has more ways):"
        )
    for line in dict.fromkeys(instructions.install_command(one, str(options.dist)) for one in artifacts):
        report.result(f"  {line}")
    _show_errors(outcomes)


def _row(outcome: PlannedCell) -> tuple[str, ...]:
    result = "FAILED" if outcome.error else "built" if outcome.is_new else "unchanged"
    if outcome.job.options.part and not outcome.error:
        result = "part {}/{}: {} compiled".format(*outcome.job.options.part, len(outcome.compiles))
    if outcome.is_served and outcome.leader:
        return outcome.job.cell.id, f"served by py{outcome.leader.job.cell.python}'s wheel", "-", "-", "-"
    record = outcome.built.artifact.record if outcome.built else None
    builder = record.builder if record else outcome.builder.name if outcome.builder else "-"
    size = report.size(outcome.artifact.size) if outcome.artifact else "-"
    return outcome.job.cell.id, result, builder, size, f"{outcome.seconds:.1f} s"


def _details(outcome: PlannedCell, options: Options) -> list[str]:
    assert outcome.built and outcome.artifact
    record = outcome.built.artifact.record
    assert record
    compilers = ", ".join(f"{name} {version}" for name, version in record.compilers.items())
    lines = [f"compiled:      against torch {record.torch}, by {compilers}"]
    if not record.fast_compile:
        lines.append("fast compile:  off")
    if record.cell.variant.is_cuda:
        wanted = " ".join(record.archs) or "the project's own"
        lines.append(f"archs:         {outcome.built.device_code} (asked for: {wanted})")
    if record.cpu_features:
        lines.append(f"needs a CPU:   {_cpu(record)}")
    lines += [f"adjustment:    {adjustment}" for adjustment in record.adjustments]
    lines += [f"ported:        {name}" for name in record.ports]
    lines += [f"note:          {note}" for note in outcome.built.notes]
    for secret in secrets.unwaived(record.secrets, record.waived_secrets):
        lines.append(f"secret:        {secret}; `publish` refuses it")
    lines += [f"substitution:  {substitution}" for substitution in record.substitutions] or [
        "substitutions: none"
    ]
    for found in outcome.built.findings:
        severity = "waived" if found.code in record.waivers else found.severity
        lines.append(f"audit {severity}: {found.code}: {found.path}: {found.message}")
    if not outcome.built.findings:
        lines.append("audit:         clean")
    lines += _tests(outcome.artifact, outcome)
    return lines + (_timings(outcome) if options.timings else [])


def _cpu(record: BuildRecord) -> str:
    beyond = set(record.cpu_features).difference(one.name for one in cpu.features(record.cpu_baseline))
    flags = f", with {' '.join(sorted(beyond))} for the project's own flags" if beyond else ""
    return f"of {record.cpu_baseline}{flags}; the import checks it"


def _tests(artifact: Artifact, outcome: PlannedCell) -> list[str]:
    passed = [one for one in artifact.standing if isinstance(one, TestResult) and one.outcome == "passed"]
    lines = [
        f"tests passed:  level {result.level}, {result.passed} under torch {result.torch}"
        + (f" on {result.gpu}" if result.gpu else "")
        + ", under emulation" * result.emulated
        for result in passed
    ]
    lines += [f"tests FAILED:  it {failure}; `publish` refuses it" for failure in artifact.failures]
    if not passed and not artifact.failures:
        lines.append("tests not run: the smoke test (--no-test)")
    elif not artifact.has_own_import and not artifact.failures:
        lines.append("tests not run: test.command, which `publish` asks for (run `torchkiln test`)")
    if outcome.job.cell.cuda and artifact.level in (None, "import") and not artifact.failures:
        how = "run `torchkiln test` on a GPU host, or use its --bundle"
        if not outcome.job.recipe.test.has_gpu_test:
            how = "its recipe has no test.gpu-command"
        lines.append(f"tests not run: the GPU tests ({how})")
    return list(dict.fromkeys(lines))


def _timings(outcome: PlannedCell) -> list[str]:
    assert outcome.built
    lines = [f"{timing.seconds:7.1f} s  {timing.step}" for timing in outcome.timings]
    compiles = sorted(outcome.compiles, key=lambda one: -one.seconds)
    if compiles:
        lines.append(
            f"compiles: {len(compiles)}, of which {sum(one.cached for one in compiles)} came from ccache"
        )
    for one in compiles[:_SLOWEST_SHOWN]:
        note = " (ccache)" if one.cached else ""
        if one.header and one.header_share >= 0.5:
            note = f": {one.header_share:.0%} of its code comes from <{one.header}>"
        lines.append(f"{one.seconds:7.1f} s  {one.source}{' (pruned)' * one.pruned}{note}")
    lines += [f"compiled plainly: {one.source}, after: {one.why_plain}" for one in compiles if one.why_plain]
    if heavy := next((one.header for one in compiles if one.header in _HEAVY_HEADERS), None):
        lines.append(f"hint: <{heavy}> dominates. <ATen/core/Tensor.h> and <torch/library.h> are far lighter")
    return lines


def _show_errors(outcomes: Sequence[PlannedCell]) -> None:
    """Cells that failed for one cause share one message."""
    causes: dict[tuple[str, str | None], list[str]] = {}
    for outcome in outcomes:
        if outcome.error:
            causes.setdefault((outcome.error.message, outcome.error.fix), []).append(outcome.job.cell.id)
    for (message, fix), cells in causes.items():
        report.info("")
        report.error(KilnError(f"{', '.join(cells)}: {message}", fix))
