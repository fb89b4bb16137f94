"""A whole toolchain: chosen from a torch, a Python and archs without a large download, and then activated."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from torchkiln import settings
from torchkiln.host import gpu
from torchkiln.inject import config, resources
from torchkiln.inject.pool import MEMORY_UNIT
from torchkiln.inject.ports import sections
from torchkiln.model import archs as arch_lists, platforms
from torchkiln.model.records import Substitution
from torchkiln.model.torch import FormatName, TorchBuild
from torchkiln.store import cache, hashing
from torchkiln.toolchain import activation, compilers, layers, providers, torch
from torchkiln.toolchain.activation import Environment
from torchkiln.toolchain.cuda import Cuda

_TORCH_HEADERS = ("ATen", "c10", "caffe2", "pybind11", "torch")
NO_GPU = "no GPU here, so kernels are compiled for arch {}; --cuda-arch names another"


@dataclass(frozen=True, kw_only=True)
class ToolchainOptions:
    """The options that every command that compiles has."""

    cuda_archs: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    cuda_home: Path | None = None
    fast_compile: bool = True
    port: bool = True
    origin: str | None = None  # as --toolchain says
    provider: providers.Provider = field(default_factory=providers.Fetched)  # what `origin` came to


@dataclass(frozen=True)
class Tools:
    """The parts of a toolchain, on this machine."""

    python: layers.Python
    gcc: compilers.Gcc
    build_tools: providers.BuildTools
    device: providers.DeviceCompiler | None

    @property
    def versions(self) -> dict[str, str]:
        device: dict[str, str] = {self.device.kind: self.device.version} if self.device else {}
        return {"gcc": self.gcc.version, "sysroot": self.gcc.glibc, **device}

    @property
    def substitutions(self) -> tuple[Substitution, ...]:
        parts = (self.python, self.gcc, self.build_tools, self.device)
        return tuple(dict.fromkeys(one for part in parts if part for one in part.substitutions))


@dataclass(frozen=True)
class Toolchain:
    wanted: TorchBuild
    torch: torch.TorchChoice  # `wanted`, or what stands in for it
    archs: tuple[str, ...]
    gcc: int
    device: providers.DeviceSource | None
    provider: providers.Provider

    @property
    def substitutions(self) -> tuple[Substitution, ...]:
        """Those that are known before anything is fetched."""
        found, cuda = self.torch.substitutions(self.wanted), self.wanted.cuda
        if self.device and cuda and self.device.version != cuda.version:
            found += (Substitution(self.device.kind, cuda.version, self.device.version),)
        return found

    @cached_property
    def tools(self) -> Tools:
        """Fetch what the cache lacks, side by side."""
        with ThreadPoolExecutor() as pool:
            python = pool.submit(copy_context().run, self.provider.python, self.torch.python)
            gcc = pool.submit(copy_context().run, self.provider.gcc, self.gcc, self.wanted)
            tools = pool.submit(copy_context().run, self.provider.build_tools, self.torch.python)
            device = pool.submit(copy_context().run, self.device.fetch) if self.device else None
            if self.wanted.format is FormatName.WHEEL:
                torch.fetch(self.torch)
        compiler = replace(device.result(), identity=self.device.identity) if device and self.device else None
        return Tools(python.result(), gcc.result(), tools.result(), compiler)

    def activate(self, folder: Path, torch_site: Path | None = None) -> Environment:
        """Lay the compilers out in `folder`. `torch_site` is where a build sees torch, if elsewhere."""
        tools, layout, root = self.tools, config.Layout(folder), settings.cache_dir()
        site, gcc = torch_site or torch.fetch(self.torch).site_packages, tools.gcc
        reports = (layout.asked, layout.calls, layout.compiles, layout.linked)
        for made in (layout.wrappers, layout.tools, layout.scratch, *reports):
            made.mkdir(parents=True, exist_ok=True)
        activation.copy_code(layout.code)
        sections.write_all(layout.ports)
        activation.write_script(layout.copier, 'exec cp "$STEP.zip" "$STEP.o"')
        for name in compilers.BINUTILS:
            (layout.tools / name).symlink_to(gcc.programs[name])
        activation.link_all(layout.tools, tools.build_tools.programs)
        cores, memory = settings.max_jobs() or resources.cores(), resources.free_memory() // MEMORY_UNIT
        facts = config.Config(
            work=str(folder),
            cache=str(root),
            programs={name: str(gcc.programs[name]) for name in ("gcc", "g++")},
            identity=f"{gcc.identity} {gcc.version} {hashing.tree_sha256(activation.CODE / 'compiler')}",
            toolchain=[str(one) for one in (*settings.caches(), site, *gcc.folders)],
            torch_headers=[str(site / "torch/include" / name) for name in _TORCH_HEADERS],
            pool=config.Pool(str(root / "jobs"), cores, max(1, memory)),
            ccache=str(tools.build_tools.ccache or ""),
            # The last map that matches wins.
            flags=[
                *(f"-ffile-prefix-map={one}=/torchkiln" for one in settings.caches()),
                f"-ffile-prefix-map={folder}=/build",
            ],
            link_flags=gcc.link_flags,
        )
        facts.write()
        environment = Environment(
            facts, self._variables(layout, site), tools.python.executable, self.provider.is_local
        )
        for name, program in {"gcc": "gcc", "cc": "gcc", "g++": "g++", "c++": "g++"}.items():
            environment.write_wrapper(layout.wrappers / name, program)
        gpus = accelerator(self.wanted)
        return (
            gpus.activate(environment, tools.device, self.archs, site)
            if gpus and tools.device
            else environment
        )

    def _variables(self, layout: config.Layout, torch_site: Path) -> dict[str, str]:
        return {
            "PATH": f"{layout.wrappers}:{layout.tools}",
            "CC": str(layout.wrappers / "gcc"),
            "CXX": str(layout.wrappers / "g++"),
            # Python's own link line would write its folder into the library.
            "LDSHARED": f"{layout.wrappers / 'gcc'} -shared",
            "LDCXXSHARED": f"{layout.wrappers / 'g++'} -shared",
            "AR": str(layout.tools / "ar"),
            "CMAKE_PREFIX_PATH": str(torch_site / "torch/share/cmake"),
            "TORCHKILN_BUILD_VARIANT": str(self.wanted.variant),
            config.VARIABLE: str(layout.config),
        }


def choose(
    wanted: TorchBuild,
    python: str,
    archs: Sequence[str] = (),
    *,
    cuda_compilers: Sequence[str] = ("nvcc",),
    sibling_torch: bool = False,
    cuda_home: Path | None = None,
    provider: providers.Provider | None = None,
) -> Toolchain:
    """With no archs, it compiles for those of the torch."""
    platforms.require_buildable(wanted.platform)
    cache.require_usable_path()
    gcc, device = wanted.gcc, None
    if gpus := accelerator(wanted):
        archs, device = gpus.archs(archs), gpus.source(cuda_compilers, cuda_home)
        gcc = min(gcc, gpus.newest_gcc(device) or gcc)
    chosen = torch.choose(wanted, python, sibling=sibling_torch)
    return Toolchain(
        wanted, chosen, tuple(archs) if gpus else (), gcc, device, provider or providers.Fetched()
    )


def accelerator(build: TorchBuild) -> providers.Accelerator | None:
    return Cuda(build, build.cuda) if build.cuda else None


def local_archs(build: TorchBuild, options: ToolchainOptions, stated: Sequence[str] = ()) -> tuple[str, ...]:
    """Choose archs for this machine: by the command line, else `TORCH_CUDA_ARCH_LIST`, else its GPUs.

    Where a recipe has `stated` a GPU's arch as 9.0a, its kernels need what plain 9.0 lacks.
    """
    if not (gpus := accelerator(build)) or options.cuda_archs:
        return options.cuda_archs
    if text := options.env.get("TORCH_CUDA_ARCH_LIST") or settings.get("TORCH_CUDA_ARCH_LIST"):
        return arch_lists.parse(text)
    present = [device.arch for device in gpu.gpus()]
    chosen: tuple[str, ...] = ()
    for own in present:
        specific = (arch for arch in map(arch_lists.bare, stated) if arch in (f"{own}a", f"{own}f"))
        chosen += tuple(specific) or gpus.archs_for_gpus([own])
    return arch_lists.parse(" ".join(chosen)) if chosen else ()


def archs_without_a_gpu(build: TorchBuild) -> tuple[str, ...]:
    """Return one arch that nearly every variant has and every kernel suits, with PTX for later GPUs."""
    gpus = accelerator(build)
    return arch_lists.with_ptx(gpus.archs_for_gpus(["8.0"])) if gpus else ()


def gpus_of(archs: Sequence[str]) -> list[str]:
    """Turn `("8.0", "9.0", "9.0a+PTX")` into `["8.0", "9.0"]`."""
    return list(dict.fromkeys(arch_lists.bare(arch).rstrip("af") for arch in archs))


def gpu_to_tell_of(archs: Sequence[str]) -> str:
    """Return the arch that a user's build script hears of. None is named if the real GPU has just that."""
    wanted = gpus_of(archs)
    is_real = len(wanted) == 1 and {one.arch for one in gpu.gpus()} == {*wanted}
    return wanted[-1] if wanted and not is_real else ""
