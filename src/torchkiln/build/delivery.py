"""From the build to the output tree, by way of the smoke test."""

import hmac
import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torchkiln import settings
from torchkiln.build.job import Job
from torchkiln.errors import BadInput
from torchkiln.index import tree
from torchkiln.model import evidence
from torchkiln.model.artifact import Artifact
from torchkiln.model.cell import Cell
from torchkiln.model.codec import dumps, read_json
from torchkiln.model.records import MASK
from torchkiln.model.results import TestResult, file_name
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

    def test_cells(self, job: Job) -> list[Cell]:
        return [job.cell, *selection.under_newest_torch(job.recipe, job.cell)] if self._test else []

    def deliver(self, job: Job, artifact: Artifact, needs: tuple[Artifact, ...] = ()) -> Artifact:
        self._claim_name(job.cell, artifact)
        known = next((one for one in self.known if one.sha256 == artifact.sha256), None)
        current = suite.fingerprints(job.recipe, suite.files(job.recipe, job.source, strict=False))
        artifact = replace(artifact, masked_flags_id=_masked_flags_id(job, artifact)).with_record(
            artifact.record
        )
        # Bytes that fail stay out of the tree. Their failure waits here, in case --no-test brings them in.
        waiting = settings.cache_dir() / "failures" / artifact.sha256
        failures = [read_json(TestResult, file) for file in sorted(waiting.glob("*.json"))]
        results: list[TestResult] = []
        cells = self.test_cells(job)
        if due := [cell for cell in cells if failures or _needs_smoke_test(known, current, cell)]:
            for cell in due:
                results += local.smoke_test(TestJob(artifact, job.recipe, cell, needs), job.source, job.log)
            if error := local.error_of(results, job.log):
                if known:
                    tree.add(self._dist, artifact, results, current)
                for result in () if known else filter(evidence.has_failed, results):
                    atomic.write(waiting / file_name(result), dumps(result))
                raise error
        passes = list(filter(evidence.has_passed, results))
        failures = [one for one in failures if not any(evidence.repeats(later, one) for later in passes)]
        delivered = tree.add(self._dist, artifact, [*failures, *passes], current)
        cache.remove_tree(waiting)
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


def _needs_smoke_test(known: Artifact | None, current: Mapping[str, str], cell: Cell) -> bool:
    standing = evidence.standing(known.results, current.values()) if known else []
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
