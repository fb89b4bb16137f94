"""`torchkiln build`"""

import argparse
import re
from pathlib import Path

from torchkiln.builders import select
from torchkiln.cli import quantities, selectors, summary
from torchkiln.errors import BadInput
from torchkiln.model import archs
from torchkiln.pipeline import jobs, run as pipeline, small_disk
from torchkiln.recipes.schema import UPSTREAM_ARCHS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selectors.add_arguments(parser)
    add_compiler_arguments(parser)
    parser.add_argument(
        "--interpreter",
        metavar="EXE",
        help="build for this environment's own torch and Python, whatever they are",
    )
    parser.add_argument("--builder", choices=select.NAMES, default="auto", type=str.lower, help="for wheels")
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


def add_compiler_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cuda-arch",
        action="append",
        default=[],
        metavar="LIST",
        help='such as "8.0;9.0+PTX", or "upstream" to accept what the project hard-codes',
    )
    parser.add_argument("--env", action="append", default=[], metavar="K=V", help="a variable for the build")
    parser.add_argument("--cuda-home", type=Path, metavar="DIR", help="use this CUDA toolkit's nvcc")
    parser.add_argument("--no-fast-compile", action="store_true", help="compile exactly as the project asks")


def run(args: argparse.Namespace) -> int:
    options = jobs.Options(
        dist=args.dist,
        builder=args.builder,
        cuda_archs=cuda_archs(args),
        env=variables(args),
        cuda_home=args.cuda_home,
        substitutions=not args.no_substitutions,
        test=not args.no_test,
        timings=args.timings,
        rebuild=args.rebuild,
        fast_compile=not args.no_fast_compile,
        part=None if args.part is None else _part(args.part),
    )
    cells = selectors.chosen(args) if args.interpreter is None else selectors.in_environment(args)
    if args.prune_to is None:
        outcomes = pipeline.build(cells, options)
    else:
        outcomes = small_disk.build(cells, options, quantities.size("--prune-to", args.prune_to))
    summary.show(outcomes, options)
    return min((outcome.error.exit_code for outcome in outcomes if outcome.error), default=0)


def _part(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,3})\s*/\s*([0-9]{1,3})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise BadInput(
            f"--part {text!r} is not a share of the files", "write 1/3, 2/3 or 3/3 for three parts"
        )
    return int(found[1]), int(found[2])


def cuda_archs(args: argparse.Namespace) -> tuple[str, ...]:
    text = ";".join(args.cuda_arch)
    if (text.strip().lower(),) == UPSTREAM_ARCHS:
        return UPSTREAM_ARCHS
    return archs.parse(text) if args.cuda_arch else ()


def variables(args: argparse.Namespace) -> dict[str, str]:
    found = {}
    for number, setting in enumerate(args.env, 1):
        name, equals, value = setting.partition("=")
        if not equals or not re.fullmatch(r"[A-Za-z_]\w*", name.strip()):
            # The text may be a secret that lost its name, so it is not shown.
            raise BadInput(f"--env number {number} is not of the form NAME=VALUE", "write --env FORCE_CUDA=1")
        found[name.strip()] = value
    return found
