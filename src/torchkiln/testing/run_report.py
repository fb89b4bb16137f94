"""The runner's results file. A stored format: a field that is added later needs a default."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torchkiln import report
from torchkiln.errors import BadInput
from torchkiln.index import ledger, tree
from torchkiln.model import evidence
from torchkiln.model.codec import read_json
from torchkiln.model.results import Result, TestResult


@dataclass(frozen=True)
class BenchmarkRun:
    """Every round of one artifact's benchmark."""

    artifact: str
    sha256: str
    recipe: str
    label: str
    cpu: str
    rounds: tuple[Any, ...]  # what the benchmark wrote each time, not yet checked
    gpu: str | None = None
    driver: str | None = None
    torch: str | None = None
    hosted: bool = False  # only its kernels ran, under another build
    error: str = ""


@dataclass(frozen=True)
class RunReport:
    SCHEMA: ClassVar[int] = 1

    time: str
    results: tuple[TestResult, ...]
    timings: tuple[BenchmarkRun, ...]
    finished: bool = True
    script: str = ""  # the name of a user's script that was timed
    run: str = ""  # random, so that two runs never look like one
    after: tuple[str, ...] = ()  # the ids or runs of the failures that are known to have come before it


def take_back(file: Path, dist: Path) -> RunReport:
    """Read a bundle's results. Their failures are kept, even if the file is then refused."""
    run = read_json(RunReport, file)
    known = {artifact.sha256 for artifact in tree.artifacts(dist)}
    if failures := list(filter(evidence.has_failed, run.results)):
        keep(dist, run, failures)
    entries: list[TestResult | BenchmarkRun] = [*run.results, *run.timings]
    if entries and not any(entry.sha256 in known for entry in entries):
        raise BadInput(
            f"{file} is about {entries[0].artifact} with sha256 {entries[0].sha256[:12]}, "
            f"and {dist} has no such bytes",
            "the file was rebuilt since, or lies in another --dist: make a new bundle, and run it",
        )
    for result in run.results:
        is_sound = result.passed > 0 and not result.failed and (result.level == "import" or result.gpu)
        if result.outcome == "passed" and not is_sound:
            raise BadInput(
                f"{file} calls the {result.level} tests of {result.artifact} a pass, "
                "yet shows a failure, no passed test or no GPU",
                "run the bundle again",
            )
    if not run.finished:
        report.warn(f"the run that wrote {file} was cut short")
    return run


def keep(dist: Path, run: RunReport, results: Sequence[Result]) -> list[str]:
    """Store results of that run. Return why any of them does not count."""
    ledger.remember_failures(results)
    known = {artifact.sha256 for artifact in tree.artifacts(dist)}
    own = [result for result in results if result.sha256 in known]
    artifacts = {one.sha256: one for one in ledger.record(dist, own, run.after)} if own else {}
    problems = []
    for result in results:
        artifact = artifacts.get(result.sha256)
        if artifact is None:
            problems.append(f"{dist} no longer has the bytes of {result.artifact} that ran; test it again")
        elif evidence.is_outdated(result, artifact.current_tests.values()):
            problems.append(
                f"the tests of {result.artifact} were edited after its bundle was made, "
                "so its passes do not count"
            )
        elif evidence.has_passed(result) and any(
            evidence.has_failed(one) and evidence.repeats(result, one) for one in artifact.standing
        ):
            problems.append(
                f"{result.artifact} passed, but that run is not known to be later than its failure; "
                "make a new bundle, and run it"
            )
    return list(dict.fromkeys(problems))
