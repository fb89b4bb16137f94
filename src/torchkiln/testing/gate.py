"""The test gate: run or take in results, keep them beside their artifacts, and show them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln import report
from torchkiln.errors import BadInput, KilnError
from torchkiln.index import ledger, tree
from torchkiln.model.results import TestResult
from torchkiln.recipes.schema import SourceOf
from torchkiln.store import cache
from torchkiln.testing import local, run_report, selection, suite
from torchkiln.testing.job import TestJob


def note_current_tests(dist: Path, jobs: Sequence[TestJob], source_of: SourceOf) -> list[TestJob]:
    """Tell the tree what the tests are today, and return the jobs with the passes that then count."""
    for recipe in {job.recipe.name: job.recipe for job in jobs}.values():
        current = suite.fingerprints(
            recipe, suite.files(recipe, source_of(recipe) if recipe.test.files else None)
        )
        tree.set_tests(dist, [job.artifact for job in jobs if job.recipe.name == recipe.name], current)
    for job in jobs:
        ledger.remember_recipe(job.artifact.sha256, job.recipe.location)
    noted = {one.path: one for one in ledger.recall(tree.artifacts(dist))}
    return [replace(job, artifact=noted.get(job.artifact.path, job.artifact)) for job in jobs]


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
                run = local.run(
                    "test", [job], log, source_of, launchers=selection.local_launchers(dist, [job])
                )
        except KilnError as error:
            report.error(error)
            errors.append(error)
            continue
        if any(result.outcome == "failed" for result in run.results):
            report.info(f"full log: {log}")
        for problem in run_report.keep(dist, run, run.results):
            report.warn(problem)
        results += run.results
    return results, errors


def take_in(dist: Path, files: Sequence[Path]) -> tuple[list[TestResult], bool]:
    """Return the results, and whether they are whole and current. A bad file refuses all but the failures."""
    runs, errors = [], []
    for file in files:
        try:
            runs.append(run_report.take_back(file, dist))
            if not runs[-1].results:
                raise BadInput(f"{file} holds no test result", "run the bundle with `python run.py test`")
        except (BadInput, OSError) as error:
            errors.append(error)
    if errors:
        raise errors[0]
    problems = [problem for run in runs for problem in run_report.keep(dist, run, run.results)]
    for problem in dict.fromkeys(problems):
        report.warn(problem)
    results = [result for run in runs for result in run.results]
    return results, not problems and all(run.finished for run in runs)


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
