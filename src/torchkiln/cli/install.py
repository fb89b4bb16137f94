"""`torchkiln install`."""

import argparse
import shlex
from collections.abc import Callable, Sequence

from torchkiln import report
from torchkiln.build.job import Options
from torchkiln.cli import compiling
from torchkiln.errors import BadInput
from torchkiln.install import choose, first_import, installers, plan, request
from torchkiln.install.choose import Verdict
from torchkiln.install.local_build import LocalBuild
from torchkiln.recipes.schema import Tests

_SHOWN = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        metavar="NAME",
        help="a package, such as NAME==1.2; without --index, also a folder, sdist or git+URL",
    )
    parser.add_argument(
        "--index",
        metavar="ROOT",
        help="an index's URL or folder, or github:OWNER/REPO (default: build it here)",
    )
    parser.add_argument(
        "--build",
        action="store_true",
        help="build when the index has no fit, and from PyPI when there is no recipe",
    )
    parser.add_argument(
        "-C",
        "--config-settings",
        action="append",
        default=[],
        metavar="K=V",
        help="a setting for the project's build back end, such as --build-option=--cuda_ext",
    )
    parser.add_argument("--no-deps", action="store_true", help="install none of its requirements")
    compiling.add_local_arguments(parser)
    parser.add_argument(
        "--installer",
        choices=installers.NAMES,
        default="auto",
        help="auto is pip where there is one, else uv",
    )
    parser.add_argument("--dry-run", action="store_true", help="choose and explain, and change nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    variant, options = (
        compiling.variant(args),
        Options(**compiling.options(args), dependencies=not args.no_deps),
    )
    wish = plan.Wish(
        args.name, args.index, args.build, args.interpreter, variant, args.installer, options, _settings(args)
    )
    say, planned = report.info if args.json else report.result, plan.choose_origin(wish)
    if not isinstance(planned, LocalBuild):
        return _install(args, planned, say)
    steps = list(map(report.redact, planned.describe()))
    say("\n  ".join([f"{planned.interpreter.executable}: torchkiln will", *steps]))
    if args.dry_run:
        say("dry run: nothing was changed")
        if args.json:
            report.result_json({"ok": True, "dry_run": True, "plan": steps})
        return 0
    with plan.built(wish, planned) as offer:
        status = _install(args, offer, say)
        if not status and planned.recipe.test == Tests():
            first_import.warn_of_failures(offer.verdicts[0].artifact, offer.interpreter)
        return status


def _settings(args: argparse.Namespace) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    for number, setting in enumerate(args.config_settings, 1):
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise BadInput(
                f"--config-settings number {number} is not of the form NAME=VALUE",
                "write --config-settings --build-option=--cuda_ext",
            )
        found[name] = (*found.get(name, ()), value)
    return found


def _install(args: argparse.Namespace, offer: plan.Offer, say: Callable[[str], None]) -> int:
    artifact, machine = offer.verdicts[0].artifact, offer.machine
    if offer.verdicts[0].objections:
        return _refuse(offer, as_json=args.json)
    commands, reasons = (
        offer.commands(args.installer, dependencies=not args.no_deps),
        choose.reasons(artifact, machine),
    )
    say(f"{offer.interpreter.executable}: {request.describe(machine)}")
    say("\n  ".join([f"chose {artifact.file}", *reasons]))
    if warning := choose.warning(artifact, machine):
        report.warn(warning)
    for command in commands:
        say(f"$ {shlex.join(command)}")
        if not args.dry_run:
            with report.step(f"install {artifact.name}"):
                installers.run(command)
    say("dry run: nothing was changed" if args.dry_run else f"installed {artifact.name} {artifact.version}")
    if args.json:
        report.result_json(
            {
                "ok": True,
                "dry_run": args.dry_run,
                "chosen": {"path": artifact.path, "version": artifact.version, "reasons": reasons},
                "commands": [[report.redact(word) for word in command] for command in commands],
                "rejected": _rejected(offer.verdicts),
            }
        )
    return 0


def _refuse(offer: plan.Offer, *, as_json: bool) -> int:
    verdicts, failure = offer.verdicts, request.nothing_fits(offer.verdicts, offer.machine)
    if as_json:
        fields = {"ok": False, "error": failure.message, "fix": failure.fix, "rejected": _rejected(verdicts)}
        report.result_json(fields)
    else:
        rows = [(verdict.artifact.file, "; ".join(verdict.objections)) for verdict in verdicts[:_SHOWN]]
        report.table(("build", "why not"), rows)
        if len(verdicts) > _SHOWN:
            report.result(f"and {len(verdicts) - _SHOWN} more, which --json lists")
    report.error(failure)
    return failure.exit_code


def _rejected(verdicts: Sequence[Verdict]) -> list[dict[str, object]]:
    return [{"path": one.artifact.path, "reasons": one.objections} for one in verdicts if one.objections]
