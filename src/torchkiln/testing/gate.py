"""The test gate: run or take in results, keep them beside their artifacts, and show them."""

from collections.abc import Sequence
from pathlib import Path

from torchkiln import report
from torchkiln.errors import BadInput, KilnError
from torchkiln.index import tree
from torchkiln.model import evidence
from torchkiln.model.results import TestResult
from torchkiln.recipes.schema import SourceOf
from torchkiln.store import cache
from torchkiln.testing import local, run_report, selection, suite
from torchkiln.testing.job import TestJob


def note_current_tests(dist: Path, jobs: Sequence[TestJob], source_of: SourceOf) -> None:
    """Tell the tree what the tests are today, which invalidates passes under earlier ones."""
    for recipe in {job.recipe.name: job.recipe for job in jobs}.values():
        current = suite.fingerprints(
            recipe, suite.files(recipe, source_of(recipe) if recipe.test.files else None)
        )
        tree.set_tests(dist, [job.artifact for job in jobs if job.recipe.name == recipe.name], current)


def test_here(
    dist: Path, jobs: Sequence[TestJob], source_of: SourceOf
) -> tuple[list[TestResult], list[KilnError]]:
    """An artifact that cannot be tested stops no other. Returns the results, and those errors."""
    results: list[TestResult] = []
    errors = []
    for job in jobs:
        log = cache.new_log(f"test-{job.cell.id}")
        try:
            with report.subject(job.cell.id), report.step("install and test"):
                found = local.run(
                    "test", [job], log, source_of, launchers=selection.local_launchers(dist, [job])
                ).results
        except KilnError as error:
            report.error(error)
            errors.append(error)
            continue
        if any(result.outcome == "failed" for result in found):
            report.info(f"full log: {log}")
        tree.add_results(dist, found)
        results += found
    return results, errors


def take_in(dist: Path, files: Sequence[Path]) -> tuple[list[TestResult], bool]:
    """Returns the results, and whether they are whole and current. One bad file refuses them all."""
    runs = [run_report.take_back(file, dist) for file in files]
    for file, run in zip(files, runs, strict=True):
        if not run.results:
            raise BadInput(f"{file} holds no test result", "run the bundle with `python run.py test`")
    results = [result for run in runs for result in run.results]
    tree.add_results(dist, results)
    current = {one.sha256: one.current_tests.values() for one in tree.artifacts(dist)}
    outdated = dict.fromkeys(
        one.artifact for one in results if evidence.is_outdated(one, current[one.sha256])
    )
    for name in outdated:
        report.warn(f"the tests of {name} were edited after its bundle was made, so its passes do not count")
    return results, not outdated and all(run.finished for run in runs)


def show(results: Sequence[TestResult]) -> None:
    rows = [
        (
            result.artifact,
            result.level,
            "NOT RUN" if result.outcome == "skipped" else result.outcome.replace("failed", "FAILED"),
            f"{result.passed}/{result.failed}/{result.skipped}",
            result.platform + " (emulated)" * result.emulated or "-",
            *(fact or "-" for fact in (result.torch, result.gpu, result.driver, result.image)),
        )
        for result in results
    ]
    report.table(
        ("artifact", "level", "outcome", "pass/fail/skip", "platform", "torch", "GPU", "driver", "image"),
        rows,
    )
    for result in results:
        if result.detail:
            report.result(f"\n{result.artifact}, {result.level}:")
            report.result("\n".join(f"  {line}" for line in result.detail.splitlines()))
