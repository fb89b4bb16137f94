"""What a build for another platform adds. Scripts and compilers run natively, and are told of the target."""

import re
import shlex
from pathlib import Path

from torchkiln.inject.config import Cross
from torchkiln.model.cell import Cell
from torchkiln.toolchain import emulation, layers
from torchkiln.toolchain.activation import Environment, link_all

_TARGETS_OWN = re.compile(r"torch|torch\.libs|torch-.*|nvidia.*")
# CMake runs its trial programs through this, and sometimes the host's Python too. Byte 18 names the CPU.
_RUN_ANY = """#!/bin/sh
[ "$(od -An -j18 -N1 -tu1 "$1")" -eq 183 ] 2>/dev/null || exec "$@"
exec {emulator} "$@"
"""
_TOOLCHAIN = """set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR {machine})
set(CMAKE_CROSSCOMPILING_EMULATOR "${{CMAKE_CURRENT_LIST_DIR}}/run")
set(CMAKE_IGNORE_PREFIX_PATH /usr /usr/local /)
list(APPEND CMAKE_MODULE_PATH "${{CMAKE_CURRENT_LIST_DIR}}")
"""
# When it cross-compiles, FindPython does not ask the interpreter, which here answers for the target.
_FIND_PYTHON = """set(CMAKE_CROSSCOMPILING FALSE)
include("${CMAKE_ROOT}/Modules/Find${CMAKE_FIND_PACKAGE_NAME}.cmake")
set(CMAKE_CROSSCOMPILING TRUE)
"""


def site_packages(folder: Path, target: Path, host: Path) -> Path:
    """Link the target's torch and CUDA among the host's NumPy and the rest, which a script can import."""
    link_all(folder, (path for path in target.iterdir() if _TARGETS_OWN.fullmatch(path.name)))
    link_all(folder, (path for path in host.iterdir() if not _TARGETS_OWN.fullmatch(path.name)))
    return folder


def prepare(cell: Cell, environment: Environment, torch_site: Path, host_site: Path) -> Environment:
    """Tell scripts and CMake of the target. `host_site` holds the torch that scripts import."""
    folder = Path(environment.config.work, "cross")
    python, machine = layers.python(cell.python, cell.platform), cell.platform.machine
    folder.mkdir()
    (folder / "run").write_text(_RUN_ANY.format(emulator=shlex.join(emulation.fetch(cell.platform).command)))
    (folder / "run").chmod(0o755)
    (folder / "toolchain.cmake").write_text(_TOOLCHAIN.format(machine=machine))
    for module in ("Python", "Python3"):
        (folder / f"Find{module}.cmake").write_text(_FIND_PYTHON)
    settings = next(python.prefix.glob(f"lib/python{cell.python}/_sysconfigdata_*_linux_*.py"))
    bindings = (torch_site / "torch/lib/libtorch_python.so").read_bytes()
    pybind_abi = re.search(rb"__pybind11_internals_v\d+_gcc_libstdcpp(_cxxabi\d+)__", bindings)
    target = Cross(
        machine=machine,
        sysconfigdata=str(settings),
        python_include=str(python.prefix / "include" / f"python{cell.python}"),
        host_site=str(host_site),
        cxx11_abi=cell.torch.cxx11_abi,
        pybind_abi=pybind_abi[1].decode() if pybind_abi else "",
    )
    environment.write_wrapper(environment.config.layout.wrappers / "uname", "uname")
    return environment.configured(cross=target).setting(
        {"CMAKE_TOOLCHAIN_FILE": str(folder / "toolchain.cmake")}
    )
