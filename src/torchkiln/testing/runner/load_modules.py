"""`load_modules.py FILE...`: load compiled files, named as they lie below site-packages, beside torch."""

from __future__ import annotations

import ctypes
import importlib
import os
import re
import sys
import traceback
from contextlib import suppress
from importlib import util
from pathlib import Path
from typing import Any


def _load(name: str) -> None:
    file = next(Path(folder, name) for folder in sys.path if Path(folder, name).is_file())
    module = name.partition(".")[0].replace("/", ".")
    if module in sys.modules:  # by way of its package
        return
    if not hasattr(ctypes.CDLL(str(file), os.RTLD_NOW), f"PyInit_{module.rpartition('.')[2]}"):
        return
    spec: Any = util.spec_from_file_location(module, file)
    try:
        spec.loader.exec_module(util.module_from_spec(spec))
    except Exception as error:
        # These are the fault of Python code that it imports, or of a machine with no GPU.
        in_python = traceback.extract_tb(error.__traceback__)[-1].filename.endswith(".py")
        lacks_package = isinstance(error, ImportError) and error.name not in (None, module)
        if not (in_python or lacks_package or re.search("NVIDIA driver|CUDA", str(error))):
            raise


def _status(name: str, *, after_its_package: bool) -> int:
    """Each gets a process, since two modules may register the same operators."""
    child = os.fork()
    if child:
        return os.waitpid(child, 0)[1]
    status = 1
    try:
        if after_its_package:
            with suppress(Exception):
                importlib.import_module(name.rpartition("/")[0].replace("/", "."))
        _load(name)
        status = 0
    except Exception:
        if after_its_package:
            traceback.print_exc()
    finally:
        os._exit(status)


def main() -> None:
    del sys.path[0]  # the runner's own modules must not hide the package's
    importlib.import_module("torch")
    for name in sys.argv[1:]:
        status = _status(name, after_its_package=False) and _status(name, after_its_package=True)
        if status:
            crash = f": it ends Python with signal {os.WTERMSIG(status)}" * os.WIFSIGNALED(status)
            sys.exit(f"{name} does not load{crash}")


if __name__ == "__main__":
    main()
