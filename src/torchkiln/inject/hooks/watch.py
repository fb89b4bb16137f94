"""Note what a project's build script asks for, so that torchkiln can report it."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..config import Config
from .imports import Finder


def install(config: Config, finder: Finder) -> None:
    finder.after("setuptools.command.build_ext", lambda module: _note_sources(config, module))
    _note_variables(config)


def note(config: Config, topic: str, text: str = "", mode: int = os.O_APPEND) -> None:
    if not config.project.source:
        return
    descriptor = os.open(config.layout.asked / topic, os.O_WRONLY | os.O_CREAT | mode, 0o644)
    os.write(descriptor, os.fsencode(text))
    os.close(descriptor)


def _note_sources(config: Config, build_ext: Any) -> None:
    run = build_ext.build_ext.run

    def list_and_run(command: Any) -> None:
        sources = [os.path.realpath(name) for one in command.extensions or () for name in one.sources]
        note(config, "sources", "".join(f"{name}\0" for name in sources), os.O_TRUNC)
        run(command)

    build_ext.build_ext.run = list_and_run


def _note_variables(config: Config) -> None:
    """Note the withheld variables that the project's own code looks for."""
    kind: Any = type(os.environ)
    get, withheld = kind.__getitem__, set(config.project.withheld)

    def watched(variables: object, name: str) -> object:
        if name in withheld:
            frame: Any = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            if os.path.realpath(frame.f_globals.get("__file__", "/")).startswith(f"{config.project.source}/"):
                note(config, "variables", f"{name}\n")
        return get(variables, name)

    kind.__getitem__ = watched
