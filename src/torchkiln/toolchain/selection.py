"""A wheel cell's whole toolchain: chosen first, without a large download, and then fetched."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path

from torchkiln.model import platforms
from torchkiln.model.cell import Cell
from torchkiln.model.records import Substitution
from torchkiln.model.torch import TorchBuild
from torchkiln.toolchain import build_tools, compilers, cuda, layers, torch


@dataclass(frozen=True)
class Compilers:
    python: layers.Python
    gcc: compilers.Gcc
    build_tools: build_tools.BuildTools
    cuda: cuda.CudaCompiler | None
    cuda_identity: str
    substitutions: tuple[Substitution, ...]

    @property
    def versions(self) -> dict[str, str]:
        device: dict[str, str] = {self.cuda.kind: self.cuda.version} if self.cuda else {}
        return {"gcc": self.gcc.version, "sysroot": self.gcc.glibc, **device}


@dataclass(frozen=True)
class Toolchain:
    torch: layers.Layer
    compilers: Compilers
    substitutions: tuple[Substitution, ...]
    scripts_torch: layers.Layer  # which a build script imports: another only for a cross-build


@dataclass(frozen=True)
class ToolchainChoice:
    cell: Cell
    torch: torch.TorchChoice
    gcc: int
    cuda: cuda.CudaSource | None

    @property
    def substitutions(self) -> tuple[Substitution, ...]:
        return self.torch.substitutions(self.cell) + cuda.substitutions(self.cuda, self.cell.cuda)

    def fetch(self) -> Toolchain:
        with ThreadPoolExecutor() as pool:
            torch_layer = pool.submit(copy_context().run, torch.fetch, self.torch)
            tools = fetch_compilers(self.cell, self.cuda)
        imported = torch.fetch(torch.for_scripts(self.torch))
        return Toolchain(torch_layer.result(), tools, self.substitutions + tools.substitutions, imported)


def fetch_compilers(cell: Cell, source: cuda.CudaSource | None) -> Compilers:
    with ThreadPoolExecutor() as pool:
        python = pool.submit(copy_context().run, layers.python, cell.python)
        gcc = pool.submit(
            copy_context().run, compilers.gcc, gcc_for(cell.torch, source), cell.torch.glibc, cell.platform
        )
        tools = pool.submit(copy_context().run, build_tools.fetch, cell.python)
        device = source.fetch() if source else None
    replaced = python.result().substitutions + gcc.result().substitutions + tools.result().substitutions
    return Compilers(
        python=python.result(),
        gcc=gcc.result(),
        build_tools=tools.result(),
        cuda=device,
        cuda_identity=source.identity if source else "",
        substitutions=tuple(dict.fromkeys(replaced + (device.substitutions if device else ()))),
    )


def choose(
    cell: Cell, *, cuda_compilers: Sequence[str], sibling_torch: bool, cuda_home: Path | None
) -> ToolchainChoice:
    platforms.require_buildable(cell.platform)
    device = cuda.choose(cell.cuda, cuda_compilers, cuda_home) if cell.cuda else None
    return ToolchainChoice(
        cell, torch.choose(cell, sibling=sibling_torch), gcc_for(cell.torch, device), device
    )


def gcc_for(build: TorchBuild, device: cuda.CudaSource | None) -> int:
    """NVRTC never calls gcc, so such cells keep torch's gcc and share their host code."""
    limit = build.cuda if device and device.kind == "nvcc" else None
    return min(build.gcc, limit.gcc) if limit else build.gcc
