"""`torchkiln cache`"""

import argparse
import time

from torchkiln import report, settings
from torchkiln.cli import quantities
from torchkiln.errors import BadInput
from torchkiln.store import pruning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=("show", "prune"), default="show", help="(default: show)"
    )
    parser.add_argument(
        "--max-size", metavar="SIZE", help="prune down to this, such as 20GB; 0 empties the cache"
    )
    parser.add_argument(
        "--older-than", metavar="AGE", help="prune what has gone unused for this long, such as 30d"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    limited = args.max_size is not None or args.older_than is not None
    if limited != (args.action == "prune"):
        raise BadInput("`prune` and a limit go together", "run: torchkiln cache prune --max-size 20GB")
    if limited:
        _prune(args)
    else:
        _show(args)
    return 0


def _show(args: argparse.Namespace) -> None:
    items = pruning.items()
    total = pruning.total_size(items)
    if args.json:
        report.result_json(
            {"path": str(settings.cache_dir()), "bytes": total, "items": list(map(_fields, items))}
        )
        return
    rows = [(item.kind, item.name, report.size(item.size), _date(item)) for item in items]
    report.table(("kind", "name", "size", "last used"), rows)
    report.result(f"\n{settings.cache_dir()} takes {report.size(total)}; a file that items share counts once")


def _prune(args: argparse.Namespace) -> None:
    done = pruning.prune(
        max_size=None if args.max_size is None else quantities.size("--max-size", args.max_size),
        older_than=None if args.older_than is None else quantities.age("--older-than", args.older_than),
    )
    if args.json:
        removed, in_use = (list(map(_fields, items)) for items in (done.removed, done.in_use))
        report.result_json({"removed": removed, "in_use": in_use, "freed": done.freed, "bytes": done.left})
        return
    for item in done.in_use:
        report.result(f"kept, since a running build uses it: {item.kind} {item.name}")
    report.result(
        f"removed {len(done.removed)} items, freed {report.size(done.freed)}; {report.size(done.left)} left"
    )


def _date(item: pruning.CacheItem) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(item.last_used))


def _fields(item: pruning.CacheItem) -> dict[str, object]:
    return {"kind": item.kind, "name": item.name, "bytes": item.size, "last_used": int(item.last_used)}
