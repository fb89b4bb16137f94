"""Take cells through `stages`, side by side. One cell's failure does not stop the others."""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from torchkiln import formats, process, report
from torchkiln.builders import pep517, select, shims
from torchkiln.errors import BadInput, KilnError, Unavailable
from torchkiln.model import platforms
from torchkiln.model.cell import Cell
from torchkiln.model.records import Substitution
from torchkiln.os_errors import from_os_error
from torchkiln.pipeline import jobs, shared_wheels, stages
from torchkiln.pipeline.delivery import Delivery
from torchkiln.pipeline.prerequisites import Prerequisites
from torchkiln.pipeline.result import CellResult
from torchkiln.recipes.cells import check_file_names
from torchkiln.recipes.schema import Recipe, StagedSource
from torchkiln.sources import stage
from torchkiln.store import cache
from torchkiln.toolchain import cache_path, resolve, torch


def build(cells: Sequence[tuple[Recipe, Cell]], options: jobs.Options) -> list[CellResult]:
    platforms.host()
    cache_path.require_usable()
    cells = [(recipe, resolve.resolved(cell, options.cuda_home)) for recipe, cell in cells]
    check_file_names(cells)
    _check_archs(cells, options)
    with ExitStack() as stack:
        run = _Run(options, stack, [recipe for recipe, _ in cells])
        leader_of = shared_wheels.leaders(cells, run.delivery.known)
        results = {one: run.add(recipe, one) for recipe, cell in cells for one in (leader_of[cell], cell)}
        run.prerequisites.leaders.update({(one.recipe, one.torch): one for one in leader_of.values()})
        # One more than there are cores, so that a download overlaps the compiles.
        with ThreadPoolExecutor(shims.max_jobs() + 1) as pool:
            try:
                leading = {
                    cell: pool.submit(run.finish, results[cell])
                    for cell in results
                    if cell in leader_of.values()
                }
                following = [
                    pool.submit(run.follow, results[cell], leading[leader])
                    for cell, leader in leader_of.items()
                    if cell not in leading
                ]
                for first in leading.values():
                    first.result()
                for follower in following:
                    follower.result()
            except KeyboardInterrupt:
                process.stop_all()
                pool.shutdown(cancel_futures=True)
                raise
    return list(run.results.values())


class _Run:
    def __init__(self, options: jobs.Options, stack: ExitStack, recipes: Iterable[Recipe]) -> None:
        self._options = options
        self._stack = stack
        self._names: dict[str, Cell] = {}
        self._lock = threading.RLock()
        self._sources: dict[str, StagedSource] = {}
        self._turns: dict[Cell, threading.Lock] = {}
        self.results: dict[Cell, CellResult] = {}  # those that were asked for come first
        self.prerequisites = Prerequisites(recipes, self._build_needed)
        self.delivery = Delivery(options.dist, test=options.test)

    def add(self, recipe: Recipe, cell: Cell) -> CellResult:
        with self._lock:
            if recipe.name not in self._sources:
                self._sources[recipe.name] = self._stack.enter_context(
                    stage.staged(recipe, as_is=self._options.as_is)
                )
            if cell not in self.results:
                result = CellResult(jobs.job_for(recipe, cell, self._sources[recipe.name], self._options))
                self._plan(result)
                self.results[cell], self._turns[cell] = result, threading.Lock()
            return self.results[cell]

    def _plan(self, result: CellResult) -> None:
        try:
            planned = select.plan(result.job, self._options.builder)
            self._allow(planned.substitutions)
            result.planned = planned
        except Unavailable as error:
            result.error = error

    def follow(self, result: CellResult, leader: Future[CellResult]) -> None:
        first = leader.result()
        if first.artifact and formats.serves(first.artifact, result.job.cell):
            result.served_by, result.error = first.job.cell, None
        else:
            self.finish(result)

    def finish(self, result: CellResult) -> CellResult:
        """Once, however many cells need it."""
        with self._turns[result.job.cell]:
            if not result.error and not result.seconds:
                self._finish(result)
        return result

    def _finish(self, result: CellResult) -> None:
        cell, started = result.job.cell, time.monotonic()
        with report.subject(
            f"{cell.recipe} {cell.label.local} py{cell.python}{cell.platform.suffix}"
        ) as result.timings:
            try:
                self._stages(result)
            except (KilnError, OSError) as error:
                result.error = error if isinstance(error, KilnError) else from_os_error(error)
                report.info(f"failed: {result.error.message.splitlines()[0].rstrip(':')}")
        result.seconds = time.monotonic() - started

    def _stages(self, result: CellResult) -> None:
        job, planned = result.job, result.planned
        assert planned
        for substitution in planned.substitutions:
            report.info(f"substitution: {substitution}")
        options, recipe, needed = self._options, job.recipe, self.prerequisites.wheels
        job = replace(job, needs=needed(job, pep517.stated_requirements(job), torch.scripts_cell(job.cell)))
        if job.part:
            result.compiles = stages.compile_part(job, options.builder)
            return
        # Before the compile, which their failure would waste.
        needed(job, [*recipe.build.install_requires, *recipe.test.requires])
        with cache.workspace() as folder:
            result.built = built = stages.build(job, options.builder, folder)
            assert built.artifact.record
            self._allow(built.artifact.record.substitutions)
            self._claim(built.artifact.file, job.cell)
            result.is_new = all(one.sha256 != built.artifact.sha256 for one in self.delivery.known)
            result.needs = needed(job, built.artifact.requires)
            for_tests = [*built.artifact.requires, *recipe.test.requires]
            beside = [one for cell in self.delivery.test_cells(job) for one in needed(job, for_tests, cell)]
            result.artifact = self.delivery.deliver(job, built.artifact, tuple(beside))

    def _build_needed(self, recipe: Recipe, cell: Cell) -> CellResult:
        with self._lock:
            is_new = cell not in self.results
            result = self.add(recipe, cell)
            if is_new:
                report.info(f"it requires {recipe.name}, which is built for the same cell")
                result.job = replace(result.job, part=None)
        return self.finish(result)

    def _allow(self, substitutions: Sequence[Substitution]) -> None:
        if substitutions and not self._options.substitutions:
            raise Unavailable(
                f"this cell needs a substitution ({substitutions[0].component}: {substitutions[0].used} "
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
