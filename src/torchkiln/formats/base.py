"""The `Format` protocol, and the values that it works on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from email.parser import HeaderParser
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from packaging.specifiers import SpecifierSet

from torchkiln.errors import BadInput
from torchkiln.model.artifact import Artifact
from torchkiln.model.records import BuildRecord
from torchkiln.model.torch import FormatName

RELABEL = "build it with `torchkiln build`, which labels a package inside and out"


@dataclass(frozen=True)
class Metadata:
    """What a package says about itself."""

    format: FormatName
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
        return header_values(self.core_metadata, "Requires-Dist")


class Format(Protocol):
    """`file` is always the file's name, which a careless rename may have changed."""

    PIP_INSTALLS: bool  # then one file may also serve several Pythons
    METADATA_FILES: re.Pattern[str]

    def label_text(self, file: str, metadata: Metadata) -> str: ...

    def name_conflict(self, file: str, metadata: Metadata) -> str | None:
        """How its name disagrees with its metadata."""

    def torch_clauses(self, metadata: Metadata) -> dict[str, list[SpecifierSet]]:
        """Each requirement on torch as written, with the alternatives that meet it."""

    def claimed_glibc(self, file: str, metadata: Metadata) -> str | None: ...

    def site_path(self, member: str) -> str | None:
        """Where a member lands below site-packages, if it does."""

    def artifact_fields(self, source: Path, metadata: Metadata, sha256: str) -> dict[str, Any]:
        """Its name and version, what installers are told of it, and its path if they dictate one."""

    def pythons(self, artifact: Artifact) -> tuple[str, ...]:
        """Those that it installs for. Empty where that is unknown."""

    def objections(self, artifact: Artifact, python: str, glibc: str | None, machine: str) -> Iterator[str]:
        """Why its installer would refuse it. `machine` is as `Interpreter.machine` gives it."""

    def guard_texts(self, record: BuildRecord, index: str) -> dict[str, str]:
        """The import guard's `title`, `fix` and `torch_fix`. It fills in {variant} and {release}."""


def header_values(text: bytes, name: str) -> tuple[str, ...]:
    headers = HeaderParser().parsestr(text.decode("utf-8-sig", errors="replace"))
    return tuple(value for field in headers.get_all(name, ()) if (value := " ".join(str(field).split())))


def renamed(file: str, cause: str, fix: str = RELABEL) -> BadInput:
    return BadInput(f"label-mismatch: {file} was renamed, for {cause}", fix)
