"""NVIDIA's libraries as PyPI has them."""

import re
from collections.abc import Iterable
from pathlib import Path

from torchkiln.model.requirements import name_of

# Those that a torch may lack, by the stem of a library's name.
_PROJECTS = {
    r"libnvjpeg": "nvjpeg",
    r"libnpp[a-z]+": "npp",
    r"libnvfatbin": "nvfatbin",
    r"libcufile": "cufile",
}
# PyTorch's own wheels up to torch 2.1 link these statically, or hold them under a private name.
_INSIDE_OLD_TORCHES = {
    r"libcublas(Lt)?": "cublas",
    r"libcufftw?": "cufft",
    r"libcurand": "curand",
    r"libcusolver(Mg)?": "cusolver",
    r"libcusparse": "cusparse",
    r"libnvrtc": "cuda-nvrtc",
    r"libnvToolsExt": "nvtx",
}
_NAME = re.compile(r"nvidia-(.+?)(?:-cu(\d\d))?")
_OLDEST_CUDA = 11


def among(lines: Iterable[str]) -> list[str]:
    return [line for line in lines if _NAME.fullmatch(name_of(line))]


def suits(line: str, cuda_major: int) -> bool:
    name = _NAME.fullmatch(name_of(line))
    return name is not None and (int(name[2]) == cuda_major if name[2] else cuda_major >= 13)


def requirement_for(library: str, cuda_major: int, built_with: str | None) -> str | None:
    """For the wheel that holds this soname, in no older a release than `built_with`."""
    stem, _, major = library.partition(".so.")
    known = _PROJECTS | _INSIDE_OLD_TORCHES
    project = next((name for pattern, name in known.items() if re.fullmatch(pattern, stem)), None)
    if project in _INSIDE_OLD_TORCHES.values():
        # Any release will do, since a torch from PyPI may pin one.
        return f"nvidia-{project}-cu{cuda_major}" if cuda_major in (11, 12) else None
    if not project or cuda_major < _OLDEST_CUDA or not major.isdigit():
        return None
    # From CUDA 13 on, the name does not tell the CUDA.
    name = f"nvidia-{project}" + (f"-cu{cuda_major}" if cuda_major < 13 else "")
    oldest = ".".join((built_with or major).split(".")[:2])
    if not built_with and int(major) < _OLDEST_CUDA:  # cuFile's soname does not follow its version
        return name
    return f"{name}>={oldest},<{int(oldest.partition('.')[0]) + 1}"


def conda_name(name: str) -> str | None:
    """conda-forge's package with the libraries of that wheel. Its headers are in NAME-dev."""
    found = _NAME.fullmatch(name)
    return f"lib{found[1]}" if found and found[1] in _PROJECTS.values() else None


def libraries(site_packages: Path) -> list[Path]:
    return sorted(path for path in site_packages.glob("nvidia/**/*.so*") if path.is_file())


def link_libraries(site_packages: Path, layers: Iterable[Path]) -> None:
    """An RPATH leads to them only within one site-packages, as in a user's environment."""
    for layer in layers:
        for library in libraries(layer):
            link = site_packages / library.relative_to(layer)
            if not link.is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(library)
