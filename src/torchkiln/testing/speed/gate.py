"""From artifacts to timings, and from timings to verdicts beside the artifacts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln import report
from torchkiln.errors import BadInput, Unavailable
from torchkiln.index import tree
from torchkiln.model import evidence
from torchkiln.model.results import SpeedResult
from torchkiln.recipes.schema import SourceOf
from torchkiln.store import cache
from torchkiln.testing import local, selection
from torchkiln.testing.job import TestJob
from torchkiln.testing.run_report import RunReport, keep
from torchkiln.testing.speed import judge, samples


@dataclass(frozen=True)
class Conclusion:
    comparisons: list[judge.Comparison]
    verdicts: list[SpeedResult]
    problems: list[str]  # what kept the gate from judging something

    @property
    def passed(self) -> bool:
        return not self.problems and all(verdict.passed for verdict in self.verdicts)


def timeable(jobs: Sequence[TestJob], script: Path | None) -> list[TestJob]:
    if script and not script.is_file():
        raise BadInput(f"the script {script} is not there", "check that path")
    found = [one for one in selection.each_file_once(jobs) if script or one.recipe.test.bench_command]
    if not found:
        names = ", ".join(dict.fromkeys(one.recipe.name for one in jobs))
        raise BadInput(f"the recipe of {names} has no test.bench-command", "add one, or use --script FILE")
    return found


def time_here(
    dist: Path, jobs: Sequence[TestJob], source_of: SourceOf, script: Path | None, rounds: int
) -> RunReport:
    if emulated := [job for job in jobs if job.cell.platform.is_foreign]:
        jobs, platform = [job for job in jobs if job not in emulated], emulated[0].cell.platform
        if not jobs:
            raise Unavailable(
                f"a time under emulation says nothing of {platform}", "use --bundle on such a host"
            )
        report.info(f"the builds for {platform} are not timed here, where they would be emulated")
    log = cache.new_log("bench")
    launchers = [] if script else selection.local_launchers(dist, jobs)
    with report.step(f"time {len(jobs)} artifacts in {rounds} rounds"):
        run = local.run(
            "bench", jobs, log, source_of, launchers=launchers, script=script, options=[f"--rounds={rounds}"]
        )
    if any(timing.error for timing in run.timings):
        report.info(f"full log: {log}")
    return run


def conclude(dist: Path, run: RunReport, baseline: Path | None) -> Conclusion:
    if not run.timings:
        raise BadInput("those results hold no timing", "run the bundle with `python run.py bench`")
    whole = [timing for timing in run.timings if not timing.error]
    measured = samples.gather(whole)
    earlier = samples.read_baseline(baseline, whole) if baseline else []
    if baseline and measured and not set(map(judge.kind, earlier)) & set(map(judge.kind, measured)):
        raise BadInput(
            f"{baseline} has none of these cases on this hardware", "make a baseline here with --save FILE"
        )
    comparisons = judge.compare(measured, earlier)
    verdicts = judge.verdicts(comparisons, run.script, run.time, run.run)
    unsettled = _unsettled(dist, verdicts)
    verdicts = [verdict for verdict in verdicts if verdict not in unsettled]
    problems = keep(dist, run, verdicts)
    timed = {series.owner.sha256 for series in measured}
    problems += [
        f"{timing.artifact} was not timed: {timing.error or 'its benchmark gave no time'}"
        for timing in run.timings
        if timing.sha256 not in timed
    ]
    problems += [
        f"{one.series.owner.artifact}: {one}, but noise could explain that; run again on a quiet machine"
        for one in comparisons
        if one.too_noisy
    ]
    problems += [
        f"{verdict.artifact} failed the speed gate on {verdict.device} before, and no rival in this run "
        "was as fast as then; time it beside the faster builds"
        for verdict in unsettled
    ]
    return Conclusion(comparisons, verdicts, problems + ([] if run.finished else ["the run was cut short"]))


def _unsettled(dist: Path, verdicts: Sequence[SpeedResult]) -> list[SpeedResult]:
    """The passes that do not answer an earlier failure."""
    earlier = [result for artifact in tree.artifacts(dist) for result in artifact.standing]
    failures = [result for result in earlier if isinstance(result, SpeedResult) and not result.passed]
    return [
        verdict
        for verdict in verdicts
        if verdict.passed
        and any(
            failure.sha256 == verdict.sha256
            and evidence.repeats(verdict, failure)
            and not evidence.has_as_fast_a_rival(verdict, failure)
            for failure in failures
        )
    ]
