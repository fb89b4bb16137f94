"""Build on this host, against the pinned compilers and sysroot."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln import report
from torchkiln.builders import pep517, workbench
from torchkiln.builders.job import Job, Raw
from torchkiln.model import Substitution
from torchkiln.toolchain.plan import Plan


@dataclass(frozen=True)
class NativeBuild:
    job: Job
    toolchain: Plan
    builder: str = "native"

    @property
    def identity(self) -> object:
        return self.toolchain.identity

    @property
    def substitutions(self) -> tuple[Substitution, ...]:
        return self.toolchain.substitutions

    def build(self, work: Path) -> Raw:
        bench = workbench.set_up(self.job, self.toolchain, work)
        with report.step("compile"):
            wheel = pep517.build_wheel(bench.backend, work / "raw")
        return bench.raw(wheel, self.builder)


def plan(job: Job) -> NativeBuild:
    return NativeBuild(job, workbench.plan_toolchain(job))
