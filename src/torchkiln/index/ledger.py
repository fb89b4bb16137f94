"""What this machine remembers about some bytes, in its cache, so that deleting a tree does not undo it.

That is each failure, each pass that cleared one, and where the recipe lay.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from torchkiln import report, settings
from torchkiln.index import sidecars, tree
from torchkiln.model import evidence
from torchkiln.model.artifact import Artifact
from torchkiln.model.codec import dumps, read_limited
from torchkiln.model.results import Result, file_name, id_of
from torchkiln.store import atomic

_FAILURES, _RECIPES = "failures", "notes/recipes"


def record(dist: Path, results: Sequence[Result], after: Collection[str]) -> list[Artifact]:
    """Take a run's results into a tree and the ledger. Return the artifacts that they are about."""
    earlier = [result for sha256 in {one.sha256 for one in results} for result in results_of(sha256)]
    artifacts = tree.add_results(dist, results, after=after, earlier=earlier)
    remember(result for artifact in artifacts for result in artifact.results)
    return artifacts


def remember_failures(results: Iterable[Result]) -> None:
    """Keep the failures of a run, whether or not any tree has their bytes."""
    remember(evidence.arrive(filter(evidence.has_failed, results), (), ()))


def remember(stored: Iterable[Result]) -> None:
    """Keep the failures among the results that a tree stores, and the passes that cleared them."""
    results = list(stored)
    failures = set(map(id_of, filter(evidence.has_failed, results)))
    for result in results:
        if evidence.has_failed(result) or failures.intersection(result.replaces or ()):
            _write(file_of(result), dumps(result))


def results_of(sha256: str) -> list[Result]:
    files = sorted((settings.cache_dir() / _FAILURES / sha256).glob("[!.]*.json"))
    return [sidecars.parse_result(read_limited(file), str(file)) for file in files]


def recall(artifacts: Iterable[Artifact]) -> list[Artifact]:
    """Return the artifacts with the results that are remembered of their bytes."""
    known = _hashes(_FAILURES)
    return [
        one.with_results([*one.results, *results_of(one.sha256)]) if one.sha256 in known else one
        for one in artifacts
    ]


def file_of(result: Result) -> Path:
    # A results file may come from anywhere, and its hash becomes a path.
    return (
        settings.cache_dir()
        / _FAILURES
        / "".join(filter(str.isalnum, result.sha256))[:64]
        / file_name(result)
    )


def remember_recipe(sha256: str, location: Path | None) -> None:
    if location:
        _write(settings.cache_dir() / _RECIPES / sha256, os.fsencode(location))


def recipe_locations(artifacts: Iterable[Artifact]) -> dict[str, Path]:
    """Return, by hash, the place of the recipe with which each artifact was last built or tested."""
    known = _hashes(_RECIPES).intersection(one.sha256 for one in artifacts)
    return {one: Path(os.fsdecode((settings.cache_dir() / _RECIPES / one).read_bytes())) for one in known}


def _hashes(kind: str) -> set[str]:
    return {path.name for path in (settings.cache_dir() / kind).glob("*")}


def _write(file: Path, content: bytes) -> None:
    with suppress(OSError):
        if file.read_bytes() == content:
            return
    try:
        atomic.write(file, content)
    except OSError as error:
        report.info_once(f"the cache cannot keep failures and recipes' places: {error.strerror}")
