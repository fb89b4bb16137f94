"""Choose a CUDA compiler, among the places that one can come from."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln import process
from torchkiln.errors import BadInput, Unavailable
from torchkiln.model import platforms, table
from torchkiln.model.records import Substitution
from torchkiln.model.torch import CudaRelease
from torchkiln.model.versions import numbers, release_of
from torchkiln.store import cache
from torchkiln.toolchain import conda, layers
from torchkiln.toolchain.cuda import archives, debian
from torchkiln.toolchain.providers import DeviceCompiler, DeviceSource

# The libraries themselves come with torch, whose own headers include some of these.
_HEADER_PACKAGES = ("libcublas", "libcusparse", "libcusolver", "libcufft", "libcurand")


def choose(cuda: CudaRelease, accepted: Sequence[str], home: Path | None) -> DeviceSource:
    """Return the best of the compilers that a project accepts. An exact one beats a substitute."""
    nvcc, nvrtc = "nvcc" in accepted, "nvrtc" in accepted
    version = cuda.version
    if home and nvcc:
        return _local_toolkit(home, cuda)
    if nvcc and cuda.major >= 13 and platforms.default() != platforms.LINUX_64:
        return DeviceSource("nvcc", version, f"wheels-{version}", lambda: _nvcc_from_wheels(version))
    if nvcc and cuda.major >= 12:
        return DeviceSource("nvcc", version, nvcc_request(version).entry_name, lambda: _conda_nvcc(version))
    if nvrtc:
        return DeviceSource(
            "nvrtc", version, nvrtc_request(version).entry_name, lambda: _conda_nvrtc(version)
        )
    if (release := cuda.redist) and archives.available(release):
        return DeviceSource(
            "nvcc", version, archives.entry_name(release), lambda: _nvidias_nvcc(version, release)
        )
    if suite := cuda.debian:
        name = cache.keyed(f"debian-{suite}", [package.sha256 for package in debian.packages(suite)])
        return DeviceSource(
            "nvcc", debian.cuda_version(suite), name, lambda: _toolkit(debian.toolkit(suite, name))
        )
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


def _local_toolkit(home: Path, cuda: CudaRelease) -> DeviceSource:
    if not (home / "bin/nvcc").is_file():
        raise BadInput(f"--cuda-home {home} has no bin/nvcc", "pass the folder of a CUDA toolkit")
    found = _toolkit(home.resolve())
    if numbers(found.version)[0] != cuda.major:
        raise BadInput(
            f"--cuda-home {home} is CUDA {found.version}, which cannot build {cuda.variant}",
            f"pass a CUDA {cuda.version} toolkit, or select its variant with --variant",
        )
    # A user's toolkit can be patched in place, so its version alone does not identify it.
    programs = [file for file in sorted([*home.glob("bin/*"), *home.glob("nvvm/*/*")]) if file.is_file()]
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in programs]
    return DeviceSource("nvcc", release_of(found.version), cache.keyed("local", files), lambda: found)


def _conda_nvcc(version: str) -> DeviceCompiler:
    prefix = conda.prefix(nvcc_request(version))
    return _toolkit(prefix.path, prefix.substitutions)


def _nvcc_from_wheels(version: str) -> DeviceCompiler:
    """Install NVIDIA's own wheels. The libraries and their headers come with torch."""
    parts = ("cuda-nvcc", "cuda-crt", "nvvm", "cuda-cccl", "cuda-runtime", "cuda-profiler-api")
    site = layers.of_wheels(
        [f"nvidia-{part}=={version}.*" for part in parts], table.nearest_python(())
    ).site_packages
    return _toolkit(site / "nvidia" / f"cu{numbers(version)[0]}")


def _conda_nvrtc(version: str) -> DeviceCompiler:
    prefix = conda.excerpt(nvrtc_request(version), lambda name: "lib/libnvrtc" in name)
    library = max(prefix.path.rglob("libnvrtc.so.*"), key=lambda path: len(path.name)).resolve()
    return DeviceCompiler("nvrtc", library.name.partition(".so.")[2], library, prefix.substitutions)


def _nvidias_nvcc(version: str, release: str) -> DeviceCompiler:
    found = _toolkit(archives.toolkit(release))
    if release_of(found.version) == version:
        return found
    return replace(found, substitutions=(Substitution("nvcc", version, found.version),))
