"""Patches of torch, setuptools and the standard library, for a Python that runs under a toolchain.

The patches of torch were checked against 1.12, 1.13, 2.11, 2.13 and 2.16, and that of setuptools against
69 and 81. Each reads the name that it replaces, so it raises AttributeError once that name is gone.
"""

from __future__ import annotations

import os

from .. import config
from . import cross, extensions, imports, parallel, scripts, told, watch

_is_installed = False


def install() -> None:
    global _is_installed
    # The cache may have been pruned under a shell that has run `torchkiln env`.
    if _is_installed or not os.path.exists(os.environ.get(config.VARIABLE, "")):  # noqa: PTH110
        return
    _is_installed, toolchain = True, config.read(os.environ[config.VARIABLE])
    finder = imports.Finder()
    # First, since it replaces torch's own code, around which the others run.
    if toolchain.cross.machine:
        cross.install(toolchain.cross, finder)
    extensions.install(toolchain, finder)
    told.install(toolchain, finder)
    if toolchain.port:
        scripts.install(toolchain, finder)
    if toolchain.fast:
        parallel.install(toolchain, finder)
    if toolchain.project.source:
        watch.install(toolchain, finder)
