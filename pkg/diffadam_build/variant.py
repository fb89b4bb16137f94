"""Decides which variant to build, and with which CUDA compiler."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from .archs import Arch, default_archs, parse_archs
from .device import DeviceCompiler, Nvcc, Nvrtc
from .errors import BuildError
from .torch_install import Torch


@dataclass(frozen=True)
class Variant:
    name: str
    compiler: DeviceCompiler | None
    archs: list[Arch]


def choose_variant(torch: Torch) -> Variant:
    """Follows TORCHKILN_BUILD_VARIANT, or else the installed torch."""
    asked = os.environ.get("TORCHKILN_BUILD_VARIANT", "").strip().lower()
    name = asked or ("cu" + torch.cuda.replace(".", "") if torch.cuda else "cpu")
    if name == "cpu":
        return Variant(name, None, [])
    match = re.fullmatch(r"cu(\d\d)\d", name)
    if not match:
        raise BuildError(f"TORCHKILN_BUILD_VARIANT must be like cpu or cu116, not {name!r}.")
    compiler = _find_compiler(torch, name, major=int(match[1]))
    if not asked:
        name = f"cu{compiler.cuda[0]}{compiler.cuda[1]}"
    archs = parse_archs(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    return Variant(name, compiler, archs or default_archs(compiler.cuda))


def _find_compiler(torch: Torch, variant: str, major: int) -> DeviceCompiler:
    seen = []
    for kind, path in _candidates(torch):
        compiler = kind.at(path)
        if compiler.cuda[0] == major:
            return compiler
        seen.append(f"{compiler.name} at {path}")
    raise BuildError(
        f"a {variant} build needs a CUDA {major} compiler; found {', '.join(seen) or 'none'}. "
        "Set CUDA_HOME to such a toolkit, or set TORCHKILN_BUILD_VARIANT=cpu to build "
        "without GPU support."
    )


def _candidates(torch: Torch) -> list[tuple[type[Nvcc] | type[Nvrtc], Path]]:
    library = os.environ.get("TORCHKILN_BUILD_NVRTC")
    if library:
        return [(Nvrtc, Path(library).absolute())]
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        return [(Nvcc, Path(home, "bin", "nvcc").absolute())]
    nvccs = [Path(found) for found in map(shutil.which, ["nvcc", "/usr/local/cuda/bin/nvcc"]) if found]
    # A CUDA build of torch brings NVRTC with it, so no toolkit is needed.
    folders = [torch.lib, *sorted(torch.root.parent.glob("nvidia/*/lib"))]
    nvrtcs = [
        path
        for folder in folders
        for path in sorted(folder.glob("libnvrtc*.so*"))
        if re.match(r"libnvrtc(-[0-9a-f]{8})?\.so", path.name)
    ]
    return [*((Nvcc, path) for path in nvccs[:1]), *((Nvrtc, path) for path in nvrtcs[:1])]
