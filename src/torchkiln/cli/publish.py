"""`torchkiln publish`."""

import argparse
from collections import Counter
from pathlib import Path

from torchkiln import report
from torchkiln.build.sources import stage
from torchkiln.cli import quantities
from torchkiln.errors import BadInput
from torchkiln.model import layout
from torchkiln.publish import release, targets
from torchkiln.publish.changes import Decision
from torchkiln.publish.targets.base import Limits
from torchkiln.publish.targets.folder import FolderTarget


def add_destination_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("destination", metavar="DEST", help=targets.HELP)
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
        help="publish builds that lack a required pass; the pages then say so",
    )
    parser.add_argument(
        "--max-file-size",
        metavar="SIZE",
        help="the host's limit (by default 100MiB on a git branch, 2GiB as a release asset, 5GB on S3)",
    )
    parser.add_argument(
        "--max-site-size", metavar="SIZE", help="its limit for all files together (default: 1GB on GitHub)"
    )


def run(args: argparse.Namespace) -> int:
    limits = Limits(
        _limit("--max-file-size", args.max_file_size), _limit("--max-site-size", args.max_site_size)
    )
    with (
        targets.opened(args.destination, single_publisher=args.single_publisher) as target,
        stage.each_once() as source_of,
    ):
        if isinstance(target, FolderTarget) and target.root.resolve() == args.dist.resolve():
            raise BadInput(f"{args.dist} is the workspace itself", "publish to another folder")
        decisions = release.publish(
            args.dist,
            target,
            source_of,
            only=args.only,
            limits=limits,
            allow_untested=args.allow_untested,
            dry_run=args.dry_run,
        )
    warn_of_untested(decisions)
    if args.json:
        report.result_json(
            {"ok": True, "dry_run": args.dry_run, "artifacts": [_json(decision) for decision in decisions]}
        )
    else:
        _summarize(decisions, args)
    return 0


def warn_of_untested(decisions: list[Decision]) -> None:
    for decision in decisions:
        if decision.action == "new" and decision.untested:
            report.warn(f"{decision.artifact.file} is untested, and the pages say so")


def _limit(flag: str, text: str | None) -> int | None:
    limit = None if text is None else quantities.size(flag, text)
    if limit == 0:
        raise BadInput(f"{flag} is 0", "give the most that the host takes")
    return limit


def _summarize(decisions: list[Decision], args: argparse.Namespace) -> None:
    rows = [
        (
            decision.action,
            decision.artifact.path,
            report.size(decision.artifact.size),
            decision.artifact.level or "-",
        )
        for decision in decisions
        if decision.action != "unchanged"
    ]
    if rows:
        report.table(("action", "file", "size", "tests"), rows)
    counts = Counter(decision.action for decision in decisions)
    tally = (
        f"{counts['new']} new, {counts['results']} with new results, "
        f"{counts['unchanged']} already there, {counts['yanked']} yanked"
    )
    tally += f", {counts['repaired']} repaired" if counts["repaired"] else ""
    if args.dry_run:
        report.result(f"dry run, nothing written: {tally}")
    else:
        report.result(f"published to {args.destination}: {tally}")
        report.result(f"its {layout.PAGE} gives the install command for each build")


def _json(decision: Decision) -> dict[str, object]:
    artifact = decision.artifact
    return {
        "path": artifact.path,
        "sha256": artifact.sha256,
        "action": decision.action,
        "level": artifact.level,
        "untested": decision.untested,
    }
