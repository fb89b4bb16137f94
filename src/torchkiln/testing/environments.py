"""An environment on this machine for testing an artifact under its own torch: one maker for each format."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torchkiln import report
from torchkiln.errors import Failed
from torchkiln.host import gpu
from torchkiln.model.requirements import is_torch
from torchkiln.model.torch import FormatName
from torchkiln.testing import conda_environment
from torchkiln.testing.job import TestJob
from torchkiln.toolchain.cuda import driver_stub
from torchkiln.toolchain.environments import TestEnvironment, test_environment

_DRIVER = "libcuda.so.1"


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
    return replace(environment, variables=environment.variables | _stub_driver(job, folder))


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


def prepare(job: TestJob, folder: Path) -> TestEnvironment:
    return MAKERS[job.cell.format](job, folder)
