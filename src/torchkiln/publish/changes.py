"""Compare a workspace with a destination, and decide what to copy. Nothing is written."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from torchkiln import report
from torchkiln.errors import Failed
from torchkiln.index import catalogue
from torchkiln.index.catalogue import Catalogue
from torchkiln.index.sidecars import Presence, read_artifact
from torchkiln.model import layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.results import file_name
from torchkiln.model.variant import CPU
from torchkiln.publish import policy
from torchkiln.publish.targets.base import Limits, Target
from torchkiln.store.hashing import file_sha256

Action = Literal["new", "results", "unchanged", "yanked"]


@dataclass(frozen=True)
class Decision:
    artifact: Artifact  # with the results of both sides
    action: Action
    untested: bool = False


@dataclass
class Planner:
    target: Target
    limits: Limits  # in place of the target's own
    allow_untested: bool
    _verified: set[str] = field(default_factory=set)

    def plan(
        self,
        artifacts: Sequence[Artifact],
        workspace: Sequence[Artifact],
        listing: Mapping[str, str],
        known: Catalogue,
    ) -> list[Decision]:
        """`artifacts` are those of the `workspace` that were asked for.

        Raises Failed, with every reason at once, if any may not be published.
        """
        published = {one.path: one for one in known.artifacts}
        failing = {one.sha256: one for one in (*known.artifacts, *workspace) if one.failures}
        decisions, refusals = [], []
        for artifact in artifacts:
            there = published.get(artifact.path)
            decision = self._compare(artifact, there, listing)
            decisions.append(decision)
            if artifact.yanked:
                continue
            if (theirs := self._taken_by(artifact, known, listing)) and theirs != artifact.sha256:
                refusals.append(policy.other_bytes(artifact.file, artifact.sha256, theirs))
            if artifact.record and artifact.record.local:
                refusals.append(policy.local(artifact.file))
            if decision.action in ("new", "results"):
                # The same bytes may have failed under another name.
                twin = failing.get(artifact.sha256, artifact)
                failed = (
                    decision.artifact if twin.path == artifact.path or decision.artifact.failures else twin
                )
                refusals += policy.failed(artifact.file, failed, published=decision.action == "results")
        refusals += self._oversized([one.artifact for one in decisions if one.action == "new"], known)
        arriving = [one.artifact for one in decisions if one.action in ("new", "results")]
        untested = policy.untested(arriving, published, workspace)
        if not self.allow_untested:
            refused = {one.path for one in arriving if one.failures}
            refusals += [refusal for path, refusal in untested.items() if path not in refused]
        if refusals:
            raise policy.refuse(refusals)
        for decision in decisions:
            if decision.action == "new":
                self._verify(decision.artifact)
        # A cpu build needs no pass, but the user hears of one that has none.
        unproven = {*untested, *(one.path for one in arriving if one.variant == CPU and not one.level)}
        return [replace(one, untested=one.artifact.path in unproven) for one in decisions]

    def _oversized(self, new: Sequence[Artifact], known: Catalogue) -> Iterator[policy.Refusal]:
        total, site = sum(one.size for one in known.artifacts if not one.url), Limits()
        for artifact in new:
            limits = self.target.limits(artifact.path)
            if (file_limit := self.limits.file or limits.file) and artifact.size > file_limit:
                yield policy.too_large(artifact, file_limit)
            if limits.in_site:
                total, site = total + artifact.size, self.limits if self.limits.site else limits
        if site.site and total > site.site and site.site_is_certain:
            yield policy.site_too_large(total, site.site)
        elif site.site and total > site.site:
            report.warn(f"the site will hold {report.size(total)}, which is more than GitHub Pages serves")

    def _taken_by(self, artifact: Artifact, known: Catalogue, listing: Mapping[str, str]) -> str | None:
        if theirs := catalogue.taken_by(artifact.path, known, listing, self.target.read):
            return theirs
        if artifact.path in listing:
            return self.target.sha256(artifact.path)
        if theirs := self.target.unlisted(artifact.path):
            return theirs
        served = artifact.path + layout.METADATA
        return (
            "unknown"
            if served in listing and self.target.sha256(served) != artifact.metadata_sha256
            else None
        )

    def _compare(self, artifact: Artifact, there: Artifact | None, listing: Mapping[str, str]) -> Decision:
        if artifact.yanked or artifact.path + layout.YANKED in listing:
            return Decision(artifact, "yanked")
        if there is None or self.target.has_lost(there):
            return Decision(artifact, "new")
        if there.sha256 != artifact.sha256 or {*map(file_name, artifact.standing)} <= {*there.result_files}:
            return Decision(there, "unchanged")
        known = read_artifact(there.path, Presence.of(there), self.target.read)
        return Decision(artifact.with_results(known.results + artifact.results), "results")

    def _verify(self, artifact: Artifact) -> None:
        """The results speak of the recorded bytes, so those are the only ones that may leave."""
        if artifact.path in self._verified:
            return
        for suffix, sha256 in (("", artifact.sha256), (layout.METADATA, artifact.metadata_sha256)):
            file = Path(f"{artifact.local_file}{suffix}")
            if sha256 and (not file.is_file() or file_sha256(file) != sha256):
                raise Failed(
                    f"{file} has changed since it was indexed and tested",
                    "build it again, or accept it with `torchkiln index`, which invalidates its results",
                )
        self._verified.add(artifact.path)
