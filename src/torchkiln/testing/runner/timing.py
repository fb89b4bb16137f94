"""Time artifacts in turns, so that a drift of the machine's speed meets them all alike."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchkiln.testing.runner import machine
from torchkiln.testing.runner.manifest import BundledFile, Failure, Skip
from torchkiln.testing.runner.placement import HIDE_GPU, EnvironmentPool, Placement, gpu_obstacle

_BEYOND_DOUBT = 3


def run(
    pool: EnvironmentPool,
    subjects: list[BundledFile],
    rounds: int,
    timings: list[dict[str, Any]],
    progress: Callable[[str], None],
) -> None:
    """Append one entry to `timings` for each artifact, and fill them in round by round."""
    turns = []
    for bundled in subjects:
        timing: dict[str, Any] = {
            "artifact": bundled.file,
            "sha256": bundled.sha256,
            "recipe": bundled.recipe,
        }
        timing.update(label=bundled.label, cpu=machine.processor(), rounds=[])
        timings.append(timing)
        try:
            place = _place(pool, bundled)
        except (Failure, Skip) as error:
            timing["error"] = str(error)
            progress(f"{bundled.file}: not timed: {error}")
            continue
        timing.update(torch=place.env.facts["torch"], hosted="TORCHKILN_ARTIFACT" in place.variables)
        if place.variables != HIDE_GPU:
            timing.update(gpu=place.env.facts["gpu"], driver=machine.driver())
        turns.append((bundled, place, timing))

    def take(turn: tuple[BundledFile, Placement, dict[str, Any]], what: str) -> None:
        bundled, place, timing = turn
        if "error" in timing:
            return
        try:
            timing["rounds"].append(_round(pool, bundled, place, profile=what == "profile"))
            progress(f"{bundled.file}: {what} done")
        except (Failure, Skip) as error:
            timing["error"] = str(error)
            progress(f"{bundled.file}: not timed: {error}")

    for number in range(rounds):
        for turn in turns[::-1] if number % 2 else turns:
            take(turn, f"round {number + 1}")
    for number in range(rounds):
        doubtful = suspects(timings, pool.manifest.speed_limit)
        for turn in turns:
            if turn[0].file in doubtful:
                take(turn, f"extra round {number + 1}")
    # The profiler slows a script down, so it gets a round of its own.
    for turn in turns if pool.manifest.script else ():
        take(turn, "profile")


def suspects(timings: list[dict[str, Any]], limit: float) -> set[str]:
    """The artifacts that are over the limit by no more than a busy machine could explain."""
    fastest: dict[object, dict[str, float]] = {}
    for timing in timings:
        # torchkiln explains what is wrong with a benchmark's output; here it only gets no extra round.
        with suppress(KeyError, TypeError, ValueError):
            for case in (case for written in timing["rounds"] for case in written["cases"]):
                group = fastest.setdefault((timing["recipe"], case["name"], case["device"]), {})
                median = float(statistics.median(case["seconds"]))
                group[timing["artifact"]] = min(median, group.get(timing["artifact"], median))
    return {
        artifact
        for group in fastest.values()
        for artifact, median in group.items()
        if limit * min(group.values()) < median < _BEYOND_DOUBT * min(group.values())
    }


def _place(pool: EnvironmentPool, bundled: BundledFile) -> Placement:
    suite = pool.manifest.suites[bundled.recipe]
    if not pool.manifest.script and "bench" not in suite.commands:
        raise Skip("its recipe has no test.bench-command")
    # A user's script imports the package, so it would time the launcher in place of this one.
    can_be_launched = (
        bundled.cuda_major is not None and "kernels" in suite.commands and not pool.manifest.script
    )
    misfit = pool.misfit(bundled)
    if misfit and can_be_launched:
        return pool.launched(bundled, misfit)
    if misfit:
        raise Skip(misfit)
    env = pool.installed(bundled)
    obstacle = gpu_obstacle(bundled, env.facts)
    if not obstacle:
        return Placement(env, {})
    if can_be_launched and bundled.interpreter and pool.launchers(bundled):
        return pool.launched(bundled, obstacle)
    return Placement(env, HIDE_GPU)


def _round(pool: EnvironmentPool, bundled: BundledFile, place: Placement, *, profile: bool) -> Any:
    suite = pool.manifest.suites[bundled.recipe]
    if pool.manifest.script:
        timer = str(Path(__file__).with_name("time_script.py"))
        command = [
            "python",
            timer,
            "profile" if profile else "time",
            str(pool.dirs.bundle / pool.manifest.script),
        ]
    else:
        command = suite.commands["bench"]
    ran, file = place.env.run_suite(suite, command, pool.dirs.log(bundled), place.variables)
    if ran.status:
        raise Failure(ran.cause())
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError):
        raise Failure("the benchmark wrote no JSON to $TORCHKILN_RESULT") from None
