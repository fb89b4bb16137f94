"""Take cells through every stage, side by side. One cell's failure does not stop the others."""

import platform
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

from torchkiln import process, report
from torchkiln.builders import select, shims
from torchkiln.builders.job import Job, Planned
from torchkiln.errors import BadInput, KilnError, Unavailable, from_os_error
from torchkiln.index import tree
from torchkiln.index.artifact import Artifact
from torchkiln.model import Cell, Substitution
from torchkiln.pipeline import jobs
from torchkiln.pipeline.made import Made, obtain
from torchkiln.recipes import stage
from torchkiln.recipes.schema import Recipe
from torchkiln.store import cache, hashing


@dataclass
class Outcome:
    job: Job
    planned: Planned | None = None
    made: Made | None = None
    artifact: Artifact | None = None
    error: KilnError | None = None
    reused: bool = False
    seconds: float = 0.0
    timings: list[report.Timing] = field(default_factory=list)


def build(cells: Sequence[tuple[Recipe, Cell]], options: jobs.Options) -> list[Outcome]:
    require_supported_host()
    _check_archs(cells, options)
    with ExitStack() as stack:
        recipes = {recipe.name: recipe for recipe, _ in cells}
        sources = {name: stack.enter_context(stage.staged(recipe)) for name, recipe in recipes.items()}
        outcomes = [
            Outcome(jobs.job_for(recipe, cell, sources[recipe.name], options)) for recipe, cell in cells
        ]
        run = _Run(options)
        for outcome in outcomes:
            run.plan(outcome)
        # One more than there are cores, so that a download overlaps the compiles.
        with ThreadPoolExecutor(shims.max_jobs() + 1) as pool:
            try:
                list(pool.map(run.finish, [outcome for outcome in outcomes if outcome.planned]))
            except KeyboardInterrupt:
                process.stop_all()
                pool.shutdown(cancel_futures=True)
                raise
    return outcomes


def require_supported_host() -> None:
    if sys.platform != "linux" or platform.machine() != "x86_64" or platform.libc_ver()[0] != "glibc":
        raise Unavailable(
            f"builds need Linux x86-64 with glibc, and this is {platform.system()} {platform.machine()}",
            "build on such a machine, in a container, or on GitHub Actions",
        )


class _Run:
    def __init__(self, options: jobs.Options) -> None:
        self._options = options
        self._names: dict[str, Cell] = {}
        self._lock = threading.Lock()
        self._tested = {
            artifact.sha256: artifact
            for artifact in tree.artifacts(options.dist)
            if any(result.outcome == "passed" for result in artifact.results)
        }

    def plan(self, outcome: Outcome) -> None:
        try:
            planned = select.plan(outcome.job, self._options.builder)
            self._allow(planned.substitutions)
            outcome.planned = planned
        except Unavailable as error:
            outcome.error = error

    def finish(self, outcome: Outcome) -> None:
        cell, started = outcome.job.cell, time.monotonic()
        with report.subject(f"{cell.recipe} {cell.label.local} py{cell.python}") as outcome.timings:
            try:
                self._stages(outcome)
            except (KilnError, OSError) as error:
                outcome.error = error if isinstance(error, KilnError) else from_os_error(error)
                report.info(f"failed: {outcome.error.message.splitlines()[0].rstrip(':')}")
        outcome.seconds = time.monotonic() - started

    def _stages(self, outcome: Outcome) -> None:
        job, planned = outcome.job, outcome.planned
        assert planned
        for substitution in planned.substitutions:
            report.info(f"substitution: {substitution}")
        file, outcome.made, outcome.reused = obtain(job, planned)
        self._allow(outcome.made.record.substitutions)
        self._claim(file.name, job.cell)
        results = []
        if self._options.test and hashing.file_sha256(file) not in self._tested:
            from torchkiln.verify.smoke import smoke_test

            results = smoke_test(file, job.recipe, job.source, job.cell, job.log)
        outcome.artifact = tree.add(self._options.dist, file, results=results, repodata=outcome.made.repodata)
        cache.release(file.parent)

    def _allow(self, substitutions: Sequence[Substitution]) -> None:
        if substitutions and not self._options.substitutions:
            raise Unavailable(
                f"this cell needs a stand-in ({substitutions[0].component}: {substitutions[0].used} "
                f"for {substitutions[0].wanted})",
                "drop --no-substitutions, or supply the exact one (TORCHKILN_TORCH_INDEX, --cuda-home)",
            )

    def _claim(self, file_name: str, cell: Cell) -> None:
        with self._lock:
            other = self._names.setdefault(file_name, cell)
        if other != cell:
            raise BadInput(
                f"{other.id} and {cell.id} would both be {file_name}",
                "select one of them, or set `python-abi = false`",
            )


def _check_archs(cells: Sequence[tuple[Recipe, Cell]], options: jobs.Options) -> None:
    """Before the source is fetched, and before any cell starts."""
    announced = {jobs.archs_from_environment(recipe, options) for recipe, cell in cells if cell.cuda}
    for text in filter(None, announced):
        report.info(f"archs come from TORCH_CUDA_ARCH_LIST={text}")
    for recipe, cell in cells:
        jobs.cell_archs(recipe, cell, options)
