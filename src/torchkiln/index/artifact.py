"""An artifact as a tree knows it: from the small files beside it, never from its own bytes."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from torchkiln.errors import BadInput
from torchkiln.index import layout
from torchkiln.model import BuildRecord, Label, TestResult, from_json, to_json
from torchkiln.model.speed import SpeedResult
from torchkiln.store.hashing import value_sha256

_T = TypeVar("_T")
_SPEED = "speed"

Reader = Callable[[str], bytes]


@dataclass(frozen=True)
class Description:
    """`FILE.json`. A field that is added later needs a default."""

    SCHEMA: ClassVar[int] = 1

    path: str
    sha256: str
    size: int
    format: Literal["wheel", "conda"]
    name: str
    version: str  # a wheel's has its label
    label: Label
    build_number: int = 0
    summary: str = ""
    requires_python: str = ""
    requires: tuple[str, ...] = ()
    metadata_sha256: str = ""
    repodata: dict[str, Any] | None = None
    record: BuildRecord | None = None

    @property
    def file(self) -> str:
        return layout.file_name(self.path)


@dataclass(frozen=True)
class Artifact(Description):
    results: tuple[TestResult, ...] = ()
    speeds: tuple[SpeedResult, ...] = ()
    result_files: tuple[str, ...] = ()  # the names in `FILE.tests/`
    yanked: bool = False

    @property
    def evidence(self) -> tuple[TestResult | SpeedResult, ...]:
        return (*self.results, *self.speeds)


@dataclass(frozen=True)
class Yank:
    """`FILE.yanked`."""

    SCHEMA: ClassVar[int] = 1

    reason: str = ""


@dataclass(frozen=True)
class Presence:
    """What a listing tells about an artifact before any file is read."""

    result_files: tuple[str, ...]
    yanked: bool


def present(listing: Collection[str]) -> dict[str, Presence]:
    """The artifacts of a listing. One counts once its description is there, which is written last."""
    results: dict[str, list[str]] = {}
    described = []
    for path in listing:
        if path.endswith(layout.DESCRIPTION):
            owner, inside, name = path.rpartition(f"{layout.RESULTS}/")
            if inside:
                results.setdefault(owner, []).append(name)
            else:
                described.append(path.removesuffix(layout.DESCRIPTION))
    return {
        path: Presence(tuple(sorted(results.get(path, ()))), path + layout.YANKED in listing)
        for path in sorted(described)
        if path in listing and layout.is_artifact(path)
    }


def read_artifact(path: str, presence: Presence, read: Reader) -> Artifact:
    source = path + layout.DESCRIPTION
    description = decode(Description, read(source), source)
    if description.path != path:
        raise BadInput(f"{source} describes another file, {description.path}", "undo the renaming")
    tests, speeds = [], []
    for name in presence.result_files:
        source = f"{path}{layout.RESULTS}/{name}"
        if name.startswith(_SPEED):
            speeds.append(decode(SpeedResult, read(source), source))
        else:
            tests.append(decode(TestResult, read(source), source))
    return Artifact(
        **vars(description),
        results=tuple(result for result in tests if result.sha256 == description.sha256),
        speeds=tuple(result for result in speeds if result.sha256 == description.sha256),
        result_files=presence.result_files,
        yanked=presence.yanked,
    )


def result_name(result: TestResult | SpeedResult) -> str:
    """Named by content, so that the results of two hosts merge, and a published one never changes."""
    kind = result.level if isinstance(result, TestResult) else _SPEED
    return f"{kind}-{value_sha256(to_json(result))[:12]}.json"


def encode(value: object) -> bytes:
    return (json.dumps(to_json(value), indent=2) + "\n").encode()


def decode(kind: type[_T], content: bytes, source: str) -> _T:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{source} is not valid JSON: {error}", "restore the file, or make it again"
        ) from error
    return from_json(kind, value, source)
