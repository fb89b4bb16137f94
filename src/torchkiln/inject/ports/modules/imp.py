"""What build scripts used of `imp`, which Python 3.12 removed."""

from __future__ import annotations

import importlib
import sys
from importlib import machinery, util
from pathlib import Path
from types import ModuleType
from typing import IO, Any, Sequence

PY_SOURCE, C_EXTENSION, PKG_DIRECTORY = 1, 3, 5
new_module, reload = ModuleType, importlib.reload


def load_source(name: str, pathname: str, file: object = None) -> ModuleType:
    return _load(name, machinery.SourceFileLoader(name, pathname))


def load_dynamic(name: str, pathname: str, file: object = None) -> ModuleType:
    return _load(name, machinery.ExtensionFileLoader(name, pathname))


def find_module(
    name: str, path: Sequence[str] | None = None
) -> tuple[IO[bytes] | None, str, tuple[str, str, int]]:
    spec = machinery.PathFinder.find_spec(name, path)
    if not spec or not spec.origin:
        raise ImportError(f"No module named {name!r}", name=name)
    file = Path(spec.origin)
    if spec.submodule_search_locations:
        return None, str(file.parent), ("", "", PKG_DIRECTORY)
    return file.open("rb"), str(file), (file.suffix, "rb", PY_SOURCE if file.suffix == ".py" else C_EXTENSION)


def load_module(name: str, file: object, pathname: str, description: tuple[str, str, int]) -> ModuleType:
    if description[2] == C_EXTENSION:
        return load_dynamic(name, pathname)
    return load_source(name, f"{pathname}/__init__.py" if description[2] == PKG_DIRECTORY else pathname)


def _load(name: str, loader: Any) -> ModuleType:
    spec: Any = util.spec_from_file_location(name, loader.path, loader=loader)
    module = sys.modules[name] = util.module_from_spec(spec)
    loader.exec_module(module)
    return module
