"""The distributions in a site-packages folder, found without importing any."""

import ast
import csv
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln.archives import reader
from torchkiln.binary import elf
from torchkiln.errors import BadInput
from torchkiln.formats.base import Metadata
from torchkiln.model import requirements
from torchkiln.model.records import BuildRecord
from torchkiln.model.torch import FormatName
from torchkiln.packages import contents
from torchkiln.packages.metadata import collect

_REQUIRES_TORCH = re.compile(r"Requires-Dist: *torch(?![\w.-])(?!.*\bextra *==).*", re.IGNORECASE)
# Where setuptools notes the place of each package of an editable install.
_MAPPING = re.compile(r"MAPPING\b[^=]*= *(\{.*\})")
_IMPORTS_TORCH = re.compile(r"(import|from) torch\b")


@dataclass(frozen=True)
class Distribution:
    info: Path  # its .dist-info or .egg-info folder

    @property
    def name(self) -> str:
        return canonicalize_name(self.info.stem.partition("-")[0])

    @property
    def version(self) -> str:
        return self.info.stem.partition("-")[2].partition("-")[0]

    @cached_property
    def paths(self) -> list[str]:
        """Its files, relative to site-packages."""
        site = self.info.parent
        if self._recorded:
            in_place = (str(path) for path in self._in_place.values() if path.suffix != ".py")
            return list(dict.fromkeys([*self._recorded, *in_place]))
        if listed := self._lines("installed-files.txt"):
            return [os.path.relpath(self.info / line, site) for line in listed]
        found = []
        for top in self._lines("top_level.txt") or [self.name.replace("-", "_")]:
            if top.isidentifier():
                found += [f"{top}/{name}" for name in contents.walk(site / top)]
                found += [path.name for path in site.glob(f"{top}.*") if path.is_file()]
        return found

    @cached_property
    def import_paths(self) -> dict[str, Path]:
        """Its files, each by its path below the folder that Python imports it from."""
        return {name: self.info.parent / name for name in self._recorded or self.paths} | self._in_place

    @cached_property
    def requires(self) -> list[str]:
        """Its requirements that are well formed."""
        with suppress(OSError, ValueError):
            return list(filter(requirements.is_valid, PathDistribution(self.info).requires or ()))
        return []

    def requirements(self, python: str) -> list[Requirement]:
        """Return those that apply under that Python, with no extra."""
        return [one for one in map(Requirement, self.requires) if requirements.applies(one, python)]

    def libraries(self) -> Iterator[tuple[str, elf.Elf]]:
        """Its shared libraries, without their symbols. One that cannot be read is passed over."""
        for name, path in self._library_files():
            with suppress(BadInput, OSError):
                if library := elf.read_elf(path, symbols=False):
                    yield name, library

    def lost_libraries(self) -> list[str]:
        """Those that it lists, and that are gone."""
        return [name for name in self._library_names() if not os.path.exists(self.info.parent / name)]  # noqa: PTH110

    def is_torch_extension(self, is_torch_library: Callable[[str], bool]) -> bool:
        """It has a library, and it has a build record, links torch, requires it, or imports it at once."""
        if not self._library_names():
            return False
        if (self.info / BuildRecord.FILE).is_file():
            return True
        if self._links_any(is_torch_library) or any(map(_REQUIRES_TORCH.fullmatch, self._lines("METADATA"))):
            return True
        entries = (
            path for name, path in self.import_paths.items() if re.fullmatch(r"\w+/__init__\.py", name)
        )
        return any(_IMPORTS_TORCH.match(line) for entry in entries for line in self._lines(entry))

    def read(self, *, mentions: bool = False) -> contents.Contents:
        site = self.info.parent
        metadata = self._metadata()
        return contents.from_members(
            f"{metadata.name} {metadata.version}",
            "installed",
            contents.on_disk(site, self.paths),
            root=site,
            metadata=metadata,
            mentions=mentions,
        )

    def _links_any(self, wanted: Callable[[str], bool]) -> bool:
        """Whether it links such a name. A damaged library is judged by the names that it holds."""
        for _, path in self._library_files():
            try:
                library = elf.read_elf(path, symbols=False)
                needed = library.needed if library else ()
            except BadInput:
                with path.open("rb") as file:
                    needed = tuple(
                        name.decode() for name in re.findall(rb"lib\w{1,40}\.so", file.read(1 << 22))
                    )
            except OSError:
                continue
            if any(map(wanted, needed)):
                return True
        return False

    def _library_names(self) -> list[str]:
        if sys.platform == "win32":
            return [name for name in self.paths if name.endswith((".pyd", ".dll"))]
        return [name for name in self.paths if ".so" in name and contents.LIBRARY_NAME.search(name)]

    def _library_files(self) -> Iterator[tuple[str, Path]]:
        members = contents.on_disk(self.info.parent, self._library_names())
        return ((member.name, member.on_disk) for member in members if member.on_disk)

    def _metadata(self) -> Metadata:
        folder = f"{self.info.stem}.dist-info"
        members = []
        for member in contents.on_disk(self.info, ("METADATA", "PKG-INFO", "WHEEL", BuildRecord.FILE)):
            name = "METADATA" if member.name == "PKG-INFO" else member.name
            members.append(reader.Member(f"{folder}/{name}", member.size, member.open))
        return collect(str(self.info), FormatName.WHEEL, members)

    @cached_property
    def _recorded(self) -> list[str]:
        with suppress(csv.Error):
            return [row[0] for row in csv.reader(self._lines("RECORD")) if row]
        return []

    @cached_property
    def _in_place(self) -> dict[str, Path]:
        """The modules and libraries that an editable install leaves in its project, and out of RECORD."""
        found: dict[str, Path] = {}
        for module, place in self._editable_modules().items():
            lead = module.replace(".", "/")
            found |= {
                lead + file.name.removeprefix(place.name): file
                for file in place.parent.glob(f"{place.name}.*")
            }
            for parent, _, names in os.walk(place):
                below = lead + parent.removeprefix(str(place))
                found |= {f"{below}/{name}": Path(parent, name) for name in filter(_is_module, names)}
        return {name: path for name, path in found.items() if _is_module(name)}

    def _editable_modules(self) -> dict[str, Path]:
        """Return where each of its outermost packages and modules lies, less any suffix."""
        hooks = (name for name in self._recorded if name.endswith((".pth", "_finder.py")))
        lines = [line for name in hooks for line in self._lines(f"../{name}")]
        for mapping in filter(None, map(_MAPPING.fullmatch, lines)):
            with suppress(ValueError, SyntaxError, TypeError, AttributeError):
                return {str(name): Path(place) for name, place in ast.literal_eval(mapping[1]).items()}
        found = {}
        for root in [Path(line) for line in lines if line.startswith("/")] or self._editable_roots():
            packages = (path.parent.name for path in root.glob("*/__init__.py"))
            guessed = [*packages, *(path.name.partition(".")[0] for path in root.glob("*.so"))]
            for name in filter(str.isidentifier, self._lines("top_level.txt") or guessed):
                if (root / name).is_dir() or any(root.glob(f"{name}.*")):
                    found[name] = root / name
        return found

    def _editable_roots(self) -> list[Path]:
        """Guess at the folders of a back end whose hook we cannot read."""
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            origin = json.loads("".join(self._lines("direct_url.json")))
            project = Path(unquote(urlsplit(origin["url"]).path))
            return [project, project / "src"] if origin["dir_info"]["editable"] else []
        return []

    def _lines(self, name: str | Path) -> list[str]:
        try:
            return (self.info / name).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        except OSError:
            return []


def _is_module(name: str) -> bool:
    return name.endswith(".py") or bool(contents.LIBRARY_NAME.search(name))


def distributions(site_packages: Sequence[Path]) -> list[Distribution]:
    """As Python finds them: the first of each name."""
    found: dict[str, Distribution] = {}
    for site in site_packages:
        for info in sorted(site.glob("*.dist-info")) + sorted(site.glob("*.egg-info")):
            if info.is_dir():
                found.setdefault(Distribution(info).name, Distribution(info))
    return list(found.values())
