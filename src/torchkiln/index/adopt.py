"""Take in what was built elsewhere: loose files, and whole trees with their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln.errors import BadInput
from torchkiln.index import layout, tree
from torchkiln.index.artifact import Artifact, Description
from torchkiln.index.describe import describe
from torchkiln.store.hashing import file_sha256

_PATTERNS = ("*.whl", "*.conda", "*.tar.bz2")


@dataclass(frozen=True)
class _Arrival:
    file: Path
    description: Description
    metadata: bytes
    history: Artifact | None  # what the tree that it comes from knows about it


def adopt(dist: Path, sources: Sequence[Path]) -> tuple[list[str], int]:
    """Returns the added paths and the tree's count. Everything is checked before anything is written."""
    arrivals = [arrival for source in sources for arrival in _arrivals(source)]
    first: dict[str, _Arrival] = {}
    for arrival in arrivals:
        rival = first.setdefault(arrival.description.path, arrival)
        if rival.description.sha256 != arrival.description.sha256:
            raise BadInput(
                f"{rival.file} and {arrival.file} have one name but different bytes",
                "add one of them, or raise `build.number` for the newer",
            )
    with tree.changing(dist) as change:
        for arrival in arrivals:
            path = arrival.description.path
            change.place(arrival.file, arrival.description, arrival.metadata)
            if history := arrival.history:
                change.record(path, history.evidence)
                if history.yanked:
                    change.yank(path, Path(f"{arrival.file}{layout.YANKED}").read_bytes())
    return list(first), len(change.entries)


def _arrivals(source: Path) -> list[_Arrival]:
    if source.is_file():
        return [_arrival(source, None)]
    if not source.is_dir():
        raise BadInput(f"{source} is not there", "name a wheel, a conda package, or a folder that holds some")
    # A folder of trees is what a workflow gets when it downloads the output of every shard.
    folders = [source, *sorted(child for child in source.iterdir() if child.is_dir())]
    trees = [folder for folder in folders if (folder / layout.CATALOGUE).is_file()]
    files = sorted(file for pattern in _PATTERNS for file in source.glob(pattern))
    if not trees and not files:
        raise BadInput(
            f"{source} holds no wheel, no conda package and no {layout.CATALOGUE}",
            "name the files, their folder, or the root of another output tree",
        )
    indexed = [_arrival(root / known.path, known) for root in trees for known in tree.artifacts(root)]
    return indexed + [_arrival(file, None) for file in files]


def _arrival(file: Path, history: Artifact | None) -> _Arrival:
    sha256 = file_sha256(file)
    if history and history.sha256 != sha256:
        raise BadInput(
            f"{file} has changed since it was indexed", "copy that tree again, or rebuild the file"
        )
    description, metadata = describe(file, sha256, history.repodata if history else None)
    return _Arrival(file, description, metadata, history)
