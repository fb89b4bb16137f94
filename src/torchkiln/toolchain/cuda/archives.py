"""A CUDA 11 toolkit, put together from NVIDIA's redistributable archives."""

import json
import re
import shutil
from pathlib import Path

from torchkiln import report, settings
from torchkiln.archives.unpack import unpack
from torchkiln.errors import Forbidden, NotFound, Unavailable, Unreachable
from torchkiln.model import platforms
from torchkiln.model.versions import numbers
from torchkiln.store import cache, download
from torchkiln.toolchain.lockfile import LockedPackage

_WHOLE = ("cuda_nvcc", "cuda_cudart", "cuda_cccl", "cuda_nvtx")
# Only headers and link stubs: the libraries come with torch, or else from NVIDIA's wheels.
_HEADERS_ONLY = ("libcublas", "libcusparse", "libcusolver", "libcurand", "libcufft", "cuda_nvrtc")
_HEADERS_AND_STUBS = "/include/|/lib/stubs/"
_NO_MIRROR = "check TORCHKILN_NVIDIA_MIRROR, or pass --cuda-home DIR"


def available(release: str) -> bool:
    """False when the host is off, lacks the release, or cannot be used from here. An outage is raised."""
    mirror = settings.nvidia_mirror()
    if cache.holds("cuda", entry_name(release)):
        return True
    if mirror is None or download.was_blocked(url := _manifest_url(mirror, release)):
        return False
    try:
        download.read(url)
    except Unreachable as error:
        if download.is_blocked(url, error):
            return False
        raise
    except Forbidden:
        raise
    except NotFound:
        return False
    return True


def entry_name(release: str) -> str:
    return cache.keyed(f"nvidia-{release}", [*_components(release), _HEADERS_AND_STUBS])


def toolkit(release: str) -> Path:
    def fill(folder: Path) -> None:
        mirror = settings.nvidia_mirror()
        if mirror is None:
            raise Unavailable("NVIDIA's archives are off (TORCHKILN_REGISTRIES_ONLY)", _NO_MIRROR)
        archives = _archives(mirror, release)
        size = sum(archive.size for archive in archives.values())
        cache.require_space(size * 2, f"CUDA {release}")
        report.info(f"CUDA {release} comes from NVIDIA's archives ({report.size(size)})")
        for component, archive in archives.items():
            _add(f"{mirror}/{archive.path}", archive, folder, headers_only=component not in _WHOLE)
        if not (folder / "bin/nvcc").exists():
            raise Unavailable(f"NVIDIA's archives for CUDA {release} hold no nvcc", _NO_MIRROR)
        (folder / "lib64").symlink_to("lib")

    return cache.entry("cuda", entry_name(release), fill)


def _manifest_url(mirror: str, release: str) -> str:
    return f"{mirror}/redistrib_{release}.json"


def _components(release: str) -> tuple[str, ...]:
    profiler = "cuda_profiler_api" if numbers(release) >= (11, 8) else "cuda_nvprof"
    return (*_WHOLE, *_HEADERS_ONLY, profiler)


def _archives(mirror: str, release: str) -> dict[str, LockedPackage]:
    url = _manifest_url(mirror, release)
    try:
        manifest = json.loads(download.read(url))
        rows = {
            name: manifest[name][f"linux-{platforms.host().nvidia}"]
            for name in _components(release)
            if name in manifest
        }
        archives = {
            name: LockedPackage(row["relative_path"], row["sha256"], int(row["size"]))
            for name, row in rows.items()
        }
    except (ValueError, KeyError, TypeError) as error:
        raise Unavailable(f"{url} is not a manifest of NVIDIA's archives", _NO_MIRROR) from error
    if missing := [name for name in _components(release) if name not in archives]:
        report.warn(f"{url} lists no {', '.join(missing)}, so their headers may be missing")
    return archives


def _add(url: str, archive: LockedPackage, folder: Path, *, headers_only: bool) -> None:
    with cache.workspace() as work:
        download.fetch(url, work / archive.file_name, sha256=archive.sha256, size=archive.size)
        with report.step(f"unpack {archive.file_name}"):
            unpack(
                work / archive.file_name,
                work / "tree",
                lambda name: not headers_only or bool(re.search(_HEADERS_AND_STUBS, name)),
            )
        for top in (work / "tree").iterdir():
            shutil.copytree(top, folder, symlinks=True, dirs_exist_ok=True)
