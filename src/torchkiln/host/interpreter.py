"""A user's Python environment, and the torch in it."""

import json
import platform
import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchkiln import process, settings
from torchkiln.errors import BadInput, KilnError
from torchkiln.host import torch_install
from torchkiln.host.torch_install import InstalledTorch
from torchkiln.model import platforms
from torchkiln.model.versions import numbers
from torchkiln.process import SCRIPTS

_SCRIPT = SCRIPTS / "describe_python.py"
_FIX = "give --interpreter an environment's folder or its python (3.7 or later), such as .venv"
# Below the folder of a virtual or a conda environment.
_PROGRAMS = ("Scripts/python.exe", "python.exe") if sys.platform == "win32" else ("bin/python",)
_ASK_PLATFORM = (
    "import platform, sysconfig; print(sysconfig.get_platform(), platform.machine(), platform.mac_ver()[0])"
)


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    python: str  # "3.11" or "3.14t"
    glibc: str | None
    site_packages: tuple[Path, ...]  # each folder that packages are found in, in Python's order
    is_conda: bool
    torch: InstalledTorch | None
    prefix: Path
    platlib: Path  # where an installer puts a wheel
    module_suffixes: tuple[str, ...]  # of the extension modules that it imports, its own first
    program: Path  # the real file behind `executable`
    libraries: tuple[Path, ...]  # what it has loaded once it has started
    library_path: tuple[Path, ...]  # its LD_LIBRARY_PATH
    has_executable_stack: bool
    include: Path  # where its headers belong

    @cached_property
    def machine(self) -> str:
        """Return the processor on Linux, and elsewhere a wheel's tag: `win_amd64` or `macosx_14_5_arm64`."""
        if platforms.is_linux():
            return platform.machine()
        # It is asked itself, since it may be emulated. Without the variable, an old one sees macOS 10.16.
        variables = settings.environment() | {"SYSTEM_VERSION_COMPAT": "0"}
        done = process.run([self.executable, "-IS", "-c", _ASK_PLATFORM], env=variables, timeout=60)
        built_for, *running = done.stdout.split()
        if built_for.startswith("macosx"):
            major, minor, *_ = (*numbers(running[-1]), 0)
            return f"macosx_{major}_{minor}_{running[0]}"
        return re.sub(r"\W", "_", built_for)

    @property
    def refuses_executable_stack(self) -> bool:
        """From glibc 2.41, dlopen no longer makes the stack executable for a library that asks for it."""
        return numbers(self.glibc or "0")[:2] >= (2, 41) and not self.has_executable_stack


def examine(exe: str | Path) -> Interpreter:
    """`exe` is a path, a name on PATH, or an environment's folder."""
    executable = _locate(str(exe))
    try:
        done = process.run([executable, _SCRIPT], timeout=60)
        answer = json.loads(done.stdout.splitlines()[-1])
        prefix, origin, search_path = Path(answer["prefix"]), answer["torch"], answer["library_path"]
    except (KilnError, ValueError, LookupError, TypeError) as error:
        raise BadInput(f"{exe} does not run as a Python interpreter", _FIX) from error
    torch = torch_install.read(Path(origin).parent) if origin else None
    folders = [Path(folder) for folder in answer["path"] if folder] + ([torch.folder.parent] if torch else [])
    # On Windows, only the suffix of its modules tells a free-threaded Python.
    is_free_threaded = any(re.match(r"\.cp\d+t-", suffix) for suffix in answer["module_suffixes"])
    return Interpreter(
        executable=executable,
        python=f"{answer['python'].rstrip('t')}t" if is_free_threaded else answer["python"],
        glibc=answer["glibc"],
        site_packages=tuple(dict.fromkeys(filter(_holds_packages, folders))),
        is_conda=(prefix / "conda-meta").is_dir(),
        torch=torch,
        prefix=prefix,
        platlib=Path(answer["platlib"]),
        module_suffixes=tuple(answer["module_suffixes"]),
        program=Path(answer["program"]),
        libraries=tuple(map(Path, answer["libraries"])),
        # An empty entry is the working folder.
        library_path=tuple(Path(entry).absolute() for entry in re.split("[:;]", search_path) if search_path),
        has_executable_stack=answer["executable_stack"],
        include=Path(answer["include"]),
    )


def lacking_modules(python: Interpreter, names: Iterable[str]) -> list[str]:
    """Those of these top-level modules that it cannot find. None is imported."""
    wanted = sorted(filter(str.isidentifier, names))
    if not wanted:
        return []
    done = process.run([python.executable, _SCRIPT, "find", *wanted], timeout=60)
    return list(json.loads(done.stdout.splitlines()[-1])["lacking"])


def chosen(named: str | None) -> Interpreter:
    """Return the named environment, else the active one, else the first with torch: ours, then PATH's."""
    if meant := named or settings.get("VIRTUAL_ENV") or settings.get("CONDA_PREFIX"):
        return examine(meant)
    own = examine(sys.executable)
    if own.torch:
        return own
    for candidate in ("python", "python3"):
        with suppress(BadInput):
            if (found := examine(candidate)).torch:
                return found
    return own


def _locate(exe: str) -> Path:
    path = settings.user_path(exe)
    path = next((path / name for name in _PROGRAMS if (path / name).exists()), path)
    # On Windows, `which` of Python 3.11 takes no Path.
    found = shutil.which(str(path.absolute() if "/" in exe or path.is_file() else path))
    if found is None:
        raise BadInput(f"{exe} is not a program that can be run", _FIX)
    # Not resolved: a virtual environment's python is a link, and its place is what counts.
    return Path(found).absolute()


def _holds_packages(folder: Path) -> bool:
    is_standard_library = folder.name == "lib-dynload" or (folder / "os.py").exists()
    return folder.is_dir() and not is_standard_library


@dataclass(frozen=True)
class TorchImport:
    error: str | None
    cuda_available: bool = False
    archs: tuple[str, ...] = ()  # such as "sm_80" and "compute_90"
    libraries: tuple[Path, ...] = ()  # all that the process has loaded by then


def import_torch(python: Path, **variables: str) -> TorchImport:
    try:
        env = settings.environment() | variables
        done = process.run([python, _SCRIPT, "import-torch"], env=env, timeout=300, check=False)
    except KilnError as error:
        return TorchImport(error.message)
    try:
        answer = json.loads(done.stdout.splitlines()[-1])
        error_text = answer["error"] and " ".join(answer["error"].split())[:500]
        libraries = tuple(map(Path, answer["libraries"]))
        return TorchImport(error_text, bool(answer["cuda_available"]), tuple(answer["archs"]), libraries)
    except (ValueError, LookupError, TypeError):
        ending = f"signal {-done.status}" if done.status < 0 else f"status {done.status}"
        return TorchImport(f"Python ended with {ending} {done.tail(1)}".strip())
