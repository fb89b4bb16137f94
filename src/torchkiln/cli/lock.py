"""`torchkiln lock`"""

import argparse
from pathlib import Path

from torchkiln import report
from torchkiln.toolchain import lockfile, relock


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        default=lockfile.PATH,
        metavar="FILE",
        help="default: the lock that torchkiln uses",
    )


def run(args: argparse.Namespace) -> int:
    solved = relock.refresh(args.output)
    report.result(
        f"locked {sum(map(len, solved.values()))} packages of {len(solved)} toolchains in {args.output}"
    )
    return 0
