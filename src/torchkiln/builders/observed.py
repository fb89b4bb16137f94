"""What the shims and the overrides saw while a project was built."""

import json
import re
from pathlib import Path
from typing import Any

from torchkiln import process
from torchkiln.builders import pep517, swallowed
from torchkiln.builders.compiler import toolkits
from torchkiln.builders.job import Job, Observed
from torchkiln.builders.shims import Shims
from torchkiln.model import cpu


def collect(job: Job, shims: Shims, gcc: Path) -> Observed:
    config = json.loads(shims.config.read_bytes())
    calls: list[dict[str, Any]] = [json.loads(file.read_bytes()) for file in shims.calls.glob("*.json")]
    compiles = [call for call in calls if "signature" in call and not call["is_trial"]]
    reads = {path: digest for call in calls if not call["is_trial"] for path, digest in call["reads"].items()}
    outside = {path: digest for path, digest in reads.items() if not _is_inside(path, config)}
    baseline = job.cpu_baseline
    everywhere, somewhere = _cpu_features(gcc, compiles, baseline)
    adjustments = {call.get("adjustment", "") for call in compiles}
    for flag in {flag for call in compiles for flag in call["native"]}:
        adjustments.add(
            f"{flag} became " + (f"{baseline} (build.cpu-baseline)" if "arch" in flag else "generic")
        )
    if (shims.asked / "cpu").exists():
        adjustments.add(f"the build script asked about the CPU, and was told {baseline} (build.cpu-baseline)")
    if asked_gpu := (shims.asked / "gpu").exists():
        adjustments.add(f"the build script asked about the GPU, and was told of arch {job.gpu}")
    is_redirected = Path(config["work"], toolkits.PREFIX).exists() or (shims.asked / "toolkit").exists()
    if job.cell.cuda and (is_redirected or any(call["named_a_toolkit"] for call in compiles)):
        adjustments.add("the project names a CUDA folder of its own choice, and got the cell's toolkit")
    if cmake := pep517.undeclared_cmake(job):
        adjustments.add(f"the build script runs cmake without requiring it, so it got {cmake[0]}")
    if somewhere:
        adjustments.add(
            f"some files are compiled for CPUs with {' '.join(sorted(somewhere))}, "
            "and the project must call them only there"
        )
    return Observed(
        adjustments=tuple(sorted(adjustments - {""})),
        cpu_features=tuple(sorted(everywhere)),
        asked_gpu=asked_gpu,
        ran_nvcc=any(call["compiler"] == "nvcc" for call in compiles),
        signatures=frozenset(call["signature"] for call in compiles),
        hard_coded_archs=frozenset(tuple(call["hard_coded"]) for call in compiles if call.get("hard_coded")),
        compiled=frozenset(filter(None, reads.values())),
        compiled_outside=frozenset(filter(None, outside.values())),
        swallowed=swallowed.errors(job, shims, calls, config["source"]),
    )


def _is_inside(path: str, config: dict[str, Any]) -> bool:
    return any(path.startswith(f"{folder}/") for folder in (config["source"], *config["toolchain"]))


def _cpu_features(gcc: Path, compiles: list[dict[str, Any]], baseline: str) -> tuple[set[str], set[str]]:
    """Those that all the host code may use, and those that only some may, as for a choice at run time."""
    allowed = {feature.name for feature in cpu.features(baseline)}
    lists = {tuple(call["cpu_flags"]) for call in compiles if call["compiler"] == "gcc"}
    for_nvcc = {tuple(call["cpu_flags"]) for call in compiles if call["compiler"] == "nvcc"}
    enabled = {flags: _enabled(gcc, flags) for flags in lists | for_nvcc}
    common = [enabled[flags] for flags in lists or for_nvcc]
    everywhere = allowed.union(set.intersection(*common) if common else ())
    return everywhere, set().union(*enabled.values()) - everywhere


def _enabled(gcc: Path, flags: tuple[str, ...]) -> set[str]:
    if not flags:
        return set()
    macros = process.run([gcc, *flags, "-dM", "-E", "-x", "c", "/dev/null"], check=False).stdout
    return cpu.enabled_by(re.findall(r"#define (\w+)", macros))
