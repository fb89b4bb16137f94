"""What `publish` needs of a destination."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Protocol

from torchkiln.model.artifact import Artifact

PUBLISHED_TEXT = b"`torchkiln publish` writes here. Its files never change.\n"


class Conflict(Exception):
    """Another publisher got there first. Look again, and repeat what is left to do."""


@dataclass(frozen=True)
class Upload:
    """A file that will never change, with the hash that it was checked to have."""

    source: Path
    sha256: str


@dataclass(frozen=True)
class Limits:
    """In bytes. `site` is for all the files that count against it, together."""

    file: int | None = None
    site: int | None = None
    site_is_certain: bool = True  # otherwise passing it only gives a warning
    in_site: bool = True  # whether this file counts against `site`


class Target(Protocol):
    """Paths are relative to the tree's root. Every write is conditional, and whole or not at all."""

    parallel_writes: int = 1

    def limits(self, path: str) -> Limits:
        return Limits()

    def refresh(self) -> None:
        """Start an attempt, from the destination as it is now."""
        return

    def listing(self) -> Mapping[str, str]:
        """Every file, with the version that `holds` and `replace` take if it is a page."""

    def versions(self, pages: Collection[str]) -> Mapping[str, str]:
        """As `listing`, for those of some pages that exist, wherever below the root they lie."""

    def read(self, path: str) -> bytes: ...

    def sha256(self, path: str) -> str:
        """Of an artifact that has no description yet."""

    def sizes(self, paths: Collection[str]) -> Mapping[str, int]:
        """Return the sizes of those files of the listing for which that takes no download."""

    def unlisted(self, path: str) -> str | None:
        """The sha256 of a file that a run left under that name, outside the listing."""
        return None

    def has_lost(self, artifact: Artifact) -> bool:
        """Whether a file that the listing only links to is gone."""
        return False

    def arrivals(self, paths: Collection[str]) -> Mapping[str, datetime]:
        """When these files of the listing got there, as the host remembers it."""

    def prepare(self) -> None:
        """Called before the first write, so never in a dry run."""
        return

    def create(self, path: str, content: Upload | bytes) -> bool:
        """Write a file unless its name is taken. False when it is."""

    def restore(self, path: str, content: Upload | bytes) -> None:
        """Write what was published over a damaged file. This alone needs no condition."""

    def spread(self, pages: dict[str, bytes]) -> dict[str, bytes]:
        """The pages, with any copies that this kind of host needs."""
        return pages

    def holds(self, version: str, content: bytes) -> bool: ...

    def replace(self, path: str, content: bytes, version: str | None) -> None:
        """Write a page, or raise Conflict if it is no longer at `version`. None means missing."""

    def commit(self, message: str) -> None:
        """End an attempt. May raise Conflict."""
