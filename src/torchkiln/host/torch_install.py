"""An installed torch, described from its files. It is never imported."""

import mmap
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln.variants import table


@dataclass(frozen=True)
class Torch:
    version: str  # as torch.__version__
    release: str  # "2.11"
    variant: str  # "cpu", "cu130", or another accelerator's, such as "rocm6.2"
    cuda: str | None  # as torch.version.cuda
    cxx11_abi: bool | None  # None when libc10 is missing
    folder: Path


def find(site_packages: Sequence[Path]) -> Torch | None:
    return next(filter(None, (read(Path(site) / "torch") for site in site_packages)), None)


def read(folder: Path) -> Torch | None:
    try:
        text = (folder / "version.py").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
    values = dict(re.findall(r"""^(\w+)(?: *:[^=\n]+)? *= *['"]([^'"\n]*)['"]""", text, re.MULTILINE))
    version = values.get("__version__", "")
    release = re.match(r"\d+\.\d+", version)
    if release is None:
        return None
    cuda = re.match(r"(\d+)\.(\d+)", values.get("cuda", ""))
    if cuda:
        variant = f"cu{cuda[1]}{cuda[2]}"
    elif values.get("hip"):
        variant = "rocm" + table.release_of(values["hip"])
    else:
        variant = "xpu" if values.get("xpu") or version.endswith("+xpu") else table.CPU
    return Torch(version, release[0], variant, cuda[0] if cuda else None, _cxx11_abi(folder), folder)


def library_folders(torch: Torch) -> list[Path]:
    """Where torch's own libraries lie. conda-forge keeps them in the prefix's lib/."""
    return _library_folders(torch.folder)


def _library_folders(folder: Path) -> list[Path]:
    site = folder.parent
    in_prefix = site.name == "site-packages" and site.parent.parent.name == "lib"
    return [folder / "lib", site.parent.parent] if in_prefix else [folder / "lib"]


def _cxx11_abi(folder: Path) -> bool | None:
    for libraries in _library_folders(folder):
        with (
            suppress(OSError, ValueError),
            (libraries / "libc10.so").open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            # Every release has this constructor, and it takes a std::string.
            return content.find(b"_ZN3c105ErrorC2ENS_14SourceLocationESs") < 0
    return None
