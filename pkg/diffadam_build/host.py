"""The host library. Nothing here depends on the variant, so all variants share its bytes."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from .jobs import Job, output_of
from .torch_install import Torch

LIBRARY = "libdiffadam.so"

_COMMON_FLAGS = [
    "-fPIC",
    "-fvisibility=hidden",
    "-fvisibility-inlines-hidden",
    "-ffunction-sections",
    "-ffp-contract=off",  # every instruction set, and the GPU, must round alike
    "-DNDEBUG",
    "-g0",
]
# Slowest first. The two maths flags change no result; they let square roots and selects vectorise.
_SOURCES = {
    "operators": ["-O2", "-Itorch-include"],
    "cpu": ["-O3", "-fno-math-errno", "-fno-trapping-math"],
    "cuda": ["-O2"],
}


def cxx_command() -> list[str]:
    cxx = os.environ.get("CXX") or "c++"
    return [cxx] if Path(cxx).is_file() else shlex.split(cxx)


def cxx_version() -> str:
    macros = output_of([*cxx_command(), "-x", "c++", "-dM", "-E", os.devnull])
    name = "clang" if "__clang__" in macros else "gcc"
    return f"{name} {output_of([*cxx_command(), '-dumpfullversion', '-dumpversion']).strip()}"


def host_jobs(torch: Torch, compiler: str, headers: list[str], layout: str) -> list[Job]:
    """The compile jobs, and last the link job."""
    toolchain = f"{compiler}, torch {torch.version} in {torch.root}"
    flags = [
        *_flags_from("CPPFLAGS"),
        *_flags_from("CXXFLAGS"),
        *_COMMON_FLAGS,
        f"-std=c++{torch.cxx_standard}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.cxx11_abi)}",
        f"-DDIFFADAM_LAYOUT={layout}",
    ]
    compiles = [
        Job(
            f"{name}.o",
            [*cxx_command(), *flags, *own_flags, "-c", f"csrc/{name}.cpp", "-o", f"{name}.o"],
            [f"csrc/{name}.cpp", *headers],
            toolchain,
        )
        for name, own_flags in _SOURCES.items()
    ]
    objects = [job.output for job in compiles]
    # No RPATH: the package imports torch first, and its libraries are then found by name.
    link = [*cxx_command(), "-shared", *objects, "-o", LIBRARY, *_flags_from("LDFLAGS")]
    link += ["-s", "-Wl,--as-needed,--gc-sections,-z,noexecstack"]
    link += ["-Ltorch-lib", "-lc10", "-ltorch_cpu", "-ldl"]
    return [*compiles, Job(LIBRARY, link, objects, toolchain)]


def _flags_from(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))
