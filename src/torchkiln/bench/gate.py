"""From artifacts to timings, and from timings to verdicts beside the artifacts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln import report
from torchkiln.bench import judge, samples
from torchkiln.errors import BadInput
from torchkiln.index import tree
from torchkiln.model.speed import SpeedResult
from torchkiln.store import cache
from torchkiln.verify import choosing, local
from torchkiln.verify.candidates import Candidate
from torchkiln.verify.outcome import Outcome


@dataclass(frozen=True)
class Conclusion:
    comparisons: list[judge.Comparison]
    verdicts: list[SpeedResult]
    problems: list[str]  # what kept the gate from judging something

    @property
    def passed(self) -> bool:
        return not self.problems and all(verdict.passed for verdict in self.verdicts)


def timeable(candidates: Sequence[Candidate], script: Path | None) -> list[Candidate]:
    if script and not script.is_file():
        raise BadInput(f"the script {script} is not there", "check that path")
    found = [one for one in choosing.each_file_once(candidates) if script or one.recipe.test.bench_command]
    if not found:
        names = ", ".join(dict.fromkeys(one.recipe.name for one in candidates))
        raise BadInput(f"the recipe of {names} has no test.bench-command", "add one, or use --script FILE")
    return found


def time_here(dist: Path, candidates: Sequence[Candidate], script: Path | None, rounds: int) -> Outcome:
    log = cache.new_log("bench")
    hosts = [] if script else choosing.local_hosts(dist, candidates)
    with report.step(f"time {len(candidates)} artifacts in {rounds} rounds"):
        outcome = local.run(
            "bench", candidates, log, hosts=hosts, script=script, options=[f"--rounds={rounds}"]
        )
    if any(timing.error for timing in outcome.timings):
        report.info(f"full log: {log}")
    return outcome


def conclude(dist: Path, outcome: Outcome, baseline: Path | None) -> Conclusion:
    if not outcome.timings:
        raise BadInput("those results hold no timing", "run the bundle with `python run.py bench`")
    whole = [timing for timing in outcome.timings if not timing.error]
    measured = samples.gather(whole)
    earlier = samples.read_baseline(baseline, whole) if baseline else []
    if baseline and measured and not set(map(judge.kind, earlier)) & set(map(judge.kind, measured)):
        raise BadInput(
            f"{baseline} has none of these cases on this hardware", "make a baseline here with --save FILE"
        )
    comparisons = judge.compare(measured, earlier)
    verdicts = judge.verdicts(comparisons, outcome.script, outcome.time)
    tree.add_speed(dist, verdicts)
    timed = {series.owner.sha256 for series in measured}
    problems = [
        f"{timing.artifact} was not timed: {timing.error or 'its benchmark gave no time'}"
        for timing in outcome.timings
        if timing.sha256 not in timed
    ]
    problems += [
        f"{one.series.owner.artifact}: {one}, but noise could explain that; run again on a quiet machine"
        for one in comparisons
        if one.too_noisy
    ]
    return Conclusion(
        comparisons, verdicts, problems + ([] if outcome.finished else ["the run was cut short"])
    )
