"""The small files beside an artifact, from which a tree knows it without reading its bytes."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar, TypeVar

from torchkiln.errors import BadInput
from torchkiln.model import layout
from torchkiln.model.artifact import TIME_FORMAT, Artifact, Origin
from torchkiln.model.codec import NewerSchema, check_schema, dumps, from_json, loads, to_json
from torchkiln.model.label import Label
from torchkiln.model.results import SPEED, Result, SpeedResult, TestResult
from torchkiln.store.hashing import value_sha256

_T = TypeVar("_T")
_SCHEMA = 1
# The fields of `FILE.json`, which also has `label` and `record`.
_DESCRIBED = (
    "path sha256 size format name version build_number summary project_url "
    "requires_python requires metadata_sha256 repodata masked_flags_id cxx11_abi"
)

# In `FILE.tests/`. 0.2.0 stored it with no suffix.
CURRENT_TESTS = "current-"

Reader = Callable[[str], bytes]


@dataclass(frozen=True)
class Yank:
    """`FILE.yanked`."""

    SCHEMA: ClassVar[int] = 1

    reason: str = ""


@dataclass(frozen=True)
class UploadTime:
    """`FILE.uploaded`. Only a published tree has it, so that a build depends on no clock."""

    SCHEMA: ClassVar[int] = 1

    time: str

    @staticmethod
    def at(moment: datetime | None = None) -> "UploadTime":
        """No later than now, whatever another host's clock says."""
        now = datetime.now(UTC)
        return UploadTime(f"{min(moment or now, now).astimezone(UTC):{TIME_FORMAT}}")


@dataclass(frozen=True)
class FileLink:
    """`FILE.url`, in place of a file that another host keeps."""

    SCHEMA: ClassVar[int] = 1

    url: str


@dataclass(frozen=True)
class CurrentTests:
    """`FILE.tests/current-HASH.json`: the fingerprint of each kind of test command, as last seen."""

    SCHEMA: ClassVar[int] = 1

    fingerprints: dict[str, str]

    @property
    def file_name(self) -> str:
        return f"{CURRENT_TESTS}{value_sha256(self.fingerprints)[:12]}.json"


@dataclass(frozen=True)
class Presence:
    """What a listing tells about an artifact before any file is read."""

    result_files: tuple[str, ...] = ()
    yanked: bool = False
    has_upload_time: bool = False
    is_elsewhere: bool = False

    @staticmethod
    def of(artifact: Artifact) -> "Presence":
        return Presence(artifact.result_files, artifact.yanked, bool(artifact.uploaded), bool(artifact.url))


def present(listing: Collection[str], known: Iterable[str] = ()) -> dict[str, Presence]:
    """Return a listing's artifacts. One counts if it is `known`, or has its description, which comes last."""
    results: dict[str, list[str]] = {}
    described = set(known)
    for path in listing:
        owner, inside, name = path.rpartition(f"{layout.RESULTS}/")
        if inside and is_result_file(name):
            results.setdefault(owner, []).append(name)
        elif path.endswith(layout.DESCRIPTION):
            described.add(path.removesuffix(layout.DESCRIPTION))
    return {
        path: Presence(
            tuple(sorted(results.get(path, ()))),
            path + layout.YANKED in listing,
            path + layout.UPLOADED in listing,
            path not in listing,
        )
        for path in sorted(described)
        if (path in listing or path + layout.LINK in listing) and layout.is_artifact(path)
    }


def description(artifact: Artifact) -> bytes:
    fields = {name: getattr(artifact, name) for name in (*_DESCRIBED.split(), "label", "record")}
    return dumps({"schema": _SCHEMA, **fields})


def read_description(content: bytes, source: str) -> Artifact:
    stored = check_schema(loads(content, source), _SCHEMA, source)
    fields = {name: stored[name] for name in (*_DESCRIBED.split(), "record") if name in stored}
    artifact = from_json(Artifact, fields | to_json(from_json(Label, stored.get("label"), source)), source)
    return artifact.with_record(artifact.record)


def read_artifact(path: str, presence: Presence, read: Reader) -> Artifact:
    source = path + layout.DESCRIPTION
    try:
        artifact = read_description(read(source), source)
    except NewerSchema:
        raise
    except BadInput as error:
        raise BadInput(error.message, "run `torchkiln index` on its tree, which writes it again") from error
    if artifact.path != path:
        raise BadInput(f"{source} describes another file, {artifact.path}", "undo the renaming")
    artifact = replace(
        artifact,
        result_files=presence.result_files,
        yanked=presence.yanked,
        uploaded=read_small(UploadTime, path + layout.UPLOADED, read).time
        if presence.has_upload_time
        else "",
        url=read_small(FileLink, path + layout.LINK, read).url if presence.is_elsewhere else "",
    )
    return read_results(artifact, path, presence.result_files, read)


def read_results(artifact: Artifact, path: str, names: Iterable[str], read: Reader) -> Artifact:
    """The artifact with what those files in `path`'s results folder say."""
    results: list[Result] = []
    for name in names:
        source = f"{path}{layout.RESULTS}/{name}"
        if name.startswith(CURRENT_TESTS):
            artifact = replace(artifact, current_tests=read_small(CurrentTests, source, read).fingerprints)
        else:
            results.append(parse_result(read(source), source))
    return artifact.with_results(results)


def parse_result(content: bytes, source: str) -> Result:
    value = loads(content, source)
    if layout.file_name(source).startswith(SPEED):
        return from_json(SpeedResult, value, source)
    return from_json(TestResult, value, source)


def origin_of(path: str, exists: Callable[[str], bool]) -> Origin:
    return "stale" if exists(path + layout.STALE) else "adopted" if exists(path + layout.ADOPTED) else "built"


def is_result_file(name: str) -> bool:
    return not name.startswith(".") and (name.endswith(".json") or name.startswith(CURRENT_TESTS))


def presence_of(file: Path) -> Presence:
    names = (path.name for path in Path(f"{file}{layout.RESULTS}").glob("*"))
    marks = (Path(f"{file}{suffix}").exists() for suffix in (layout.YANKED, layout.UPLOADED))
    return Presence(tuple(sorted(filter(is_result_file, names))), *marks)


def read_small(kind: type[_T], path: str, read: Reader) -> _T:
    return from_json(kind, loads(read(path), path), path)
