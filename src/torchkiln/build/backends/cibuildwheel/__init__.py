"""Build with cibuildwheel, in a container that mounts the toolchain of a native build."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln import report
from torchkiln.build.backends import native
from torchkiln.build.backends.cibuildwheel import invoke
from torchkiln.build.job import Builder, BuildOutput, Job
from torchkiln.errors import Unavailable
from torchkiln.model.cell import Cell
from torchkiln.model.versions import numbers
from torchkiln.store import cache
from torchkiln.toolchain.container import images, probe
from torchkiln.toolchain.selection import Toolchain


@dataclass(frozen=True)
class ContainerBuilder:
    toolchain: Toolchain
    container: invoke.Container
    name: str = "cibuildwheel"

    def build(self, job: Job, work: Path) -> BuildOutput:
        ready = invoke.seen_from_inside(
            self.container, native.set_up(job, self.toolchain, work), work / "source"
        )
        try:
            return ready.output(invoke.build_wheel(self.container, ready, work), self.name)
        except invoke.UnfitContainer as error:
            if self.container.insist:
                raise
            report.info(f"builder: native, since {error.message}")
        for made in work.iterdir():
            cache.remove_tree(made)
        return native.NativeBuilder(self.toolchain).build(job, work)


def choose(job: Job, *, insist: bool) -> Builder:
    """Without `insist`, the native builder stands in where no container can build the cell."""
    cuda_home = None
    try:
        # Even for a Python that cibuildwheel lacks, a named image may supply the nvcc.
        if insist or not images.named():
            _require_python(job.cell)
        image = images.choose(job.cell.torch.glibc, retry=insist)
        container = invoke.Container(image, probe.start(image, retry=insist), insist)
        cuda_home = _toolkit_of(container, job)
        _require_python(job.cell)
    except Unavailable as error:
        if insist:
            raise
        report.info_once(f"builder: native, since {error.message}")
        return native.NativeBuilder(job.toolchain(cuda_home))
    report.info_once(f"builder: cibuildwheel, since {image.engine} can start {image.name.partition('@')[0]}")
    return ContainerBuilder(job.toolchain(cuda_home), container)


def _require_python(cell: Cell) -> None:
    if numbers(cell.python) < (3, 9):
        raise invoke.UnfitContainer(
            f"cibuildwheel cannot build for Python {cell.python}", "pass --builder native"
        )


def _toolkit_of(container: invoke.Container, job: Job) -> Path | None:
    """Return a copy of the image's CUDA toolkit, if the job is to use it."""
    cuda, image, found = job.cell.cuda, container.image, container.contents.toolkit
    if not found or not cuda or job.options.cuda_home or "nvcc" not in job.recipe.build.cuda_compilers:
        return None
    if found.release != cuda.version:
        report.info_once(f"{cuda.variant} does not use the nvcc {found.release} of {image.name}")
        return None
    report.info_once(f"nvcc {found.release} comes from {image.name}")
    return probe.copy_toolkit(image, found)
