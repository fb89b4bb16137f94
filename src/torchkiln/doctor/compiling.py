"""What would stop an extension from compiling here. None of it matters to a prebuilt one."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from torchkiln import settings
from torchkiln.doctor.machine import Machine
from torchkiln.host import toolkit
from torchkiln.model import platforms
from torchkiln.model.records import Finding
from torchkiln.model.versions import numbers

_RUN = "put `torchkiln run --` before the command that compiles, which gives it compilers that fit torch"
_NAME_HEADER_FOLDERS = ("CPATH", "CPLUS_INCLUDE_PATH", "CUDA_INC_PATH", "CFLAGS", "CPPFLAGS", "CXXFLAGS")


def check(machine: Machine) -> Iterator[Finding]:
    if platforms.is_linux():
        yield from _toolkit(machine)
        yield from _stale_locks(machine)


def _toolkit(machine: Machine) -> Iterator[Finding]:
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
    header = toolkit.find_header(Path(home.path), "cuda_runtime.h")
    if header is None:
        real = nvcc.toolkit and toolkit.find_header(Path(nvcc.toolkit), "cuda_runtime.h") and nvcc.toolkit
        yield Finding(
            "bad-cuda-home",
            "warning",
            home.path,
            f"has an nvcc but no CUDA headers, yet torch takes it for the toolkit (found by {home.found_by})",
            f"run: export CUDA_HOME={shlex.quote(real)}" if real else _RUN,
        )
    elif not _is_searched(machine, Path(home.path), header.parent):
        folders = ":".join(filter(None, (str(header.parent), settings.get("CPATH"))))
        yield Finding(
            "bad-cuda-home",
            "warning",
            home.path,
            f"keeps CUDA's headers in {header.parent}, where torch does not look for them",
            f"run: export CPATH={shlex.quote(folders)}",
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


def _is_searched(machine: Machine, home: Path, headers: Path) -> bool:
    # conda-forge patches its pytorch to look in the active environment.
    is_patched = settings.get("CONDA_PREFIX") == str(home) and _build_helper_has(machine, '"targets"')
    is_named = any(str(headers) in (settings.get(name) or "") for name in _NAME_HEADER_FOLDERS)
    return headers == home / "include" or is_named or is_patched


def _stale_locks(machine: Machine) -> Iterator[Finding]:
    """Find the locks that a killed `cpp_extension.load` left. A later torch's end with their process."""
    if not _build_helper_has(machine, "FileBaton"):
        return
    named = settings.get("TORCH_EXTENSIONS_DIR")
    root = Path(named) if named else user_cache_path("torch_extensions")
    ours = f"py{machine.python.python.replace('.', '')}*_*"
    for lock in sorted({*root.glob("*/lock"), *root.glob(f"{ours}/*/lock")}):
        if not _is_open(lock):
            yield Finding(
                "stale-lock",
                "warning",
                str(lock),
                f"was left by a compile that was killed, so torch waits forever to load {lock.parent.name}",
                f"delete it, unless another machine is compiling there: rm {shlex.quote(str(lock))}",
            )


def _is_open(file: Path) -> bool:
    real = os.path.realpath(file)
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if any(os.path.realpath(descriptor) == real for descriptor in (process / "fd").iterdir()):
                return True
    return False


def _build_helper_has(machine: Machine, text: str) -> bool:
    torch = machine.python.torch
    with suppress(OSError):
        return bool(torch and text.encode() in (torch.folder / "utils/cpp_extension.py").read_bytes())
    return False
