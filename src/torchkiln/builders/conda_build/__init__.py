"""Build a conda package with the real conda-build, against conda-forge's pytorch."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln.builders.job import BuildOutput, Job
from torchkiln.model.records import Substitution
from torchkiln.toolchain import cuda
from torchkiln.toolchain.selection import gcc_for


@dataclass(frozen=True)
class CondaBuild:
    job: Job
    cuda: cuda.CudaSource | None
    builder: str = "conda-build"

    @property
    def gcc(self) -> int:
        return gcc_for(self.job.cell.torch, self.cuda)

    @property
    def substitutions(self) -> tuple[Substitution, ...]:
        return cuda.substitutions(self.cuda, self.job.cell.cuda)

    def build(self, work: Path) -> BuildOutput:
        from torchkiln.builders.conda_build import run

        return run.build(self.job, self.gcc, self.cuda, self.substitutions, work)


def plan(job: Job) -> CondaBuild:
    wanted = job.cell.cuda
    device = cuda.choose(wanted, job.recipe.build.cuda_compilers, job.cuda_home) if wanted else None
    return CondaBuild(job, device)
