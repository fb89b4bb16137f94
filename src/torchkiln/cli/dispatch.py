"""Run the command that the arguments name, and turn its error into an exit code."""

import argparse
import importlib
from contextlib import nullcontext, suppress

from torchkiln import __version__, report, settings
from torchkiln.errors import KilnError
from torchkiln.model import platforms
from torchkiln.store.failures import from_os_error

_COMMANDS = {
    "recipes": "list the recipes that come with torchkiln",
    "matrix": "list the cells of recipes",
    "build": "build, audit and smoke-test artifacts, and update the index",
    "test": "test the installed artifacts, here or through a bundle on a GPU host",
    "bench": "time every variant, and fail on an outlier",
    "index": "write the index's pages, adopting files built elsewhere",
    "publish": "copy tested artifacts to a folder, S3, a git branch or GitHub's releases",
    "pypi": "write the sdist and the wheels that PyPI takes",
    "yank": "withdraw a published file",
    "inspect": "show what a wheel, conda package or library holds",
    "audit": "check that an artifact keeps its label's promises",
    "doctor": "check this machine's driver, CUDA, torch and extensions",
    "install": "install packages, a requirements file or a whole repository, for the torch that is there",
    "rebuild": "install again the extensions that no longer fit the environment's torch or GPUs",
    "run": "run a command with compilers and a CUDA toolkit that fit the environment's torch",
    "env": "print the variables of `run`, or install a hook that sets them when Python compiles",
    "init": "start a new extension",
    "develop": "build in place for the active torch and the local GPU",
    "image": "make a local build image for cibuildwheel",
    "lock": "refresh the lock of toolchain packages",
    "cache": "show or prune the cache",
}
# `install` and `rebuild` refuse only when they would compile.
_LINUX_ONLY = ("build", "test", "bench", "pypi", "run", "env", "develop", "image", "lock")


def run(words: list[str]) -> int:
    try:
        try:
            return _dispatch(words)
        except SystemExit:
            report.flush()  # argparse's help
            raise
    except BrokenPipeError:
        return 141  # the reader left, as `head` does
    except (KilnError, OSError) as error:
        failure = error if isinstance(error, KilnError) else from_os_error(error)
        report.error(failure)
        if "--json" in words and words[0] != "run":
            fix = failure.fix and report.redact(failure.fix)
            with suppress(KilnError, OSError):
                report.result_json({"ok": False, "error": report.redact(failure.message), "fix": fix})
        return failure.exit_code


def _dispatch(words: list[str]) -> int:
    if not words or words[0] not in _COMMANDS:
        _overview().parse_args(words)
    # Only the chosen command is imported, which keeps start-up short.
    command = importlib.import_module(f"torchkiln.cli.{words[0]}")
    parser = argparse.ArgumentParser(
        prog=f"torchkiln {words[0]}", description=_COMMANDS[words[0]], allow_abbrev=False
    )
    command.add_arguments(parser)
    # The words of `run`'s own command are not ours to read.
    args = (
        parser.parse_args(words[1:])
        if words[0] == "run"
        else parser.parse_intermixed_args(getattr(command, "respell", list)(words[1:]))
    )
    if words[0] in _LINUX_ONLY and not getattr(args, "results", None):
        platforms.require_linux(f"`torchkiln {words[0]}`")
    if words[0] == "audit" and args.interpreter:
        platforms.require_linux("`torchkiln audit --interpreter`")
    settings.leave_toolchain()
    with settings.offline_block() if getattr(args, "offline", False) else nullcontext():
        status: int = command.run(args)
    return status


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchkiln", description="Build, audit, test and publish PyTorch extensions for every variant."
    )
    parser.add_argument("--version", action="version", version=f"torchkiln {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
