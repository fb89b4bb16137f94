"""The workspace tree, `dist/`. Every change happens under a lock, and ends by rewriting the pages."""

import functools
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
    description,
    origin_of,
    presence_of,
    present,
    read_artifact,
    read_description,
)
from torchkiln.model import evidence, layout
from torchkiln.model.artifact import Artifact, Origin
from torchkiln.model.codec import NewerSchema, dumps, read_limited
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
        if artifact.origin == "stale":
            self.mark(artifact.path, "stale")
        if not (target.is_file() and file_sha256(target) == artifact.sha256):
            self._begin(artifact.path)
            with atomic.replacing(target) as partial:
                shutil.copyfile(artifact.local_file, partial)
                sidecar.unlink(missing_ok=True)
            self.mark(artifact.path, artifact.origin)
        elif self._is_described(artifact):
            return
        self._begin(artifact.path)
        if artifact.core_metadata:
            atomic.write(_beside(target, layout.METADATA), artifact.core_metadata)
        atomic.write(sidecar, description(artifact))
        self.described.append(replace(artifact.with_results(()), yanked=False, uploaded=""))

    def mark(self, path: str, origin: Origin) -> None:
        for name, suffix in (("stale", layout.STALE), ("adopted", layout.ADOPTED)):
            if origin == name:
                atomic.write(_beside(self.dist / path, suffix), b"")
            else:
                _beside(self.dist / path, suffix).unlink(missing_ok=True)

    def record(self, path: str, results: Iterable[Result], after: Collection[str] | None = None) -> None:
        """Take in the results of a run, which clear only the failures that it came `after`."""
        known = _artifact(self.dist, path)
        arrived = evidence.arrive(results, known.results, known.current_tests.values(), after)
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
        rows = {one.path: one for one in self._stored.artifacts}
        for path in sorted(filter(layout.is_artifact, self._listing)):
            self._begin(path)
            file, row = self.dist / path, rows.get(path)
            if path in self._stored.other_paths and _beside(file, layout.DESCRIPTION).exists():
                continue
            is_stray = self.is_published and self._stored.is_stray(path, self._listing)
            if not is_stray and _looks_described(file, row):
                continue
            try:
                artifact = describe(file)
                if is_stray or (self.is_published and not self._taken_by(path)):
                    raise BadInput(
                        f"{file} was put into a published index by hand",
                        f"move it elsewhere, and run: torchkiln index --add FILE --dist {self.dist}",
                    )
            except BadInput:
                # Only the command that was killed knew what it is for, and it is on no page yet.
                if after_kill and not _beside(file, layout.DESCRIPTION).exists():
                    continue
                raise
            if artifact.path != path:
                raise BadInput(f"{file} is in the wrong folder", f"move it to {self.dist / artifact.path}")
            is_new = not (row or after_kill or _beside(file, layout.STALE).exists())
            if is_new and artifact.record and not _beside(file, layout.DESCRIPTION).exists():
                self.mark(path, "adopted")
            same = row and row.sha256 == artifact.sha256
            self.add(replace(artifact, repodata=row.repodata) if row and same else artifact)
            _beside(file, layout.DESCRIPTION).touch()

    @functools.cached_property
    def _listing(self) -> set[str]:
        return layout.listing(self.dist)

    @functools.cached_property
    def _stored(self) -> catalogue.Catalogue:
        return catalogue.stored(self._listing, _reader(self.dist))

    def _taken_by(self, path: str) -> str | None:
        return catalogue.taken_by(path, self._stored, self._listing, _reader(self.dist))

    def _refuse_other_bytes(self, artifact: Artifact) -> None:
        if self._taken_by(artifact.path) not in (None, artifact.sha256):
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
        return (known.sha256, known.size) == (artifact.sha256, artifact.size)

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
    if (dist / layout.PUBLISHED).exists() or not (dist / layout.CATALOGUE).is_file():
        return layout.is_published(layout.listing(dist))
    # Far quicker than listing a large workspace.
    return b'"uploaded": "' in (dist / layout.CATALOGUE).read_bytes()


def frozen(dist: Path) -> AbstractContextManager[object]:
    """Keep builds from changing the tree for a block."""
    return locks.locked(dist, shared=True) if dist.is_dir() else nullcontext()


def add(
    dist: Path,
    artifact: Artifact,
    results: Sequence[Result] = (),
    tests: Mapping[str, str] | None = None,
    earlier: Iterable[Result] = (),
) -> Artifact:
    """Copy the newest build of a cell to its place, and rewrite the pages.

    `tests` are today's fingerprints, and `earlier` are results that were stored elsewhere.
    """
    with changing(dist) as change:
        if tests:
            change.set_tests_like(artifact, tests)
            change.set_tests(artifact.path, tests)
        # Failures first, so that a kill cannot leave the file here without them.
        change.merge(
            artifact.path, [*earlier, *evidence.arrive(filter(evidence.has_failed, results), (), ())]
        )
        change.add(artifact)
        change.record(artifact.path, results)
        change.mark(artifact.path, "built")
        return _artifact(dist, artifact.path)


def mark_stale(dist: Path, paths: Iterable[str]) -> None:
    """No page shows the mark, so none is written again."""
    with locks.locked(dist):
        for path in paths:
            atomic.write(_beside(dist / path, layout.STALE), b"")


def set_tests(dist: Path, artifacts: Iterable[Artifact], fingerprints: Mapping[str, str]) -> None:
    with changing(dist) as change:
        for artifact in {layout.package_of(one.path): one for one in artifacts}.values():
            change.set_tests_like(artifact, fingerprints)


def add_results(
    dist: Path,
    results: Iterable[Result],
    *,
    after: Collection[str] | None = None,
    earlier: Sequence[Result] = (),
) -> list[Artifact]:
    """Give each result to the artifacts with its sha256, and return those. Every result must have one."""
    with changing(dist) as change:
        by_hash: dict[str, list[Result]] = {}
        for result in results:
            by_hash.setdefault(result.sha256, []).append(result)
        artifacts = _catalogue(change, layout.listing(dist)).artifacts
        for sha256 in by_hash.keys() - {one.sha256 for one in artifacts}:
            raise _unmatched(by_hash[sha256][0], dist)
        tested = [one for one in artifacts if one.sha256 in by_hash]
        for artifact in tested:
            change.merge(artifact.path, (one for one in earlier if one.sha256 == artifact.sha256))
            change.record(artifact.path, by_hash[artifact.sha256], after)
        return [_artifact(dist, one.path) for one in tested]


def artifacts(dist: Path, *, without: Collection[str] = ()) -> list[Artifact]:
    """Every artifact, yanked ones too, by path. A missing folder has none."""
    with frozen(dist):
        listing, read, found = layout.listing(dist), _reader(dist), []
        unknown = functools.cache(lambda: set(catalogue.current(listing, read).other_paths))
        for path, presence in present(listing).items():
            if path in without:
                continue
            try:
                origin = origin_of(path, listing.__contains__)
                found.append(
                    replace(read_artifact(path, presence, read), local_file=dist / path, origin=origin)
                )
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


def _looks_described(file: Path, row: Artifact | None) -> bool:
    """A description is written after its file, so a file that is newer has been changed."""
    described = [file, _beside(file, layout.METADATA)] if file.suffix == ".whl" else [file]
    sidecar = _beside(file, layout.DESCRIPTION)
    try:
        written = _changed_at(sidecar)
        if any(_changed_at(one) > written for one in described):
            return False
        said = read_description(read_limited(sidecar), str(sidecar))
    except NewerSchema:
        raise
    except (FileNotFoundError, BadInput):
        return False
    return said.size == file.stat().st_size and (
        not row or (row.path, row.sha256) == (said.path, said.sha256)
    )


def _changed_at(file: Path) -> int:
    status = file.stat()
    # On Windows, ctime is when the file was made, and stays when it is written to.
    return max(status.st_ctime_ns, status.st_mtime_ns) if sys.platform == "win32" else status.st_ctime_ns


def _reader(dist: Path) -> Reader:
    return lambda path: (dist / path).read_bytes() if pages.is_page(path) else read_limited(dist / path)


def _beside(file: Path, suffix: str) -> Path:
    return file.with_name(file.name + suffix)


def _unmatched(result: Result, dist: Path) -> BadInput:
    return BadInput(
        f"a result is for {result.artifact} with sha256 {result.sha256[:12]}, and {dist} has no such bytes",
        "the file was rebuilt since that run, or lies in another --dist: test it again",
    )
