"""What became of one cell."""

from dataclasses import dataclass, field

from torchkiln import report
from torchkiln.builders.job import Compile, Job, PlannedBuild
from torchkiln.errors import KilnError
from torchkiln.model.artifact import Artifact
from torchkiln.model.cell import Cell
from torchkiln.model.records import Finding


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    findings: tuple[Finding, ...]  # warnings, and waived errors
    compiles: tuple[Compile, ...]
    device_code: str  # such as "sm_80, compute_80"
    notes: tuple[str, ...]  # for this machine's user, and not for the record


@dataclass
class CellResult:
    job: Job
    planned: PlannedBuild | None = None
    built: Built | None = None
    artifact: Artifact | None = None
    error: KilnError | None = None
    is_new: bool = False  # the output tree lacked these bytes
    compiles: tuple[Compile, ...] = ()  # of a part, which leaves nothing else
    served_by: Cell | None = None  # the cell whose wheel serves this one too
    needs: tuple[Artifact, ...] = ()  # what it requires at run time, directly or not, and was built here
    seconds: float = 0.0
    timings: list[report.StepTime] = field(default_factory=list)
