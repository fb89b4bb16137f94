"""`torchkiln rebuild`."""

import argparse
from pathlib import Path

from torchkiln.cli import install
from torchkiln.host import interpreter
from torchkiln.install import installers, rebuild, uv_project
from torchkiln.install.installation import Outcome, Say
from torchkiln.install.plan import Wish

respell = install.respell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="rebuild these, even if they fit (default: all that do not)"
    )
    parser.add_argument(
        "-C",
        "--config-settings",
        action="append",
        default=[],
        metavar="K=V",
        help="a setting for the back end",
    )
    install.add_shared_arguments(parser)


def run(args: argparse.Namespace) -> int:
    wish, here = Wish(install.choices(args), dry_run=args.dry_run), Path.cwd()
    is_uvs = uv_project.environment_of(here).exists() and uv_project.is_meant(here, args.interpreter)
    python = interpreter.chosen(str(uv_project.environment_of(here)) if is_uvs else args.interpreter)

    def work(say: Say) -> Outcome:
        with installers.opened(python, args.installer) as installer:
            return rebuild.rebuild(wish, args.names, installer, say)

    return install.carry_out(args, work)
