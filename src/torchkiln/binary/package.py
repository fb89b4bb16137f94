"""What a wheel or a conda package says about itself."""

import email.parser
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torchkiln import report
from torchkiln.binary import archive
from torchkiln.errors import BadInput
from torchkiln.model import BuildRecord, from_json
from torchkiln.store import unpack

_MAX_TEXT = 64 << 20
_WHEEL_TEXT = re.compile(r"[^/]+\.dist-info/(METADATA|WHEEL|torchkiln\.json)")
_CONDA_TEXT = re.compile(
    r"info/(index\.json)"
    r"|(?:lib/python[^/]+/)?site-packages/[^/]+\.(?:dist|egg)-info/(METADATA|PKG-INFO|WHEEL|torchkiln\.json)"
)


@dataclass(frozen=True)
class Metadata:
    format: str  # "wheel" or "conda"
    name: str
    version: str
    core_metadata: bytes  # empty for a conda package that holds no Python distribution
    conda_index: dict[str, Any] | None
    record: BuildRecord | None
    members: tuple[str, ...]
    wheel_tags: tuple[str, ...] = ()  # as the WHEEL file lists them
    dist_info: str = ""  # that folder's path

    @cached_property
    def requires(self) -> tuple[str, ...]:
        """Requires-Dist, or conda's `depends`."""
        if self.conda_index is not None:
            depends = self.conda_index.get("depends")
            return tuple(map(str, depends)) if isinstance(depends, list) else ()
        return _fields(self.core_metadata, "Requires-Dist")


class Collector:
    """Keeps the metadata files out of a stream of members, so that a scan needs one pass."""

    def __init__(self, source: str, format: str) -> None:
        self._source = source
        self._format = format
        self._names: list[str] = []
        self._texts: dict[str, dict[str, bytes]] = {}

    def take(self, member: archive.Member) -> bool:
        """Note a member. True when it was metadata, and so has been read."""
        self._names.append(member.name)
        pattern = _WHEEL_TEXT if self._format == "wheel" else _CONDA_TEXT
        if member.link or not pattern.fullmatch(member.name):
            return False
        if member.size > _MAX_TEXT:
            raise BadInput(f"{self._source}: {member.name} is larger than {report.size(_MAX_TEXT)}")
        folder, _, name = member.name.rpartition("/")
        with member.open() as content:
            self._texts.setdefault(folder, {})[name] = content.read(_MAX_TEXT)
        return True

    def metadata(self) -> Metadata:
        index = self._conda_index() if self._format == "conda" else None
        folders = [name for name, texts in self._texts.items() if texts.keys() & {"METADATA", "PKG-INFO"}]
        if index is None and len(folders) != 1:
            found = "several" if folders else "no"
            raise BadInput(f"{self._source} is not a wheel: it has {found} *.dist-info/METADATA")
        folder = max(folders, key=lambda name: BuildRecord.FILE in self._texts[name], default="")
        texts = self._texts.get(folder, {})
        core = texts.get("METADATA") or texts.get("PKG-INFO", b"")
        names, versions = _fields(core, "Name"), _fields(core, "Version")
        if index is not None:
            names, versions = (index["name"],), (index["version"],)
        if not names or not versions:
            raise BadInput(f"{self._source} has no Name or no Version in its METADATA: {archive.REMAKE}")
        record = None
        if BuildRecord.FILE in texts:
            where = f"the build record in {self._source}"
            record = from_json(BuildRecord, _json(texts[BuildRecord.FILE], where), where)
        return Metadata(
            format=self._format,
            name=names[0],
            version=versions[0],
            core_metadata=core,
            conda_index=index,
            record=record,
            members=tuple(self._names),
            wheel_tags=_fields(texts.get("WHEEL", b""), "Tag"),
            dist_info=folder,
        )

    def _conda_index(self) -> dict[str, Any]:
        text = self._texts.get("info", {}).get("index.json")
        if text is None:
            raise BadInput(f"{self._source} is not a conda package: it has no info/index.json")
        index = _json(text, f"info/index.json in {self._source}")
        if not isinstance(index, dict) or not all(isinstance(index.get(k), str) for k in ("name", "version")):
            raise BadInput(f"{self._source} has no name or no version in info/index.json: {archive.REMAKE}")
        return index


def read_metadata(path: Path) -> Metadata:
    """The metadata of a wheel, .conda or .tar.bz2. No binary is looked at."""
    kind = _container(path)
    with archive.reading(path):
        return collect(path.name, format_of(kind), archive.members(path, kind))


def collect(source: str, format: str, members: Iterable[archive.Member]) -> Metadata:
    collector = Collector(source, format)
    for member in members:
        collector.take(member)
    return collector.metadata()


def extract(path: Path, folder: Path) -> None:
    """Unpack either kind, within the limits and never outside `folder`."""
    kind = _container(path)
    with archive.reading(path):
        if kind == "zip":
            unpack.unpack(path, folder)
            return
        for stream in archive.tar_streams(path, kind):
            unpack.unpack_tar(stream, path.name, folder)


def format_of(kind: archive.Container) -> str:
    return "wheel" if kind == "zip" else "conda"


def _container(path: Path) -> archive.Container:
    kind = archive.container(path)
    if kind is None:
        what = "is empty" if path.stat().st_size == 0 else "is not a wheel or a conda package"
        raise BadInput(f"{path} {what}: name a .whl, .conda or .tar.bz2 file")
    return kind


def _fields(text: bytes, name: str) -> tuple[str, ...]:
    headers = email.parser.HeaderParser().parsestr(text.decode("utf-8-sig", errors="replace"))
    return tuple(value for field in headers.get_all(name, ()) if (value := " ".join(str(field).split())))


def _json(text: bytes, where: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where} is not valid JSON ({error}): {archive.REMAKE}") from error
