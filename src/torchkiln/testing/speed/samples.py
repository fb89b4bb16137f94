"""What benchmarks wrote, checked and gathered into one series for each artifact and case."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from torchkiln.errors import BadInput
from torchkiln.model.codec import from_json, read_limited
from torchkiln.testing.run_report import BenchmarkRun, RunReport

CPU = "cpu"


@dataclass(frozen=True)
class Kernel:
    name: str
    seconds: float


@dataclass(frozen=True)
class BenchmarkCase:
    name: str
    device: str
    seconds: tuple[float, ...]
    kernels: tuple[Kernel, ...] = ()


@dataclass(frozen=True)
class Round:
    """What `bench-command` writes."""

    SCHEMA: ClassVar[int] = 1

    cases: tuple[BenchmarkCase, ...]


@dataclass
class Series:
    owner: BenchmarkRun
    case: str
    device: str  # "cpu", or the GPU's name
    rounds: list[tuple[float, ...]] = field(default_factory=list)
    kernels: dict[str, float] = field(default_factory=dict)

    @property
    def calmest(self) -> tuple[float, ...]:
        """Other work on the machine only ever adds time, so the fastest round is the truest."""
        return min(self.rounds, key=statistics.median)

    @property
    def median(self) -> float:
        return statistics.median(self.calmest)


def gather(timings: Sequence[BenchmarkRun]) -> list[Series]:
    found: dict[tuple[str, str, str], Series] = {}
    for timing in timings:
        source = f"what the benchmark of {timing.artifact} wrote"
        for case in (case for written in timing.rounds for case in from_json(Round, written, source).cases):
            if not all(math.isfinite(seconds) and seconds > 0 for seconds in case.seconds):
                raise BadInput(f"{source} has a time for {case.name!r} that is not above 0", "correct it")
            device = _device(case, timing)
            # Under a launcher, only the GPU runs the artifact's own code.
            if device == CPU and timing.hosted:
                continue
            series = found.setdefault((timing.sha256, case.name, device), Series(timing, case.name, device))
            if case.seconds:
                series.rounds.append(case.seconds)
            if case.kernels and (not series.kernels or not case.seconds or case.seconds is series.calmest):
                series.kernels = {}
                for kernel in case.kernels:
                    series.kernels[kernel.name] = series.kernels.get(kernel.name, 0) + kernel.seconds
    return [series for series in found.values() if series.rounds]


def read_baseline(file: Path, now: Sequence[BenchmarkRun]) -> list[Series]:
    """From `--save`, a bundle's results, or a benchmark's own output (taken to be of this machine)."""
    try:
        value = json.loads(read_limited(file))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file} is not valid JSON: {error}", "write a baseline with --save FILE") from error
    if isinstance(value, dict) and "cases" in value:
        machines = dict.fromkeys((timing.recipe, timing.cpu, timing.gpu) for timing in now)
        timings = [
            BenchmarkRun(file.name, f"baseline {number}", recipe, "", cpu, (value,), gpu)
            for number, (recipe, cpu, gpu) in enumerate(machines)
        ]
        from_json(Round, value, str(file))
        return gather(timings)
    return gather(from_json(RunReport, value, str(file)).timings)


def _device(case: BenchmarkCase, timing: BenchmarkRun) -> str:
    named = case.device.strip()
    if named.lower().partition(":")[0] in ("cuda", "gpu"):
        return timing.gpu or named
    return CPU if named.lower() == CPU else named
