"""What build scripts used of `numpy.distutils` and its modules, apart from Fortran."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import Any

import numpy
import setuptools

Extension = setuptools.Extension


def setup(**attributes: Any) -> Any:
    for extension in attributes.get("ext_modules", ()):
        extension.include_dirs += get_numpy_include_dirs()
    return setuptools.setup(**attributes)


def get_numpy_include_dirs() -> list[str]:
    return [numpy.get_include()]


def get_info(name: str, notfound_action: int = 0) -> dict[str, list[str]]:
    """Describe the library of this name, or give nothing if the linker would not find it."""
    asked = subprocess.check_output([*os.environ.get("CC", "cc").split(), f"-print-file-name=lib{name}.so"])
    file = Path(os.fsdecode(asked).strip())
    return {"libraries": [name], "library_dirs": [str(file.parent)]} if file.is_absolute() else {}
