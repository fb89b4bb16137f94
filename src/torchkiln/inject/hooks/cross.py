"""Make the host's Python describe another platform to a build script."""

from __future__ import annotations

import importlib.machinery
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..config import Cross
from .imports import Finder


def install(target: Cross, finder: Finder) -> None:
    host, machine = os.uname(), target.machine
    os.uname = lambda: os.uname_result((*host[:4], machine))
    # A new list, since imports go on using the old one.
    suffixes = [one.replace(host.machine, machine) for one in importlib.machinery.EXTENSION_SUFFIXES]
    importlib.machinery.EXTENSION_SUFFIXES = suffixes  # type: ignore[misc]
    _adjust_sysconfig(target)

    def import_hosts_torch(torch: Any, execute_targets: Callable[[], None]) -> None:
        """Run the host's torch, and let it say that it lies where the target's files do."""
        folder, targets = Path(target.host_site, "torch"), Path(torch.__file__).parent
        torch.__file__, torch.__path__ = str(folder / "__init__.py"), [str(folder)]
        sys.path.insert(0, target.host_site)
        try:
            exec(importlib.machinery.SourceFileLoader("torch", torch.__file__).get_code("torch"), vars(torch))  # type: ignore[arg-type]
        finally:
            sys.path.remove(target.host_site)
        torch.__file__, torch.__path__ = str(targets / "__init__.py"), [str(targets)]
        torch.utils.__path__ = [str(targets / "utils")]
        torch.utils.cmake_prefix_path = str(targets / "share/cmake")
        torch._C._GLIBCXX_USE_CXX11_ABI = target.cxx11_abi
        if target.pybind_abi and getattr(torch._C, "_PYBIND11_BUILD_ABI", None):
            torch._C._PYBIND11_BUILD_ABI = target.pybind_abi

    finder.around("torch", import_hosts_torch)


def _adjust_sysconfig(target: Cross) -> None:
    import runpy
    import sysconfig

    theirs = runpy.run_path(target.sysconfigdata)["build_time_vars"]
    names = "EXT_SUFFIX SO SOABI SOABI_PLATFORM MULTIARCH HOST_GNU_TYPE CFLAGS PY_CFLAGS OPT LIBDIR LIBPL"
    variables = sysconfig.get_config_vars()
    variables.update({name: theirs[name] for name in names.split() if name in theirs})
    variables["INCLUDEPY"] = variables["CONFINCLUDEPY"] = target.python_include
    for scheme in sysconfig._INSTALL_SCHEMES.values():  # type: ignore[attr-defined]
        scheme.update({name: target.python_include for name in ("include", "platinclude") if name in scheme})
