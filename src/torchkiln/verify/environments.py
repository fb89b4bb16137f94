"""An environment on this machine for testing an artifact under its own torch: one maker for each format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torchkiln import report
from torchkiln.errors import Failed
from torchkiln.host import gpu
from torchkiln.toolchain import cuda
from torchkiln.toolchain.environments import test_environment
from torchkiln.verify import conda_environment
from torchkiln.verify.candidates import Candidate, is_torch

_DRIVER = "libcuda.so.1"


@dataclass(frozen=True)
class Prepared:
    python: Path
    variables: dict[str, str]  # the whole environment of the tests
    installed: bool = False  # False leaves it to the runner, which installs with pip


def _for_wheel(candidate: Candidate, folder: Path) -> Prepared:
    requires = [*candidate.recipe.test.requires, *candidate.other_requirements()]
    if candidate.imports_triton():
        requires.append("triton")
    environment = test_environment(candidate.cell, requires, folder)
    for pin in filter(is_torch, candidate.requirements()):
        if not pin.specifier.contains(environment.torch, prereleases=True):
            raise Failed(
                f"{candidate.file.name} requires {pin}, which rules out torch {environment.torch}",
                "build it again with torchkiln, which pins the torch release of the label",
            )
    return Prepared(environment.python, environment.variables | _stub_driver(candidate, folder))


def _stub_driver(candidate: Candidate, folder: Path) -> dict[str, str]:
    """A library that links the driver cannot even be imported on a machine that has none."""
    if not candidate.cell.cuda or not candidate.links(_DRIVER) or gpu.driver():
        return {}
    report.info(f"there is no NVIDIA driver here, so the toolkit's stub stands in for {_DRIVER} in the tests")
    (folder / "stubs").mkdir()
    (folder / "stubs" / _DRIVER).symlink_to(cuda.driver_stub(candidate.cell.cuda))
    return {"LD_LIBRARY_PATH": str(folder / "stubs")}


def _for_conda(candidate: Candidate, folder: Path) -> Prepared:
    return Prepared(*conda_environment.install(candidate, folder), installed=True)


# Each takes the candidate and a folder that does not exist yet, and supplies `test.requires` too.
MAKERS: dict[str, Callable[[Candidate, Path], Prepared]] = {"wheel": _for_wheel, "conda": _for_conda}


def prepare(candidate: Candidate, folder: Path) -> Prepared:
    return MAKERS[candidate.cell.format](candidate, folder)
