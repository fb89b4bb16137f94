"""Compare a workspace with a destination, and decide what to copy. Nothing is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from torchkiln.errors import Failed
from torchkiln.index import catalogue, layout
from torchkiln.index.artifact import Artifact, Presence, read_artifact, result_name
from torchkiln.index.catalogue import Entry
from torchkiln.publish import signoff
from torchkiln.publish.target import Target
from torchkiln.store.hashing import file_sha256
from torchkiln.variants.table import CPU

Action = Literal["new", "results", "unchanged", "yanked"]


@dataclass(frozen=True)
class Item:
    artifact: Artifact
    entry: Entry  # with the results of both sides
    action: Action
    untested: bool = False


@dataclass
class Planner:
    dist: Path
    target: Target
    size_limit: int | None
    allow_untested: bool
    _verified: set[str] = field(default_factory=set)

    def plan(self, artifacts: Sequence[Artifact], listing: Mapping[str, str]) -> list[Item]:
        """Raises Failed, with every reason at once, if any artifact may not be published."""
        published = {entry.path: entry for entry in catalogue.current(listing, self.target.read)}
        items, refusals = [], []
        for artifact in artifacts:
            item = self._compare(artifact, published.get(artifact.path))
            items.append(item)
            if artifact.yanked:
                continue
            if artifact.path in listing:
                there = published.get(artifact.path)
                theirs = there.sha256 if there else self.target.sha256(artifact.path)
                if theirs != artifact.sha256:
                    refusals.append(signoff.other_bytes(artifact.file, artifact.sha256, theirs))
            if item.action in ("new", "results"):
                refusals += signoff.failed(item.entry, published=item.action == "results")
            if item.action == "new" and self.size_limit is not None and artifact.size > self.size_limit:
                refusals.append(signoff.too_large(item.entry, self.size_limit))
        arriving = [item.entry for item in items if item.action in ("new", "results")]
        untested = signoff.untested(arriving, published)
        if not self.allow_untested:
            failing = {entry.path for entry in arriving if entry.failures}
            refusals += [refusal for path, refusal in untested.items() if path not in failing]
        if refusals:
            raise signoff.refuse(refusals)
        for item in items:
            if item.action == "new":
                self._verify(item.artifact)
        # A cpu build needs no pass, but the user hears of one that has none.
        unproven = {
            *untested,
            *(entry.path for entry in arriving if entry.variant == CPU and not entry.level),
        }
        return [replace(item, untested=item.entry.path in unproven) for item in items]

    def _compare(self, artifact: Artifact, there: Entry | None) -> Item:
        entry = catalogue.entry_of(artifact)
        if artifact.yanked or (there and there.yanked):
            return Item(artifact, entry, "yanked")
        if there is None:
            return Item(artifact, entry, "new")
        if there.sha256 != artifact.sha256 or {*map(result_name, artifact.evidence)} <= {*there.result_files}:
            return Item(artifact, there, "unchanged")
        known = read_artifact(there.path, Presence(there.result_files, there.yanked), self.target.read)
        merged = replace(
            known, results=known.results + artifact.results, speeds=known.speeds + artifact.speeds
        )
        return Item(artifact, catalogue.entry_of(merged), "results")

    def _verify(self, artifact: Artifact) -> None:
        """The results speak of the recorded bytes, so those are the only ones that may leave."""
        if artifact.path in self._verified:
            return
        for suffix, sha256 in (("", artifact.sha256), (layout.METADATA, artifact.metadata_sha256)):
            file = self.dist / (artifact.path + suffix)
            if sha256 and (not file.is_file() or file_sha256(file) != sha256):
                raise Failed(
                    f"{file} has changed since it was indexed and tested",
                    "build it again, or take it as it is with `torchkiln index`, which voids its results",
                )
        self._verified.add(artifact.path)
