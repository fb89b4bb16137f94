"""Which releases of torch and NumPy a package's requirements let an installer choose."""

import re
from contextlib import suppress
from dataclasses import dataclass

import rattler
from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from torchkiln import formats
from torchkiln.formats.base import Metadata, header_values
from torchkiln.model.versions import numbers

# No requirement can be tried against every version, so these stand for all that were or will be.
_RELEASES = tuple(f"{major}.{minor}" for major in (1, 2, 3) for minor in range(40))
_PATCHES = (0, 1, 2, 99)
_NUMPY_2 = tuple(f"2.{minor}.{patch}" for minor in range(20) for patch in _PATCHES)
_PYTHONS_WITH_NUMPY_2 = range(9, 30)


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
    clauses = formats.of(metadata.format).torch_clauses(metadata)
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
    return Pin(", ".join(clauses), tuple(sorted(admitted, key=numbers)) if clauses else _RELEASES)


def admit_numpy_2(metadata: Metadata) -> bool:
    """Whether an installer may put NumPy 2 beside it, under any Python that it is for."""
    if metadata.conda_index is not None:
        return _conda_admits_numpy_2(metadata)
    needs = []
    for text in metadata.requires:
        with suppress(ValueError, RecursionError):
            needs += [Requirement(text)] if re.match(r"numpy(?![\w.-])", text, re.IGNORECASE) else []
    for minor in _pythons(metadata):
        limits = [need.specifier for need in needs if _applies(need, minor)]
        if any(all(version in limit for limit in limits) for version in _numpy_2_releases(metadata)):
            return True
    return False


def _numpy_2_releases(metadata: Metadata) -> list[str]:
    return [*_NUMPY_2, *re.findall(r"\b2\.\d{1,3}\.\d{1,3}\b", " ".join(metadata.requires), re.ASCII)]


def _pythons(metadata: Metadata) -> list[int]:
    exact = {int(minor) for minor in re.findall(r"\bcp3(\d{1,2})-cp", " ".join(metadata.wheel_tags))}
    minors = [minor for minor in _PYTHONS_WITH_NUMPY_2 if minor in exact or not exact]
    with suppress(ValueError):
        admitted = SpecifierSet(",".join(header_values(metadata.core_metadata, "Requires-Python")))
        return [minor for minor in minors if f"3.{minor}.99" in admitted]
    return minors


def _applies(need: Requirement, minor: int) -> bool:
    python = {"python_version": f"3.{minor}", "python_full_version": f"3.{minor}.0"}
    linux = {"extra": "", "os_name": "posix", "platform_system": "Linux", "sys_platform": "linux"}
    with suppress(ValueError, UndefinedComparison, UndefinedEnvironmentName):
        return need.marker is None or need.marker.evaluate(python | linux)
    return False


def _conda_admits_numpy_2(metadata: Metadata) -> bool:
    constrains = (metadata.conda_index or {}).get("constrains")
    specs = [*metadata.requires, *map(str, constrains if isinstance(constrains, list) else ())]

    def admits(project: str, versions: list[str]) -> bool:
        limits = []
        for text in specs:
            if re.match(rf"([\w./-]+::)?{project}(?![\w.-])", text):
                with suppress(Exception):  # rattler's errors share no base class
                    limits.append(rattler.VersionSpec(rattler.MatchSpec(text).version or "*"))
        return any(all(limit.matches(rattler.Version(one)) for limit in limits) for one in versions)

    pythons = [f"3.{minor}.99" for minor in _PYTHONS_WITH_NUMPY_2]
    return admits("python", pythons) and admits("numpy(-base)?", _numpy_2_releases(metadata))
