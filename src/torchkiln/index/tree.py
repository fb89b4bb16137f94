"""The workspace tree, `dist/`. Every change happens under a lock, and ends by rewriting the pages."""

import functools
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from torchkiln.errors import BadInput
from torchkiln.index import catalogue, pages
from torchkiln.index.describe import describe
from torchkiln.index.sidecars import (
    CURRENT_TESTS,
    CurrentTests,
    Presence,
    Reader,
    UploadTime,
    description,
    presence_of,
    present,
    read_artifact,
)
from torchkiln.model import evidence, layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.codec import dumps
from torchkiln.model.results import Result, TestResult, file_name
from torchkiln.store import atomic, locks
from torchkiln.store.hashing import file_sha256

# Present while a change is under way. Whoever finds it left by a kill checks the whole tree.
_UNFINISHED = ".torchkiln-unfinished"


class TreeChange:
    """Any number of additions, for one rewriting of the pages."""

    def __init__(self, dist: Path) -> None:
        self.dist = dist
        self.is_published = is_published(dist)
        self.touched: set[str] = set()
        self.described: list[Artifact] = []  # saves reading back what was just written
        self.artifacts: Sequence[Artifact] = ()  # of the whole tree, once the change has ended

    def add(self, artifact: Artifact) -> None:
        """Copy its file in. Results stay when other bytes take the name, for the old ones may come back."""
        assert artifact.local_file
        target = self.dist / artifact.path
        sidecar = _beside(target, layout.DESCRIPTION)
        if self.is_published or _beside(target, layout.YANKED).exists():
            self._refuse_other_bytes(artifact)
        if not (target.is_file() and file_sha256(target) == artifact.sha256):
            self._begin(artifact.path)
            with atomic.replacing(target) as partial:
                shutil.copyfile(artifact.local_file, partial)
                sidecar.unlink(missing_ok=True)
        elif self._is_described(artifact):
            return
        self._begin(artifact.path)
        if artifact.core_metadata:
            atomic.write(_beside(target, layout.METADATA), artifact.core_metadata)
        if self.is_published and not _beside(target, layout.UPLOADED).exists():
            atomic.write(_beside(target, layout.UPLOADED), dumps(UploadTime.at()))
        atomic.write(sidecar, description(artifact))
        self.described.append(replace(artifact.with_results(()), yanked=False, uploaded=""))

    def record(self, path: str, results: Iterable[Result]) -> None:
        """Take in the results of a run. They arrive together, so none of them clears another."""
        known = _artifact(self.dist, path)
        arrived = evidence.arrive(results, known.results, known.current_tests.values())
        for result in arrived:
            if result.sha256 != known.sha256:
                raise _unmatched(result, self.dist)
        self.merge(path, arrived)
        # A skip decides nothing, so the latest is enough.
        for skip in (test for test in known.tests if test.outcome == "skipped"):
            if any(isinstance(result, TestResult) and result.level == skip.level for result in arrived):
                _beside(self.dist / path, layout.RESULTS).joinpath(file_name(skip)).unlink(missing_ok=True)

    def merge(self, path: str, results: Iterable[Result]) -> None:
        """Keep results as another tree stored them."""
        # Failures first, in case this is cut short.
        for result in sorted(results, key=evidence.has_passed):
            file = _beside(self.dist / path, layout.RESULTS) / file_name(result)
            if not file.exists():
                self._begin(path)
                atomic.write(file, dumps(result))

    def set_tests(self, path: str, fingerprints: Mapping[str, str]) -> None:
        """From now on, a pass under other tests does not count."""
        folder, current = _beside(self.dist / path, layout.RESULTS), CurrentTests(dict(fingerprints))
        found = set(folder.glob(f"{CURRENT_TESTS}*"))
        if found != {folder / current.file_name} and not self.is_published:
            self._begin(path)
            atomic.write(folder / current.file_name, dumps(current))
            for old in found - {folder / current.file_name}:
                old.unlink()

    def set_tests_like(self, like: Artifact, fingerprints: Mapping[str, str]) -> None:
        """For every build of that package and version, since they share their tests."""
        for path in filter(layout.is_artifact, layout.listing(self.dist)):
            if layout.package_of(path) == layout.package_of(like.path):
                self.set_tests(path, fingerprints)

    def yank(self, path: str, marker: bytes) -> None:
        self._begin(path)
        atomic.write(_beside(self.dist / path, layout.YANKED), marker)

    def rescan(self, *, after_kill: bool = False) -> None:
        """Trust no earlier summary, and describe again each file that was put here or changed by hand."""
        for path in sorted(filter(layout.is_artifact, layout.listing(self.dist))):
            self._begin(path)
            file = self.dist / path
            if _looks_described(file):
                continue
            try:
                artifact = describe(file)
            except BadInput:
                # Only the command that was killed knew what it is for, and it is on no page yet.
                if after_kill and not _beside(file, layout.DESCRIPTION).exists():
                    continue
                raise
            if artifact.path != path:
                raise BadInput(f"{file} is in the wrong folder", f"move it to {self.dist / artifact.path}")
            self.add(artifact)
            _beside(file, layout.DESCRIPTION).touch()

    def _refuse_other_bytes(self, artifact: Artifact) -> None:
        listing = layout.listing(self.dist)
        known = catalogue.current(listing, _reader(self.dist))
        if catalogue.taken_by(artifact.path, known, listing, _reader(self.dist)) not in (
            None,
            artifact.sha256,
        ):
            raise BadInput(
                f"{self.dist / artifact.path} was published with other bytes, and its name is taken",
                "put the published file back if it was changed, and raise `build.number` for a new build",
            )

    def _is_described(self, artifact: Artifact) -> bool:
        target = self.dist / artifact.path
        try:
            served = artifact.metadata_sha256
            if served and file_sha256(_beside(target, layout.METADATA)) != served:
                return False
            known = read_artifact(artifact.path, Presence(), _reader(self.dist))
        except (FileNotFoundError, BadInput):
            return False
        return known.sha256 == artifact.sha256

    def _begin(self, path: str) -> None:
        if not self.touched:
            (self.dist / _UNFINISHED).touch()
        self.touched.add(path)


@contextmanager
def changing(dist: Path) -> Iterator[TreeChange]:
    dist.mkdir(parents=True, exist_ok=True)
    with locks.locked(dist):
        if not (dist / layout.CATALOGUE).exists():
            pages.refuse_foreign(layout.listing(dist), _reader(dist), str(dist))
        change = TreeChange(dist)
        if (dist / _UNFINISHED).exists():
            layout.remove_partial_files(dist)
            change.rescan(after_kill=True)
        try:
            yield change
        except BadInput:
            # What came before the bad file is whole, and belongs on the pages.
            if change.touched:
                _write_pages(change)
            raise
        _write_pages(change)


def is_published(dist: Path) -> bool:
    return (dist / layout.PUBLISHED).exists()


def frozen(dist: Path) -> AbstractContextManager[object]:
    """Keep builds from changing the tree for a block."""
    return locks.locked(dist, shared=True) if dist.is_dir() else nullcontext()


def add(
    dist: Path, artifact: Artifact, results: Sequence[Result] = (), tests: Mapping[str, str] | None = None
) -> Artifact:
    """Copy an artifact to its place, and rewrite the pages. `tests` are today's fingerprints."""
    with changing(dist) as change:
        if tests:
            change.set_tests_like(artifact, tests)
            change.set_tests(artifact.path, tests)
        # Failures first, so that a kill cannot leave the file here without them.
        change.merge(artifact.path, evidence.arrive(filter(evidence.has_failed, results), (), ()))
        change.add(artifact)
        change.record(artifact.path, results)
        return _artifact(dist, artifact.path)


def set_tests(dist: Path, artifacts: Iterable[Artifact], fingerprints: Mapping[str, str]) -> None:
    with changing(dist) as change:
        for artifact in {layout.package_of(one.path): one for one in artifacts}.values():
            change.set_tests_like(artifact, fingerprints)


def add_results(dist: Path, results: Iterable[Result]) -> None:
    """Give each result to the artifacts with its sha256. One that has no artifact refuses them all."""
    with changing(dist) as change:
        by_hash: dict[str, list[Result]] = {}
        for result in results:
            by_hash.setdefault(result.sha256, []).append(result)
        artifacts = _catalogue(change, layout.listing(dist)).artifacts
        for sha256 in by_hash.keys() - {one.sha256 for one in artifacts}:
            raise _unmatched(by_hash[sha256][0], dist)
        for artifact in artifacts:
            if artifact.sha256 in by_hash:
                change.record(artifact.path, by_hash[artifact.sha256])


def artifacts(dist: Path) -> list[Artifact]:
    """Every artifact, yanked ones too, by path. A missing folder has none."""
    with frozen(dist):
        listing, read, found = layout.listing(dist), _reader(dist), []
        unknown = functools.cache(lambda: set(catalogue.current(listing, read).other_paths))
        for path, presence in present(listing).items():
            try:
                found.append(replace(read_artifact(path, presence, read), local_file=dist / path))
            except BadInput:
                # A newer torchkiln's artifact has a row that this one skips too.
                if path not in unknown():
                    raise
        return found


def _write_pages(change: TreeChange) -> None:
    dist, listing = change.dist, layout.listing(change.dist)
    current = _catalogue(change, listing)
    change.artifacts = current.artifacts
    rendered = pages.render(current)
    extra = {path for path in pages.extra(current.artifacts) if (dist / path).exists()}
    pages.refuse_foreign_extra(extra, _reader(dist), str(dist))
    stale = {*filter(pages.is_ours, listing), *pages.extra(current.earlier)} - rendered.keys()
    for path, content in rendered.items():
        if (path not in listing and path not in extra) or (dist / path).read_bytes() != content:
            atomic.write(dist / path, content)
    # Deepest first, so that each folder is empty when its own page goes.
    for path in sorted(stale, key=len, reverse=True):
        (dist / path).unlink(missing_ok=True)
        with suppress(OSError):
            (dist / path).parent.rmdir()
    (dist / _UNFINISHED).unlink(missing_ok=True)


def _catalogue(change: TreeChange, listing: set[str]) -> catalogue.Catalogue:
    return catalogue.current(listing, _reader(change.dist), at_hand=change.described, distrust=change.touched)


def _artifact(dist: Path, path: str) -> Artifact:
    return replace(read_artifact(path, presence_of(dist / path), _reader(dist)), local_file=dist / path)


def _looks_described(file: Path) -> bool:
    """A description is written after its file, so a file that is newer has been changed."""
    described = [file, _beside(file, layout.METADATA)] if file.suffix == ".whl" else [file]
    try:
        written = _beside(file, layout.DESCRIPTION).stat().st_ctime_ns
        return all(one.stat().st_ctime_ns <= written for one in described)
    except FileNotFoundError:
        return False


def _reader(dist: Path) -> Reader:
    return lambda path: (dist / path).read_bytes()


def _beside(file: Path, suffix: str) -> Path:
    return file.with_name(file.name + suffix)


def _unmatched(result: Result, dist: Path) -> BadInput:
    return BadInput(
        f"a result is for {result.artifact} with sha256 {result.sha256[:12]}, and {dist} has no such bytes",
        "the file was rebuilt since that run, or lies in another --dist: test it again",
    )
