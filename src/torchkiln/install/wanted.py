"""What a user asks for: requirements in pip's spellings, and the options that go with them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
from urllib.parse import parse_qs, urldefrag, urlsplit
from urllib.request import url2pathname

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln import settings
from torchkiln.errors import BadInput, KilnError
from torchkiln.model import requirements
from torchkiln.recipes import load

_NAMED = re.compile(r"([A-Za-z0-9][\w.-]*\s*(?:\[[^\]]*\])?)\s*@\s*(\S.*)")
_URL = re.compile(r"(?i)[a-z][a-z+]+:/|file:|git\+")
_EXTRAS = re.compile(r"(.+?)\s*\[([\w.,\s-]*)\]")
Asker = Literal["command", "file", "package"]


@dataclass(frozen=True)
class Wanted:
    """One requirement: a name with versions, or the URL of a folder, an archive or a repository."""

    name: str = ""  # canonical; empty where only a URL is given
    specifier: SpecifierSet = field(default_factory=SpecifierSet)
    extras: frozenset[str] = frozenset()
    url: str = ""
    editable: bool = False
    hashes: tuple[str, ...] = ()  # such as "sha256:..."
    config_settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    by: Asker = "command"
    place: str = ""  # a file and its line, or the package that requires it

    @property
    def path(self) -> Path | None:
        return path_of(self.url) if self.url.startswith("file:") else None

    @property
    def is_wheel(self) -> bool:
        return urlsplit(self.url).path.endswith(".whl")

    @property
    def line(self) -> str:
        """As pip and uv read it from a requirements file."""
        extras = f"[{','.join(sorted(self.extras))}]" if self.extras else ""
        if not self.url:
            text = f"{self.name}{extras}{self.specifier}"
        elif self.path and (self.editable or not self.name):
            text = self.url + extras
        else:
            text = f"{self.name}{extras} @ {self.url}" if self.name else self.url
        return " ".join([*(["-e"] if self.editable else []), text, *(f"--hash={one}" for one in self.hashes)])

    def __str__(self) -> str:
        text = str(self.path or self.url or f"{self.name}{self.specifier}")
        return f"{text} ({self.place})" if self.place else text


@dataclass
class Request:
    """All that a command line and its files ask for."""

    wanted: list[Wanted] = field(default_factory=list)
    constraints: list[Wanted] = field(default_factory=list)
    index_url: str | None = None
    extra_index_urls: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    only_binary: set[str] = field(default_factory=set)  # names, or ":all:"
    no_binary: set[str] = field(default_factory=set)
    no_index: bool = False
    prereleases: bool = False
    require_hashes: bool = False
    from_conda: list[Wanted] = field(default_factory=list)  # an environment.yml's own entries
    failures: dict[str, KilnError] = field(
        default_factory=dict
    )  # of a repository's files that cannot be read


def parse(
    text: str, python: str, base: Path, *, by: Asker = "command", place: str = "", editable: bool = False
) -> Wanted | None:
    """Read one requirement, or return None if its marker rules this Python out. Paths start at `base`."""
    text, where = text.strip(), f"{place}: " if place else ""
    named = _NAMED.fullmatch(text) if not _URL.match(text) else None
    rest = named[2] if named else text
    # A URL may hold a semicolon.
    location, marker = [*re.split(r"\s;|;\s" if _URL.match(rest) else ";", rest, maxsplit=1), ""][:2]
    location = location.strip()
    try:
        if named or editable or _is_location(location, base):
            found = _located(named[1] if named else "", location, base)
        else:
            found = of(Requirement(location))
        if marker.strip() and not requirements.applies(Requirement(f"x; {Marker(marker.strip())}"), python):
            return None
    except (InvalidRequirement, InvalidMarker, ValueError) as error:
        raise BadInput(
            f"{where}{text!r} is not a package's name, a path or a URL",
            "write it like NAME, NAME==1.2, 'NAME<2', ./FOLDER or git+https://HOST/PROJECT@TAG",
        ) from error
    return replace(found, by=by, place=place, editable=editable)


def of(requirement: Requirement) -> Wanted:
    extras = frozenset(map(canonicalize_name, requirement.extras))
    return Wanted(canonicalize_name(requirement.name), requirement.specifier, extras, requirement.url or "")


def path_of(url: str) -> Path:
    return Path(url2pathname(urlsplit(url).path))


def fragment_of(url: str, key: str) -> str:
    return parse_qs(urldefrag(url).fragment).get(key, [""])[-1]


def _is_location(text: str, base: Path) -> bool:
    """As in pip, a bare word is a package's name, even where a folder has that name."""
    bare = extras[1] if (extras := _EXTRAS.fullmatch(text)) else text
    is_file = (load.is_archive(bare) or bare.endswith(".whl")) and (base / bare).is_file()
    return bool(_URL.match(text) or re.match(r"[.~]|[^=<>]*[/\\]", text) or is_file)


def _located(named: str, location: str, base: Path) -> Wanted:
    named, extras = named or fragment_of(location, "egg"), frozenset[str]()
    if (split := _EXTRAS.fullmatch(location)) and "#" not in location and not (base / location).exists():
        location, extras = split[1], of(Requirement(f"x[{split[2]}]")).extras
    is_local = location.startswith("file:")
    stated_hash = re.search(r"[#&]((?:md5|sha\d+)=\w+)", location) if is_local else None
    if is_local:
        location = str(path_of(location) / fragment_of(location, "subdirectory"))
    if not _URL.match(location):
        written = location if (base / location).exists() else location.replace("\\", "/")
        location = (base / settings.user_path(written)).resolve().as_uri()
        location += f"#{stated_hash[1]}" if stated_hash else ""
    if not named and urlsplit(location).path.endswith(".whl"):
        named = urlsplit(location).path.rpartition("/")[2].partition("-")[0]
    found = of(Requirement(named)) if named else Wanted()
    return Wanted(found.name, extras=found.extras | extras, url=location)
