"""The `CUDA_HOME` that a build sees: links to a toolkit, in NVIDIA's layout."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchkiln import report
from torchkiln.errors import Unavailable
from torchkiln.model import platforms
from torchkiln.model.platforms import Platform
from torchkiln.model.versions import numbers
from torchkiln.store import cache, download, package_pages, remote_zip
from torchkiln.toolchain.activation import link_all

# The oldest on PyPI. All of cuDNN 8 has one ABI.
_CUDNN, _CUDNN_VERSION = "nvidia-cudnn-cu11", "8.5.0.96"
_CUDNN_HEADER = re.compile(r"nvidia/cudnn/include/(\w+\.h)")
_CMAKE, _FINDS_TORCH = re.compile(r"CMakeLists\.txt|.*\.cmake"), rb"(?i)find_package\s*\(\s*(Torch|Caffe2)\b"
_CODE = re.compile(r".*\.(c|cc|cpp|cxx|cu|cuh|h|hpp)", re.IGNORECASE)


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


def supply_cudnn(cuda_home: Path, source: Path, torch: str) -> None:
    """Add what a project needs of cuDNN, beside an old torch that has it without its headers."""
    is_linked_in = numbers(torch) < (2,)  # if it has no library of that name
    has_library = (cuda_home / "lib64/libcudnn.so.8").exists()
    if not (cuda_home.exists() and (has_library or is_linked_in)) or (cuda_home / "include/cudnn.h").exists():
        return
    # torch's CMake files refuse to go on without cuDNN, whether or not the project uses it.
    if _mentions(source, _CMAKE, _FINDS_TORCH) or (has_library and _mentions(source, _CODE, rb"cudnn")):
        link_all(cuda_home / "include", _cudnn_headers().iterdir())
        if not (cuda_home / "lib64/libcudnn.so").exists():
            (cuda_home / "lib64/libcudnn.so").write_text(
                "/* An empty linker script: torch holds the code. */\n"
            )


def _mentions(source: Path, names: re.Pattern[str], pattern: bytes) -> bool:
    files = (path for path in source.rglob("*") if names.fullmatch(path.name) and path.is_file())
    return any(re.search(pattern, file.read_bytes()) for file in files)


def _cudnn_headers() -> Path:
    def fill(folder: Path) -> None:
        with (
            report.step(f"fetch the headers of cuDNN {_CUDNN_VERSION}"),
            remote_zip.opened(_cudnn_link()) as wheel,
        ):
            for header in filter(None, map(_CUDNN_HEADER.fullmatch, wheel.namelist())):
                (folder / header[1]).write_bytes(wheel.read(header[0]))

    return cache.entry("cuda", f"cudnn-headers-{_CUDNN_VERSION}", fill)


def _cudnn_link() -> str:
    file = re.compile(
        rf"{_CUDNN.replace('-', '_')}-{_CUDNN_VERSION}-.*linux.*{platforms.host().machine}\.whl"
    )
    for page in package_pages.configured(_CUDNN):
        for link in package_pages.answer(page, may_be_a_bucket=True) or ():
            if file.fullmatch(download.file_name(link)):
                return link
    raise Unavailable(
        f"the build needs cuDNN, and pip's indexes lack {_CUDNN} {_CUDNN_VERSION}, which has its headers",
        "check pip's index-url, or pass --cuda-home with a toolkit that has cudnn.h",
    )
