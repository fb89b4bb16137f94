"""A processor and operating system, under the name that each tool gives it."""

import platform
import sys
from dataclasses import dataclass
from functools import cache

from torchkiln.errors import Unavailable


@dataclass(frozen=True, order=True)
class Platform:
    subdir: str  # conda's name, and ours
    machine: str  # as in `uname -m` and wheel tags
    debian: str  # also that of container images
    nvidia: str  # as in the folders of the CUDA toolkit

    def __str__(self) -> str:
        return self.subdir

    @property
    def triple(self) -> str:
        """The prefix of conda-forge's compilers."""
        return f"{self.machine}-conda-linux-gnu"

    @property
    def cuda_folder(self) -> str:
        return f"targets/{self.nvidia}-linux"

    @property
    def is_foreign(self) -> bool:
        """Then its code is cross-compiled here, and runs only under emulation."""
        return self != default()

    @property
    def suffix(self) -> str:
        """For names that need not mention the usual platform."""
        return "" if self == LINUX_64 else f"-{self.machine}"

    def wheel_tag(self, glibc: str) -> str:
        return f"manylinux_{glibc.replace('.', '_')}_{self.machine}"


LINUX_64 = Platform("linux-64", "x86_64", "amd64", "x86_64")
LINUX_AARCH64 = Platform("linux-aarch64", "aarch64", "arm64", "sbsa")
SUPPORTED = {one.subdir: one for one in [LINUX_64, LINUX_AARCH64]}


def of_machine(machine: str) -> Platform | None:
    return next((one for one in SUPPORTED.values() if one.machine == machine), None)


def of_path(path: str) -> Platform | None:
    """Of a wheel or a conda package in a tree. None for one that torchkiln does not build for."""
    tag = path.rpartition("-")[2]
    for one in SUPPORTED.values():
        is_for_glibc = "linux" in tag and "musl" not in tag
        if f"/{one.subdir}/" in path or (is_for_glibc and tag.endswith(f"_{one.machine}.whl")):
            return one
    return LINUX_64 if path.endswith("-any.whl") or "/noarch/" in path else None


@cache
def default() -> Platform:
    """The host's. A system that cannot build can still list cells and publish."""
    return (of_machine(platform.machine()) if sys.platform == "linux" else None) or LINUX_64


@cache
def host() -> Platform:
    """Where the compilers run. A cell's `platform` is where their output runs."""
    if (sys.platform, platform.machine(), platform.libc_ver()[0]) == ("linux", default().machine, "glibc"):
        return default()
    require_linux("compiling")
    raise Unavailable(
        f"builds need Linux with glibc, on x86-64 or aarch64, and this is another, on {platform.machine()}",
        "build on such a machine, in a container, or on GitHub Actions",
    )


def is_linux() -> bool:
    return sys.platform == "linux"


def require_linux(what: str) -> None:
    if not is_linux():
        system = {"win32": "Windows", "darwin": "macOS"}.get(sys.platform, sys.platform)
        raise Unavailable(
            f"{what} needs Linux, and this is {system}",
            "use WSL on Windows (`wsl --install`), or a Linux machine or container. "
            "Here, `torchkiln install NAME --index ROOT` installs a wheel that was built for this system",
        )


def subdir_of(machine: str) -> str:
    """Return conda's name for a Linux processor, or for the wheel tag of another system."""
    if machine.startswith("macosx_"):
        return "osx-arm64" if machine.endswith("_arm64") else "osx-64"
    named = {"x86_64": "linux-64", "win_amd64": "win-64", "win_arm64": "win-arm64", "win32": "win-32"}
    return named.get(machine, f"linux-{machine}")


def require_buildable(target: Platform) -> None:
    if target not in (host(), LINUX_AARCH64):
        raise Unavailable(
            f"{target} is built and tested only on a machine of that kind, and this one is {host()}",
            f"pass --platform {host()}",
        )
