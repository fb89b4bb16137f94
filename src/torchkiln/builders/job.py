"""What a builder is given, and what it gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from torchkiln.model.artifact import Artifact
from torchkiln.model.cell import Cell
from torchkiln.model.records import Finding, Substitution
from torchkiln.recipes.schema import Recipe, StagedSource
from torchkiln.toolchain.conda_requires import CondaRequirements


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    cell: Cell
    source: StagedSource
    archs: tuple[str, ...]  # empty for a cpu cell
    keep_archs: bool  # the project's own arch flags stand, and `archs` is only its default
    env: dict[str, str]  # the recipe's variables, then the command line's
    log: Path
    cuda_home: Path | None = None
    weigh_headers: bool = False
    gpu: str = ""  # the arch that a build script is told of, if it asks
    expected: frozenset[str] | None = None  # the signatures of another build, to which this one must keep
    fast_compile: bool = True
    recompile: bool = False  # take nothing from the compiler cache
    shell: dict[str, str] = field(default_factory=dict)  # the user's variables, where they are passed on
    part: tuple[int, int] | None = None  # compile only share I of N, counted from 1
    needs: tuple[Artifact, ...] = ()  # the cell's wheels of those build requirements that have a recipe

    @property
    def cpu_baseline(self) -> str:
        return self.recipe.build.baseline_for(self.cell.platform)

    @property
    def flags(self) -> dict[str, str]:
        """The variables and the back end's settings, whose values may be private."""
        settings = self.recipe.build.config_settings
        return self.env | {f"config-settings.{key}": " ".join(values) for key, values in settings.items()}


@dataclass(frozen=True)
class Compile:
    """One run of a compiler."""

    source: str
    seconds: float
    cached: bool
    header: str | None = None  # the included header that brings in the most code
    header_share: float = 0.0
    pruned: bool = False  # compiled without the declarations that it does not use
    why_plain: str = ""  # where a fast compile was tried, and given up


@dataclass(frozen=True)
class Observed:
    """What the project's build asked for and read."""

    adjustments: tuple[str, ...]  # where it got something other than it asked for, or than this host has
    cpu_features: tuple[str, ...]  # that its host code needs
    asked_gpu: bool
    ran_nvcc: bool
    signatures: frozenset[str]  # of each compile's source, macros and headers
    hard_coded_archs: frozenset[tuple[str, ...]]
    compiled: frozenset[str]  # hashes of the files that the compilers read, apart from the toolchain's
    compiled_outside: frozenset[str]  # those of them that are not in the source
    swallowed: tuple[Finding, ...]  # compiles and links that failed, while the build went on


@dataclass(frozen=True)
class BuildOutput:
    """An artifact as the project's own build left it, and what went into it."""

    path: Path
    builder: str
    torch: str
    compilers: dict[str, str]
    requires: dict[str, str]
    substitutions: tuple[Substitution, ...]
    site_packages: tuple[Path, ...]  # where the torch that it was built against lies
    strip: Path
    linked: Path  # a folder with a copy of everything that the cell's linker made
    compiles: tuple[Compile, ...]
    observed: Observed
    from_conda: CondaRequirements | None = None  # what a wheel may have to bundle


class PlannedBuild(Protocol):
    """A build whose toolchain is chosen, but not yet fetched."""

    @property
    def builder(self) -> str: ...

    @property
    def substitutions(self) -> tuple[Substitution, ...]: ...

    def build(self, work: Path) -> BuildOutput:
        """`work` is an empty folder inside the cache."""


class Builder(Protocol):
    def __call__(self, job: Job) -> PlannedBuild:
        """Raise here whatever can be known before a large download."""
