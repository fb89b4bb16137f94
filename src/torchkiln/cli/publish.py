"""`torchkiln publish`."""

import argparse
import re
from collections import Counter
from pathlib import Path

from torchkiln import report
from torchkiln.errors import BadInput
from torchkiln.index import layout
from torchkiln.publish import destination, release
from torchkiln.publish.folder import FolderTarget
from torchkiln.publish.plan import Item

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


def add_destination_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("destination", metavar="DEST", help=destination.HELP)
    parser.add_argument("--dry-run", action="store_true", help="check and list, and write nothing")
    parser.add_argument(
        "--single-publisher", action="store_true", help="write to an S3 server that lacks conditional writes"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_destination_arguments(parser)
    parser.add_argument("--dist", type=Path, default=Path("dist"), metavar="DIR", help="the output tree")
    parser.add_argument(
        "--only", action="append", default=[], metavar="PATTERN", help="only files like '*cu116*'; may repeat"
    )
    parser.add_argument(
        "--allow-untested",
        action="store_true",
        help="publish CUDA builds that lack the required pass; the pages then say so",
    )
    parser.add_argument(
        "--max-file-size", metavar="SIZE", help="the host's limit (default: 100MiB for git, 5GB for S3)"
    )


def run(args: argparse.Namespace) -> int:
    size_limit = None if args.max_file_size is None else _bytes(args.max_file_size)
    with destination.opened(args.destination, single_publisher=args.single_publisher) as target:
        if isinstance(target, FolderTarget) and target.root.resolve() == args.dist.resolve():
            raise BadInput(f"{args.dist} is the workspace itself", "publish to another folder")
        items = release.publish(
            args.dist,
            target,
            only=args.only,
            size_limit=size_limit,
            allow_untested=args.allow_untested,
            dry_run=args.dry_run,
        )
    for item in items:
        if item.action == "new" and item.untested:
            report.warn(f"{item.entry.file} is untested, and the pages say so")
    if args.json:
        report.result_json(
            {"ok": True, "dry_run": args.dry_run, "artifacts": [_json(item) for item in items]}
        )
    else:
        _summarize(items, args)
    return 0


def _summarize(items: list[Item], args: argparse.Namespace) -> None:
    rows = [
        (item.action, item.entry.path, report.size(item.entry.size), item.entry.level or "-")
        for item in items
        if item.action != "unchanged"
    ]
    if rows:
        report.table(("action", "file", "size", "tests"), rows)
    counts = Counter(item.action for item in items)
    tally = (
        f"{counts['new']} new, {counts['results']} with new results, "
        f"{counts['unchanged']} already there, {counts['yanked']} yanked"
    )
    if args.dry_run:
        report.result(f"dry run, nothing written: {tally}")
    else:
        report.result(f"published to {args.destination}: {tally}")
        report.result(f"its {layout.PAGE} gives the install command for each build")


def _json(item: Item) -> dict[str, object]:
    entry = item.entry
    return {
        "path": entry.path,
        "sha256": entry.sha256,
        "action": item.action,
        "level": entry.level,
        "untested": item.untested,
    }


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmg]i?)?b?", text.strip().lower())
    if not match or (count := int(float(match[1]) * _UNITS[match[2] or ""])) < 1:
        raise BadInput(f"--max-file-size is {text!r}", "write it like 100MiB or 2GB")
    return count
