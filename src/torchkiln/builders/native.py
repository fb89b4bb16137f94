"""Build on this host, against the pinned compilers and sysroot."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln import report
from torchkiln.builders import environment, pep517
from torchkiln.builders.job import BuildOutput, Job
from torchkiln.builders.progress import Progress
from torchkiln.model.records import Substitution
from torchkiln.toolchain.selection import ToolchainChoice


@dataclass(frozen=True)
class NativeBuild:
    job: Job
    toolchain: ToolchainChoice
    builder: str = "native"

    @property
    def substitutions(self) -> tuple[Substitution, ...]:
        return self.toolchain.substitutions

    def build(self, work: Path) -> BuildOutput:
        build = environment.set_up(self.job, self.toolchain, work)
        with report.step("compile", status=Progress(build.shims)):
            wheel = pep517.build_wheel(build.backend, work / "raw")
        return build.output(wheel, self.builder)


def plan(job: Job) -> NativeBuild:
    return NativeBuild(job, environment.choose_toolchain(job))
