"""`torchkiln matrix`: list the cells of recipes."""

import argparse
import json
from collections import Counter
from pathlib import Path

from torchkiln import report, settings
from torchkiln.build.sources import stage
from torchkiln.cli import selectors
from torchkiln.errors import BadInput
from torchkiln.model.cell import Cell
from torchkiln.model.codec import to_json
from torchkiln.model.platforms import LINUX_64
from torchkiln.publish import sharding
from torchkiln.recipes.schema import Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selectors.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    group = parser.add_argument_group("for a release workflow")
    group.add_argument(
        "--skip-published", metavar="INDEX", help="leave out what an index (a URL, or a DEST) already has"
    )
    group.add_argument("--shards", type=int, metavar="N", help="share the cells among at most N jobs")
    group.add_argument(
        "--parts", type=int, default=1, metavar="N", help="leave room for N jobs of `build --part` a shard"
    )
    group.add_argument(
        "--github-output", type=Path, metavar="FILE", help="append the shards as a GitHub step's outputs"
    )


def run(args: argparse.Namespace) -> int:
    chosen = selectors.chosen(args, default_format=None)
    if args.skip_published is not None:
        with stage.each_once() as source_of:
            chosen = sharding.unpublished(chosen, args.skip_published, source_of)
    cells = [cell for _, cell in chosen]
    limit = sharding.MAX_SHARDS if args.shards is None else args.shards
    if args.parts != 1:
        _check_parts(args.parts)
        limit = min(limit, sharding.MAX_SHARDS // args.parts)
    shards = sharding.shards(cells, limit, _sharing(chosen) if args.shards or args.github_output else ())
    listed = [{"index": index, "cells": [cell.id for cell in shard]} for index, shard in enumerate(shards)]
    if args.github_output:
        _append_outputs(args.github_output, listed, chosen, args.parts)
    if args.json:
        extra = {} if args.shards is None else {"shards": listed}
        report.result_json({"cells": [{"id": cell.id, **to_json(cell.spec)} for cell in cells], **extra})
    elif args.shards is None:
        report.table(
            ("recipe", "torch", "variant", "python", "format", "id"),
            [
                (cell.recipe, cell.torch.version, str(cell.variant), cell.python, cell.format, cell.id)
                for cell in cells
            ],
        )
    else:
        rows = [(str(index), cell.id) for index, shard in enumerate(shards) for cell in shard]
        report.table(("shard", "id"), rows)
    return 0


def _check_parts(parts: int) -> None:
    if not 1 <= parts <= sharding.MAX_SHARDS:
        raise BadInput(f"--parts {parts} is not a number of jobs", f"give 1 to {sharding.MAX_SHARDS}")
    if not settings.get("TORCHKILN_CCACHE_REMOTE"):
        raise BadInput(
            "jobs that compile parts need a remote cache, through which they share their objects",
            "set TORCHKILN_CCACHE_REMOTE, or the workflow's secret ccache-remote",
        )


def _sharing(chosen: list[tuple[Recipe, Cell]]) -> list[str]:
    counts = Counter((cell.recipe, cell.torch) for _, cell in chosen)
    recipes = {recipe.name: recipe for recipe, cell in chosen if counts[cell.recipe, cell.torch] > 1}
    with stage.each_once() as source_of:
        return [name for name, recipe in recipes.items() if sharding.may_share_wheels(source_of(recipe))]


def _append_outputs(file: Path, shards: object, chosen: list[tuple[Recipe, Cell]], parts: int) -> None:
    outputs = {
        "shards": shards,
        "cuda": any(cell.cuda and cell.platform == LINUX_64 for _, cell in chosen),
        **({"arm-cuda": True} if any(cell.cuda and cell.platform != LINUX_64 for _, cell in chosen) else {}),
        "bench": any(recipe.test.bench_command for recipe, _ in chosen),
        **({"parts": list(range(1, parts + 1))} if parts > 1 else {}),
    }
    with file.open("a", encoding="utf-8") as stream:
        stream.writelines(f"{name}={json.dumps(value)}\n" for name, value in outputs.items())
