"""Reads what a build needs from the installed torch. Importing it would take seconds."""

from __future__ import annotations

import importlib.util
import re
import site
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError


@dataclass(frozen=True)
class Torch:
    root: Path
    version: str
    cuda: str | None
    include: Path
    lib: Path
    cxx11_abi: bool

    @property
    def release(self) -> tuple[int, int]:
        major, minor = re.findall(r"\d+", self.version)[:2]
        return int(major), int(minor)

    @property
    def cxx_standard(self) -> int:
        return 14 if self.release < (2, 1) else 17 if self.release < (2, 12) else 20


def find_torch() -> Torch:
    root = _find_package()
    facts = dict(re.findall(r"^(\w+)[^=\n]*= *['\"](.*)['\"]", (root / "version.py").read_text(), re.M))
    # conda-forge keeps the headers and libraries in the environment's prefix.
    prefixes = [root, *list(root.parents)[3:4], Path(sys.prefix)]
    lib = _folder_with(prefixes, "lib", "libc10.so")
    torch = Torch(
        root=root,
        version=facts["__version__"].partition("+")[0],
        cuda=facts.get("cuda"),
        include=_folder_with(prefixes, "include", "torch/library.h"),
        lib=lib,
        cxx11_abi=b"NS_14SourceLocationENSt7__cxx11" in (lib / "libc10.so").read_bytes(),
    )
    if torch.release < (1, 10):
        raise BuildError(f"diffadam needs torch 1.10 or later, but {torch.version} is installed.")
    return torch


def _find_package() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec and spec.origin:
        return Path(spec.origin).parent
    # pip's build isolation hides the target environment from imports, but it is still on disk.
    for folder in (sysconfig.get_paths()["platlib"], site.getusersitepackages()):
        if Path(folder, "torch", "version.py").is_file():
            return Path(folder, "torch")
    raise BuildError(
        "diffadam is compiled against the torch that will load it, and none is installed here. "
        "Install torch first; with uv or `python -m build`, also turn build isolation off."
    )


def _folder_with(prefixes: list[Path], name: str, member: str) -> Path:
    for prefix in prefixes:
        if (prefix / name / member).is_file():
            return prefix / name
    raise BuildError(f"the torch in {prefixes[0]} lacks {name}/{member}. Reinstall it.")
