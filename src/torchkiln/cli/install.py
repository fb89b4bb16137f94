"""`torchkiln install`."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from torchkiln import report, settings
from torchkiln.build.job import Options
from torchkiln.cli import compiling
from torchkiln.errors import BadInput, KilnError
from torchkiln.host import interpreter
from torchkiln.install import installation, installers, repository, requirements_file, uv_project
from torchkiln.install.choose import Verdict
from torchkiln.install.from_index import NothingFits
from torchkiln.install.installation import Outcome, Say
from torchkiln.install.local_build import BuildChoices
from torchkiln.install.plan import Wish
from torchkiln.install.wanted import Request
from torchkiln.model import platforms
from torchkiln.store import cache

_SHOWN = 60
respell = requirements_file.respell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "specs",
        nargs="*",
        metavar="NAME",
        help="a repository's folder, or what pip takes: NAME==1.2, ./PROJECT[EXTRA], an sdist, git+URL",
    )
    requirements_file.add_arguments(parser)
    parser.add_argument(
        "--index",
        metavar="ROOT",
        help="a torchkiln index's URL or folder, or github:OWNER/REPO (default: build here)",
    )
    parser.add_argument(
        "--build",
        action="store_true",
        help="build when the index has no fit, and from PyPI when there is no recipe",
    )
    parser.add_argument("--no-deps", action="store_true", help="install none of their requirements")
    add_shared_arguments(parser)


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `rebuild` has too."""
    parser.add_argument("--no-binary", action="store_true", help="compile, even if its authors have a wheel")
    parser.add_argument("--no-test", action="store_true", help="install without trying to load or import it")
    parser.add_argument("--wheelhouse", metavar="DIR", help="look for builds there, and leave new ones there")
    parser.add_argument("--no-cache", action="store_true", help="keep no download or object, as in an image")
    compiling.add_local_arguments(parser)
    parser.add_argument(
        "--installer",
        choices=installers.NAMES,
        default="auto",
        help="auto is pip where there is one, else uv",
    )
    parser.add_argument("--dry-run", action="store_true", help="choose and explain, and change nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def choices(args: argparse.Namespace, *, dependencies: bool = True) -> BuildChoices:
    wheelhouse = args.wheelhouse or settings.get("TORCHKILN_WHEELHOUSE")
    return BuildChoices(
        Options(**compiling.options(args), test=not args.no_test, dependencies=dependencies),
        compiling.variant(args),
        requirements_file.config_settings(args.config_settings),
        args.no_binary,
        settings.user_path(wheelhouse).absolute() if wheelhouse else None,
    )


def run(args: argparse.Namespace) -> int:
    if not (args.specs or args.requirement or args.editable):
        raise BadInput(
            "nothing is named to install", "for this folder's repository, run: torchkiln install ."
        )
    wish = Wish(choices(args, dependencies=not args.no_deps), args.index, args.build, args.dry_run)
    return carry_out(args, lambda say: _install(args, wish, say))


def _install(args: argparse.Namespace, wish: Wish, say: Say) -> Outcome:
    python, request = interpreter.chosen(args.interpreter), Request()
    reader = requirements_file.Reader(request, python.python, Path.cwd())
    for text in args.specs:
        reader.add(text)
    reader.take_options(args)
    folders = [one for one in request.wanted if one.by == "command" and one.path and one.path.is_dir()]
    roots = [one.path for one in folders if one.path]
    if roots:
        platforms.require_linux("installing a folder")
    is_uvs = len(request.wanted) == len(roots) == 1 and uv_project.is_meant(roots[0], args.interpreter)
    if is_uvs and (built := uv_project.extensions(roots[0], wish)):
        return uv_project.sync(
            roots[0], built, wish, None if args.no_cache else compiling.as_arguments(args), say
        )
    checkouts = list(map(repository.Checkout, roots))
    for one, checkout in zip(folders, checkouts, strict=True):
        request.wanted += uv_project.sources(checkout.root, python.python) if wish.dependencies else ()
        repository.add_contents(reader, one, checkout, with_requirements=wish.dependencies)
    with installers.opened(python, args.installer) as installer:
        for file in installer.pip_options.get("constraint", "").split():
            reader.read(file, are_constraints=True)
        return installation.install(wish, request, installer, checkouts, say)


def carry_out(args: argparse.Namespace, work: Callable[[Say], Outcome]) -> int:
    """Run an install or a rebuild, and report how it has ended."""
    say = report.info if args.json else report.result
    try:
        with settings.throwaway_caches() if args.no_cache else nullcontext() as logs:
            outcome = work(say)
            if logs and not outcome.failures:
                cache.remove_tree(logs)
    except NothingFits as error:
        outcome = Outcome(failures={"": error}, verdicts=list(error.verdicts))
        if not args.json:
            _show_builds(error.verdicts)
    for name, failure in outcome.failures.items():
        is_alone = len(outcome.failures) == 1 and not outcome.installed
        report.error(
            failure
            if is_alone or failure.message.startswith(name)
            else type(failure)(f"{name}: {failure.message}", failure.fix)
        )
    if outcome.failures and outcome.installed:
        report.info(f"not installed: {', '.join(outcome.failures)}. The same command does what is left.")
    if args.dry_run:
        say("dry run: nothing was changed")
    if args.json:
        report.result_json(_fields(outcome, dry_run=args.dry_run))
    return next((failure.exit_code for failure in outcome.failures.values()), 0)


def _fields(outcome: Outcome, *, dry_run: bool) -> dict[str, object]:
    def said(failure: KilnError) -> dict[str, str | None]:
        return {"error": report.redact(failure.message), "fix": failure.fix and report.redact(failure.fix)}

    chosen = [
        {"path": one.path, "version": one.version, "reasons": reasons} for one, reasons in outcome.chosen
    ]
    return {
        "ok": not outcome.failures,
        **next(map(said, outcome.failures.values()), {}),
        "dry_run": dry_run,
        "plan": outcome.plan,
        "chosen": chosen[0] if chosen else None,
        "commands": [[report.redact(word) for word in command] for command in outcome.commands],
        "rejected": [
            {"path": one.artifact.path, "reasons": one.objections}
            for one in outcome.verdicts
            if one.objections
        ],
        "installed": outcome.installed,
        "failed": {report.redact(name): said(failure) for name, failure in outcome.failures.items()},
    }


def _show_builds(verdicts: Sequence[Verdict]) -> None:
    rows = [(verdict.artifact.file, "; ".join(verdict.objections)) for verdict in verdicts[:_SHOWN]]
    report.table(("build", "why not"), rows)
    if len(verdicts) > _SHOWN:
        report.result(f"and {len(verdicts) - _SHOWN} more, which --json lists")
