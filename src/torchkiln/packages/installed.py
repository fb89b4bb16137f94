"""The distributions in a site-packages folder, found without importing any."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name

from torchkiln.archives import reader
from torchkiln.binary import elf
from torchkiln.errors import BadInput
from torchkiln.formats.base import Metadata
from torchkiln.model.records import BuildRecord
from torchkiln.model.torch import FormatName
from torchkiln.packages import contents
from torchkiln.packages.metadata import collect

_REQUIRES_TORCH = re.compile(r"Requires-Dist: *torch(?![\w.-])(?!.*\bextra *==).*", re.IGNORECASE)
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
        if record := self._lines("RECORD"):
            with suppress(csv.Error):
                return list(dict.fromkeys([row[0] for row in csv.reader(record) if row] + self._in_place()))
        if listed := self._lines("installed-files.txt"):
            return [os.path.relpath(self.info / line, site) for line in listed]
        found = []
        for top in self._lines("top_level.txt") or [self.name.replace("-", "_")]:
            if top.isidentifier():
                found += [f"{top}/{name}" for name in contents.walk(site / top)]
                found += [path.name for path in site.glob(f"{top}.*") if path.is_file()]
        return found

    @cached_property
    def import_paths(self) -> list[str]:
        """Its files, each relative to the folder that Python imports it from."""
        return self.paths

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
        entries = (f"../{name}" for name in self.paths if re.fullmatch(r"\w+/__init__\.py", name))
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

    def _in_place(self) -> list[str]:
        """An editable install leaves its libraries in the project's packages, and out of RECORD."""
        try:
            origin = json.loads("".join(self._lines("direct_url.json")))
            project = Path(unquote(urlsplit(origin["url"]).path)) if origin["dir_info"]["editable"] else None
        except (ValueError, KeyError, TypeError, AttributeError):
            return []
        found: list[str] = []
        for parent, folders, names in os.walk(project) if project else ():
            folders[:] = [
                name for name in folders if name == "src" or Path(parent, name, "__init__.py").exists()
            ]
            found += (f"{parent}/{name}" for name in names if contents.LIBRARY_NAME.search(name))
        return found

    def _lines(self, name: str) -> list[str]:
        try:
            return (self.info / name).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        except OSError:
            return []


def distributions(site_packages: Sequence[Path]) -> list[Distribution]:
    """As Python finds them: the first of each name."""
    found: dict[str, Distribution] = {}
    for site in site_packages:
        for info in sorted(site.glob("*.dist-info")) + sorted(site.glob("*.egg-info")):
            if info.is_dir():
                found.setdefault(Distribution(info).name, Distribution(info))
    return list(found.values())
