"""Make `torch.utils.cpp_extension` use the toolchain's toolkit and archs."""

from __future__ import annotations

import functools
import os
import re
import sys
import warnings
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Callable

from ..config import Config
from ..ports import table
from . import jit
from .imports import Finder


def install(config: Config, finder: Finder) -> None:
    finder.around("torch.utils.cpp_extension", _import_with_packaging)
    finder.after("torch.utils.cpp_extension", lambda module: _use_toolchain(config, module))
    if not config.project.source:
        finder.after("torch.utils.cpp_extension", lambda module: jit.patch(config, module))


def _use_toolchain(config: Config, cpp_extension: Any) -> None:
    # Left alone, torch falls back on /usr/local/cuda.
    cpp_extension.CUDA_HOME = os.environ.get("CUDA_HOME")
    # torch 1.12 and 1.13 mean "up to gcc 8", as nvcc 10.2 does, and refuse any after 8.0.0.
    bounds = getattr(cpp_extension, "CUDA_GCC_VERSIONS", {})
    if "10.2" in bounds:
        bounds["10.2"] = (bounds["10.2"][0], (8, 99, 0))
    arch_flags = cpp_extension._get_cuda_arch_flags

    def known_arch_flags(*arguments: object, **options: object) -> object:
        try:
            return arch_flags(*arguments, **options)
        except IndexError:
            return []  # a script has unset the list, and there is no GPU to ask
        except ValueError:
            # torch refuses some archs that nvcc has, such as 10.0f. With no flags, nvcc gets ours.
            listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
            if listed != ";".join(config.cuda.archs):
                if not (config.port and re.fullmatch(r"((\d+\.\d(\+PTX)?|[A-Z][\w+]+)[; ]*)+", listed)):
                    raise
                table.tell(config, "dropped-archs", ["TORCH_CUDA_ARCH_LIST"])
            return []

    cpp_extension._get_cuda_arch_flags = known_arch_flags
    cpp_extension.include_paths = _with_cuda_headers(cpp_extension.include_paths, cpp_extension.CUDA_HOME)


def _with_cuda_headers(include_paths: Callable[..., list[str]], home: str | None) -> Callable[..., list[str]]:
    """conda-forge's pytorch, as of 2.10, looks for CUDA's headers only in its own environment."""

    @functools.wraps(include_paths)
    def paths(*arguments: object, **options: object) -> list[str]:
        found, headers = include_paths(*arguments, **options), f"{home}/include"
        device = arguments[0] if arguments else options.get("device_type", options.get("cuda"))
        return [*found, headers] if home and device in (True, "cuda") and headers not in found else found

    return paths


def _import_with_packaging(cpp_extension: Any, execute: Callable[[], None]) -> None:
    """Lend `packaging` to a torch before 2.3, which imports it through pkg_resources.

    setuptools 70 took the name out of pkg_resources, and 82 dropped the module.
    """
    if tuple(map(int, sys.modules["torch"].__version__.split(".")[:2])) >= (2, 3) or not find_spec(
        "packaging"
    ):
        execute()
        return
    import packaging.version

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = __import__("pkg_resources")
    except ImportError:
        module = sys.modules["pkg_resources"] = ModuleType("pkg_resources")
    vars(module).setdefault("packaging", packaging)
    try:
        execute()
    finally:
        if module.__spec__ is None:
            del sys.modules["pkg_resources"]
