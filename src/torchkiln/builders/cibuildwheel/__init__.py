"""Build with cibuildwheel, in a container that mounts the toolchain of a native build."""

from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import report
from torchkiln.builders import environment, native
from torchkiln.builders.job import BuildOutput, Job, PlannedBuild
from torchkiln.errors import Unavailable
from torchkiln.model.cell import Cell
from torchkiln.model.records import Substitution
from torchkiln.model.versions import numbers
from torchkiln.store import cache
from torchkiln.toolchain.container import images, probe, toolkit
from torchkiln.toolchain.container.engine import Image
from torchkiln.toolchain.selection import ToolchainChoice


class UnfitContainer(Unavailable):
    """The container failed, not the project: a native build may well succeed."""


@dataclass(frozen=True)
class ContainerBuild:
    job: Job
    toolchain: ToolchainChoice
    image: Image
    contents: probe.ImageContents
    insist: bool
    builder: str = "cibuildwheel"

    @property
    def substitutions(self) -> tuple[Substitution, ...]:
        return self.toolchain.substitutions

    def build(self, work: Path) -> BuildOutput:
        from torchkiln.builders.cibuildwheel import invoke

        build = environment.set_up(self.job, self.toolchain, work)
        try:
            return build.output(invoke.build_wheel(self, build, work), self.builder)
        except UnfitContainer as error:
            if self.insist:
                raise
            report.info(f"builder: native, since {error.message}")
        for made in work.iterdir():
            cache.remove_tree(made)
        return native.NativeBuild(self.job, self.toolchain).build(work)


def plan(job: Job) -> PlannedBuild:
    return _plan(job, insist=True)


def plan_or_native(job: Job) -> PlannedBuild:
    return _plan(job, insist=False)


def _plan(job: Job, *, insist: bool) -> PlannedBuild:
    try:
        # Even for a Python that cibuildwheel lacks, a named image may supply the nvcc.
        if insist or not images.named():
            _require_python(job.cell)
        image = images.choose(job.cell.torch.glibc, retry=insist)
        contents = probe.start(image, retry=insist)
        job = _with_nvcc_of(image, contents.toolkit, job)
        _require_python(job.cell)
    except Unavailable as error:
        if insist:
            raise
        report.info_once(f"builder: native, since {error.message}")
        return native.plan(job)
    report.info_once(f"builder: cibuildwheel, since {image.engine} can start {image.name.partition('@')[0]}")
    return ContainerBuild(job, environment.choose_toolchain(job), image, contents, insist)


def _require_python(cell: Cell) -> None:
    if numbers(cell.python) < (3, 9):
        raise UnfitContainer(f"cibuildwheel cannot build for Python {cell.python}", "pass --builder native")


def _with_nvcc_of(image: Image, found: probe.ImageToolkit | None, job: Job) -> Job:
    cuda = job.cell.cuda
    if not found or not cuda or job.cuda_home or "nvcc" not in job.recipe.build.cuda_compilers:
        return job
    if found.release != cuda.version:
        report.info_once(f"{cuda.variant} does not use the nvcc {found.release} of {image.name}")
        return job
    report.info_once(f"nvcc {found.release} comes from {image.name}")
    return replace(job, cuda_home=toolkit.copy_out(image, found))
