"""What the wrappers and the hooks saw while a project was built."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from torchkiln import process, report
from torchkiln.build import diagnosis
from torchkiln.build.backends import pep517
from torchkiln.build.job import Job, Observed
from torchkiln.inject import reports
from torchkiln.inject.compiler import toolkits
from torchkiln.inject.compiler.folders import Folders
from torchkiln.inject.config import Config
from torchkiln.inject.ports import table
from torchkiln.inject.reports import Call
from torchkiln.model import cpu
from torchkiln.model.records import Finding

_MODULE = re.compile(r".*\.(cpython-[\w-]+|abi3)\.so")
_NAMED_AS_A_PROBE = re.compile(r"(?i)(?<![a-z])(tests?|checks?|probes?|try|has|have|detect)(?![a-z])")


def collect(job: Job, config: Config) -> Observed:
    layout, baseline = config.layout, job.cpu_baseline
    calls = reports.calls(layout.calls)
    compiles = [call for call in calls if call.signature and not call.is_trial]
    reads = {path: digest for call in calls if not call.is_trial for path, digest in call.reads.items()}
    inside = Folders([config.project.source, *config.toolchain])
    outside = {path: digest for path, digest in reads.items() if not inside.hold(path)}
    everywhere, somewhere = _cpu_features(Path(config.programs["gcc"]), compiles, baseline)
    adjustments = {call.adjustment for call in compiles}
    for flag in {flag for call in compiles for flag in call.native}:
        adjustments.add(
            f"{flag} became " + (f"{baseline} (build.cpu-baseline)" if "arch" in flag else "generic")
        )
    if (layout.asked / "cpu").exists():
        adjustments.add(f"the build script asked about the CPU, and was told {baseline} (build.cpu-baseline)")
    if asked_gpu := (layout.asked / "gpu").exists():
        adjustments.add(f"the build script asked about the GPU, and was told of arch {job.gpu}")
    is_redirected = Path(config.work, toolkits.PREFIX).exists() or (layout.asked / "toolkit").exists()
    if job.cell.cuda and (is_redirected or any(call.named_a_toolkit for call in compiles)):
        adjustments.add("the project names a CUDA folder of its own choice, and got the cell's toolkit")
    if cmake := pep517.undeclared_cmake(job):
        adjustments.add(f"the build script runs cmake without requiring it, so it got {cmake[0]}")
    if somewhere:
        adjustments.add(
            f"some files are compiled for CPUs with {' '.join(sorted(somewhere))}, "
            "and the project must call them only there"
        )
    return Observed(
        compiles=tuple(reports.compiles(layout.compiles)),
        adjustments=tuple(sorted(adjustments - {""})),
        ports=_ports(config),
        cpu_features=tuple(sorted(everywhere)),
        asked_gpu=asked_gpu,
        ran_nvcc=any(call.compiler == "nvcc" for call in compiles),
        signatures=frozenset(call.signature for call in compiles),
        hard_coded_archs=frozenset(tuple(call.hard_coded) for call in compiles if call.hard_coded),
        compiled=frozenset(filter(None, reads.values())),
        compiled_outside=frozenset(filter(None, outside.values())),
        swallowed=_swallowed_errors(job, config, calls),
    )


def announce(seen: Observed, adjustments: Iterable[str]) -> None:
    for adjustment in adjustments:
        report.info(f"adjustment: {adjustment}")
    for name, places in seen.ports.items():
        report.info(f"ported: {table.line(name, places)}")


def _ports(config: Config) -> dict[str, list[str]]:
    noted = config.layout.asked / "ports"
    places: dict[str, dict[str, None]] = {}
    for entry in os.fsdecode(noted.read_bytes()).split("\0")[:-1] if noted.exists() else ():
        name, _, place = entry.partition(" ")
        places.setdefault(name, {})[place.removeprefix(f"{config.project.source}/")] = None
    return {name: list(found) for name, found in places.items()}


def _cpu_features(gcc: Path, compiles: list[Call], baseline: str) -> tuple[set[str], set[str]]:
    """Return the CPU features that all the host code may use, and those that only some files may."""
    allowed = {feature.name for feature in cpu.features(baseline)}
    lists = {tuple(call.cpu_flags) for call in compiles if call.compiler == "gcc"}
    for_nvcc = {tuple(call.cpu_flags) for call in compiles if call.compiler == "nvcc"}
    enabled = {flags: _enabled(gcc, flags) for flags in lists | for_nvcc}
    common = [enabled[flags] for flags in lists or for_nvcc]
    everywhere = allowed.union(set.intersection(*common) if common else ())
    return everywhere, set().union(*enabled.values()) - everywhere


def _enabled(gcc: Path, flags: tuple[str, ...]) -> set[str]:
    if not flags:
        return set()
    macros = process.run([gcc, *flags, "-dM", "-E", "-x", "c", "/dev/null"], check=False).stdout
    return cpu.enabled_by(re.findall(r"#define (\w+)", macros))


def _swallowed_errors(job: Job, config: Config, calls: list[Call]) -> tuple[Finding, ...]:
    """Return a finding for each failed call that was no probe."""
    declared, root = set(reports.declared_sources(config.layout.asked)), config.project.source
    last = {tuple(call.target): call for call in sorted(calls, key=lambda call: call.ended)}
    found = []
    for call in last.values():
        name = (call.source or os.path.basename(call.output)).removeprefix(f"{root}/")  # noqa: PTH119
        if call.failed and (call.source in declared or not _is_probe(job, call, name)):
            found.append(
                Finding(
                    "compile-error",
                    "error",
                    name,
                    f"the project went on without it, after: {diagnosis.first_error(call.said, job)}",
                    "correct that error, or give --env the project's own switch that turns this part off"
                    if job.options.as_is
                    else "correct that error, or waive compile-error under [audit] if this part is optional",
                )
            )
    return tuple(found)


def _is_probe(job: Job, call: Call, name: str) -> bool:
    if _MODULE.fullmatch(call.output):
        return False
    if call.is_trial or call.makes_a_program or call.output == os.devnull:
        return True
    if not call.source or call.by_build_tool:
        return False
    # A script writes its probes as it goes, or keeps them as small programs.
    file = job.source.root / name
    if not file.is_file():
        return True
    return bool(_NAMED_AS_A_PROBE.search(name) or re.search(rb"\bmain\s*\(", file.read_bytes()))
