"""`torchkiln recipes`"""

import argparse
import json

from torchkiln import report
from torchkiln.recipes import keys, load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of a recipe instead")


def run(args: argparse.Namespace) -> int:
    if args.schema:
        report.result(json.dumps(keys.json_schema(), indent=2))
        return 0
    columns = ("name", "version", "summary")
    recipes = load.find_recipes(list(map(str, load.shipped().values())))
    rows = [(recipe.name, recipe.source.version or "", recipe.summary) for recipe in recipes]
    if args.json:
        report.result_json({"recipes": [dict(zip(columns, row, strict=True)) for row in rows]})
    else:
        report.table(columns, rows)
    return 0
