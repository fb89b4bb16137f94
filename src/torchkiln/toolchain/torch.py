"""Choose and fetch the torch that a cell is built and tested against."""

import re
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from torchkiln import report, settings
from torchkiln.errors import Unavailable
from torchkiln.model import Cell, Substitution
from torchkiln.store import atomic, cache, mirrors
from torchkiln.toolchain import layers
from torchkiln.variants import table

_INSTALLED_RATIO = 2.2
_PT_GNU_STACK = 0x6474E551


@dataclass(frozen=True)
class TorchChoice:
    build: table.TorchBuild
    python: str
    local_version: bool = False  # its wheel is named X.Y.Z+variant
    page: str | None = None  # on PyTorch's index, when pip's own indexes lack it

    @property
    def version(self) -> str:
        return f"{self.build.torch}+{self.build.variant}"

    @property
    def entry_name(self) -> str:
        return layers.layer_name(self.version, self.python, compatible_releases(self.build.torch))

    def substitutions(self, cell: Cell) -> tuple[Substitution, ...]:
        wanted = f"{cell.torch}+{cell.variant}"
        return () if wanted == self.version else (Substitution("torch", wanted, self.version),)


def choose(cell: Cell, *, sibling: bool) -> TorchChoice:
    """The exact variant where it can be had; else, if allowed, another of the same release and C++ ABI."""
    wanted = cell.upstream
    if exact := _locate(wanted, cell.python):
        return exact
    if sibling or cell.variant == table.CPU:
        siblings = [
            build
            for build in table.builds()
            if (build.torch, build.format, build.cxx11_abi) == (wanted.torch, wanted.format, wanted.cxx11_abi)
        ]
        for build in sorted(siblings, key=lambda build: not build.on_pypi):
            if build != wanted and (found := _locate(build, cell.python)):
                return found
    why = (
        "does not have it or does not answer"
        if settings.torch_index()
        else "is off (TORCHKILN_REGISTRIES_ONLY)"
    )
    raise Unavailable(
        f"torch {cell.torch}+{cell.variant} for Python {cell.python} cannot be had: "
        f"pip's indexes lack it, and PyTorch's index {why}",
        "set TORCHKILN_TORCH_INDEX to a mirror of PyTorch's index, or, if the extension uses none of "
        "torch's CUDA libraries, set `sibling-torch = true` under [build]",
    )


def fetch(choice: TorchChoice) -> layers.Layer:
    interpreter = layers.python(choice.python)

    def install(folder: Path) -> None:
        size = choice.build.download_bytes
        cache.require_space(int(size * _INSTALLED_RATIO), f"torch {choice.version}")
        # "===" keeps a +cpu file on some other index from passing for PyPI's build.
        torch = f"torch=={choice.version}" if choice.local_version else f"torch==={choice.build.torch}"
        (folder / "constraints.txt").write_text("\n".join(compatible_releases(choice.build.torch)))
        # Only torch.compile loads triton, and it is a fifth of the download.
        (folder / "excludes.txt").write_text("triton\npytorch-triton\n")
        options = [
            "--python",
            folder,
            "-c",
            folder / "constraints.txt",
            "--excludes",
            folder / "excludes.txt",
        ]
        with report.step(f"fetch torch {choice.version} (about {report.size(size)})"):
            layers.run_uv(["pip", "install", *map(str, options), torch, "numpy"], find_links=choice.page)
        package = interpreter.site_packages(folder) / "torch"
        _check_variant(package, choice)
        for library in package.glob("lib/*.so"):
            clear_executable_stack(library)

    return layers.layer("torch", choice.entry_name, interpreter, install)


def compatible_releases(torch: str) -> list[str]:
    """Before 2.3, torch cannot use numpy 2, and its build code imports what setuptools 70 dropped."""
    return ["numpy<2", "setuptools<70"] if table.numbers(torch) < (2, 3) else []


def clear_executable_stack(library: Path) -> None:
    """glibc 2.41 refuses to load a library that asks for one, as torch 1.12 and older do by accident."""
    with library.open("rb") as file:
        head = file.read(4096)
    if not head.startswith(b"\x7fELF\x02"):
        return
    (start,), (size, count) = struct.unpack_from("<Q", head, 32), struct.unpack_from("<HH", head, 54)
    for offset in range(start, min(start + size * count, len(head) - 8), size):
        kind, flags = struct.unpack_from("<II", head, offset)
        if kind == _PT_GNU_STACK and flags & 1:
            # A new file, since the old one is a hard link into uv's cache.
            with atomic.replacing(library) as copy:
                shutil.copy(library, copy)
                with copy.open("r+b") as file:
                    file.seek(offset + 4)
                    file.write(struct.pack("<I", flags & ~1))


def _locate(build: table.TorchBuild, python: str) -> TorchChoice | None:
    plain = TorchChoice(build, python)
    if cache.holds("torch", plain.entry_name) and build.on_pypi:
        return plain
    wheel = re.compile(
        rf"torch-{re.escape(plain.version)}-(\d+-)?cp{python.replace('.', '')}-cp\d+m?-\w*linux[\w.]*x86_64"
    )
    index = settings.torch_index()
    page = f"{index}/{build.variant}/torch/" if index else None
    if any(_configured_source_lists(source, wheel) for source in _configured_sources()):
        return TorchChoice(build, python, local_version=True)
    if build.on_pypi:
        return plain
    if cache.holds("torch", plain.entry_name) or (page and _page_lists(page, wheel)):
        return TorchChoice(build, python, local_version=True, page=page)
    return None


def _configured_sources() -> list[str]:
    pip = mirrors.pip_mirrors()
    # PyPI itself takes no local versions.
    indexes = [url for url in (pip.index_url, *pip.extra_index_urls) if url != mirrors.PYPI]
    return [*pip.find_links, *(f"{url}/torch/" for url in indexes)]


def _configured_source_lists(source: str, wheel: re.Pattern[str]) -> bool:
    if not source.startswith(("http://", "https://")):
        path = Path(unquote(urlsplit(source).path) if source.startswith("file:") else source)
        page = path / "index.html" if path.is_dir() else path
        text = page.read_text(errors="replace") if page.is_file() else ""
        return bool(wheel.search(unquote(text))) or any(
            wheel.match(file.name) for file in path.glob("torch-*")
        )
    if cache.noted(["lacks", source, wheel.pattern]):
        return False
    if not (found := _page_lists(source, wheel)):
        cache.note(["lacks", source, wheel.pattern])
    return found


def _page_lists(url: str, wheel: re.Pattern[str]) -> bool:
    return bool(wheel.search(unquote((mirrors.probe(url) or b"").decode(errors="replace"))))


def _check_variant(package: Path, choice: TorchChoice) -> None:
    """A wheel's name need not say which CUDA it has; `version.py` does."""
    match = re.search(r"^cuda\b.*=\s*['\"](\d+\.\d+)", (package / "version.py").read_text(), re.MULTILINE)
    found = "cu" + match[1].replace(".", "") if match else table.CPU
    if found != choice.build.variant:
        raise Unavailable(
            f"the index's torch {choice.build.torch} is a {found} build, not {choice.build.variant}",
            "check pip's index-url and TORCHKILN_TORCH_INDEX",
        )
