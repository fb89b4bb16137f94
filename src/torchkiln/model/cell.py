"""What is built, and the label that says so."""

import re
from dataclasses import dataclass

from torchkiln.variants import table

PLATFORM = "linux-64"


@dataclass(frozen=True)
class Label:
    """A variant and a torch release (`X.Y`)."""

    variant: str
    torch: str

    @property
    def local(self) -> str:
        """The wheel's local version. The dots make torch2.10 sort after torch2.9."""
        return f"{self.variant}.torch{self.torch}"

    @classmethod
    def parse(cls, text: str) -> "Label | None":
        """Read a local version or a conda build string of ours."""
        match = re.fullmatch(r"(cpu|cu\d{2,3})[._]torch(\d+\.\d+)(?:_.*)?", text)
        return cls(match[1], match[2]) if match else None


@dataclass(frozen=True)
class Cell:
    """One recipe for one torch (`X.Y.Z`), variant, Python (`3.N`), platform and format.

    A wheel that needs no Python ABI has one cell, whose `python` is the one that builds and tests it.
    """

    recipe: str
    torch: str
    variant: str
    python: str
    platform: str = PLATFORM
    format: str = "wheel"

    @property
    def id(self) -> str:
        return f"{self.recipe}-torch{self.torch}-{self.variant}-py{self.python}-{self.platform}-{self.format}"

    @property
    def label(self) -> Label:
        return Label(self.variant, table.release_of(self.torch))

    @property
    def upstream(self) -> table.TorchBuild:
        return table.require(self.torch, self.variant, self.format)

    @property
    def cuda(self) -> table.Cuda | None:
        return table.cuda(self.variant)

    def conda_build_string(self, number: int) -> str:
        return f"{self.variant}_torch{self.label.torch}_py{self.python.replace('.', '')}_{number}"
