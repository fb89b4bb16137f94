"""Which releases of torch a package's requirements let an installer choose."""

import re
from contextlib import suppress
from dataclasses import dataclass

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from torchkiln.binary.package import Metadata
from torchkiln.variants import table

_LINUX = {
    "extra": "",
    "os_name": "posix",
    "platform_machine": "x86_64",
    "platform_system": "Linux",
    "sys_platform": "linux",
}
_CONDA_SPEC = re.compile(r"(?:[\w./-]+::)?(?:pytorch(?:-[cg]pu)?|libtorch)(?:\s+|(?=[<>=!~])|$)(\S*)")
# No requirement can be tried against every version, so these stand for all that were or will be.
_RELEASES = tuple(f"{major}.{minor}" for major in (1, 2, 3) for minor in range(40))
_PATCHES = (0, 1, 2, 99)


@dataclass(frozen=True)
class Pin:
    text: str  # as the package writes it; empty when it does not require torch
    releases: tuple[str, ...]

    @property
    def only(self) -> str | None:
        return self.releases[0] if len(self.releases) == 1 else None

    def admits(self, release: str) -> bool:
        return not self.text or release in self.releases


def of(metadata: Metadata | None) -> Pin:
    if metadata is None:
        return Pin("", _RELEASES)
    clauses = _conda_clauses(metadata) if metadata.format == "conda" else _wheel_clauses(metadata)
    named = re.findall(r"\d[\w.+]*\w", " ".join(clauses))
    candidates = [f"{release}.{patch}" for release in _RELEASES for patch in _PATCHES] if clauses else []
    admitted = set()
    for candidate in candidates + named:
        with suppress(InvalidVersion, ValueError):
            version = Version(candidate)
            if (not version.is_prerelease or f"=={candidate}" in "".join(clauses).replace(" ", "")) and all(
                any(choice.contains(version, prereleases=True) for choice in choices)
                for choices in clauses.values()
            ):
                admitted.add(f"{version.major}.{version.minor}")
    return Pin(", ".join(clauses), tuple(sorted(admitted, key=table.numbers)) if clauses else _RELEASES)


def _wheel_clauses(metadata: Metadata) -> dict[str, list[SpecifierSet]]:
    environment = dict(_LINUX)
    if python := re.match(r"cp3(\d+)-cp", "".join(metadata.wheel_tags)):
        environment |= {"python_version": f"3.{python[1]}", "python_full_version": f"3.{python[1]}.0"}
    clauses = {}
    for text in metadata.requires:
        with suppress(ValueError, RecursionError, UndefinedComparison, UndefinedEnvironmentName):
            needed = Requirement(text) if text.lower().startswith("torch") else None
            if needed and needed.name.lower() == "torch":
                applies = needed.marker is None or needed.marker.evaluate(environment)
                clauses.update({f"torch{needed.specifier}": [needed.specifier]} if applies else {})
    return clauses


def _conda_clauses(metadata: Metadata) -> dict[str, list[SpecifierSet]]:
    clauses = {}
    for text in metadata.requires:
        if match := _CONDA_SPEC.match(text):
            with suppress(InvalidSpecifier):
                clauses[text] = [
                    SpecifierSet(",".join(map(_from_conda, choice.split(","))))
                    for choice in match[1].split("|")
                ]
    return clauses


def _from_conda(term: str) -> str:
    rest = term.lstrip("<>=!~")
    operator = term.removesuffix(rest)
    version = rest.partition("=")[0].rstrip("*").rstrip(".")
    if not version:
        return ""
    if operator in ("", "=") or (operator == "==" and term.endswith("*")):
        return f"=={version}.*"
    return f"{operator}{version}" + ".*" * (operator == "!=" and term.endswith("*"))
