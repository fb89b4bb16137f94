"""The CUDA toolkit and the C++ compiler that torch's build helper would pick."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln import process, settings
from torchkiln.errors import KilnError
from torchkiln.host.torch_install import InstalledTorch
from torchkiln.model import platforms

DEFAULT_HOME = "/usr/local/cuda"
_HEADER_FOLDERS = ("include", "targets/x86_64-linux/include", "targets/sbsa-linux/include")


@dataclass(frozen=True)
class CudaHome:
    path: str | None
    found_by: str | None  # "CUDA_HOME", "CUDA_PATH", "PATH" or "default"


@dataclass(frozen=True)
class Nvcc:
    path: str
    version: str  # "13.0"
    toolkit: str | None  # the folder that it really belongs to, behind any link or wrapper
    newest_gcc: int | None  # as its own headers say


@dataclass(frozen=True)
class Compiler:
    path: str
    name: str  # "gcc" or "clang"
    version: str


def cuda_home(torch: InstalledTorch | None) -> CudaHome:
    """What torch.utils.cpp_extension.CUDA_HOME would be. As there, a variable's value is not checked."""
    if torch and torch.cuda is None and _ignores_toolkits(torch):
        return CudaHome(None, None)
    variables = settings.environment()
    if variables.get("CUDA_HOME"):
        return CudaHome(variables["CUDA_HOME"], "CUDA_HOME")
    # torch takes even an empty CUDA_PATH for an answer, and then finds no toolkit.
    if "CUDA_PATH" in variables:
        return CudaHome(variables["CUDA_PATH"], "CUDA_PATH")
    if found := shutil.which("nvcc"):
        return CudaHome(os.path.dirname(os.path.dirname(found)), "PATH")  # noqa: PTH120
    return CudaHome(DEFAULT_HOME, "default") if Path(DEFAULT_HOME).exists() else CudaHome(None, None)


def nvcc(home: CudaHome) -> Nvcc | None:
    if not home.path:
        return None
    program = Path(home.path, "bin", "nvcc").absolute()
    version = re.search(r"release (\d{1,2}\.\d)", _output(program, "--version"))
    if version is None:
        return None
    here = re.search(r"_HERE_=(.+)", _output(program, "--dryrun", "-E", "-x", "cu", os.devnull))
    toolkit = Path(here[1]).resolve().parent if here else None
    limit = (toolkit and newest_gcc(toolkit)) or newest_gcc(Path(home.path))
    return Nvcc(str(program), version[1], str(toolkit) if toolkit else None, limit)


def newest_gcc(home: Path) -> int | None:
    """Return the last major release of gcc that a toolkit's headers accept."""
    header = find_header(home, "crt/host_config.h")
    limit = header and re.search(r"#\s*if __GNUC__ > (\d{1,2})\b", header.read_text(errors="replace"))
    return int(limit[1]) if limit else None


def find_header(home: Path, name: str) -> Path | None:
    paths = (home / folder / name for folder in _HEADER_FOLDERS)
    return next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113


def compiler(command: Sequence[str] = ()) -> Compiler | None:
    """Examine a C++ compiler: by default `CXX`, else `c++`, as torch chooses."""
    try:
        command = command or shlex.split(settings.get("CXX") or "c++")
    except ValueError:
        return None
    macros = dict(
        re.findall(r"#define (\w+) (\d+)\n", _output(*command, "-dM", "-E", "-x", "c++", os.devnull))
    )
    for name, parts in (
        ("clang", ("__clang_major__", "__clang_minor__", "__clang_patchlevel__")),
        ("gcc", ("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")),
    ):
        if all(part in macros for part in parts):
            path = " ".join([shutil.which(command[0]) or command[0], *command[1:]])
            return Compiler(path, name, ".".join(macros[part] for part in parts))
    return None


def _ignores_toolkits(torch: InstalledTorch) -> bool:
    """Newer releases look for no toolkit in a build without CUDA. The installed file says which this is."""
    try:
        source = (torch.folder / "utils" / "cpp_extension.py").read_bytes()
    except OSError:
        return False
    return re.search(rb"^CUDA_HOME\b[^\n]*_find_cuda_home\(\) if ", source, re.MULTILINE) is not None


def _output(*command: str | Path) -> str:
    """Nothing is compiled on other systems, so no compiler is started there."""
    if not platforms.is_linux():
        return ""
    try:
        return process.run(command, timeout=30, check=False).output
    except KilnError:
        return ""
