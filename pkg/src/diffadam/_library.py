"""Loads the host library, and tells how it was built."""

from __future__ import annotations

import copy
import json
import re
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).resolve().parent / "lib"


def release_of(version: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)


TORCH_RELEASE = release_of(torch.__version__)


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / "build.json").read_text())
    return manifest


def _load() -> dict[str, Any]:
    rebuild = "pip install --force-reinstall --no-deps --no-cache-dir"
    try:
        manifest = read_manifest(FOLDER)
    except FileNotFoundError:
        raise ImportError(
            f"the diffadam in {FOLDER.parent} has not been compiled. Install it with pip."
        ) from None
    built = (release_of(manifest["torch"]), manifest["cxx11_abi"])
    if built != (TORCH_RELEASE, torch.compiled_with_cxx11_abi()):
        abi = "new" if manifest["cxx11_abi"] else "old"
        raise ImportError(
            f"diffadam was built for torch {manifest['torch']} with the {abi} C++ ABI, but torch "
            f"{torch.__version__} is installed. Install the wheel for this torch, or build again "
            f"from source with `{rebuild}`."
        )
    torch.ops.load_library(str(FOLDER / "libdiffadam.so"))
    return manifest


MANIFEST = _load()
operators = torch.ops._diffadam


def build_info() -> dict[str, Any]:
    """Describes this build: its version, variant, torch, cuda, archs and compiler."""
    keys = ("version", "variant", "torch", "cuda", "archs", "compiler")
    return {key: copy.copy(MANIFEST[key]) for key in keys}
