"""Build with cibuildwheel, in a container that mounts the toolchain of a native build."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import report
from torchkiln.builders import native, pep517, workbench
from torchkiln.builders.job import Job, Planned, Raw
from torchkiln.errors import Unavailable
from torchkiln.model import Substitution
from torchkiln.toolchain.container import images, toolkit, trial
from torchkiln.toolchain.container.engine import Image
from torchkiln.toolchain.plan import Plan


@dataclass(frozen=True)
class ContainerBuild:
    job: Job
    toolchain: Plan
    image: Image
    insist: bool
    builder: str = "cibuildwheel"

    @property
    def identity(self) -> object:
        # A build that does not insist may still end up native, and must not answer for one that does.
        return {**self.toolchain.identity, "image": self.image.id, "insist": self.insist}

    @property
    def substitutions(self) -> tuple[Substitution, ...]:
        return self.toolchain.substitutions

    def build(self, work: Path) -> Raw:
        from torchkiln.builders.cibuildwheel import invoke

        bench = workbench.set_up(self.job, self.toolchain, work)
        try:
            wheel = invoke.build_wheel(self.job, self.toolchain, bench, self.image, work)
        except invoke.UnfitContainer as error:
            if self.insist:
                raise
            report.info(f"builder: native, since {error.message}")
            with report.step("compile"):
                return bench.raw(pep517.build_wheel(bench.backend, work / "raw"), "native")
        return bench.raw(wheel, self.builder)


def plan(job: Job) -> Planned:
    return _plan(job, insist=True)


def plan_or_native(job: Job) -> Planned:
    return _plan(job, insist=False)


def _plan(job: Job, *, insist: bool) -> Planned:
    try:
        # Even for a Python that cibuildwheel lacks, a named image may supply the nvcc.
        if insist or not images.named():
            _require_python(job.cell.python)
        image = images.choose(job.cell.upstream.glibc, retry=insist)
        job = _with_nvcc_of(image, trial.start(image, retry=insist), job)
        _require_python(job.cell.python)
    except Unavailable as error:
        if insist:
            raise
        _announce(f"builder: native, since {error.message}")
        return native.plan(job)
    _announce(f"builder: cibuildwheel, since {image.engine} can start {image.name.partition('@')[0]}")
    return ContainerBuild(job, workbench.plan_toolchain(job), image, insist)


def _require_python(version: str) -> None:
    identifier = f'"cp{version.replace(".", "")}-manylinux_x86_64"'
    if identifier not in images.cibuildwheel_resource("build-platforms.toml"):
        raise Unavailable(
            f"cibuildwheel cannot build for Python {version}",
            "pass --builder auto or --builder native, or choose another Python",
        )


def _with_nvcc_of(image: Image, found: trial.Toolkit | None, job: Job) -> Job:
    cuda = job.cell.cuda
    if not found or not cuda or job.cuda_home or "nvcc" not in job.recipe.build.cuda_compilers:
        return job
    if found.release != cuda.version:
        _announce(f"{cuda.variant} does not use the nvcc {found.release} of {image.name}")
        return job
    _announce(f"nvcc {found.release} comes from {image.name}")
    return replace(job, cuda_home=toolkit.copy_out(image, found))


@functools.cache
def _announce(text: str) -> None:
    """Once, however many cells it is true of."""
    report.info(text)
