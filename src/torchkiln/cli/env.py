"""`torchkiln env`"""

import argparse
import json
import shlex

from torchkiln import report, settings
from torchkiln.cli import compiling
from torchkiln.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--shell", choices=("sh", "fish", "json"), default="sh", help="how to print them")
    action.add_argument(
        "--install", action="store_true", help="make every Python of the environment compile as under `run`"
    )
    action.add_argument("--uninstall", action="store_true", help="undo --install")
    compiling.add_local_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.install or args.uninstall:
        return _change_hook(args)
    changes = settings.changes_to(compiling.toolchain_variables(args))
    if args.shell == "json":
        report.verbatim(json.dumps(changes, indent=2))
    else:
        report.verbatim("\n".join(_line(args.shell, name, value) for name, value in changes.items()))
    return 0


def _line(shell: str, name: str, value: str | None) -> str:
    if shell == "sh":
        return f"unset {name};" if value is None else f"export {name}={shlex.quote(value)};"
    if value is None:
        return f"set -e {name};"
    # fish splits a variable whose name ends in PATH at its colons by itself.
    quoted = value.replace("\\", "\\\\").replace("'", "\\'")
    return f"set -gx {name} '{quoted}';"


def _change_hook(args: argparse.Namespace) -> int:
    from torchkiln.host import interpreter
    from torchkiln.install import hook

    python = interpreter.chosen(args.interpreter)
    if args.uninstall:
        report.result(
            f"{python.prefix}: {'the hook is removed' if hook.uninstall(python) else 'there is no hook'}"
        )
        return 0
    if args.env:
        raise BadInput(
            "the hook would have to store the values of --env", "set those variables where its Python starts"
        )
    compiling.toolchain_variables(args)  # so that no notebook waits for a download, or meets a wrong option
    start = hook.install(python, compiling.as_arguments(args))
    report.result(
        f"wrote {start}\nPythons of {python.prefix} that start from now on compile with the toolchain"
    )
    return 0
