"""`torchkiln-index.json`: one row for each artifact, with all that pages and `install` need.

What this version does not know, it skips and writes back unchanged.
"""

import dataclasses
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from packaging.utils import canonicalize_version

from torchkiln import report
from torchkiln.errors import BadInput
from torchkiln.index import sidecars
from torchkiln.index.sidecars import Presence, Reader
from torchkiln.model import layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.codec import NewerSchema, check_schema, from_json, loads, to_json
from torchkiln.store import download

_SCHEMA = 1
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Artifact) if field.compare}
_FIELD_OF_KEY = {"paces" if name == "slowest_cases" else name: name for name in _DEFAULTS}


@dataclass(frozen=True)
class Catalogue:
    artifacts: Sequence[Artifact] = ()
    removed: dict[str, str] = field(default_factory=dict)  # the hash that each deleted file had
    other_keys: Mapping[str, Any] = field(default_factory=dict)
    other_rows: Sequence[Any] = ()
    other_fields: Mapping[tuple[str, str], dict[str, Any]] = field(default_factory=dict)  # by path and hash
    removed_yanked: frozenset[str] = frozenset()  # the deleted files that were yanked too
    strays: Sequence[str] = field(default=(), compare=False)  # what `current` left out as copied in by hand
    earlier: Sequence[Artifact] = field(default=(), compare=False)  # the rows that `current` started from

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {one.path: one.sha256 for one in self.artifacts} | self.removed

    @cached_property
    def yanked(self) -> frozenset[str]:
        return self.removed_yanked.union(one.path for one in self.artifacts if one.yanked)

    def is_stray(self, path: str, listing: Collection[str]) -> bool:
        """Tell whether a file got into a published tree by hand. A publisher dates each one.

        Release 0.1.0 dated nothing, so without a catalogue there is no telling.
        """
        is_vouched_for = path in self.hashes or path + layout.UPLOADED in listing or path in self.other_paths
        return bool(self.hashes) and not is_vouched_for

    @property
    def other_paths(self) -> list[str]:
        return [str(row.get("path")) if isinstance(row, dict) else "" for row in self.other_rows]

    def dump(self) -> bytes:
        """One row a line keeps a git branch's diffs small. A field that has its default is left out."""
        encode = json.JSONEncoder(default=to_json, sort_keys=True).encode
        rows = [
            {
                key: value
                for key, name in _FIELD_OF_KEY.items()
                if (value := getattr(one, name)) != _DEFAULTS[name]
            }
            | self.other_fields.get((one.path, one.sha256), {})
            for one in self.artifacts
        ]
        listed = ",\n".join(map(encode, [*rows, *self.other_rows]))
        deleted = {"removed": self.removed, "removed_yanked": sorted(self.removed_yanked)}
        keys = {key: value for key, value in deleted.items() if value} | dict(self.other_keys)
        rest = "".join(f", {encode(key)}: {encode(value)}" for key, value in keys.items())
        return f'{{"schema": {_SCHEMA}, "artifacts": [\n{listed}\n]{rest}}}\n'.encode()


def load(content: bytes, source: str) -> Catalogue:
    other_keys = dict(check_schema(loads(content, source), _SCHEMA, source))
    del other_keys["schema"]
    rows = from_json(list[Any], other_keys.pop("artifacts", None), source)
    rows += from_json(list[Any], other_keys.pop("more_artifacts", []), source)  # 0.2.0 stored some there
    artifacts, other_rows, other_fields = [], [], {}
    for row in rows:
        try:
            fields = from_json(dict[str, Any], row, source) if type(row) is not dict else row
            known = {_FIELD_OF_KEY[key]: value for key, value in fields.items() if key in _FIELD_OF_KEY}
            artifacts.append(from_json(Artifact, known, source))
        except BadInput:
            other_rows.append(row)
            continue
        if unknown := {key: value for key, value in row.items() if key not in _FIELD_OF_KEY}:
            other_fields[row["path"], row["sha256"]] = unknown
    removed = from_json(dict[str, str], other_keys.pop("removed", {}), source)
    yanked = frozenset(from_json(list[str], other_keys.pop("removed_yanked", []), source))
    return Catalogue(artifacts, removed, other_keys, other_rows, other_fields, yanked)


def current(
    listing: Collection[str],
    read: Reader,
    *,
    at_hand: Iterable[Artifact] = (),
    distrust: Collection[str] = (),
    taken: Mapping[str, str] | None = None,
) -> Catalogue:
    """The catalogue that a tree should have. Its old one and `at_hand` save reading each artifact's files.

    `taken` has the hashes of names that were published elsewhere, and whose files do not come here.
    """
    old = stored(listing, read)
    by_path = {one.path: one for one in at_hand} | {
        one.path: one for one in old.artifacts if one.path not in distrust
    }
    unread = old.other_paths
    # A published copy loses neither a file nor a yank with one of the small files beside it.
    is_published = layout.is_published(listing)
    published = {one.path: one for one in old.artifacts} if is_published else {}
    found, strays = {}, []
    for path, presence in sidecars.present(listing, published).items():
        if is_published and old.is_stray(path, listing):
            strays.append(path)
            continue
        if is_published and path in old.yanked:
            presence = replace(presence, yanked=True)
        known = by_path.get(path)
        if known and known.yanked != presence.yanked:
            known = replace(known, yanked=presence.yanked)
        if known and Presence.of(known) == presence:
            found[path] = known
            # A row that an earlier release wrote lacks some of the record's summary.
            if known.cell and not known.source_folder and path + layout.DESCRIPTION in listing:
                with suppress(BadInput):
                    found[path] = sidecars.read_artifact(path, presence, read)
            continue
        if path + layout.DESCRIPTION not in listing:
            found[path] = replace(published[path], yanked=presence.yanked)
            continue
        try:
            found[path] = sidecars.read_artifact(path, presence, read)
        except BadInput:
            if path not in unread:
                raise
    # A row about a file that could be read from the files beside it was only damaged.
    other_rows = [row for row, path in zip(old.other_rows, unread, strict=True) if path not in found]
    # A published name stays taken, even if somebody deletes its file.
    removed = old.removed | {path: one.sha256 for path, one in published.items()}
    removed |= {path: sha256 for path, sha256 in (taken or {}).items() if path not in removed}
    removed = {
        path: sha256 for path, sha256 in removed.items() if path not in found or found[path].sha256 != sha256
    }
    return replace(
        old,
        artifacts=list(found.values()),
        removed=removed,
        other_rows=other_rows,
        strays=strays,
        earlier=old.artifacts,
        removed_yanked=frozenset(
            path for path in removed if path in old.yanked or path + layout.YANKED in listing
        ),
    )


def taken_by(path: str, catalogue: Catalogue, listing: Collection[str], read: Reader) -> str | None:
    """The hash that a tree has known a name by, whether or not that file is still there."""
    if path in catalogue.hashes or path + layout.DESCRIPTION not in listing:
        return catalogue.hashes.get(path)
    return sidecars.read_artifact(path, Presence(), read).sha256


def stored(listing: Collection[str], read: Reader) -> Catalogue:
    """Return the catalogue that a tree has, or an empty one in place of a damaged one."""
    try:
        return load(read(layout.CATALOGUE), layout.CATALOGUE) if layout.CATALOGUE in listing else Catalogue()
    except NewerSchema:
        raise
    except BadInput as error:
        report.warn(f"{error.message}; making it again from the files beside the artifacts")
        return Catalogue()


def root_of(text: str) -> str:
    """People also paste the address of the landing page."""
    root = text.strip()
    for page in (layout.PAGE, layout.TABLE, layout.CATALOGUE):
        root = root.removesuffix(f"/{page}")
    return root


def read_published(root: str) -> Sequence[Artifact]:
    """Raises NotFound when there is no tree at `root`."""
    url = layout.url(root, layout.CATALOGUE)
    return load(download.read(url, headers={"Cache-Control": "no-cache"}, timeout=30), url).artifacts


def builds_of(
    artifacts: Iterable[Artifact], *, version: str | None, source_sha256: str, build_number: int
) -> dict[str, Artifact]:
    """By cell id, the published files of one build of a source. A yanked one counts: its name is taken.

    Where only a build can tell the version, the source's hash stands for it.
    """
    wanted = version and canonicalize_version(version.partition("+")[0])
    return {
        artifact.cell: artifact
        for artifact in artifacts
        if artifact.build_number == build_number
        and (
            artifact.source_sha256 == source_sha256 or canonicalize_version(artifact.public_version) == wanted
        )
    }
