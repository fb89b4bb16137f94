"""The rules that decide what may be published. They read plain values, and write nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchkiln import report
from torchkiln.errors import Failed
from torchkiln.index import shared_results
from torchkiln.model import evidence, layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.evidence import ADD_GPU_COMMAND
from torchkiln.model.results import LEVELS, Result, SpeedResult, file_name

_SHOWN = 30


@dataclass(frozen=True)
class Refusal:
    file: str
    cause: str
    fix: str


def other_bytes(file: str, ours: str, theirs: str) -> Refusal:
    return Refusal(
        file,
        f"is already published with other bytes (sha256 {theirs[:12]} there, {ours[:12]} here)",
        "a published name never changes: raise `build.number` in the recipe, and build again",
    )


def local(file: str) -> Refusal:
    return Refusal(
        file,
        "was made by one machine's own compilers, and may not work on another",
        "make it with `torchkiln build`, which uses the pinned ones",
    )


def too_large(artifact: Artifact, limit: int) -> Refusal:
    return Refusal(
        artifact.file,
        f"is {report.size(artifact.size)}, and this host takes files up to {report.size(limit)}",
        "build for fewer archs, or publish elsewhere; --max-file-size states another limit",
    )


def site_too_large(total: int, limit: int) -> Refusal:
    return Refusal(
        "the site",
        f"would hold {report.size(total)}, and its host serves up to {report.size(limit)}",
        "on GitHub, publish to github:OWNER/REPO, which keeps wheels out of the site's 1 GB; "
        "--max-site-size states another limit",
    )


def failed(file: str, artifact: Artifact, *, published: bool) -> list[Refusal]:
    """`artifact` has the bytes of `file`."""
    if published:
        fix = "withdraw it with `torchkiln yank`, or leave it out with --only"
        return [Refusal(file, failure, fix) for failure in artifact.failures]
    failures = [result for result in artifact.standing if evidence.has_failed(result)]
    fix = "correct the fault and build again"
    # One that was read from a catalogue has only its summary.
    return [
        Refusal(file, evidence.explain_failure(one), f"{fix}; {_how_to_clear(artifact, one)}")
        for one in failures
    ] or [Refusal(file, failure, fix) for failure in artifact.failures]


def untested(
    arriving: Sequence[Artifact], published: Mapping[str, Artifact], workspace: Sequence[Artifact]
) -> dict[str, Refusal]:
    """By path, the new CUDA artifacts that lack a pass, of their own or of another Python of their cell."""
    together = {**published, **{one.path: one for one in arriving}}
    best = shared_results.best_tested(together.values(), workspace)
    return {
        artifact.path: Refusal(
            artifact.file,
            f"needs a pass at level {artifact.require}, and has {best[artifact.path].level or 'none'}"
            + _why_none(artifact),
            _how_to_test(artifact),
        )
        for artifact in arriving
        if artifact.path not in published and shared_results.lacks_tests(artifact, best[artifact.path])
    }


def refuse(refusals: Sequence[Refusal]) -> Failed:
    lines = list(dict.fromkeys(f"  {refusal.file} {refusal.cause}" for refusal in refusals[:_SHOWN]))
    if len(refusals) > _SHOWN:
        lines.append(f"  and {len(refusals) - _SHOWN} more")
    fixes = dict.fromkeys(refusal.fix for refusal in refusals[:_SHOWN])
    return Failed("\n".join(["refusing to publish:", *lines]), "\n       ".join(fixes))


def _how_to_clear(artifact: Artifact, failure: Result) -> str:
    if isinstance(failure, SpeedResult):
        check = f"`torchkiln bench` on {failure.device}, beside the build that was faster"
    else:
        facts = (
            failure.gpu,
            failure.torch and f"torch {failure.torch}",
            failure.python and f"Python {failure.python}",
        )
        place = f" with {', '.join(filter(None, facts))}" if any(facts) else ""
        check = f"`torchkiln {'build' if failure.smoke else 'test'}`{place}"
    stored = f"{artifact.local_file}{layout.RESULTS}/{file_name(failure)}"
    return f"if the host was at fault, pass {check}, or delete {stored}"


def _why_none(artifact: Artifact) -> str:
    passes = [test for test in artifact.tests if evidence.has_passed(test)]
    if elsewhere := [test for test in passes if test.platform not in ("", str(artifact.platform))]:
        return f" (a pass on {elsewhere[0].platform} does not count for {artifact.platform})"
    outdated = (test for test in passes if evidence.is_outdated(test, artifact.current_tests.values()))
    is_edited = any(evidence.rank(test.level) >= evidence.rank(artifact.require) for test in outdated)
    return " (its tests were edited after they passed)" if is_edited else ""


def _how_to_test(artifact: Artifact) -> str:
    needs_gpu = evidence.rank(artifact.require) > evidence.rank("import")
    step = "run `torchkiln test`" + (" on a GPU host (or --bundle, then --results)" if needs_gpu else "")
    enough = LEVELS[evidence.rank(artifact.require) - 1 :]
    if needs_gpu and not any(artifact.current_tests.get(level) for level in enough):
        # Without fingerprints, the recipe has never been seen, and may have the command.
        lead = "its recipe has no GPU test" if artifact.current_tests else "if its recipe has no GPU test"
        step = f"{lead}: {ADD_GPU_COMMAND}; then {step}"
    return f"{step}; --allow-untested publishes anyway, and the pages then say so"
