"""Take the traps out of `cpp_extension.load` and `load_inline`.

torch 2.11 shares one build folder between torches and archs, guards it with a file that a killed process
leaves behind, and writes `load_inline`'s sources before it takes that file.
"""

from __future__ import annotations

import fcntl
import functools
import os
import sys
import threading
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

from ..config import Config
from ..ports import table
from . import scripts

_LOCK = ".torchkiln-lock"
_held = threading.local()  # `lock` is the descriptor that this thread holds
_loaded: set[str] = set()


def patch(config: Config, cpp_extension: Any) -> None:
    _separate_folders(config, cpp_extension)
    for name in ("load", "load_inline"):
        setattr(cpp_extension, name, _one_at_a_time(config, cpp_extension, getattr(cpp_extension, name)))
    _pass_the_lock_to_ninja(cpp_extension)
    # Later releases take a lock that ends with its process.
    if hasattr(cpp_extension, "FileBaton"):
        baton, no_baton = (
            cpp_extension.FileBaton,
            SimpleNamespace(try_acquire=lambda: True, release=lambda: None),
        )
        cpp_extension.FileBaton = lambda *given: no_baton if _lock() else baton(*given)


def _lock() -> int | None:
    return getattr(_held, "lock", None)


def _separate_folders(config: Config, cpp_extension: Any) -> None:
    import hashlib

    torch = sys.modules["torch"]

    def build_directory(name: str, verbose: bool) -> str:
        root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
        facts = [
            config.work,
            sys.version,
            torch.__file__,
            torch.__version__,
            os.getenv("TORCH_CUDA_ARCH_LIST"),
        ]
        folder = Path(
            root, f"torch{torch.__version__}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:10]}", name
        )
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)

    cpp_extension._get_build_directory = functools.wraps(cpp_extension._get_build_directory)(build_directory)


def _one_at_a_time(config: Config, cpp_extension: Any, load: Callable[..., object]) -> Callable[..., object]:
    import inspect

    @functools.wraps(load)
    def locked(*arguments: object, **options: object) -> object:
        given = inspect.signature(load).bind(*arguments, **options).arguments
        name = given["name"]
        if config.port:
            scripts.restore_compilers(config, name)
        folder = given.get("build_directory") or cpp_extension._get_build_directory(name, False)
        with Path(folder, _LOCK).open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                _held.lock = file.fileno()
            except OSError:
                pass  # this file system has no such locks, so torch's own guards the folder
            try:
                module = load(*arguments, **options)
            finally:
                _held.lock = None
        # pybind11 used to register it, and code such as StyleGAN2-ada's then imports it by name.
        if isinstance(module, ModuleType) and (name not in sys.modules or name in _loaded):
            sys.modules[name] = module
            _loaded.add(name)
        return module

    return locked


def _pass_the_lock_to_ninja(cpp_extension: Any) -> None:
    """Make the next process wait for a ninja whose Python was killed, since it goes on writing."""
    subprocess = cpp_extension.subprocess

    def run(*arguments: object, **options: object) -> object:
        done = subprocess.run(*arguments, **({"pass_fds": [_lock()]} if _lock() else {}), **options)
        # torch shows what it has caught of ninja's output only after a failure.
        for line in os.fsdecode(done.stdout or "").splitlines():
            if line.startswith(table.LEAD):
                print(line, file=sys.stderr)
        return done

    cpp_extension.subprocess = SimpleNamespace(**{**vars(subprocess), "run": run})
