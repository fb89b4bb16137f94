"""Which of an artifact's results stand.

A check is one command on one platform, GPU, torch and Python, and the smoke test is a command of its own.
Results only accumulate. A failure stands until a pass names it in `replaces`, and a pass can name only what
was known before its run began. So no clock decides, trees merge in any order, and in doubt the failure
stands.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from torchkiln.model.platforms import Platform
from torchkiln.model.results import LEVELS, CaseSpeed, Result, SpeedResult, TestResult, id_of

# A build may take this many times as long as the best one.
SPEED_LIMIT = 1.25
ADD_GPU_COMMAND = (
    'add files = ["tests"], requires = ["pytest"] and gpu-command = ["pytest", "tests"] '
    "under [test] in recipe.toml, or [tool.torchkiln.test] in pyproject.toml"
)
# Among the fingerprints of a recipe's tests, these keys say which commands it has.
HAS_COMMAND, HAS_SMOKE_COMMAND = "command", "smoke-command"
_RANKS = (None, *LEVELS)


def rank(level: str | None) -> int:
    """No level, then import, kernels and full."""
    return _RANKS.index(level)


def has_failed(result: Result) -> bool:
    return result.outcome == "failed" if isinstance(result, TestResult) else not result.passed


def has_passed(result: Result) -> bool:
    return result.outcome == "passed" if isinstance(result, TestResult) else result.passed


def is_outdated(result: Result, current: Collection[str]) -> bool:
    """Whether the tests were edited since. `current` are today's fingerprints, if the tree knows them."""
    return isinstance(result, TestResult) and bool(current and result.tests) and result.tests not in current


def arrive(
    new: Iterable[Result],
    known: Sequence[Result],
    current: Collection[str],
    after: Collection[str] | None = None,
) -> list[Result]:
    """Return new results as a tree stores them. One that it has seen before is no new run, and is dropped.

    `after` are the ids or runs of the failures that came before the run. None stands for all of them.
    """
    seen = set(map(id_of, known))
    before = [
        one for one in known if after is None or not has_failed(one) or {id_of(one), one.run} & {*after}
    ]
    arrived = []
    for result in new:
        if id_of(result) not in seen:
            seen.add(id_of(result))
            earlier = (one for one in before if has_passed(result) and _may_replace(result, one, current))
            arrived.append(replace(result, replaces=tuple(sorted(set(map(id_of, earlier))))))
    return arrived


def standing(results: Sequence[Result], current: Collection[str] = ()) -> list[Result]:
    """The failures that no pass has cleared, and the passes that count."""
    left = [one for one in results if not any(_replaces(later, one, current) for later in results)]
    failures = list(filter(has_failed, left))
    passes = (one for one in left if has_passed(one) and not is_outdated(one, current))
    return failures + [one for one in passes if not any(repeats(one, failure) for failure in failures)]


def is_only_smoke(result: Result, current: Mapping[str, str]) -> bool:
    """Tell whether this passed `smoke-command`, in place of the `command` that the level `import` means."""
    is_smoke = isinstance(result, TestResult) and result.smoke and result.level == "import"
    return is_smoke and has_passed(result) and HAS_COMMAND in current and HAS_SMOKE_COMMAND in current


def shows_import(result: TestResult, current: Mapping[str, str]) -> bool:
    """`full` imports the file too, but does not run `command`. `kernels` only unpacks it."""
    return result.level == "import" or (result.level == "full" and HAS_COMMAND not in current)


def repeats(later: Result, earlier: Result) -> bool:
    """Whether `later` ran the same check. A fact that the earlier run could not learn matches any."""
    if isinstance(later, SpeedResult) and isinstance(earlier, SpeedResult):
        cases = {case.name for case in later.cases}
        return later.device == earlier.device and cases.issuperset(case.name for case in earlier.cases)
    if isinstance(later, SpeedResult) or isinstance(earlier, SpeedResult):
        return False
    facts = [(earlier.gpu, later.gpu), (earlier.torch, later.torch), (earlier.python, later.python)]
    facts.append((earlier.platform or None, later.platform))
    same_command = (later.level, later.smoke) == (earlier.level, earlier.smoke)
    return same_command and all(before in (None, now) for before, now in facts)


def has_as_fast_a_rival(later: SpeedResult, failure: SpeedResult) -> bool:
    """Else slow builds that are timed among themselves would pass."""
    medians = {case.name: case.median for case in later.cases}

    def is_settled(case: CaseSpeed) -> bool:
        return case.rival in later.rivals or medians[case.name] * case.ratio <= SPEED_LIMIT * case.median

    return all(is_settled(case) for case in failure.cases if case.ratio > SPEED_LIMIT)


def passes_on(results: Iterable[Result], platform: Platform | None) -> list[TestResult]:
    """Kernels that passed under another platform's build say nothing of this one's host code."""
    tests = (result for result in results if isinstance(result, TestResult) and has_passed(result))
    return [test for test in tests if platform is None or test.platform in ("", platform.subdir)]


def best_pass(results: Iterable[Result], platform: Platform | None = None) -> TestResult | None:
    passes = passes_on(results, platform)
    return max(passes, key=lambda result: (rank(result.level), result.gpu or ""), default=None)


def explain_failure(result: Result) -> str:
    if isinstance(result, SpeedResult):
        what = f"failed the speed gate on {result.device}"
    else:
        command = "smoke test" if result.smoke else f"{result.level} tests"
        what = f"failed its {command}" + (f" on {result.gpu}" if result.gpu else "")
    cause = result.detail.strip().partition("\n")[0][:200]
    return f"{what}: {cause}" if cause else what


def _may_replace(later: Result, earlier: Result, current: Collection[str]) -> bool:
    if not repeats(later, earlier):
        return False
    if isinstance(later, SpeedResult) and isinstance(earlier, SpeedResult):
        return earlier.passed or has_as_fast_a_rival(later, earlier)
    return has_failed(earlier) and (not is_outdated(later, current) or _tests(later) == _tests(earlier))


def _replaces(later: Result, earlier: Result, current: Collection[str]) -> bool:
    if later.replaces is None:
        # Among its own results, 0.1.0 went by their times.
        is_verdict = has_passed(later) or has_failed(later)
        return (
            earlier.replaces is None and is_verdict and later.time > earlier.time and repeats(later, earlier)
        )
    if not later.replaces or id_of(earlier) not in later.replaces:
        return False
    # Undoing the edit that cleared a failure brings it back.
    return not (is_outdated(later, current) and _tests(earlier) in current)


def _tests(result: Result) -> str:
    return result.tests if isinstance(result, TestResult) else ""
