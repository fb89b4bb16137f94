"""`torchkiln install`."""

import argparse
import shlex
from collections.abc import Sequence

from packaging.specifiers import SpecifierSet

from torchkiln import formats, report
from torchkiln.errors import Failed
from torchkiln.host.interpreter import Interpreter
from torchkiln.index import published
from torchkiln.install import choose, installers, request
from torchkiln.install.choose import InstallTarget, Verdict
from torchkiln.model import spelling
from torchkiln.model.artifact import Artifact
from torchkiln.model.variant import Variant
from torchkiln.store import cache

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
        "--interpreter", metavar="EXE", help="the environment's python (default: the active one)"
    )
    parser.add_argument("--variant", metavar="V", help="take this variant, though torch has another")
    parser.add_argument(
        "--installer",
        choices=installers.NAMES,
        default="auto",
        help="auto is pip where there is one, else uv",
    )
    parser.add_argument("--dry-run", action="store_true", help="choose and explain, and change nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    variant = None if args.variant is None else spelling.variant(args.variant)
    if args.index is None:
        return _build(args, variant)
    wanted, root = request.parse_request(args.name), published.root_of(args.index)
    interpreter = request.target_interpreter(args.interpreter)
    artifacts = request.builds(wanted.name, root, may_lack=args.build)
    if not artifacts:
        report.info(f"{root} has no package {wanted.name}, so it is built here")
        return _build(args, variant)
    machine = request.look_at(interpreter, artifacts, root)
    verdicts = choose.judge(artifacts, machine, wanted.specifier, variant)
    if verdicts[0].objections and args.build:
        report.info(f"no build in {root} fits, so it is built here")
        return _build(args, variant)
    return _install(args, verdicts, root, interpreter, machine)


def _build(args: argparse.Namespace, variant: Variant | None) -> int:
    from torchkiln.install import local_build, source

    recipe = source.recipe_for(args.name, from_pypi=args.build)
    interpreter = request.target_interpreter(args.interpreter)
    planned = local_build.plan(recipe, interpreter, variant)
    installers.front(interpreter, args.installer)  # refuses before the compile
    say, plan = report.info if args.json else report.result, planned.describe()
    say("\n  ".join([f"{interpreter.executable}: torchkiln will", *map(report.redact, plan)]))
    if args.dry_run:
        say("dry run: nothing was changed")
        if args.json:
            report.result_json({"ok": True, "dry_run": True, "plan": list(map(report.redact, plan))})
        return 0
    with cache.workspace() as work:
        dist = work / "dist"
        result = planned.run(dist)
        artifact = result.artifact
        assert artifact
        machine = request.look_at(interpreter, [artifact], str(dist))
        verdicts = choose.judge([artifact], machine, SpecifierSet(), variant)
        return _install(args, verdicts, str(dist), interpreter, machine, result.needs)


def _install(
    args: argparse.Namespace,
    verdicts: Sequence[Verdict],
    root: str,
    interpreter: Interpreter,
    machine: InstallTarget,
    needs: Sequence[Artifact] = (),
) -> int:
    artifact = verdicts[0].artifact
    if verdicts[0].objections:
        return _refuse(request.nothing_fits(verdicts, machine), verdicts, as_json=args.json)
    if not formats.of(artifact.format).PIP_INSTALLS:
        raise request.leave_to_conda(artifact, root)

    reasons = choose.reasons(artifact, machine)
    commands = installers.commands(artifact, root, interpreter, machine.torch, args.installer, needs)
    say = report.info if args.json else report.result
    say(f"{interpreter.executable}: {request.describe(machine)}")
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
                "rejected": _rejected(verdicts),
            }
        )
    return 0


def _refuse(failure: Failed, verdicts: Sequence[Verdict], *, as_json: bool) -> int:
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
