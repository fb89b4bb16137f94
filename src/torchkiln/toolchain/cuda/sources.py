"""Choose a CUDA compiler. Each place that one can come from is a `DeviceSource`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import process
from torchkiln.errors import BadInput, Unavailable
from torchkiln.model import platforms, table
from torchkiln.model.records import Substitution
from torchkiln.model.torch import CudaRelease
from torchkiln.model.versions import numbers, release_of
from torchkiln.store import cache, hashing
from torchkiln.toolchain import conda, layers
from torchkiln.toolchain.cuda import archives, debian
from torchkiln.toolchain.providers import DeviceCompiler, DeviceSource, Kind

# The libraries themselves come with torch, whose own headers include some of these.
_HEADER_PACKAGES = ("libcublas", "libcusparse", "libcusolver", "libcufft", "libcurand")


def choose(cuda: CudaRelease, accepted: Sequence[str], home: Path | None) -> DeviceSource:
    """Return the best of the compilers that a project accepts. An exact one beats a substitute."""
    nvcc, nvrtc = "nvcc" in accepted, "nvrtc" in accepted
    if home and nvcc:
        return _LocalToolkit.examine(home, cuda)
    if nvcc and cuda.major >= 13 and platforms.default() != platforms.LINUX_64:
        return _WheelNvcc(cuda.version)
    if cuda.major >= 12:
        return _CondaNvcc(cuda.version) if nvcc else _CondaNvrtc(cuda.version)
    if nvrtc:
        return _CondaNvrtc(cuda.version)
    if cuda.redist and archives.available(cuda.redist):
        return _NvidiaArchives(cuda.version, cuda.redist)
    if cuda.debian:
        return _DebianNvcc(cuda.debian)
    raise Unavailable(
        f"{cuda.variant} needs nvcc {cuda.version}, which no package registry has",
        f"install CUDA {cuda.version} and pass --cuda-home DIR, or set TORCHKILN_IMAGE to a container image "
        "that holds it",
    )


def nvcc_request(version: str) -> conda.Request:
    development = ("cuda-cudart", "cuda-driver", "cuda-nvrtc", *_HEADER_PACKAGES)
    specs = (
        f"cuda-version={version}",
        "cuda-nvcc-impl",
        "cuda-profiler-api",
        *(f"{name}-dev" for name in development),
    )
    return conda.Request(f"nvcc{version}", specs, (*_HEADER_PACKAGES, "cuda-nvrtc", "libnvjitlink"))


def nvrtc_request(version: str) -> conda.Request:
    if numbers(version) >= (12,):
        specs: tuple[str, ...] = (f"cuda-version={version}", "cuda-nvrtc")
    else:
        specs = (f"cudatoolkit={version}",)
    runtime = (
        "_libgcc_mutex",
        "_openmp_mutex",
        "libgcc",
        "libgcc-ng",
        "libgomp",
        "libstdcxx",
        "libstdcxx-ng",
    )
    return conda.Request(f"nvrtc{version}", specs, (*runtime, "cuda-version"))


def nvcc_version(nvcc: Path) -> str:
    match = re.search(r"\bV(\d+\.\d+\.\d+)", process.run([nvcc, "--version"], check=False).stdout)
    if not match:
        raise BadInput(f"{nvcc} does not answer as nvcc does", "pass the folder of a CUDA toolkit")
    return match[1]


def _toolkit(folder: Path, substitutions: tuple[Substitution, ...] = ()) -> DeviceCompiler:
    return DeviceCompiler("nvcc", nvcc_version(folder / "bin/nvcc"), folder, substitutions)


@dataclass(frozen=True)
class _LocalToolkit:
    home: Path
    version: str
    identity: str
    kind: Kind = "nvcc"

    @classmethod
    def examine(cls, home: Path, cuda: CudaRelease) -> "_LocalToolkit":
        nvcc = home / "bin/nvcc"
        if not nvcc.is_file():
            raise BadInput(f"--cuda-home {home} has no bin/nvcc", "pass the folder of a CUDA toolkit")
        full = nvcc_version(nvcc)
        if numbers(full)[0] != cuda.major:
            raise BadInput(
                f"--cuda-home {home} is CUDA {full}, which cannot build {cuda.variant}",
                f"pass a CUDA {cuda.version} toolkit, or select its variant with --variant",
            )
        # A user's toolkit can be patched in place, so its version alone does not identify it.
        programs = [file for file in sorted([*home.glob("bin/*"), *home.glob("nvvm/*/*")]) if file.is_file()]
        files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in programs]
        return cls(home.resolve(), release_of(full), f"local-{full}-{hashing.value_sha256(files)[:12]}")

    def fetch(self) -> DeviceCompiler:
        return _toolkit(self.home)


@dataclass(frozen=True)
class _CondaNvcc:
    version: str
    kind: Kind = "nvcc"

    @property
    def identity(self) -> str:
        return nvcc_request(self.version).entry_name

    def fetch(self) -> DeviceCompiler:
        prefix = conda.prefix(nvcc_request(self.version))
        return _toolkit(prefix.path, prefix.substitutions)


@dataclass(frozen=True)
class _WheelNvcc:
    """From NVIDIA's own wheels. The libraries and their headers come with torch."""

    version: str
    kind: Kind = "nvcc"

    @property
    def identity(self) -> str:
        return f"wheels-{self.version}"

    def fetch(self) -> DeviceCompiler:
        parts = ("cuda-nvcc", "cuda-crt", "nvvm", "cuda-cccl", "cuda-runtime", "cuda-profiler-api")
        wheels = [f"nvidia-{part}=={self.version}.*" for part in parts]
        site = layers.of_wheels(wheels, table.nearest_python(())).site_packages
        return _toolkit(site / "nvidia" / f"cu{numbers(self.version)[0]}")


@dataclass(frozen=True)
class _CondaNvrtc:
    version: str
    kind: Kind = "nvrtc"

    @property
    def identity(self) -> str:
        return nvrtc_request(self.version).entry_name

    def fetch(self) -> DeviceCompiler:
        prefix = conda.excerpt(nvrtc_request(self.version), lambda name: "lib/libnvrtc" in name)
        library = max(prefix.path.rglob("libnvrtc.so.*"), key=lambda path: len(path.name)).resolve()
        return DeviceCompiler("nvrtc", library.name.partition(".so.")[2], library, prefix.substitutions)


@dataclass(frozen=True)
class _NvidiaArchives:
    version: str
    release: str
    kind: Kind = "nvcc"

    @property
    def identity(self) -> str:
        return archives.entry_name(self.release)

    def fetch(self) -> DeviceCompiler:
        found = _toolkit(archives.toolkit(self.release))
        if release_of(found.version) == self.version:
            return found
        return replace(found, substitutions=(Substitution("nvcc", self.version, found.version),))


@dataclass(frozen=True)
class _DebianNvcc:
    suite: str
    kind: Kind = "nvcc"

    @property
    def version(self) -> str:
        return debian.cuda_version(self.suite)

    @property
    def identity(self) -> str:
        return cache.keyed(
            f"debian-{self.suite}", [package.sha256 for package in debian.packages(self.suite)]
        )

    def fetch(self) -> DeviceCompiler:
        return _toolkit(debian.toolkit(self.suite, self.identity))
