"""cuDNN's headers, for a torch that holds the library without them."""

import re
from pathlib import Path

from torchkiln import report
from torchkiln.errors import Unavailable
from torchkiln.model import platforms
from torchkiln.store import cache, download, package_pages, remote_zip

# The oldest on PyPI. All of cuDNN 8 has one ABI.
_PROJECT, _VERSION = "nvidia-cudnn-cu11", "8.5.0.96"
_HEADER = re.compile(r"nvidia/cudnn/include/(\w+\.h)")
_CODE = re.compile(r".*\.(c|cc|cpp|cxx|cu|cuh|h|hpp)", re.IGNORECASE)


def is_needed(source: Path, cuda_home: Path) -> bool:
    if not (cuda_home / "lib64/libcudnn.so.8").exists() or (cuda_home / "include/cudnn.h").exists():
        return False
    files = (path for path in source.rglob("*") if _CODE.fullmatch(path.name) and path.is_file())
    return any(b"cudnn" in file.read_bytes() for file in files)


def headers() -> Path:
    def fill(folder: Path) -> None:
        with report.step(f"fetch the headers of cuDNN {_VERSION}"), remote_zip.opened(_link()) as wheel:
            for header in filter(None, map(_HEADER.fullmatch, wheel.namelist())):
                (folder / header[1]).write_bytes(wheel.read(header[0]))

    return cache.entry("cuda", f"cudnn-headers-{_VERSION}", fill)


def _link() -> str:
    file = re.compile(rf"{_PROJECT.replace('-', '_')}-{_VERSION}-.*linux.*{platforms.host().machine}\.whl")
    for page in package_pages.configured(_PROJECT):
        for link in package_pages.answer(page, may_be_a_bucket=True) or ():
            if file.fullmatch(download.file_name(link)):
                return link
    raise Unavailable(
        f"the project uses cuDNN, and pip's indexes lack {_PROJECT} {_VERSION}, which has its headers",
        "check pip's index-url, or pass --cuda-home with a toolkit that has cudnn.h",
    )
