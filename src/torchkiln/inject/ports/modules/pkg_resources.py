"""What build scripts used of `pkg_resources`, which setuptools 82 removed."""

from __future__ import annotations

import importlib
import sysconfig
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Iterable, Iterator

import setuptools  # noqa: F401 (it lends `packaging` to an environment that has none)

# isort: split
import packaging.requirements
import packaging.version

parse_version, get_build_platform = packaging.version.parse, sysconfig.get_platform


class DistributionNotFound(Exception):
    pass


class VersionConflict(Exception):
    pass


class Requirement(packaging.requirements.Requirement):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.project_name, self.key = self.name, self.name.lower()
        self.specs = [(one.operator, one.version) for one in self.specifier]

    @classmethod
    def parse(cls, text: str) -> Requirement:
        return cls(text)


def parse_requirements(texts: str | Iterable[str]) -> Iterator[Requirement]:
    for text in [texts] if isinstance(texts, str) else texts:
        for line in (line.partition(" #")[0].strip() for line in text.splitlines()):
            if line and not line.startswith("#"):
                yield Requirement(line)


def get_distribution(requirement: object) -> SimpleNamespace:
    wanted = Requirement(str(requirement))
    try:
        found = metadata.distribution(wanted.name)
    except metadata.PackageNotFoundError:
        raise DistributionNotFound(str(wanted)) from None
    if not wanted.specifier.contains(found.version, prereleases=True):
        raise VersionConflict(f"{wanted.name} is at {found.version}, and {wanted} is required")
    return SimpleNamespace(
        project_name=wanted.name,
        key=wanted.key,
        version=found.version,
        parsed_version=parse_version(found.version),
        location=str(found.locate_file("")),
    )


def require(*texts: str | Iterable[str]) -> list[SimpleNamespace]:
    wanted = (one for text in texts for one in parse_requirements(text))
    return [get_distribution(one) for one in wanted if not one.marker or one.marker.evaluate()]


def resource_filename(package: str, name: str) -> str:
    return str(Path(str(importlib.import_module(package).__file__)).parent / name)
