"""Every port's name and purpose, and the report that one was used."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

from ..config import VARIABLE, Config

LEAD = "torchkiln: ported: "
PORTS = {
    "dispatch-on-type": "AT_DISPATCH on tensor.type(), which this torch no longer accepts",
    "old-macros": "AT_CHECK or another macro that torch renamed or removed",
    "old-names": "a function or type that torch renamed or moved",
    "moved-headers": "a header that torch moved or removed",
    "thc": "TH and THC, which torch 1.11 removed",
    "thc-blas": "the BLAS functions of TH and THC, which torch removed",
    "cxx-standard": "a C++ standard that is too old for these headers",
    "implicit-includes": "a header that no longer comes by itself",
    "relative-includes": "a relative -I, which torch now reads from another folder",
    "deprecation-errors": "-Werror on what has since been deprecated",
    "removed-libraries": "a library whose code now lies elsewhere",
    "cccl": "a part of CUB or Thrust that CUDA 13 removed",
    "cuda-names": "a function or header that CUDA renamed",
    "warp-shuffles": "warp shuffles without _sync",
    "own-atomic-add": "the project's own atomicAdd, which CUDA now has too",
    "own-lerp": "the project's own lerp, which C++20 now has too",
    "template-kernels": "a kernel template that is launched from another file, which CUDA 13 hides",
    "dropped-archs": "an arch list that this torch refuses",
    "removed-modules": "a module that Python, setuptools or NumPy removed",
    "undeclared-requirements": "Cython or NumPy, which the build script imports without requiring it",
    "old-specifiers": "a version such as >=3.6.*, which setuptools now refuses",
    "cmake-minimum": "a cmake_minimum_required below 3.5, which CMake 4 refuses",
    "named-compiler": "a compiler by a name that this machine lacks",
    "object-names": "two sources with one object name",
}


def line(name: str, places: list[str]) -> str:
    more = f", and {len(places) - 1} more" if len(places) > 1 else ""
    return f"{PORTS[name]} ({places[0]}{more})"


def tell(config: Config, name: str, places: list[str]) -> None:
    """Note for torchkiln that a port was used. Under the user's own command, print that once."""
    if config.project.source:
        with (config.layout.asked / "ports").open("ab", buffering=0) as noted:
            noted.write(os.fsencode("".join(f"{name} {place}\0" for place in places)))
    elif _is_new_to_this_command(config, name):
        print(LEAD + line(name, places), file=sys.stderr)


def _is_new_to_this_command(config: Config, name: str) -> bool:
    """Leave a mark that lasts as long as the outermost process that was started with this toolchain."""
    from .. import pool, processes  # not at the top, since each Python under a toolchain loads this file

    process = outermost = str(os.getpid())
    with suppress(OSError):
        while VARIABLE.encode() in Path("/proc", process, "environ").read_bytes():
            outermost, process = process, processes.status(process)[1]
    folder = Path(pool.here(config.pool).folder)
    for mark in folder.glob("ported-*"):
        with suppress(OSError):
            if not Path("/proc", mark.name.split("-")[1]).exists():
                mark.unlink()
    try:
        (folder / f"ported-{outermost}-{processes.status(outermost)[19]}-{name}").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
