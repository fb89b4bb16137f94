"""What would stop an extension from compiling here. None of it matters to a prebuilt one."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from torchkiln.doctor.machine import Machine
from torchkiln.host import toolkit
from torchkiln.model.records import Finding
from torchkiln.model.versions import numbers

_RUN = "put `torchkiln run --` before the command that compiles, which gives it compilers that fit torch"


def check(machine: Machine) -> Iterator[Finding]:
    home, nvcc, torch = machine.cuda_home, machine.nvcc, machine.python.torch
    if home.path is None:
        return
    if nvcc is None:
        fault = "has no bin/nvcc that runs" if os.path.isdir(home.path) else "is not a folder"  # noqa: PTH112
        unset = f", or unset {home.found_by}" if home.found_by in ("CUDA_HOME", "CUDA_PATH") else ""
        yield Finding(
            "bad-cuda-home",
            "warning",
            home.path or '""',
            f"{fault}, yet torch takes it for the toolkit (found by {home.found_by})",
            f"{_RUN}{unset}",
        )
        return
    if toolkit.find_header(Path(home.path), "cuda_runtime.h") is None:
        real = nvcc.toolkit and toolkit.find_header(Path(nvcc.toolkit), "cuda_runtime.h") and nvcc.toolkit
        yield Finding(
            "bad-cuda-home",
            "warning",
            home.path,
            f"has an nvcc but no CUDA headers, yet torch takes it for the toolkit (found by {home.found_by})",
            f"run: export CUDA_HOME={shlex.quote(real)}" if real else _RUN,
        )
    if torch and torch.cuda and numbers(nvcc.version)[0] != numbers(torch.cuda)[0]:
        yield Finding(
            "nvcc-mismatch",
            "warning",
            nvcc.path,
            f"is CUDA {nvcc.version}, but torch is built for {torch.cuda}, and refuses another major version",
            _RUN,
        )
    compiler = machine.compiler
    if compiler is None:
        yield Finding("no-compiler", "warning", nvcc.path, "needs a C++ compiler, and none runs", _RUN)
    elif compiler.name == "gcc" and nvcc.newest_gcc and numbers(compiler.version)[0] > nvcc.newest_gcc:
        yield Finding(
            "compiler-too-new",
            "warning",
            compiler.path,
            f"is gcc {compiler.version}, but nvcc {nvcc.version} accepts none after gcc {nvcc.newest_gcc}",
            _RUN,
        )
