"""The environment that a package is checked against: its libraries, its torch and its NumPy."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from torchkiln.audit import names
from torchkiln.binary.elf import Elf, read_elf
from torchkiln.errors import BadInput
from torchkiln.host import torch_install
from torchkiln.host.interpreter import Interpreter, TorchImport
from torchkiln.packages import installed


class Environment:
    def __init__(
        self,
        site_packages: Sequence[Path] = (),
        python: Interpreter | None = None,
        import_torch: Callable[[], TorchImport] | None = None,
    ) -> None:
        """Without `import_torch`, what torch would load is read from its files."""
        self.sites = [Path(site) for site in site_packages]
        self.python = python
        self.torch = torch_install.find(self.sites)
        self._import_torch = import_torch

    @cached_property
    def torch_import(self) -> TorchImport | None:
        return self._import_torch() if self.torch and self._import_torch else None

    @cached_property
    def prefix(self) -> Path | None:
        if self.python:
            return self.python.prefix
        return next((site.parents[2] for site in self.sites if site.match("lib/*/site-packages")), None)

    @cached_property
    def distributions(self) -> dict[str, installed.Distribution]:
        return {found.name: found for found in installed.distributions(self.sites)}

    @property
    def numpy(self) -> str | None:
        found = self.distributions.get("numpy")
        return found.version if found else None

    @property
    def has_numpy_2(self) -> bool:
        return re.match(r"[2-9]\.", self.numpy or "") is not None

    def find(self, name: str) -> Path | None:
        """The library of that name among torch's, NVIDIA's wheels' and a conda prefix's, loadable or not."""
        return self._index.get(name)

    def find_anywhere(self, name: str) -> Path | None:
        """A library of that name in any installed package, loadable or not."""
        return self.find(name) or self._everything.get(name)

    def has_another_version(self, name: str) -> bool:
        return name not in self._index and names.stem(name) in map(names.stem, self._index)

    def closure(self, paths: Iterable[Path]) -> Iterator[Path]:
        """These libraries, then those of the environment that they load."""
        queue = list(dict.fromkeys(paths))
        for path in queue:
            yield path
            queue += [
                found for name in header(path).needed if (found := self.find(name)) and found not in queue
            ]

    @cached_property
    def _index(self) -> dict[str, Path]:
        folders = torch_install.library_folders(self.torch.folder) if self.torch else []
        for site in self.sites:
            folders += [site / "torch.libs", *sorted(site.glob("nvidia/*/lib")), site / "cusparselt" / "lib"]
        index: dict[str, Path] = {}
        for folder in folders:
            for path in sorted(folder.glob("*.so*")):
                index.setdefault(path.name, path)
                # The loader knows a loaded library by its SONAME, whatever its file's name.
                if names.unhashed(path.name) != path.name and (soname := header(path).soname):
                    index.setdefault(soname, path)
        return index

    @cached_property
    def _everything(self) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for path in self.prefix.glob("lib/*.so*") if self.prefix else ():
            found[path.name] = path
        for site in self.sites:
            for path in libraries_below(site):
                found.setdefault(path.name, path)
        return found


def libraries_below(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(set(folders) - {"__pycache__", "include", "stubs"})
        yield from (Path(parent, name) for name in sorted(files) if ".so" in name)


def load(path: Path) -> Elf:
    """A library with its symbols, read once in a process. What is not a library offers nothing."""
    return _read(_with_symbols, path)


def header(path: Path) -> Elf:
    """The same without its symbols, which is much quicker."""
    return _read(_without_symbols, path)


def _read(reader: Callable[[Path, int, int], Elf | None], path: Path) -> Elf:
    try:
        status = path.stat()
        return (path.is_file() and reader(path, status.st_size, status.st_mtime_ns)) or Elf()
    except (OSError, ValueError, BadInput):
        return Elf()


@lru_cache(maxsize=64)
def _with_symbols(path: Path, size: int, mtime: int) -> Elf | None:
    return read_elf(path)


@lru_cache(maxsize=1024)
def _without_symbols(path: Path, size: int, mtime: int) -> Elf | None:
    return read_elf(path, symbols=False)
