"""The frozen values that stages hand to each other, and their JSON."""

from torchkiln.model.cell import PLATFORM, Cell, Label
from torchkiln.model.codec import from_json, read_json, to_json
from torchkiln.model.records import LEVELS, BuildRecord, Finding, Substitution, TestResult

__all__ = [
    "LEVELS",
    "PLATFORM",
    "BuildRecord",
    "Cell",
    "Finding",
    "Label",
    "Substitution",
    "TestResult",
    "from_json",
    "read_json",
    "to_json",
]
