"""`torchkiln-index.json`: one row for each artifact, with all that pages and `install` need."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from torchkiln import report
from torchkiln.errors import BadInput
from torchkiln.index import evidence, layout
from torchkiln.index.artifact import Artifact, Presence, Reader, decode, present, read_artifact
from torchkiln.model import Label
from torchkiln.model.records import Level
from torchkiln.model.speed import SpeedResult
from torchkiln.variants.table import CPU

_FOLDER_NAMES = re.compile(r"\w[\w.-]* (?:cpu|cu\d{2,3}) \d+\.\d+", re.ASCII)
_WHEEL_PATH = re.compile(r"whl/(?:[^-]+-){2,3}(?:\w+(?:\.\w+)*-){2}\w+(?:\.\w+)*\.whl")
_CELL_PYTHON = re.compile(r"-py3\.\d+-")
_ARCHS = re.compile(r"(?:\d+\.\d[af]?(?:\+PTX)?(?: |$))*", re.ASCII)


@dataclass(frozen=True)
class Pace:
    """The case of a speed run that lay furthest behind the best build."""

    device: str
    passed: bool
    case: str
    median: float
    ratio: float


@dataclass(frozen=True)
class Entry:
    """A field that is added later needs a default. One that has its default is not written."""

    path: str
    sha256: str
    size: int
    format: Literal["wheel", "conda"]
    name: str
    version: str
    variant: str
    torch: str  # the release, X.Y
    build_number: int = 0
    summary: str = ""
    requires_python: str = ""
    requires: tuple[str, ...] = ()
    metadata_sha256: str = ""
    repodata: dict[str, Any] | None = None
    cell: str = ""
    recipe: str = ""
    source_sha256: str = ""
    cxx11_abi: bool | None = None
    archs: str = ""  # separated by spaces
    substitutions: tuple[str, ...] = ()
    require: Level = "kernels"
    level: Level | None = None
    tested_on: str = ""
    failures: tuple[str, ...] = ()
    paces: tuple[Pace, ...] = ()
    result_files: tuple[str, ...] = ()
    yanked: bool = False

    def __post_init__(self) -> None:
        # These become paths and are parsed further, and a catalogue may come from anywhere.
        if not (
            layout.is_artifact(self.path)
            and (_WHEEL_PATH.fullmatch(self.path) is not None) == (self.format == "wheel")
            and _FOLDER_NAMES.fullmatch(f"{self.name} {self.variant} {self.torch}")
            and _ARCHS.fullmatch(self.archs)
            and _is_specifier(self.requires_python)
        ):
            raise BadInput(f"the index's entry for {self.path!r} is damaged", "run `torchkiln index` on it")

    @property
    def file(self) -> str:
        return layout.file_name(self.path)

    @property
    def label(self) -> Label:
        return Label(self.variant, self.torch)

    @property
    def public_version(self) -> str:
        return self.version.partition("+")[0]


@dataclass(frozen=True)
class Catalogue:
    SCHEMA: ClassVar[int] = 1

    artifacts: tuple[Entry, ...]


def entry_of(artifact: Artifact) -> Entry:
    results = evidence.standing(artifact.evidence)
    best, record = evidence.best_pass(results), artifact.record
    return Entry(
        path=artifact.path,
        sha256=artifact.sha256,
        size=artifact.size,
        format=artifact.format,
        name=artifact.name,
        version=artifact.version,
        variant=artifact.label.variant,
        torch=artifact.label.torch,
        build_number=artifact.build_number,
        summary=artifact.summary,
        requires_python=artifact.requires_python,
        requires=artifact.requires if artifact.format == "wheel" else (),
        metadata_sha256=artifact.metadata_sha256,
        repodata=artifact.repodata,
        cell=record.cell.id if record else "",
        recipe=record.cell.recipe if record else "",
        source_sha256=record.source_sha256 if record else "",
        cxx11_abi=record.cxx11_abi if record else None,
        archs=" ".join(filter(_ARCHS.fullmatch, record.archs)) if record else "",
        substitutions=tuple(map(str, record.substitutions)) if record else (),
        require=record.publish_require if record else "kernels",
        level=best.level if best else None,
        tested_on=(best.gpu or "") if best else "",
        failures=tuple(evidence.explain_failure(result) for result in results if evidence.has_failed(result)),
        paces=_paces(results),
        result_files=artifact.result_files,
        yanked=artifact.yanked,
    )


def load(content: bytes, source: str) -> tuple[Entry, ...]:
    return decode(Catalogue, content, source).artifacts


def dump(entries: Iterable[Entry]) -> bytes:
    """One row a line, which keeps a git branch's diffs small."""
    defaults = {name: getattr(Entry, name, ...) for name in Entry.__annotations__}
    encode = json.JSONEncoder(default=vars, sort_keys=True).encode
    rows = ",\n".join(
        encode({name: value for name, value in vars(entry).items() if value != defaults[name]})
        for entry in entries
    )
    return f'{{"schema": {Catalogue.SCHEMA}, "artifacts": [\n{rows}\n]}}\n'.encode()


def current(
    listing: Collection[str], read: Reader, *, at_hand: Iterable[Entry] = (), distrust: Collection[str] = ()
) -> list[Entry]:
    """The entries of a tree. Its catalogue and `at_hand` save reading the small files of each artifact."""
    listed = _salvage(read(layout.CATALOGUE)) if layout.CATALOGUE in listing else ()
    by_path = {entry.path: entry for entry in at_hand}
    by_path |= {entry.path: entry for entry in listed if entry.path not in distrust}
    entries = []
    for path, presence in present(listing).items():
        entry = by_path.get(path)
        if entry is None or Presence(entry.result_files, entry.yanked) != presence:
            entry = entry_of(read_artifact(path, presence, read))
        entries.append(entry)
    return entries


def vouchers(entries: Sequence[Entry]) -> dict[str, Entry]:
    """By path, the entry whose tests count for each: itself, or a better tested Python of its cell."""
    families: dict[object, list[Entry]] = {}
    for entry in entries:
        families.setdefault(_family(entry), []).append(entry)
    found = {}
    for family in families.values():
        sound = (entry for entry in family if not entry.failures and not entry.yanked)
        best = max(sound, key=lambda entry: evidence.rank(entry.level), default=None)
        for entry in family:
            is_behind = best is not None and evidence.rank(best.level) > evidence.rank(entry.level)
            found[entry.path] = best if best and is_behind else entry
    return found


def lacks_tests(entry: Entry, voucher: Entry) -> bool:
    """Whether a CUDA artifact falls short of the level that its recipe requires."""
    return entry.variant != CPU and evidence.rank(voucher.level) < evidence.rank(entry.require)


@cache
def version_order(version: str) -> tuple[Version, str]:
    """conda admits versions that Python does not; they sort first."""
    try:
        return Version(version), version
    except InvalidVersion:
        return Version("0"), version


@cache
def _is_specifier(text: str) -> bool:
    try:
        SpecifierSet(text)
    except InvalidSpecifier:
        return False
    return True


def _salvage(content: bytes) -> tuple[Entry, ...]:
    try:
        return load(content, layout.CATALOGUE)
    except BadInput as error:
        if _is_from_the_future(content):
            raise
        report.warn(f"{error.message}; making it again from the files beside the artifacts")
        return ()


def _is_from_the_future(content: bytes) -> bool:
    schema = re.search(rb'"schema":\s*(\d+)', content)
    return schema is not None and int(schema[1]) > Catalogue.SCHEMA


def _family(entry: Entry) -> object:
    if not entry.source_sha256:
        return entry.path
    cell = _CELL_PYTHON.sub("-", entry.cell)
    return cell, entry.version, entry.build_number, entry.source_sha256, entry.archs, entry.substitutions


def _paces(results: Iterable[evidence.Result]) -> tuple[Pace, ...]:
    paces = (
        Pace(result.device, result.passed, case.name, case.median, case.ratio)
        for result in results
        if isinstance(result, SpeedResult)
        for case in result.cases
    )
    worst_last = sorted(paces, key=lambda pace: (pace.device, not pace.passed, pace.ratio))
    return tuple({pace.device: pace for pace in worst_last}.values())
