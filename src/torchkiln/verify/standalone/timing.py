"""Time artifacts in turns, so that a drift of the machine's speed meets them all alike."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import machine
from .placement import HIDE_GPU, Place, Placer, gpu_obstacle
from .plan import SPEED_LIMIT, Failure, Skip, Subject

_BEYOND_DOUBT = 3


def run(
    placer: Placer,
    subjects: list[Subject],
    rounds: int,
    timings: list[dict[str, Any]],
    progress: Callable[[str], None],
) -> None:
    """Append one entry to `timings` for each subject, and fill them in round by round."""
    turns = []
    for subject in subjects:
        timing: dict[str, Any] = {
            "artifact": subject.file,
            "sha256": subject.sha256,
            "recipe": subject.recipe,
        }
        timing.update(label=f"{subject.variant}.torch{subject.torch}", cpu=machine.processor(), rounds=[])
        timings.append(timing)
        try:
            place = _place(placer, subject)
        except (Failure, Skip) as error:
            timing["error"] = str(error)
            progress(f"{subject.file}: not timed: {error}")
            continue
        timing.update(torch=place.site.facts["torch"], hosted="TORCHKILN_ARTIFACT" in place.variables)
        if place.variables != HIDE_GPU:
            timing.update(gpu=place.site.facts["gpu"], driver=machine.driver())
        turns.append((subject, place, timing))

    def take(turn: tuple[Subject, Place, dict[str, Any]], what: str) -> None:
        subject, place, timing = turn
        if "error" in timing:
            return
        try:
            timing["rounds"].append(_round(placer, subject, place, profile=what == "profile"))
            progress(f"{subject.file}: {what} done")
        except (Failure, Skip) as error:
            timing["error"] = str(error)
            progress(f"{subject.file}: not timed: {error}")

    for number in range(rounds):
        for turn in turns[::-1] if number % 2 else turns:
            take(turn, f"round {number + 1}")
    for number in range(rounds):
        doubtful = suspects(timings)
        for turn in turns:
            if turn[0].file in doubtful:
                take(turn, f"extra round {number + 1}")
    # The profiler slows a script down, so it gets a round of its own.
    for turn in turns if placer.plan.script else ():
        take(turn, "profile")


def suspects(timings: list[dict[str, Any]]) -> set[str]:
    """The artifacts that are over the limit by no more than a busy machine could explain."""
    fastest: dict[object, dict[str, float]] = {}
    for timing in timings:
        # torchkiln explains what is wrong with a benchmark's output; here it only earns no extra round.
        with suppress(KeyError, TypeError, ValueError):
            for case in (case for written in timing["rounds"] for case in written["cases"]):
                group = fastest.setdefault((timing["recipe"], case["name"], case["device"]), {})
                median = float(statistics.median(case["seconds"]))
                group[timing["artifact"]] = min(median, group.get(timing["artifact"], median))
    return {
        artifact
        for group in fastest.values()
        for artifact, median in group.items()
        if SPEED_LIMIT * min(group.values()) < median < _BEYOND_DOUBT * min(group.values())
    }


def _place(placer: Placer, subject: Subject) -> Place:
    suite = placer.plan.suites[subject.recipe]
    if not placer.plan.script and "bench" not in suite.commands:
        raise Skip("its recipe has no test.bench-command")
    # A user's script imports the package, so it would time the host build in place of this one.
    can_be_hosted = subject.variant != "cpu" and "kernels" in suite.commands and not placer.plan.script
    misfit = placer.misfit(subject)
    if misfit and can_be_hosted:
        return placer.hosted(subject, misfit)
    if misfit:
        raise Skip(misfit)
    site = placer.installed(subject)
    obstacle = gpu_obstacle(subject, site.facts)
    if not obstacle:
        return Place(site, {})
    if can_be_hosted and subject.interpreter and placer.hosts(subject):
        return placer.hosted(subject, obstacle)
    return Place(site, HIDE_GPU)


def _round(placer: Placer, subject: Subject, place: Place, *, profile: bool) -> Any:
    suite = placer.plan.suites[subject.recipe]
    if placer.plan.script:
        timer = str(Path(__file__).with_name("time_script.py"))
        command = [
            "python",
            timer,
            "profile" if profile else "time",
            str(placer.shop.bundle / placer.plan.script),
        ]
    else:
        command = suite.commands["bench"]
    ran, file = place.site.run_suite(suite, command, placer.shop.log(subject), place.variables)
    if ran.status:
        raise Failure(ran.cause())
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError):
        raise Failure("the benchmark wrote no JSON to $TORCHKILN_RESULT") from None
