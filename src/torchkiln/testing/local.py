"""Run the runner on this machine, each artifact under its own torch."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln import process, report, settings
from torchkiln.errors import Failed, disk_full
from torchkiln.host import gpu
from torchkiln.model.codec import read_json
from torchkiln.model.requirements import is_torch
from torchkiln.model.results import TestResult
from torchkiln.model.torch import FormatName
from torchkiln.recipes.schema import SourceOf, StagedSource
from torchkiln.store import cache
from torchkiln.testing import conda_environment
from torchkiln.testing.job import TestJob
from torchkiln.testing.packing import Packer
from torchkiln.testing.run_report import RunReport
from torchkiln.toolchain import layers
from torchkiln.toolchain.cuda import driver_stub
from torchkiln.toolchain.environments import TestEnvironment, test_environment

_DRIVER = "libcuda.so.1"


def run(
    gate: str,
    jobs: Sequence[TestJob],
    log: Path,
    source_of: SourceOf,
    *,
    launchers: Sequence[TestJob] = (),
    script: Path | None = None,
    options: Sequence[str] = (),
) -> RunReport:
    """`launchers` run the kernels of those whose own torch cannot use the GPU."""
    with cache.workspace() as work:
        packer = Packer(work / "bundle", gate, source_of)
        if script:
            packer.add_script(script)
        for number, job in enumerate([*launchers, *(one for one in jobs if one not in launchers)]):
            prepared = prepare_environment(job, work / f"environment{number}")
            packer.add(job, prepared, under_test=job in jobs, is_launcher=job in launchers)
        results = work / "results.json"
        done = process.run(
            [sys.executable, "-E", packer.finish(), "--out", results, *options],
            env={**settings.environment(), "TMPDIR": str(work)},
            log=log,
            check=False,
        )
        written = "".join(path.read_text(errors="replace") for path in sorted(work.glob("results-logs/*")))
        with log.open("a", encoding="utf-8") as file:
            file.write(report.redact(written))
        if done.status and "No space left on device" in written:
            raise disk_full("a test could not write")
        if not results.exists() or not (written_report := read_json(RunReport, results)).finished:
            raise Failed(f"the test runner stopped early:\n{done.tail()}\nfull log: {log}")
        return written_report


def smoke_test(job: TestJob, source: StagedSource, log: Path) -> list[TestResult]:
    """Install from a scratch index, import and test; on the GPU too, where its torch can use one."""
    return list(run("smoke", [job], log, lambda _: source).results)


def error_of(results: Sequence[TestResult], log: Path, *, has_tests: bool = True) -> Failed | None:
    for result in results:
        if result.outcome == "failed" or (result.level == "import" and result.outcome != "passed"):
            return Failed(
                f"{result.artifact} did not pass its smoke test: {result.detail}\nfull log: {log}",
                "correct the package or the recipe's [test] table"
                if has_tests
                else "correct the project, or build it for a torch that it supports",
            )
    return None


def _for_wheel(job: TestJob, folder: Path) -> TestEnvironment:
    requires = [*job.recipe.test.requires, *job.other_requirements()]
    if job.imports_triton():
        requires.append("triton")
    environment = test_environment(job.cell, requires, folder, job.needs)
    for pin in filter(is_torch, job.requirements()):
        if not pin.specifier.contains(environment.torch, prereleases=True):
            raise Failed(
                f"{job.file.name} requires {pin}, which rules out torch {environment.torch}",
                "build it again with torchkiln, which pins the torch release of the label",
            )
    if not environment.has_pip:
        layers.run_uv(["pip", "install", "--python", environment.python, "--no-deps", "--no-cache", job.file])
    variables = environment.variables | _stub_driver(job, folder)
    return replace(environment, variables=variables, has_artifact=not environment.has_pip)


def _stub_driver(job: TestJob, folder: Path) -> dict[str, str]:
    """A library that links the driver cannot even be imported on a machine that has none."""
    if not job.cell.cuda or not job.links(_DRIVER) or (gpu.driver() and not job.cell.platform.is_foreign):
        return {}
    report.info(f"there is no NVIDIA driver here, so the toolkit's stub replaces {_DRIVER} in the tests")
    (folder / "stubs").mkdir()
    (folder / "stubs" / _DRIVER).symlink_to(driver_stub.fetch(job.cell.torch))
    return {"LD_LIBRARY_PATH": str(folder / "stubs")}


# Each takes the job and a folder that does not exist yet, and supplies `test.requires` too.
MAKERS: dict[FormatName, Callable[[TestJob, Path], TestEnvironment]] = {
    FormatName.WHEEL: _for_wheel,
    FormatName.CONDA: conda_environment.install,
}


def prepare_environment(job: TestJob, folder: Path) -> TestEnvironment:
    return MAKERS[job.cell.format](job, folder)
