"""A wheel or conda package, from the moment that it is built until it is installed."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from torchkiln.errors import BadInput
from torchkiln.model import evidence, layout, platforms
from torchkiln.model.codec import to_json
from torchkiln.model.label import Label
from torchkiln.model.records import MASK, BuildRecord
from torchkiln.model.requirements import name_of
from torchkiln.model.results import Level, Result, SpeedResult, TestResult
from torchkiln.model.torch import FormatName
from torchkiln.model.variant import Variant
from torchkiln.model.versions import numbers
from torchkiln.store.hashing import value_sha256

Origin = Literal["built", "stale", "adopted"]
TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
PLAIN_URL = re.compile(r"(?:https?://[\w.:~%/\[\]-]+)?", re.ASCII)  # nothing that HTML or a shell reads
_IN_MEMORY = {"stored": False}
_FOLDER_NAMES = re.compile(r"\w[\w.-]* \d+\.\d+", re.ASCII)
_WHEEL_PATH = re.compile(r"whl/(?:[^-]+-){2,3}(?:\w+(?:\.\w+)*-){2}\w+(?:\.\w+)*\.whl")
_EXACT_TORCH = re.compile(r"(?:\d+\.\d+[\w.+]*)?", re.ASCII)
_CUDA = re.compile(r"(?:\d\d\.\d)?", re.ASCII)
_ARCHS = re.compile(r"(?:\d+\.\d[af]?(?:\+PTX)?(?: |$))*", re.ASCII)


@dataclass(frozen=True)
class SlowestCase:
    """The case of a speed run that lay furthest behind the best build."""

    device: str
    passed: bool
    case: str
    median: float
    ratio: float


@dataclass(frozen=True)
class Artifact:
    """The fields down to `url` are stored, so one that is added later needs a default."""

    path: str  # below the root of a tree
    sha256: str
    size: int
    format: FormatName
    name: str
    version: str  # a wheel's has its label
    variant: Variant
    torch: str  # the release, X.Y
    exact_torch: str = ""  # this and the next as in `Label`
    stable_abi: bool = False
    build_number: int = 0
    summary: str = ""
    project_url: str = ""  # where its metadata says that its source is, or else its home page
    requires_python: str = ""
    requires: tuple[str, ...] = ()
    metadata_sha256: str = ""
    repodata: dict[str, Any] | None = None
    # A summary of `record`.
    cell: str = ""
    recipe: str = ""
    source_sha256: str = ""
    source_pypi: str = ""  # the sdist that it was built from, as NAME==VERSION
    source_rev: str = ""  # the git revision that it was built from
    source_folder: str = ""  # the project's place in its source: "." for the top
    cxx11_abi: bool | None = None
    archs: str = ""  # separated by spaces
    driver_cuda: str = ""
    substitutions: tuple[str, ...] = ()
    require: Level = "kernels"
    extra_pages: tuple[str, ...] = ()  # the recipe's templates
    build_id: str = ""  # equal for builds that differ only in Python
    # A summary of `results`.
    level: Level | None = None
    tested_on: str = ""
    tested_with: str = ""  # the fingerprint of the tests that gave `level`
    lacks_import: bool = False  # though it has a GPU's `level`
    failures: tuple[str, ...] = ()
    slowest_cases: tuple[SlowestCase, ...] = ()
    result_files: tuple[str, ...] = ()  # the names in `FILE.tests/`
    yanked: bool = False
    uploaded: str = ""  # such as 2026-01-31T12:00:00Z. Only in a published tree.
    url: str = ""  # of a file that another host keeps for the tree
    # A catalogue holds only the summaries, so an artifact that is read from there lacks these.
    record: BuildRecord | None = field(default=None, compare=False)
    results: tuple[Result, ...] = field(default=(), compare=False, metadata=_IN_MEMORY)
    # The fingerprint of each kind of test command, as `build` or `test` last saw them. Only in a workspace.
    current_tests: Mapping[str, str] = field(default_factory=dict, compare=False, metadata=_IN_MEMORY)
    origin: Origin = field(default="built", compare=False, metadata=_IN_MEMORY)  # as a workspace marks it
    masked_flags_id: str = field(default="", compare=False)  # stands for the values that `record` masks
    local_file: Path | None = field(default=None, compare=False, metadata=_IN_MEMORY)
    core_metadata: bytes = field(default=b"", compare=False, metadata=_IN_MEMORY)  # until a tree holds it

    def __post_init__(self) -> None:
        # These become paths and are parsed further, and a catalogue may come from anywhere.
        if not (
            layout.is_artifact(self.path)
            and bool(_WHEEL_PATH.fullmatch(self.path)) == (self.format is FormatName.WHEEL)
            and _FOLDER_NAMES.fullmatch(f"{self.name} {self.torch}")
            and _ARCHS.fullmatch(self.archs)
            and _CUDA.fullmatch(self.driver_cuda)
            and _EXACT_TORCH.fullmatch(self.exact_torch)
            and PLAIN_URL.fullmatch(self.url)
            and PLAIN_URL.fullmatch(self.project_url)
            and _is_specifier(self.requires_python)
            and (not self.uploaded or _is_time(self.uploaded))
        ):
            raise BadInput(f"the index's entry for {self.path!r} is damaged", "run `torchkiln index` on it")

    @property
    def file(self) -> str:
        return layout.file_name(self.path)

    def link(self, folder: str = "") -> str:
        """The `href` of its file, on a page in that folder of its tree."""
        # S3 reads a bare "+" in a path as a space. A path holds nothing else that needs escaping.
        return self.url or layout.relative(self.path, folder).replace("+", "%2B")

    @property
    def label(self) -> Label:
        return Label(self.variant, self.torch, self.exact_torch, self.stable_abi)

    @property
    def platform(self) -> platforms.Platform | None:
        return platforms.of_path(self.path)

    @property
    def oldest_cuda(self) -> tuple[int, ...]:
        """The CUDA that a driver must support, whatever the GPU."""
        return numbers(self.driver_cuda or f"{self.variant.cuda_major or 0}.0")

    @property
    def public_version(self) -> str:
        return self.version.partition("+")[0]

    @property
    def tests(self) -> list[TestResult]:
        return [result for result in self.results if isinstance(result, TestResult)]

    @property
    def standing(self) -> list[Result]:
        return evidence.standing(self.results, self.current_tests.values())

    @property
    def counted(self) -> list[Result]:
        """The standing results that say something of its level. Only they are published."""
        return [one for one in self.standing if not evidence.is_only_smoke(one, self.current_tests)]

    @property
    def has_own_import(self) -> bool:
        return self.level is not None and not self.lacks_import

    def without_dependencies(self) -> "Artifact":
        """Keep only the requirements that compiled code may need in order to load."""
        kept = (line for line in self.requires if re.fullmatch(r"torch|numpy|nvidia-.*", name_of(line)))
        return replace(self, requires=tuple(kept))

    def with_record(self, record: BuildRecord | None) -> "Artifact":
        if record is None:
            return self
        source = record.recipe.get("source")
        said = {key: str(value) for key, value in source.items()} if isinstance(source, dict) else {}
        return replace(
            self,
            record=record,
            cell=record.cell.id,
            recipe=record.cell.recipe,
            source_sha256=record.source_sha256,
            source_pypi=f"{said['pypi']}=={said.get('version', record.version)}" if "pypi" in said else "",
            source_rev=said.get("rev", ""),
            source_folder=said.get("subdirectory") or ".",
            cxx11_abi=record.cxx11_abi,
            archs=" ".join(filter(_ARCHS.fullmatch, record.archs)),
            driver_cuda=record.driver_cuda,
            substitutions=tuple(map(str, record.substitutions)),
            require=record.publish_require,
            extra_pages=record.extra_pages,
            build_id=self._build_id(record),
        )

    def with_results(self, results: Iterable[Result]) -> "Artifact":
        """Results about other bytes are left out."""
        own = tuple(dict.fromkeys(result for result in results if result.sha256 == self.sha256))
        current = self.current_tests
        standing = evidence.standing(own, current.values())
        counted = (one for one in standing if not evidence.is_only_smoke(one, current))
        passes = evidence.passes_on(counted, self.platform)
        best = evidence.best_pass(passes)
        return replace(
            self,
            results=own,
            level=best.level if best else None,
            tested_on=(best.gpu or "") if best else "",
            tested_with=best.tests if best else "",
            lacks_import=bool(best) and not any(evidence.shows_import(one, current) for one in passes),
            failures=tuple(sorted(set(map(evidence.explain_failure, filter(evidence.has_failed, standing))))),
            slowest_cases=_slowest_cases(standing),
        )

    def _build_id(self, record: BuildRecord) -> str:
        """All that the record says, less what follows from the Python: its packages, and the builder."""
        masked = ""
        if any(MASK in value for value in record.flags.values()) and record.torchkiln != "0.1.0":
            masked = self.masked_flags_id or self.sha256
        common = replace(record, cell=replace(record.cell, python=""), requires={}, builder="")
        return value_sha256([to_json(common), masked])[:16]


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


@cache
def _is_time(text: str) -> bool:
    try:
        return f"{datetime.fromisoformat(text):{TIME_FORMAT}}" == text
    except ValueError:
        return False


def _slowest_cases(results: Iterable[Result]) -> tuple[SlowestCase, ...]:
    cases = (
        SlowestCase(result.device, result.passed, case.name, case.median, case.ratio)
        for result in results
        if isinstance(result, SpeedResult)
        for case in result.cases
    )
    worst_last = sorted(cases, key=lambda case: (case.device, not case.passed, case.ratio))
    return tuple({case.device: case for case in worst_last}.values())
