"""What stops torch itself from running here."""

import re
from collections.abc import Iterator
from pathlib import Path

from torchkiln import process
from torchkiln.audit import advice
from torchkiln.audit.environment import header, load
from torchkiln.binary import numpy_abi
from torchkiln.binary.view import opened
from torchkiln.doctor import gpus
from torchkiln.doctor.machine import Machine
from torchkiln.host import interpreter
from torchkiln.model.records import Finding
from torchkiln.model.versions import numbers

_FIRST_TORCH_FOR_NUMPY_2 = (2, 3)
_CORE_LIBRARIES = ("libtorch_cpu.so", "libtorch_cuda.so", "libtorch_python.so")


def check(machine: Machine) -> Iterator[Finding]:
    yield from _import(machine)
    yield from _numpy(machine)
    yield from _conda(machine)
    nvidia, torch = machine.nvidia, machine.python.torch
    if nvidia.problem:
        yield Finding(
            "driver-unusable",
            "warning",
            "driver",
            f"cannot be used: {nvidia.problem}",
            "reboot if the driver was just updated; in a container, start it with --gpus all; "
            "and keep CUDA's stubs and compat folders out of LD_LIBRARY_PATH",
        )
    if torch is None or nvidia.driver is None or not nvidia.gpus:
        return
    if torch.cuda is None:
        message = f"{torch.version} is built without CUDA, so it cannot use the {nvidia.gpus[0].name}"
        fix = gpus.torch_to_install(machine, nvidia.gpus[0], nvidia.driver)
        yield Finding("cpu-torch", "warning", "torch", message, fix)
        return
    findings = list(gpus.check(machine, "torch", gpus.torch_codes(machine)))
    yield from findings
    if not (findings or nvidia.problem or machine.imported.error or machine.imported.cuda_available):
        yield Finding(
            "cuda-unavailable",
            "error",
            "torch",
            "says torch.cuda.is_available() is False, though the driver sees a GPU",
            'run python -c "import torch; torch.cuda.init()" for its reason, and check LD_LIBRARY_PATH',
        )


def _import(machine: Machine) -> Iterator[Finding]:
    python = process.shell_line([str(machine.python.executable)])
    if machine.torch_is_missing:
        fix = f"run: {python} -m pip install torch, or name another environment with --interpreter"
        yield Finding("no-torch", "warning", "torch", f"is not installed for {python}", fix)
        return
    stack = list(_executable_stack(machine))
    yield from stack
    error = machine.imported.error
    if error and not any(finding.severity == "error" for finding in stack):
        yield Finding(
            "torch-import-fails", "error", "torch", f"does not import: {error}", _import_fix(machine, error)
        )


def _import_fix(machine: Machine, error: str) -> str:
    python, torch = machine.python, machine.python.torch
    if python.library_path and not interpreter.import_torch(python.executable, LD_LIBRARY_PATH="").error:
        return "LD_LIBRARY_PATH hides a library that torch needs: it imports once that is unset"
    if old := re.search(r"(/\S+): version `(\S+)' not found", error):
        return advice.old_library(machine.environment, Path(old[1]), [old[2]])
    if "iJIT_NotifyEvent" in error:
        return 'this pytorch needs a symbol that MKL 2024.1 dropped; run: conda install "mkl<2024.1"'
    if (module := re.search(r"No module named '(\w+)", error)) and module[1] != "torch":
        return f"install the package that provides {module[1]}; `pip check` lists what torch lacks"
    if machine.torch_is_from_conda:
        return "run: conda install --force-reinstall pytorch"
    pin = f"=={torch.version.partition('+')[0]}" if torch else ""
    executable = process.shell_line([str(python.executable)])
    return f"run: {executable} -m pip install --force-reinstall torch{pin} (from the same index)"


def _executable_stack(machine: Machine) -> Iterator[Finding]:
    python = machine.python
    for path in filter(None, map(machine.environment.find, _CORE_LIBRARIES)):
        if python.refuses_executable_stack and header(path).executable_stack:
            yield Finding(
                "executable-stack",
                "error" if machine.imported.error else "warning",
                str(path),
                f"asks for an executable stack, which glibc {python.glibc} refuses "
                '("cannot enable executable stack")',
                f"{advice.executable_stack(path)} (or move to torch 1.13 or later)",
            )


def _numpy(machine: Machine) -> Iterator[Finding]:
    environment, torch = machine.environment, machine.python.torch
    if torch is None or not environment.has_numpy_2:
        return
    # A torch that was built from source may be for either NumPy, whatever its release.
    bindings = environment.find("libtorch_python.so")
    uses_numpy_1 = numbers(torch.release) < _FIRST_TORCH_FOR_NUMPY_2
    if bindings and numpy_abi.imports_modules(elf := load(bindings)):
        with opened(bindings) as view:
            uses_numpy_1 = numpy_abi.numpy_1_use(view, elf) == "C API"
    if uses_numpy_1:
        yield Finding(
            "numpy-abi",
            "error",
            "torch",
            f"{torch.version} is compiled for NumPy 1, but NumPy {environment.numpy} is installed, "
            "so Tensor.numpy() and torch.from_numpy() fail",
            f"{advice.older_numpy(environment)}; or move to torch 2.3 or later",
        )


def _conda(machine: Machine) -> Iterator[Finding]:
    torch, conda = machine.python.torch, machine.conda_cuda
    if not (torch and torch.cuda and conda and machine.torch_is_from_conda):
        return
    if conda.version.partition(".")[0] != torch.cuda.partition(".")[0]:
        yield Finding(
            "conda-cuda-mismatch",
            "warning",
            conda.package,
            f"is {conda.version}, but the pytorch that loads its libraries is built for CUDA {torch.cuda}",
            f"run: conda install {conda.package}={torch.cuda}",
        )
