"""The commands, by whom they are for, and the parser of each."""

import argparse
import importlib
from types import ModuleType
from typing import NamedTuple


class Command(NamedTuple):
    summary: str
    example: str  # its arguments


GROUPS = {
    "If you have somebody's code": {
        "install": Command(
            "install packages, a requirements file or a whole repository", "./gaussian-splatting"
        ),
        "run": Command("run a command with compilers and CUDA that fit your torch", "-- python train.py"),
        "env": Command("print the variables of `run`, or have every Python set them", "--install"),
        "rebuild": Command("install again what no longer fits your torch or GPUs", "--dry-run"),
        "doctor": Command("check this machine's driver, CUDA, torch and extensions", "--interpreter .venv"),
        "recipes": Command("list the recipes that come with torchkiln", "--json"),
    },
    "If you maintain an extension": {
        "init": Command("start a new extension", "my-ops"),
        "develop": Command("build in place for your torch and GPU", "--debug"),
        "matrix": Command("list the cells of recipes", "my-ops"),
        "build": Command(
            "build, audit and smoke-test artifacts, and update the index", "my-ops --variant cu130"
        ),
        "test": Command("test artifacts, here or through a bundle on a GPU host", "--bundle gpu-bundle"),
        "bench": Command("time every variant, and fail on an outlier", "--script train.py"),
        "publish": Command(
            "copy tested artifacts to a folder, S3, a git branch or GitHub", "s3://wheels/my-ops"
        ),
        "index": Command("write the index's pages, adopting files built elsewhere", "--add old/*.whl"),
        "pypi": Command("write the sdist and the wheels that PyPI takes", "upload my-ops"),
        "yank": Command("withdraw a published file", "s3://wheels/my-ops FILE"),
        "audit": Command("check that an artifact keeps its label's promises", "dist/whl/cu130/*.whl"),
        "image": Command("make a local build image for cibuildwheel", ""),
        "lock": Command("refresh the lock of toolchain packages", ""),
    },
    "For both": {
        "inspect": Command("show what a wheel, conda package or library holds", "ops.so"),
        "cache": Command("show or prune the cache", "prune --older-than 30d"),
        "completion": Command("print a script that completes these commands in a shell", "bash"),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}


def example(name: str) -> str:
    return f"torchkiln {name} {COMMANDS[name].example}".rstrip()


def module(name: str) -> ModuleType:
    """Only the chosen command is imported, which keeps start-up short."""
    return importlib.import_module(f"torchkiln.cli.{name}")


def parser_for(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"torchkiln {name}",
        description=COMMANDS[name].summary,
        epilog=f"example: {example(name)}",
        allow_abbrev=False,
    )
    module(name).add_arguments(parser)
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="show what goes into the logs, as it comes"
    )
    return parser


def overview() -> str:
    blocks = [
        f"{title}:\n"
        + "".join(f"  {name:<11} {one.summary}\n{'':<16}{example(name)}\n" for name, one in group.items())
        for title, group in GROUPS.items()
    ]
    return "\n".join([*blocks, "`torchkiln COMMAND --help` lists a command's options."])
