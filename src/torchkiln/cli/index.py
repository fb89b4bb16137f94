"""`torchkiln index`."""

import argparse
import re
from pathlib import Path

from torchkiln import report
from torchkiln.errors import BadInput
from torchkiln.index import catalogue, tree
from torchkiln.index.adopt import adopt
from torchkiln.index.describe import Stated
from torchkiln.model import label, layout
from torchkiln.store import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--add",
        nargs="+",
        action="extend",
        default=[],
        type=Path,
        metavar="FILE",
        help="a wheel or conda package, a folder of them, or other output trees with their results",
    )
    parser.add_argument("--variant", metavar="V", help="what the added files are for, where they do not say")
    parser.add_argument("--torch", metavar="X.Y", help="their torch release, where they do not say")
    parser.add_argument("--dist", type=Path, default=Path("dist"), metavar="DIR", help="the output tree")
    parser.add_argument(
        "--allow-untested", action="store_true", help="as for `publish`, if --dist is a published index"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if not args.add and not args.dist.is_dir():
        raise BadInput(f"there is no folder {args.dist}", "build something, or name files with --add")
    stated = _stated(args)
    if stated and not args.add:
        raise BadInput("--variant and --torch describe the files of --add", "name those files with --add")
    if args.add and tree.is_published(args.dist):
        added, count = _publish(args, stated)
    elif args.add:
        added, count = adopt(args.dist, args.add, stated)
    else:
        with tree.changing(args.dist) as change:
            change.rescan()
        added, count = [], len(change.artifacts)
    if args.json:
        report.result_json({"ok": True, "added": added, "artifacts": count})
        return 0
    for path in added:
        report.result(f"added {args.dist / path}")
    report.result(f"{count} indexed: {args.dist / layout.PAGE}")
    return 0


def _publish(args: argparse.Namespace, stated: Stated | None) -> tuple[list[str], int]:
    """Add to a published index by way of a workspace, and so through the gate."""
    from torchkiln.build.sources import stage
    from torchkiln.cli.publish import warn_of_untested
    from torchkiln.publish import release
    from torchkiln.publish.targets.folder import FolderTarget

    with cache.workspace() as scratch, stage.each_once() as source_of:
        adopt(scratch / "dist", args.add, stated)
        target = FolderTarget(args.dist)
        decisions = release.publish(scratch / "dist", target, source_of, allow_untested=args.allow_untested)
    warn_of_untested(decisions)
    for yanked in (one.artifact for one in decisions if one.action == "yanked"):
        report.warn(f"{yanked.file} is yanked, and stays off the pages")
    added = [one.artifact.path for one in decisions if one.action != "yanked"]
    return added, len(catalogue.read_published(str(args.dist)))


def _stated(args: argparse.Namespace) -> Stated | None:
    """Older files may be for a torch or a CUDA that nothing is built for today."""
    variant = torch = None
    if args.variant is not None:
        word = re.fullmatch(
            r"\+?(?:(cpu|rocm\d\.\d)|(?:cuda|cu)?[ _-]?([\d.]+))", args.variant.strip().lower()
        )
        if not (word and (variant := label.parse(word[1] or f"cu{word[2]}").variant)):
            raise BadInput(
                f"unknown variant {args.variant!r}",
                "write it like cpu, rocm6.4, cu121, or cu12 for any CUDA 12",
            )
    if args.torch is not None:
        release = re.fullmatch(
            r"(?:(?:py)?torch)?[ =-]*v?([1-9]\.\d{1,2})(?:\.(?:\d+|x))?", args.torch.strip().lower(), re.ASCII
        )
        if not release:
            raise BadInput(f"unknown torch version {args.torch!r}", "write it like 2.1")
        torch = release[1]
    return Stated(variant, torch) if variant or torch else None
