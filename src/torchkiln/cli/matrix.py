"""`torchkiln matrix`: list the cells of recipes."""

import argparse

from torchkiln import report
from torchkiln.cli import selectors
from torchkiln.model import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selectors.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    cells = [cell for _, cell in selectors.chosen(args, default_format=None)]
    if args.json:
        report.result_json({"cells": [{"id": cell.id, **to_json(cell)} for cell in cells]})
    else:
        report.table(
            ("recipe", "torch", "variant", "python", "format", "id"),
            [(cell.recipe, cell.torch, cell.variant, cell.python, cell.format, cell.id) for cell in cells],
        )
    return 0
