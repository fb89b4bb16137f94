"""The options that the commands which compile share."""

import argparse
import re
from pathlib import Path
from typing import Any

from torchkiln import report, settings
from torchkiln.errors import BadInput
from torchkiln.model import archs, spelling
from torchkiln.model.variant import Variant
from torchkiln.recipes.schema import UPSTREAM_ARCHS
from torchkiln.toolchain import shell


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument("--no-port", action="store_true", help="compile old code as it stands")
    parser.add_argument("--offline", action="store_true", help="contact nothing, and use what the cache has")


def add_local_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of a command that serves one environment."""
    parser.add_argument(
        "--interpreter", metavar="EXE", help="the environment's python (default: the active one)"
    )
    parser.add_argument("--variant", metavar="V", help="take this variant, though torch has another")
    parser.add_argument(
        "--toolchain",
        choices=settings.ORIGINS,
        type=str.lower,
        help="whose compilers; auto takes the host's when fetched ones are neither cached nor within reach",
    )
    add_arguments(parser)


def options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `ToolchainOptions`."""
    return {
        "cuda_archs": _cuda_archs(args),
        "env": _variables(args),
        "cuda_home": args.cuda_home,
        "fast_compile": not args.no_fast_compile,
        "port": not args.no_port,
        "origin": getattr(args, "toolchain", None),
    }


def as_arguments(args: argparse.Namespace) -> list[str]:
    """Spell the toolchain's options again, for the hook to pass on."""
    given = {
        "--variant": args.variant,
        "--cuda-arch": ";".join(args.cuda_arch),
        "--toolchain": args.toolchain,
    }
    given["--cuda-home"] = args.cuda_home and Path(args.cuda_home).resolve()
    options = [f"{flag}={value}" for flag, value in given.items() if value]
    switches = {
        "--no-fast-compile": args.no_fast_compile,
        "--no-port": args.no_port,
        "--offline": args.offline,
    }
    return options + [flag for flag, is_on in switches.items() if is_on]


def variant(args: argparse.Namespace) -> Variant | None:
    return None if args.variant is None else spelling.variant(args.variant)


def toolchain_variables(args: argparse.Namespace) -> dict[str, str]:
    """Return the whole environment of a command under `run`."""
    chosen = options(args)
    given = chosen.pop("env")
    chosen["env"] = archs.only_list(given)
    is_relative = args.interpreter or args.cuda_home
    question = [args.interpreter, args.variant, chosen, Path.cwd() if is_relative else None]
    if not (activated := shell.recall(question)):
        from torchkiln.host import interpreter
        from torchkiln.toolchain import local, selection

        python = interpreter.chosen(args.interpreter)
        activated = local.for_commands(python, variant(args), selection.ToolchainOptions(**chosen))
        shell.remember(question, activated)
    for note in activated.notes:
        report.info(f"torchkiln: {note}")
    return activated.variables(given)


def _cuda_archs(args: argparse.Namespace) -> tuple[str, ...]:
    text = ";".join(args.cuda_arch)
    if (text.strip().lower(),) == UPSTREAM_ARCHS:
        return UPSTREAM_ARCHS
    return archs.parse(text) if args.cuda_arch else ()


def _variables(args: argparse.Namespace) -> dict[str, str]:
    found = {}
    for number, setting in enumerate(args.env, 1):
        name, equals, value = setting.partition("=")
        if not equals or not re.fullmatch(r"[A-Za-z_]\w*", name.strip()):
            # The text may be a secret that lost its name, so it is not shown.
            raise BadInput(f"--env number {number} is not of the form NAME=VALUE", "write --env FORCE_CUDA=1")
        found[name.strip()] = value
    return found
