"""Fill in what the variants table does not know of a torch, from its files and its CUDA compiler."""

import re
from dataclasses import replace
from pathlib import Path

from torchkiln import process, report
from torchkiln.errors import Unavailable
from torchkiln.host.toolkit import newest_gcc
from torchkiln.model import archs, gpu_support
from torchkiln.model.torch import CudaRelease, TorchBuild
from torchkiln.toolchain import conda
from torchkiln.toolchain.cuda import sources
from torchkiln.upstream import facts


def resolved(build: TorchBuild, cuda_home: Path | None, *, announce: bool = True) -> TorchBuild:
    if not (build.unread_wheel or build.environment or (build.cuda and not build.cuda.compiler_archs)):
        return build
    build = facts.read(build)
    if build.cuda:
        release = build.cuda if build.cuda.compiler_archs else _ask_nvcc(build.cuda, cuda_home)
        # A sibling's or a neighbour's archs may suit another CUDA.
        usable = tuple(arch for arch in build.archs if arch in release.compiler_archs)
        build = replace(build, cuda=release, archs=usable or (archs.bare(release.compiler_archs[0]),))
    if announce:
        report.info(f"torch {build}: {_describe(build)}")
    return build


def _ask_nvcc(release: CudaRelease, home: Path | None) -> CudaRelease:
    try:
        toolkit = home or conda.prefix(sources.nvcc_request(release.version)).path
    except Unavailable as error:
        raise Unavailable(
            error.message, f"install CUDA {release.version}, and pass --cuda-home DIR"
        ) from error
    sources.nvcc_version(toolkit / "bin/nvcc")
    named = set(re.findall(r"'sm_(\d+)(\d[af]?)'", process.run([toolkit / "bin/nvcc", "--help"]).stdout))
    limit = newest_gcc(toolkit)
    if not named or not limit:
        raise Unavailable(
            f"the nvcc in {toolkit} does not tell its archs and its gcc", "pass a whole toolkit"
        )
    listed = sorted(map(".".join, named), key=lambda arch: (gpu_support.capability(arch), arch))
    return replace(release, gcc=limit, compiler_archs=tuple(listed))


def _describe(build: TorchBuild) -> str:
    facts = [
        f"C++{build.cxx_standard}",
        f"{'new' if build.cxx11_abi else 'old'} C++ ABI",
        f"glibc {build.glibc}",
    ]
    if build.cuda:
        facts += [f"its own archs {' '.join(build.archs)}", f"oldest driver {build.cuda.driver or 'unknown'}"]
    return ", ".join(facts)
