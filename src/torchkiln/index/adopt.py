"""Take in what was built elsewhere: files, folders and whole trees, with the results that lie beside them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchkiln.errors import BadInput
from torchkiln.index import ledger, sidecars, tree
from torchkiln.index.describe import Stated, describe
from torchkiln.model import layout
from torchkiln.model.artifact import Artifact, Origin
from torchkiln.model.codec import read_limited

_PATTERNS = ("*.whl", "*.conda", "*.tar.bz2")


def adopt(dist: Path, sources: Sequence[Path], stated: Stated | None = None) -> tuple[list[str], int]:
    """Add to a workspace, once all is checked. Return the added paths and the tree's count."""
    arrivals = ledger.recall(
        _arrival(file, in_tree, None if in_tree else stated)
        for source in sources
        for file, in_tree in _files(source)
    )
    first: dict[str, Artifact] = {}
    for artifact in arrivals:
        if (rival := first.setdefault(artifact.path, artifact)).sha256 != artifact.sha256:
            raise BadInput(
                f"{rival.local_file} and {artifact.local_file} have one name but different bytes",
                "add each with its own --variant and --torch, or raise `build.number` for the newer",
            )
    ledger.remember(result for artifact in arrivals for result in artifact.results)
    with tree.changing(dist) as change:
        for artifact in arrivals:
            # Results first, so that a kill cannot leave the file here without its failures.
            change.merge(artifact.path, artifact.results)
            known = sidecars.presence_of(dist / artifact.path).result_files
            if artifact.current_tests and not any(name.startswith(sidecars.CURRENT_TESTS) for name in known):
                change.set_tests(artifact.path, artifact.current_tests)
            change.add(artifact)
            if artifact.yanked:
                change.yank(artifact.path, Path(f"{artifact.local_file}{layout.YANKED}").read_bytes())
    return list(first), len(change.artifacts)


def _files(source: Path) -> list[tuple[Path, bool]]:
    """Each artifact's file, and whether it lies in a tree."""
    if source.is_file():
        return [(source, False)]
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
    indexed = {root / known.path: known for root in trees for known in tree.artifacts(root)}
    for file, known in indexed.items():
        if known.url:
            raise BadInput(f"{source} only links to {known.file}", f"download {known.url} to {file}")
    return [*((file, True) for file in indexed), *((file, False) for file in files)]


def _arrival(file: Path, in_tree: bool, stated: Stated | None) -> Artifact:
    def read(path: str) -> bytes:
        return read_limited(Path(path))

    artifact, presence = describe(file, stated=stated), sidecars.presence_of(file)
    description = Path(f"{file}{layout.DESCRIPTION}")
    # Beside a loose file, it may be anybody's JSON.
    with suppress(*(() if in_tree else (BadInput, OSError))):
        known = sidecars.read_description(read_limited(description), str(description))
        if known.sha256 != artifact.sha256:
            raise BadInput(
                f"{file} has changed since it was indexed", "copy that tree again, or rebuild the file"
            )
        artifact = replace(artifact, repodata=known.repodata, masked_flags_id=known.masked_flags_id)
    artifact = sidecars.read_results(
        artifact.with_record(artifact.record), str(file), presence.result_files, read
    )
    # Adopting a file does not clear its mark. Only a file with a record could be taken for a cell's.
    origin: Origin = "adopted" if artifact.record else "built"
    is_stale = Path(f"{file}{layout.STALE}").exists()
    return replace(artifact, yanked=presence.yanked, origin="stale" if is_stale else origin)
