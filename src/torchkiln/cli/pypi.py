"""`torchkiln pypi`."""

import argparse
import shlex
from pathlib import Path

from torchkiln import report
from torchkiln.audit import secrets
from torchkiln.build import masking, sdist
from torchkiln.build.job import Options, job_for
from torchkiln.build.sources import stage
from torchkiln.build.stamp.wheel import unlabel
from torchkiln.cli import selectors
from torchkiln.errors import BadInput
from torchkiln.index import tree
from torchkiln.publish import pypi
from torchkiln.recipes.schema import Recipe
from torchkiln.store import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="where to write the files for `twine upload`"
    )
    selectors.add_arguments(parser)
    parser.add_argument("--allow-untested", action="store_true", help="take builds that lack a required pass")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if args.folder.exists() and not args.folder.is_dir():
        raise BadInput(f"{args.folder} is a file", "name a folder to write to, and then any recipes")
    with cache.workspace() as scratch, tree.frozen(args.dist):
        files = [file for recipe in selectors.recipes(args) for file in _files_of(recipe, args, scratch)]
        pypi.deliver(files, args.folder)
    written = [str(args.folder / file.name) for file in files]
    if args.json:
        report.result_json({"ok": True, "files": written})
    else:
        report.result(
            "\n".join([*written, f"upload them with: twine upload {shlex.quote(str(args.folder))}/*"])
        )
    return 0


def _files_of(recipe: Recipe, args: argparse.Namespace, scratch: Path) -> list[Path]:
    with stage.staged(recipe) as source:
        chosen = pypi.choose(args.dist, recipe, selectors.selection(args), source)
        for decision in pypi.admit(chosen, source, args.dist, scratch, allow_untested=args.allow_untested):
            if decision.untested:
                report.warn(f"{decision.artifact.file} is untested")
        cell, artifact = chosen[-1].cell, chosen[-1].artifact
        report.info(f"{artifact.name}: the wheels for torch {artifact.torch} ({artifact.variant})")
        job = job_for(recipe, cell, source, Options())
        archive = sdist.build(job, artifact.name, artifact.public_version, scratch)
    if archive:
        found = secrets.in_files({archive.name: archive}, masking.private_texts(job))
        secrets.refuse(found, recipe.waived_secrets, "write the files for PyPI")
        pypi.warn_of_added_data(archive, chosen, source)
    files = [*filter(None, [archive]), *(unlabel(one.file, scratch) for one in chosen)]
    pypi.refuse_closed_release(artifact, files)
    return files
