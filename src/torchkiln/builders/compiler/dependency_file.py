"""Write the list of inputs by which make and ninja decide whether to compile a file again."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable

from torchkiln.builders.compiler.arguments import (
    DEPENDENCY_FILE,
    DEPENDENCY_FLAGS,
    DEPENDENCY_TARGET,
    OUTPUT,
    last_value,
    values,
)


def write(command: list[str], inputs: Iterable[str]) -> None:
    """Do nothing unless the command asks for such a list."""
    output = last_value(command, OUTPUT)
    if DEPENDENCY_FLAGS.isdisjoint(command) or not output:
        return
    names = list(map(_escaped, inputs))
    lines = [
        " ".join(values(command, DEPENDENCY_TARGET) or [_escaped(output)]) + ": " + " \\\n  ".join(names)
    ]
    if "-MP" in command:
        lines += [f"{name}:" for name in names[1:]]
    listing = last_value(command, DEPENDENCY_FILE) or Path(output).with_suffix(".d")
    Path(listing).write_bytes(os.fsencode("\n".join(lines) + "\n"))


def _escaped(name: str) -> str:
    return name.replace("$", "$$").replace(" ", "\\ ").replace("#", "\\#")
