"""What the speed gate leaves behind. A stored format: a field that is added later needs a default."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class CaseSpeed:
    name: str
    median: float  # seconds
    ratio: float  # to the best median of this case on the same device, or to the baseline's


@dataclass(frozen=True)
class SpeedResult:
    """One artifact's verdict on one device, bound to the bytes that were timed."""

    SCHEMA: ClassVar[int] = 1

    artifact: str  # the file's name
    sha256: str
    device: str  # such as "NVIDIA H200" or "cpu"
    passed: bool
    cases: tuple[CaseSpeed, ...] = ()
    detail: str = ""  # why it failed
    time: str = ""  # UTC, ISO 8601
