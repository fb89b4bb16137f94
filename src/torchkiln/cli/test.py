"""`torchkiln test`: test the installed artifacts, here or through a bundle on a GPU host."""

import argparse
from pathlib import Path

from torchkiln import report
from torchkiln.build.sources import stage
from torchkiln.cli import quantities, selectors
from torchkiln.errors import KilnError, Unavailable
from torchkiln.host import gpu, interpreter
from torchkiln.model.codec import to_json
from torchkiln.model.evidence import ADD_GPU_COMMAND
from torchkiln.model.results import TestResult
from torchkiln.store import pruning
from torchkiln.testing import bundle, gate, selection
from torchkiln.testing.job import TestJob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selectors.add_arguments(parser)
    way = parser.add_mutually_exclusive_group()
    way.add_argument(
        "--bundle", type=Path, metavar="DIR", help="write a folder that runs offline on a GPU host"
    )
    way.add_argument(
        "--results", type=Path, action="append", metavar="FILE", help="take a bundle's results in"
    )
    way.add_argument(
        "--require-gpu", action="store_true", help="exit 3 when a CUDA artifact finds no GPU here"
    )
    parser.add_argument(
        "--interpreter", metavar="EXE", help="test the wheels that fit this environment, under its own torch"
    )
    parser.add_argument(
        "--prune-to",
        metavar="SIZE",
        help="test under one torch at a time, and prune the cache to SIZE in between",
    )
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")


def run(args: argparse.Namespace) -> int:
    if args.results:
        results, finished = gate.take_in(args.dist, args.results)
        return _conclude(args, results, 0 if finished and _all_passed(results) else 1)
    max_size = None if args.prune_to is None else quantities.size("--prune-to", args.prune_to)
    wanted = selectors.selection(args)
    own = None if args.interpreter is None else interpreter.examine(args.interpreter)
    jobs = selection.chosen(args.dist, selectors.recipes(args), wanted, own)
    with stage.each_once() as source_of:
        jobs = gate.note_current_tests(args.dist, jobs, source_of)
        if args.bundle:
            bundle.write(args.bundle, "test", args.dist, jobs, source_of).show(as_json=args.json)
            return 0
    lacks_gpu = any(job.cell.cuda for job in jobs) and not gpu.gpus()
    if lacks_gpu and args.require_gpu:
        raise Unavailable("this machine has no usable GPU", "see `torchkiln doctor`, or use --bundle DIR")
    results, errors = _test_here(
        args.dist, jobs if wanted.torch else selection.with_newest_torches(jobs), max_size
    )
    # Without a GPU, the levels that need one are recorded as not run, and `publish` holds the artifact back.
    due = [result for result in results if result.level == "import" or result.gpu or not lacks_gpu]
    status = _conclude(
        args, results, max([int(not _all_passed(due)), *(error.exit_code for error in errors)])
    )
    without_gpu_test = [job.recipe for job in jobs if job.cell.cuda and not job.recipe.test.has_gpu_test]
    for name in dict.fromkeys(recipe.name for recipe in without_gpu_test):
        report.warn(f"the recipe of {name} has no GPU test, which `publish` asks for: {ADD_GPU_COMMAND}")
    if len(due) < len(results) and len(without_gpu_test) < sum(bool(job.cell.cuda) for job in jobs):
        report.warn("no GPU here, so no kernel was tested; take `torchkiln test --bundle DIR` to a GPU host")
    return status


def _test_here(
    dist: Path, jobs: list[TestJob], max_size: int | None
) -> tuple[list[TestResult], list[KilnError]]:
    results: list[TestResult] = []
    errors: list[KilnError] = []
    batches = (
        [jobs]
        if max_size is None
        else pruning.in_batches(jobs, lambda job: (job.cell.torch, job.cell.python), max_size)
    )
    for batch in batches:
        # Staged for each batch, since pruning may take a source away.
        with stage.each_once() as source_of:
            found, failed = gate.test_here(dist, batch, source_of)
        results += found
        errors += failed
    return results, errors


def _all_passed(results: list[TestResult]) -> bool:
    return all(result.outcome == "passed" for result in results)


def _conclude(args: argparse.Namespace, results: list[TestResult], status: int) -> int:
    if args.json:
        report.result_json({"ok": status == 0, "results": to_json(results)})
    elif results:
        gate.show(results)
    return status
