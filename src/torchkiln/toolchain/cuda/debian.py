"""Debian's nvcc, unpacked without root into the layout of NVIDIA's toolkit."""

import lzma
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from torchkiln import report, settings
from torchkiln.archives.unpack import unpack
from torchkiln.errors import Forbidden, NotFound, Unavailable
from torchkiln.model.platforms import LINUX_64
from torchkiln.store import atomic, cache, download, mirrors
from torchkiln.toolchain import lockfile
from torchkiln.toolchain.lockfile import LockedPackage

_T = TypeVar("_T")
_PACKAGES = {
    "non-free": ("nvidia-cuda-toolkit", "nvidia-cuda-dev", "libcudart11.0", "libnvtoolsext1"),
    "main": ("libthrust-dev", "libcub-dev", "libcu++-dev"),
}
# Where Debian puts each part, and where nvcc expects it.
_LAYOUT = {
    "usr/bin": "bin",
    "usr/lib/nvidia-cuda-toolkit/bin": "bin",
    "usr/lib/nvidia-cuda-toolkit/libdevice": "nvvm/libdevice",
    "usr/include": "include",
    f"usr/lib/{LINUX_64.machine}-linux-gnu": "lib64",
}
_WANTED = re.compile(
    r"usr/(include/|bin/(ptxas|nvlink|fatbinary|cudafe\+\+|bin2c)$"
    r"|lib/nvidia-cuda-toolkit/(libdevice/|bin/(nvcc|cicc|crt/.*)$)"
    r"|lib/\w+-linux-gnu/(libcudart|libcudadevrt|libculibos|libnvToolsExt|stubs/))"
)
_PROFILE = """TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64/stubs" "-L$(TOP)/lib64"
"""


def lock_key(suite: str) -> str:
    return f"debian {suite}"


def packages(suite: str) -> list[LockedPackage]:
    """From the lock: its hashes take the place of the signature that apt would check."""
    return lockfile.locked(lock_key(suite))


def cuda_version(suite: str) -> str:
    name = next(package.file_name for package in packages(suite) if package.file_name.startswith("libcudart"))
    return ".".join(name.split("_")[1].split(".")[:2])


def current_packages(suite: str) -> list[LockedPackage]:
    """What the mirror has today, for the lock."""
    found = {}
    for area, names in _PACKAGES.items():
        listing = _from_a_mirror(f"dists/{suite}/{area}/binary-{LINUX_64.debian}/Packages.xz", download.read)
        for paragraph in lzma.decompress(listing).decode().split("\n\n"):
            if paragraph.partition("\n")[0].removeprefix("Package: ") in names:
                fields = dict(re.findall(r"^(\w+): (.*)", paragraph, re.MULTILINE))
                found[fields["Package"]] = LockedPackage(
                    fields["Filename"], fields["SHA256"], int(fields["Size"])
                )
    return list(found.values())


def toolkit(suite: str, entry_name: str) -> Path:
    def fill(folder: Path) -> None:
        size = sum(package.size for package in packages(suite))
        cache.require_space(size * 2, "Debian's nvcc")
        report.info(f"nvcc {cuda_version(suite)} comes from Debian {suite} ({report.size(size)})")
        with cache.workspace() as work:
            for package in packages(suite):
                _unpack(package, work)
            for theirs, ours in _LAYOUT.items():
                shutil.copytree(work / "tree" / theirs, folder / ours, symlinks=True, dirs_exist_ok=True)
        atomic.write(folder / "bin/nvcc.profile", _PROFILE)

    return cache.entry("cuda", entry_name, fill)


def _unpack(package: LockedPackage, work: Path) -> None:
    archive = work / package.file_name
    _from_a_mirror(
        package.path, lambda url: download.fetch(url, archive, sha256=package.sha256, size=package.size)
    )
    with report.step(f"unpack {package.file_name}"):
        unpack(archive, work / "tree", lambda name: bool(_WANTED.match(name)))
    archive.unlink()


def _from_a_mirror(path: str, get: Callable[[str], _T]) -> _T:
    """A Debian release that has ended moves from the mirrors to the archive."""
    for root in filter(None, (mirrors.debian_mirror(), settings.debian_archive())):
        try:
            return get(f"{root}/{path}")
        except Forbidden:
            raise
        except NotFound:
            continue
    raise Unavailable(
        f"Debian no longer has {path}",
        f"set TORCHKILN_DEBIAN_ARCHIVE to {settings.DEBIAN_ARCHIVE} or a mirror of it, or pass --cuda-home",
    )
