"""Patches of torch, setuptools and the standard library, for a Python that runs under a toolchain.

The patches of torch were checked against 1.12, 1.13, 2.11, 2.13 and 2.16, and that of setuptools against
69 and 81. Each reads the name that it replaces, so it raises AttributeError once that name is gone.
"""

from __future__ import annotations

import os

from .. import config
from . import cross, extensions, imports, told, watch


def install() -> None:
    if config.VARIABLE not in os.environ:
        return
    toolchain = config.read(os.environ[config.VARIABLE])
    finder = imports.Finder()
    # First, since it replaces torch's own code, around which the others run.
    if toolchain.cross.machine:
        cross.install(toolchain.cross, finder)
    extensions.install(toolchain, finder)
    told.install(toolchain, finder)
    if toolchain.project.source:
        watch.install(toolchain, finder)
