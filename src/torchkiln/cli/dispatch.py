"""Run the command that the arguments name, and turn its error into an exit code."""

import argparse
from contextlib import nullcontext, suppress

from torchkiln import __version__, report, settings
from torchkiln.cli import commands
from torchkiln.errors import KilnError
from torchkiln.model import platforms
from torchkiln.store.failures import from_os_error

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
    if words[:1] in (["-v"], ["--verbose"]) and words[1:]:
        words[:2] = words[1::-1]
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if not words or words[0] not in commands.COMMANDS:
        _overview().parse_args(words[:1])
    command, parser = commands.module(words[0]), commands.parser_for(words[0])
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
    report.be_verbose(args.verbose)
    with settings.offline_block() if getattr(args, "offline", False) else nullcontext():
        status: int = command.run(args)
    return status


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchkiln",
        usage="torchkiln COMMAND [OPTIONS]",
        description="Install, run, build and publish PyTorch extensions, for any torch and CUDA.",
        epilog=commands.overview(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"torchkiln {__version__}")
    parser.add_argument("command", metavar="COMMAND", choices=commands.COMMANDS, help=argparse.SUPPRESS)
    return parser
