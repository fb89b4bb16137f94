"""Take a plan's cells through their stages, side by side. One cell's failure does not stop the others."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from torchkiln import process, report
from torchkiln.build import stages
from torchkiln.build.delivery import Delivery
from torchkiln.build.job import Options, archs_from_environment, cell_archs
from torchkiln.build.plan import Plan, PlannedCell
from torchkiln.build.sources import stage
from torchkiln.errors import KilnError
from torchkiln.model import platforms
from torchkiln.model.cell import Cell
from torchkiln.recipes.cells import check_file_names
from torchkiln.recipes.schema import Recipe, StagedSource
from torchkiln.store import cache, failures, pruning
from torchkiln.toolchain.activation import max_jobs
from torchkiln.toolchain.cuda import resolve


def build(
    cells: Sequence[tuple[Recipe, Cell]], options: Options, staged: Mapping[str, StagedSource] | None = None
) -> list[PlannedCell]:
    """Build the cells and what they need. `staged` has the sources that are at hand, by recipe."""
    platforms.host()
    cache.require_usable_path()
    cells = [
        (recipe, replace(cell, torch=resolve.resolved(cell.torch, options.cuda_home)))
        for recipe, cell in cells
    ]
    check_file_names(cells)
    _check_archs(cells, options)
    delivery = _delivery(cells, options)
    with stage.each_once(staged, as_is=options.as_is) as source_of, cache.workspace() as folder:
        plan = Plan(cells, options, delivery.known, source_of)
        while plan.ready():
            delivery.expect(cell for cell, planned in plan.cells.items() if not planned.job.options.part)
            for planned in _run_side_by_side(plan, delivery, folder):
                plan.add_needs_of_wheel(planned, delivery.test_cells(planned.job))
    return list(plan.cells.values())


def build_on_a_small_disk(
    cells: Sequence[tuple[Recipe, Cell]], options: Options, max_size: int
) -> list[PlannedCell]:
    """Build for one torch and Python at a time, and prune the cache to `max_size` bytes in between."""
    _delivery(cells, options)
    batches = pruning.in_batches(cells, lambda pair: (pair[1].torch, pair[1].python), max_size)
    return [planned for batch in batches for planned in build(batch, options)]


def _delivery(cells: Sequence[tuple[Recipe, Cell]], options: Options) -> Delivery:
    """Open the output tree. From here on, what it holds of these cells is no longer their newest build."""
    delivery = Delivery(options.dist, test=options.test)
    delivery.expect(() if options.part else (cell for _, cell in cells))
    return delivery


def _run_side_by_side(plan: Plan, delivery: Delivery, folder: Path) -> list[PlannedCell]:
    """Run cells as they become ready. Return those whose wheel waits for a requirement that has a recipe."""
    started: dict[PlannedCell, Future[None]] = {}
    # One more than there are cores, so that a download overlaps the compiles.
    with ThreadPoolExecutor(max_jobs() + 1) as pool:
        try:
            while True:
                running = [future for future in started.values() if not future.done()]
                for planned in (one for one in plan.ready() if one not in started):
                    started[planned] = pool.submit(_advance, plan, planned, delivery, folder)
                    running.append(started[planned])
                if not running:
                    break
                wait(running, return_when=FIRST_COMPLETED)
        except KeyboardInterrupt:
            process.stop_all()
            pool.shutdown(cancel_futures=True)
            raise
    for future in started.values():
        future.result()
    return [planned for planned in started if not planned.is_finished]


def _advance(plan: Plan, planned: PlannedCell, delivery: Delivery, folder: Path) -> None:
    cell, start = planned.job.cell, time.monotonic()
    with report.subject(f"{cell.recipe} {cell.label.local} py{cell.python}{cell.platform.suffix}") as timings:
        try:
            planned.is_finished = stages.advance(plan, planned, delivery, folder / cell.id)
        except (KilnError, OSError) as error:
            failure = error if isinstance(error, KilnError) else failures.from_os_error(error)
            report.info(f"failed: {failure.message.splitlines()[0].rstrip(':')}")
            planned.fail(failure)
    planned.timings += timings
    planned.seconds += time.monotonic() - start


def _check_archs(cells: Sequence[tuple[Recipe, Cell]], options: Options) -> None:
    """Refuse an arch before any source is fetched."""
    announced = {archs_from_environment(recipe, options) for recipe, cell in cells if cell.cuda}
    for text in filter(None, announced):
        report.info(f"archs come from TORCH_CUDA_ARCH_LIST={text}")
    for recipe, cell in cells:
        cell_archs(recipe, cell, options)
