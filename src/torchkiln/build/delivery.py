"""From the build to the output tree, by way of the smoke test."""

import hmac
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln import formats
from torchkiln.build.job import Job
from torchkiln.errors import BadInput
from torchkiln.index import ledger, tree
from torchkiln.model import evidence
from torchkiln.model.artifact import Artifact
from torchkiln.model.cell import Cell
from torchkiln.model.codec import dumps
from torchkiln.model.records import MASK
from torchkiln.model.results import Result, TestResult
from torchkiln.model.versions import release_of
from torchkiln.store import atomic, cache
from torchkiln.testing import local, selection, suite
from torchkiln.testing.job import TestJob


class Delivery:
    def __init__(self, dist: Path, *, test: bool) -> None:
        if tree.is_published(dist):
            raise BadInput(
                f"{dist} is a published index, whose files never change",
                f"build into dist/, and then run: torchkiln publish {shlex.quote(str(dist))}",
            )
        self._dist = dist
        self._test = test
        self._names: dict[str, Cell] = {}
        self.known = tree.artifacts(dist)
        self._newest = {one.path: one for one in self.known if one.record and one.origin == "built"}

    def expect(self, cells: Iterable[Cell]) -> None:
        """Mark these cells' files as stale until they are delivered, so that a failure or a kill sticks."""
        stale = {
            path
            for cell in cells
            for path, one in self._newest.items()
            if one.recipe == cell.recipe and (one.cell == cell.id or formats.serves(one, cell))
        }
        if stale:
            tree.mark_stale(self._dist, stale)
            self._newest = {path: one for path, one in self._newest.items() if path not in stale}

    def test_cells(self, job: Job) -> list[Cell]:
        return [job.cell, *selection.under_newest_torch(job.recipe, job.cell)] if self._test else []

    def deliver(self, job: Job, artifact: Artifact, needs: tuple[Artifact, ...] = ()) -> Artifact:
        self._claim_name(job.cell, artifact)
        known = next((one for one in self.known if one.sha256 == artifact.sha256), None)
        current = suite.fingerprints(job.recipe, suite.files(job.recipe, job.source, strict=False))
        artifact = replace(artifact, masked_flags_id=_masked_flags_id(job, artifact)).with_record(
            artifact.record
        )
        earlier = ledger.results_of(artifact.sha256)
        results: list[TestResult] = []
        for cell in self.test_cells(job):
            if _needs_smoke_test([*earlier, *(known.results if known else ())], current, cell):
                test = TestJob(artifact, job.recipe, cell, needs)
                results += local.smoke_test(
                    test.only_loading() if job.only_loads else test, job.source, job.log
                )
        if error := local.error_of(results, job.log, has_tests=not job.only_loads):
            # New bytes that fail stay out of the tree, but --no-test may bring them in.
            ledger.remember_failures(results)
            if known:
                tree.add(self._dist, artifact, results, current, earlier)
            raise error
        delivered = tree.add(
            self._dist, artifact, list(filter(evidence.has_passed, results)), current, earlier
        )
        ledger.remember(delivered.results)
        ledger.remember_recipe(artifact.sha256, None if job.options.as_is else job.recipe.location)
        return delivered

    def _claim_name(self, cell: Cell, artifact: Artifact) -> None:
        if (first := self._names.setdefault(artifact.file, cell)) != cell:
            raise BadInput(
                f"{first.id} and {cell.id} would both be {artifact.file}",
                "select one of them, or set `python-abi = false`",
            )
        for other in self.known:
            if other.file == artifact.file and other.record and other.label != artifact.label:
                raise BadInput(
                    f"{other.cell} and {artifact.cell} would both be {artifact.file}",
                    "give build.label a field that tells them apart, such as {variant} or {torch}",
                )


def _needs_smoke_test(known: Sequence[Result], current: Mapping[str, str], cell: Cell) -> bool:
    standing = evidence.standing(known, current.values())
    # What 0.1.0 stored does not say which command it ran.
    tests = [one for one in standing if isinstance(one, TestResult) and (one.smoke or not one.tests)]
    if cell.stable_abi:
        tests = [one for one in tests if release_of(one.torch or "") == cell.torch.release]
    passed = any(one.level == "import" and evidence.has_passed(one) for one in tests)
    return not passed or any(one.smoke and evidence.has_failed(one) for one in tests)


def _masked_flags_id(job: Job, artifact: Artifact) -> str:
    """Return a hash that tells only whether two builds had the same values. Its key stays in this cache."""
    if not artifact.record or not any(MASK in value for value in artifact.record.flags.values()):
        return ""
    key = cache.entry("keys", "flags", lambda folder: atomic.write(folder / "key", os.urandom(32))) / "key"
    return hmac.new(key.read_bytes(), dumps(sorted(job.flags.items())), "sha256").hexdigest()[:16]
