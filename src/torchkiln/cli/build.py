"""`torchkiln build`"""

import argparse
import re

from torchkiln.build import run as pipeline
from torchkiln.build.job import Options
from torchkiln.build.plan import BUILDERS
from torchkiln.cli import compiling, quantities, selectors, summary
from torchkiln.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selectors.add_arguments(parser)
    compiling.add_arguments(parser)
    parser.add_argument(
        "--interpreter",
        metavar="EXE",
        help="build for this environment's own torch and Python, whatever they are",
    )
    parser.add_argument("--builder", choices=BUILDERS, default="auto", type=str.lower, help="for wheels")
    parser.add_argument(
        "--no-substitutions", action="store_true", help="fail rather than substitute a torch or nvcc"
    )
    parser.add_argument("--rebuild", action="store_true", help="compile again, past the compiler cache")
    parser.add_argument("--no-test", action="store_true", help="skip the smoke test")
    parser.add_argument(
        "--prune-to",
        metavar="SIZE",
        help="build for one torch at a time, and prune the cache to SIZE in between",
    )
    parser.add_argument(
        "--part",
        metavar="I/N",
        help="compile that share of each cell's files into the compiler cache, and stop",
    )
    parser.add_argument("--timings", action="store_true", help="show where the time went")


def run(args: argparse.Namespace) -> int:
    options = Options(
        **compiling.options(args),
        dist=args.dist,
        builder=args.builder,
        substitutions=not args.no_substitutions,
        test=not args.no_test,
        timings=args.timings,
        rebuild=args.rebuild,
        part=None if args.part is None else _part(args.part),
    )
    cells = selectors.chosen(args) if args.interpreter is None else selectors.in_environment(args)
    if args.prune_to is None:
        outcomes = pipeline.build(cells, options)
    else:
        outcomes = pipeline.build_on_a_small_disk(
            cells, options, quantities.size("--prune-to", args.prune_to)
        )
    summary.show(outcomes, options)
    return min((outcome.error.exit_code for outcome in outcomes if outcome.error), default=0)


def _part(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,3})\s*/\s*([0-9]{1,3})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise BadInput(
            f"--part {text!r} is not a share of the files", "write 1/3, 2/3 or 3/3 for three parts"
        )
    return int(found[1]), int(found[2])
