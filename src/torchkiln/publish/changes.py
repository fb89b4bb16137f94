"""Compare a workspace with a destination, and decide what to copy. Nothing is written."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from torchkiln import report
from torchkiln.index import catalogue
from torchkiln.index.catalogue import Catalogue
from torchkiln.index.sidecars import read_results
from torchkiln.model import layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.results import file_name
from torchkiln.publish import policy
from torchkiln.publish.targets.base import Limits, Target
from torchkiln.recipes.schema import Recipe

Action = Literal["new", "results", "repaired", "unchanged", "yanked"]


@dataclass(frozen=True)
class Decision:
    artifact: Artifact  # with the results of both sides
    action: Action
    untested: bool = False
    sends_file: bool = False


@dataclass
class Planner:
    target: Target
    limits: Limits  # in place of the target's own
    allow_untested: bool
    recipes: Mapping[str, Recipe]  # today's, by the artifact's path
    _searched: dict[tuple[str, bool], list[policy.Refusal]] = field(default_factory=dict)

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
            decision = self._compare(artifact, published.get(artifact.path), listing, known)
            if (theirs := self._taken_by(artifact, known, listing)) and theirs != artifact.sha256:
                refusals.append(policy.other_bytes(artifact.file, artifact.sha256, theirs))
            secret = self._secret(decision)
            if decision.action == "yanked" and secret:
                # A secret may be why it was yanked, and must not stop a mirror for good.
                report.warn(f"{secret[0].file} {secret[0].cause}, so only the yanked name is copied")
                decision = replace(decision, sends_file=False)
            elif decision.action in ("new", "results"):
                refusals += secret
                # The same bytes may have failed under another name.
                twin = failing.get(artifact.sha256, artifact)
                own = twin.path == artifact.path or decision.artifact.failures
                failed = decision.artifact if own else twin
                is_public = decision.action == "results" or bool(artifact.uploaded)
                refusals += policy.failed(artifact.file, failed, published=is_public)
                if artifact.path not in known.hashes:
                    refusals += policy.unfit(artifact)
            decisions.append(decision)
        refusals += self._oversized([one.artifact for one in decisions if one.sends_file], known)
        arriving = [one.artifact for one in decisions if one.action in ("new", "results")]
        untested = policy.untested(arriving, published, workspace)
        if not self.allow_untested:
            # To put a lost file back publishes nothing new.
            exempt = {*known.hashes, *(one.path for one in arriving if one.failures)}
            refusals += [refusal for path, refusal in untested.items() if path not in exempt]
        if refusals:
            raise policy.refuse(refusals)
        return [replace(one, untested=one.artifact.path in untested) for one in decisions]

    def _secret(self, decision: Decision) -> list[policy.Refusal]:
        """Each file is read once, however many attempts it takes."""
        artifact, key = decision.artifact, (decision.artifact.path, decision.sends_file)
        if key not in self._searched and (decision.sends_file or decision.action == "results"):
            if decision.sends_file:
                policy.verify(artifact)
            recipe = self.recipes.get(artifact.path)
            waivers = [
                *(recipe.waived_secrets if recipe else ()),
                *(artifact.record.waived_secrets if artifact.record else ()),
            ]
            self._searched[key] = policy.secret(artifact, waivers, with_file=decision.sends_file)
        return self._searched.get(key, []) if decision.sends_file or decision.action == "results" else []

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

    def _compare(
        self, artifact: Artifact, there: Artifact | None, listing: Mapping[str, str], known: Catalogue
    ) -> Decision:
        if artifact.yanked or artifact.path + layout.YANKED in listing or artifact.path in known.yanked:
            return Decision(
                artifact, "yanked", sends_file=artifact.yanked and artifact.path not in known.hashes
            )
        if there is None or self.target.has_lost(there):
            return Decision(artifact, "new", sends_file=True)
        if there.sha256 != artifact.sha256 or {*map(file_name, artifact.counted)} <= {*there.result_files}:
            return Decision(there, "unchanged")
        theirs = read_results(there, there.path, there.result_files, self.target.read)
        return Decision(artifact.with_results(theirs.results + artifact.results), "results")
