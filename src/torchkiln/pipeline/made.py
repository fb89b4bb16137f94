"""Artifacts in the cache, under a key that covers every input of their build."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torchkiln
from torchkiln.builders.job import Compile, Job, Planned
from torchkiln.model import BuildRecord, Finding, read_json, to_json
from torchkiln.store import atomic, cache, hashing

_NOTES = "made.json"


@dataclass(frozen=True)
class Made:
    file_name: str
    record: BuildRecord
    findings: tuple[Finding, ...]  # warnings, and waived errors
    compiles: tuple[Compile, ...]
    repodata: dict[str, Any] | None = None


def inputs(job: Job, planned: Planned) -> dict[str, object]:
    """A stale artifact is the worst fault, so anything that might change the bytes belongs here."""
    return {
        "torchkiln": _own_code(),
        "cell": job.cell.id,
        "source": job.source.sha256,  # after patches
        "project": job.source.project.relative_to(job.source.root).as_posix(),
        "recipe": [job.recipe.recorded, to_json(job.recipe.build), job.recipe.index_url, job.recipe.waivers],
        "archs": [job.archs, job.keep_archs],
        "env": job.env,
        "builder": [planned.builder, planned.identity],
    }


def obtain(job: Job, planned: Planned) -> tuple[Path, Made, bool]:
    """The artifact, its notes, and whether it was in the cache already."""
    reused = True

    def fill(folder: Path) -> None:
        # The stages that only a real build needs are slow to import.
        from torchkiln.pipeline import artifact

        nonlocal reused
        reused = False
        atomic.write_json(folder / _NOTES, to_json(artifact.make(job, planned, folder)))

    name = f"{job.cell.id}-{hashing.value_sha256(inputs(job, planned))[:24]}"
    folder = cache.entry("artifacts", name, fill)
    made = read_json(Made, folder / _NOTES)
    return folder / made.file_name, made, reused


@functools.cache
def _own_code() -> str:
    return hashing.tree_sha256(Path(torchkiln.__file__).parent)
