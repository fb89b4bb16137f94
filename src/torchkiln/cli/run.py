"""`torchkiln run`"""

import argparse

from torchkiln import process, settings
from torchkiln.cli import compiling
from torchkiln.errors import BadInput
from torchkiln.store import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "torchkiln run [OPTIONS] -- COMMAND..."
    compiling.add_local_arguments(parser)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py"
    )


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise BadInput("there is no command to run", "write it like: torchkiln run -- python train.py")
    variables = settings.as_started(compiling.toolchain_variables(args))
    if args.offline:
        variables["TORCHKILN_OFFLINE"] = "1"
    process.become(command, variables, keep_open=cache.held_locks())
