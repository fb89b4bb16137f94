"""What may be published. Nothing here writes.

A file is published only if it is the newest build of its cell, has itself passed what its recipe asks for
today, has no failure against its bytes, and holds no secret. Only a missing pass can be waived by an option.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln import report, settings
from torchkiln.audit import secrets
from torchkiln.errors import Failed
from torchkiln.index import ledger, shared_results
from torchkiln.model import evidence, layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.codec import dumps
from torchkiln.model.evidence import ADD_GPU_COMMAND
from torchkiln.model.results import LEVELS, Result, SpeedResult, file_name
from torchkiln.store.hashing import file_sha256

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


def unfit(artifact: Artifact) -> Iterator[Refusal]:
    """Yield what is wrong with the build that a new file came from."""
    if artifact.origin == "stale":
        yield Refusal(
            artifact.file,
            "is stale: a later build of its cell failed, was stopped, or gave another file",
            "run `torchkiln build` until it succeeds; delete a file that a newer one has replaced, "
            "or leave it out with --only",
        )
    if artifact.record and artifact.record.local:
        yield Refusal(
            artifact.file,
            "was made by one machine's own compilers, and may not work on another",
            "make it with `torchkiln build`, which uses the pinned ones",
        )


def verify(artifact: Artifact) -> None:
    """The results speak of the recorded bytes, so those are the only ones that may leave."""
    if artifact.url:
        raise Failed(
            f"the tree only links to {artifact.file}", f"download {artifact.url} to {artifact.local_file}"
        )
    for suffix, sha256 in (("", artifact.sha256), (layout.METADATA, artifact.metadata_sha256)):
        file = Path(f"{artifact.local_file}{suffix}")
        if sha256 and (not file.is_file() or file_sha256(file) != sha256):
            raise Failed(
                f"{file} has changed since it was indexed and tested",
                "build it again, or accept it with `torchkiln index`, which invalidates its results",
            )


def secret(artifact: Artifact, waivers: Collection[str], *, with_file: bool) -> list[Refusal]:
    """Search all that would leave with an artifact: its results and, `with_file`, itself."""
    found = []
    if with_file and artifact.local_file:
        found = [*secrets.recorded(artifact), *secrets.in_files({artifact.file: artifact.local_file})]
        # A description is made from the file, so it would only repeat what was found, or waived, there.
        name = artifact.file + layout.DESCRIPTION
        found = found or secrets.in_files({name: artifact.local_file.with_name(name)})
    for result in artifact.counted:
        if result.detail:
            found += secrets.in_text(f"{artifact.file}{layout.RESULTS}/{file_name(result)}", dumps(result))
    return [Refusal(one.path, f"holds {one.kind}", secrets.FIX) for one in secrets.unwaived(found, waivers)]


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
    """Return, by path, why each new file lacks a pass. Another Python's may stand for its GPU pass."""
    together = {**published, **{one.path: one for one in arriving}}
    best = shared_results.best_tested(together.values(), workspace)
    return {
        artifact.path: _lacking(artifact, best[artifact.path])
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
    stored = (Path(f"{artifact.local_file}{layout.RESULTS}/{file_name(failure)}"), ledger.file_of(failure))
    files = " and ".join(str(file) for file in stored if file.exists())
    # `index --add` publishes from a scratch tree, which is gone when the user reads this.
    can_delete = files and not stored[0].is_relative_to(settings.cache_dir())
    return f"if the host was at fault, pass {check}" + (f", or delete {files}" if can_delete else "")


def _lacking(artifact: Artifact, tested: Artifact) -> Refusal:
    """Name the GPU's level first, since the run that gives it gives the import too."""
    if artifact.variant.is_cuda and evidence.rank(tested.level) < evidence.rank(artifact.require):
        level, cause = (
            artifact.require,
            f"needs a pass at level {artifact.require}, and has {tested.level or 'none'}",
        )
        cause += "" if artifact.has_own_import or level == "import" else ", nor has it passed its own import"
    else:
        level, cause = "import", "needs a pass at level import, of its own"
    return Refusal(artifact.file, cause + _why_none(artifact, level), _how_to_test(artifact, level))


def _why_none(artifact: Artifact, level: str) -> str:
    passes = [test for test in artifact.tests if evidence.has_passed(test)]
    if elsewhere := [test for test in passes if test.platform not in ("", str(artifact.platform))]:
        return f" (a pass on {elsewhere[0].platform} does not count for {artifact.platform})"
    outdated = (test for test in passes if evidence.is_outdated(test, artifact.current_tests.values()))
    if any(evidence.rank(test.level) >= evidence.rank(level) for test in outdated):
        return " (its tests were edited after they passed)"
    only_smoke = not artifact.has_own_import and len(artifact.counted) < len(artifact.standing)
    return " (`smoke-command` passed, but `command` has not run)" if only_smoke else ""


def _how_to_test(artifact: Artifact, level: str) -> str:
    needs_gpu = level != "import"
    step = f"run `torchkiln test`{' on a GPU host' if needs_gpu else ''} (or --bundle, then --results)"
    enough = LEVELS[evidence.rank(level) - 1 :]
    if needs_gpu and not any(artifact.current_tests.get(one) for one in enough):
        # Without fingerprints, the recipe has never been seen, and may have the command.
        lead = "its recipe has no GPU test" if artifact.current_tests else "if its recipe has no GPU test"
        step = f"{lead}: {ADD_GPU_COMMAND}; then {step}"
    return f"{step}; --allow-untested publishes anyway, and the pages then say so"
