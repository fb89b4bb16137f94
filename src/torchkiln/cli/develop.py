"""`torchkiln develop`"""

import argparse

from torchkiln import report
from torchkiln.build import develop
from torchkiln.build.job import Options
from torchkiln.cli import compiling
from torchkiln.errors import BadInput
from torchkiln.host import interpreter
from torchkiln.install import installers, origin
from torchkiln.recipes import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a recipe or a project's folder (default: this one)"
    )
    compiling.add_local_arguments(parser)
    parser.add_argument("--debug", action="store_true", help="compile with symbols and line information")


def run(args: argparse.Namespace) -> int:
    recipes = load.find_recipes([args.recipe] if args.recipe else [])
    if len(recipes) > 1:
        raise BadInput("there are several recipes here", f"name one of: {', '.join(r.name for r in recipes)}")
    target, options = (
        interpreter.chosen(args.interpreter),
        Options(**compiling.options(args), debug=args.debug),
    )
    with installers.opened(target, "uv") as installer:
        installer.check_can_install()
        done = develop.develop(
            recipes[0], target, compiling.variant(args), options, installer.folder / "built"
        )
        source = origin.Origin({"path": str(done.job.source.project)}, editable=True)
        installer.install_wheel(done.wheel, origin.files(source))
    compiled = sorted({one.source for one in done.compiles if not one.cached})
    archs = f", arch {' '.join(done.job.archs)}" if done.job.archs else ""
    report.result(f"{done.job.recipe.name} is built in place for {done.job.cell.label.local}{archs}")
    report.result(f"installed in:  {target.prefix}")
    report.result(f"gcc and nvcc compiled: {', '.join(compiled) or 'nothing'}")
    return 0
