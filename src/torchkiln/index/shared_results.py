"""A GPU pass of one Python's build also counts for builds that differ from it only in Python."""

from collections.abc import Iterable

from torchkiln.model import evidence
from torchkiln.model.artifact import Artifact


def best_tested(artifacts: Iterable[Artifact], others: Iterable[Artifact] = ()) -> dict[str, Artifact]:
    """By path, the artifact whose tests count for each. Of `others`, only the failures matter."""
    builds: dict[str, list[Artifact]] = {}
    for artifact in artifacts:
        builds.setdefault(artifact.build_id or artifact.path, []).append(artifact)
    failing = {one.build_id for one in others if one.failures}
    found = {}
    for build_id, same in builds.items():
        is_sound = build_id not in failing and not any(one.failures for one in same)
        for one in same:
            # Itself first, so that it wins a tie.
            siblings = [one, *(other for other in same if is_sound and _counts_for(other, one))]
            found[one.path] = max(siblings, key=lambda sibling: evidence.rank(sibling.level))
    return found


def lacks_tests(artifact: Artifact, tested: Artifact) -> bool:
    """Tell whether an artifact lacks its own import or, for CUDA, the level that its recipe requires."""
    falls_short = artifact.variant.is_cuda and evidence.rank(tested.level) < evidence.rank(artifact.require)
    return falls_short or not artifact.has_own_import


def _counts_for(other: Artifact, one: Artifact) -> bool:
    same_tests = not one.current_tests or other.tested_with in ("", *one.current_tests.values())
    return same_tests and one.has_own_import and not other.yanked
