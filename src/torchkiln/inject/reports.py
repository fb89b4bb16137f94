"""What the compilers' wrappers tell torchkiln, each in a JSON file of its own."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Sequence


@dataclass
class Call:
    """One call of gcc or nvcc by the project's build."""

    compiler: str
    source: str = ""
    output: str = ""
    target: Sequence[str] = ()  # the same for a later try at the same thing
    is_trial: bool = False  # a build tool is trying the compiler
    makes_a_program: bool = False
    by_build_tool: bool = False
    native: Sequence[str] = ()  # the flags that asked for this machine's CPU
    cpu_flags: Sequence[str] = ()
    named_a_toolkit: bool = False
    adjustment: str = ""  # how its archs were changed
    hard_coded: Sequence[str] = ()  # the project's own archs, where they stand
    reads: dict[str, str] = field(default_factory=dict)  # the hash of each file that is not the toolchain's
    signature: str = ""  # of its source, macros and headers
    command: list[str] = field(default_factory=list)  # only where it is asked for, since it may hold secrets
    failed: bool = False
    said: str = ""
    ended: float = 0


@dataclass
class Compile:
    """The compile of one source, from when it waits for a core until it is done."""

    source: str
    folder: str
    is_trial: bool
    state: str = ""  # "slot" or "twin" while it waits, then "running" and "done"
    path: str = ""
    seconds: float = 0
    cached: bool = False
    header: str | None = None  # the included header that brings in the most code
    header_share: float = 0
    pruned: bool = False  # compiled without the declarations that it does not use
    why_plain: str = ""  # where a fast compile was tried, and given up


def write(stem: Path, report: Call | Compile) -> None:
    """Write by a rename, since torchkiln reads these while the build runs."""
    stem.with_suffix(".partial").write_text(json.dumps(vars(report)))
    stem.with_suffix(".partial").replace(stem.with_suffix(".json"))


def calls(folder: Path) -> list[Call]:
    return [Call(**json.loads(file.read_bytes())) for file in sorted(folder.glob("*.json"))]


def withdraw_calls(folder: Path, output_folder: str) -> None:
    """Delete the calls that wrote into a folder of that name, since the build does not use their outcome."""
    for file in folder.glob("*.json"):
        if output_folder in Path(json.loads(file.read_bytes())["output"]).parts:
            file.unlink()


def compiles(folder: Path) -> list[Compile]:
    return [Compile(**json.loads(file.read_bytes())) for file in sorted(folder.glob("*.json"))]


def declared_sources(asked: Path) -> list[str]:
    """Return the sources of setuptools' extensions, or none before the build script has named them."""
    with suppress(OSError):
        return os.fsdecode((asked / "sources").read_bytes()).split("\0")[:-1]
    return []
