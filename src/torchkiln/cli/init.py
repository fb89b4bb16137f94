"""`torchkiln init`: start a new extension."""

import argparse
import shlex
from pathlib import Path

from torchkiln import report, scaffold
from torchkiln.model import spelling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=Path, metavar="NAME", help="the new folder, and the package's name")
    parser.add_argument(
        "--torch", metavar="X.Y[.Z]", help="the release that its matrix lists (default: the newest)"
    )
    parser.add_argument(
        "--stable-abi",
        action="store_true",
        help="use torch's stable ABI, so one wheel serves every later torch",
    )


def run(args: argparse.Namespace) -> int:
    build = scaffold.create(
        args.name, None if args.torch is None else spelling.torch(args.torch), stable_abi=args.stable_abi
    )
    torch = f"{build.release} and later" if args.stable_abi else build.version
    report.result(f"Wrote {args.name}, for torch {torch} with cpu and {build.variant}. Next:")
    report.result(f"  cd {shlex.quote(str(args.name))}")
    report.result("  torchkiln build --variant cpu")
    if scaffold.github_origin()[0] == scaffold.UNKNOWN_REPOSITORY:
        report.result(
            "Before the first tag, replace OWNER and COMMIT in .github/workflows/wheels.yml "
            "with the owner and a commit of torchkiln's repository."
        )
    return 0
