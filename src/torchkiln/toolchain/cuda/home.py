"""The `CUDA_HOME` that a build sees: links to a toolkit, in NVIDIA's layout."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from torchkiln.model import platforms
from torchkiln.model.platforms import Platform
from torchkiln.toolchain.activation import link_all


def assemble(folder: Path, toolkit: Path, torch_site_packages: Path, platform: Platform) -> None:
    """Link a toolkit into `folder`. What it lacks, such as cuBLAS, comes from torch's own packages."""
    target = toolkit / platforms.host().cuda_folder
    root = target if target.is_dir() else toolkit
    from_torch = sorted(torch_site_packages.glob("nvidia/*"))
    # The headers serve every platform, but the toolkit's libraries are the host's.
    own = [] if platform.is_foreign else [root / "lib64", root / "lib"]
    libraries = [*own, *(package / "lib" for package in from_torch)]
    link_all(folder / "bin", (path for path in toolkit.glob("bin/*") if _is_cuda_program(path.name)))
    # CUDA 13 moved Thrust, CUB and libcu++ into cccl/, where nvcc looks and gcc does not.
    headers = [root / "include", root / "include/cccl", *(package / "include" for package in from_torch)]
    link_all(folder / "include", _children(headers))
    _link_libraries(folder, [*_children(libraries), *bundled_libraries(torch_site_packages)])
    (folder / "lib").symlink_to("lib64")
    link_all(folder, [toolkit / "nvvm"])
    if platform.is_foreign:
        # Where CMake looks when it cross-compiles.
        link_all(folder / platform.cuda_folder, (folder / name for name in ("include", "lib", "lib64")))


def extend(folder: Path, roots: Sequence[Path]) -> None:
    """Add what it lacks from these folders, each with an include/ and a lib/."""
    link_all(folder / "include", _children(root / "include" for root in roots))
    _link_libraries(folder, _children(root / "lib" for root in roots))


def _link_libraries(folder: Path, libraries: Iterable[Path]) -> None:
    link_all(folder / "lib64", libraries)
    for library in sorted(folder.glob("lib64/*.so.*")):
        unversioned = library.with_name(library.name.partition(".so.")[0] + ".so")
        if not unversioned.exists():
            unversioned.symlink_to(library.name)


def bundled_libraries(torch_site_packages: Path) -> list[Path]:
    """Return the CUDA libraries inside a torch before CUDA 11.7, less those with a private name."""
    found = sorted(torch_site_packages.glob("torch/lib/libcu*.so.*"))
    return [library for library in found if "-" not in library.name]


def _children(folders: Iterable[Path]) -> list[Path]:
    return [child for folder in folders for child in sorted(folder.glob("*"))]


def _is_cuda_program(name: str) -> bool:
    """Tell CUDA's programs from the others in a conda prefix."""
    return name.startswith(("cu", "nv", "ptxas", "fatbinary", "bin2c", "crt")) and not name.startswith("curl")
