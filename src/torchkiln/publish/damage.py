"""Compare a published copy with its catalogue, by names and sizes, and say how to repair it."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln.errors import BadInput, Failed
from torchkiln.index.catalogue import Catalogue
from torchkiln.index.sidecars import Yank, read_description
from torchkiln.model import layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.codec import NewerSchema, dumps
from torchkiln.publish import policy
from torchkiln.publish.targets.base import Conflict, Target, Upload


@dataclass(frozen=True)
class Damage:
    row: Artifact
    suffix: str  # of the file beside the artifact, or empty for the artifact itself
    cause: str

    @property
    def path(self) -> str:
        return self.row.path + self.suffix


def find(
    target: Target, listing: Mapping[str, str], known: Catalogue, workspace: Sequence[Artifact] = ()
) -> list[Damage]:
    files = [row.path + suffix for row in known.artifacts for suffix in _suffixes(row)]
    sizes = target.sizes([path for path in files if path in listing])
    found = [damage for row in known.artifacts for damage in _of(row, listing, sizes)]
    found += _cut_short(target, known, sizes, workspace)
    # The catalogue was read after the listing, and may know of another publisher's newer files.
    if found and target.listing().get(layout.CATALOGUE) != listing.get(layout.CATALOGUE):
        raise Conflict
    return found


def repairs(found: Sequence[Damage], workspace: Sequence[Artifact]) -> dict[Damage, Upload | bytes]:
    """Return what to write over each damaged file. Raise Failed if a page offers one that has no copy."""
    copies = {(one.path, one.sha256): one for one in workspace if not one.url}
    contents: dict[Damage, Upload | bytes] = {}
    for damage in found:
        copy = copies.get((damage.row.path, damage.row.sha256))
        if damage.suffix == layout.YANKED:
            contents[damage] = dumps(Yank())
        elif copy:
            policy.verify(copy)
            file = Path(f"{copy.local_file}{damage.suffix}")
            contents[damage] = file.read_bytes() if damage.suffix else Upload(file, copy.sha256)
    refuse([one for one in found if one not in contents], "the destination")
    return contents


def refuse(found: Sequence[Damage], where: str) -> None:
    if lines := [f"  {one.path} {one.cause}" for one in found if not one.row.yanked]:
        raise Failed(
            "\n".join([f"{where} differs from its catalogue:", *lines]),
            "publish to it from a tree that has the sound file (`torchkiln index --add FILE` takes one in), "
            "or withdraw that file with `torchkiln yank`",
        )


def _suffixes(row: Artifact) -> list[str]:
    served = [layout.METADATA] if row.metadata_sha256 else []
    marker = [layout.YANKED] if row.yanked else []
    return [layout.LINK if row.url else "", *served, layout.DESCRIPTION, *marker]


def _cut_short(
    target: Target, known: Catalogue, sizes: Mapping[str, int], workspace: Sequence[Artifact]
) -> Iterator[Damage]:
    """The catalogue has no size for the files beside an artifact, so read those that differ from ours."""
    copies = {(one.path, one.sha256): one.local_file for one in workspace if not one.url}
    for row in (row for row in known.artifacts if (row.path, row.sha256) in copies):
        for suffix in (layout.METADATA, layout.DESCRIPTION):
            size, ours = sizes.get(row.path + suffix), Path(f"{copies[row.path, row.sha256]}{suffix}")
            differs = size and ours.exists() and ours.stat().st_size != size
            if differs and not _is_sound(row, suffix, target.read(row.path + suffix)):
                yield Damage(row, suffix, "is damaged")


def _is_sound(row: Artifact, suffix: str, content: bytes) -> bool:
    if suffix == layout.METADATA:
        return hashlib.sha256(content).hexdigest() == row.metadata_sha256
    try:
        return read_description(content, row.path).sha256 == row.sha256
    except BadInput as error:
        return isinstance(error, NewerSchema)


def _of(row: Artifact, listing: Mapping[str, str], sizes: Mapping[str, int]) -> Iterator[Damage]:
    for suffix in _suffixes(row):
        size = sizes.get(row.path + suffix)
        if row.path + suffix not in listing:
            yield Damage(row, suffix, "is missing")
        elif not suffix and size not in (None, row.size):
            yield Damage(row, suffix, f"has {size} bytes, and was published with {row.size}")
        elif size == 0 and suffix in (layout.METADATA, layout.DESCRIPTION):
            yield Damage(row, suffix, "is empty")
