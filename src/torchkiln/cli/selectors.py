"""The arguments that choose recipes and cells, shared by the commands."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from packaging.utils import canonicalize_name

from torchkiln.errors import BadInput
from torchkiln.model import spelling
from torchkiln.model.cell import Cell
from torchkiln.model.torch import FormatName
from torchkiln.recipes import cells, load
from torchkiln.recipes.schema import Recipe

_T = TypeVar("_T")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipes",
        nargs="*",
        metavar="RECIPE",
        help="a recipe's name, a recipe.toml, a project's folder or an sdist (default: this folder's)",
    )
    group = parser.add_argument_group("selectors (each may repeat)")
    for flag, metavar, meaning in (
        ("--variant", "V", "cpu, cu116, cu130, ..."),
        ("--torch", "VERSION", '2.11, 2.11.0, latest, nightly, or a range such as ">=2.9"'),
        ("--python", "3.N", "a Python version, such as 3.12 or 3.14t"),
        ("--platform", "P", "linux-64 or linux-aarch64 (default: the matrix's, or else this machine's)"),
        ("--format", "wheel|conda", "the kind of artifact"),
        ("--cell", "ID", "one cell, as `torchkiln matrix` names it"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=meaning)
    parser.add_argument(
        "--dist", type=Path, default=Path("dist"), metavar="DIR", help="the output tree (default: dist)"
    )


def selection(args: argparse.Namespace) -> cells.Selection:
    return cells.Selection(
        torch=_spelled(args.torch, spelling.torch),
        variants=_spelled(args.variant, spelling.variant),
        python=_spelled(args.python, spelling.python),
        formats=_spelled(args.format, spelling.format),
        platforms=_spelled(args.platform, spelling.platform),
        cells=tuple(dict.fromkeys(cells.parse_id(text) for text in _spelled(args.cell, str.strip))),
    )


def recipes(args: argparse.Namespace) -> list[Recipe]:
    """A cell's id names its recipe, so `--cell` alone reaches every recipe under ./recipes."""
    named = dict.fromkeys(canonicalize_name(cell.recipe) for cell in selection(args).cells)
    if not args.recipes and named and named.keys() <= load.repository().keys():
        return load.find_recipes(list(named))
    return load.find_recipes(args.recipes)


def chosen(
    args: argparse.Namespace, default_format: FormatName | None = FormatName.WHEEL
) -> list[tuple[Recipe, Cell]]:
    """The selected cells. A `default_format` of None means every format that the matrix has."""
    wanted = selection(args)
    if default_format and not wanted.formats and not wanted.cells:
        wanted = replace(wanted, formats=(default_format,))
    return cells.select(recipes(args), wanted)


def in_environment(args: argparse.Namespace) -> list[tuple[Recipe, Cell]]:
    """The wheels for the torch and the Python of `--interpreter`."""
    from torchkiln.host import interpreter
    from torchkiln.upstream import facts

    wanted, target = selection(args), interpreter.examine(args.interpreter)
    builds = [facts.build_in(target, variant) for variant in wanted.variants or (None,)]
    chosen = [
        (recipe, cells.with_abi(recipe, Cell(recipe.name, build, target.python)))
        for recipe in recipes(args)
        for build in builds
    ]
    if not all(wanted.admits(cell) for _, cell in chosen):
        raise BadInput(
            f"--interpreter gives a wheel for torch {builds[0].version} and Python {target.python}, "
            "which the other selectors rule out",
            "leave out --torch, --python, --platform, --format and --cell",
        )
    return chosen


def _spelled(values: Sequence[str], spell: Callable[[str], _T]) -> tuple[_T, ...]:
    # A comma before an operator continues a range.
    words = [word for value in values for word in re.split(r",(?! *[<>!~])", value) if word.strip()]
    if values and not words:
        raise BadInput("a selector has an empty value", "give it one, or leave the selector out")
    return tuple(dict.fromkeys(map(spell, words)))
