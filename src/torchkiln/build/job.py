"""What a back end is given, and what it gives back."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from torchkiln import settings
from torchkiln.inject.reports import Compile
from torchkiln.model import archs
from torchkiln.model.artifact import Artifact
from torchkiln.model.cell import Cell
from torchkiln.model.records import Finding, Substitution
from torchkiln.recipes.schema import UPSTREAM_ARCHS, Recipe, StagedSource, Tests
from torchkiln.store import cache
from torchkiln.toolchain import selection
from torchkiln.toolchain.conda_requires import CondaRequirements

GPU_DEPENDENT, NO_DEVICE_CODE = "gpu-dependent-build", "no-device-code"


@dataclass(frozen=True)
class Options(selection.ToolchainOptions):
    dist: Path = Path()
    builder: str = "auto"
    substitutions: bool = True
    test: bool = True
    timings: bool = False
    rebuild: bool = False  # take nothing from the compiler cache
    part: tuple[int, int] | None = None  # compile only share I of N, counted from 1
    debug: bool = False
    dependencies: bool = True  # else what the package requires at run time is neither built nor fetched
    provided: frozenset[str] = frozenset()  # build requirements that the user's environment has, built for it
    as_is: bool = False  # as pip would: with the shell's variables, ignored files, and no long tests


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    cell: Cell
    source: StagedSource
    options: Options
    log: Path
    archs: tuple[str, ...] = ()  # empty for a cpu cell
    gpu: str = ""  # the arch that a build script is told of, if it asks
    expected: frozenset[str] | None = None  # the signatures of another build, to which this one must keep
    needs: tuple[Artifact, ...] = ()  # the cell's wheels of those build requirements that have a recipe

    @property
    def env(self) -> dict[str, str]:
        """The recipe's variables, then the command line's. `archs` stands for their arch list."""
        return archs.without_list({**self.recipe.build.env_for(self.cell.variant), **self.options.env})

    @property
    def shell(self) -> dict[str, str]:
        """The user's variables, where they are passed on."""
        return settings.environment() if self.options.as_is else {}

    @property
    def keep_archs(self) -> bool:
        """Whether the project's own arch flags stand, so that `archs` is only its default."""
        return (self.options.cuda_archs or self.recipe.build.cuda_archs) == UPSTREAM_ARCHS

    @property
    def fast_compile(self) -> bool:
        return self.options.fast_compile and self.recipe.build.fast_compile

    @property
    def port(self) -> bool:
        return self.options.port and self.recipe.build.port

    @property
    def only_loads(self) -> bool:
        """Somebody else's package may have Python code that fails, and be of use all the same."""
        return self.options.as_is and self.recipe.test == Tests()

    @property
    def cpu_baseline(self) -> str:
        return self.recipe.build.baseline_for(self.cell.platform)

    @property
    def flags(self) -> dict[str, str]:
        """The variables and the back end's settings, whose values may be private."""
        given = self.recipe.build.config_settings
        return self.env | {f"config-settings.{key}": " ".join(values) for key, values in given.items()}

    def toolchain(self, cuda_home: Path | None = None) -> selection.Toolchain:
        return selection.choose(
            self.cell.torch,
            self.cell.python,
            self.archs,
            cuda_compilers=self.recipe.build.cuda_compilers,
            sibling_torch=self.recipe.build.sibling_torch,
            cuda_home=self.options.cuda_home or cuda_home,
            provider=self.options.provider,
        )


@dataclass(frozen=True)
class Observed:
    """What the project's build asked for and read."""

    compiles: tuple[Compile, ...]
    adjustments: tuple[str, ...]  # where it got something other than it asked for, or than this host has
    ports: dict[str, list[str]]  # the places that needed each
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
    observed: Observed
    from_conda: CondaRequirements | None = None  # what a wheel may have to bundle


class Builder(Protocol):
    """A way to build one cell. Its toolchain is chosen, but not yet fetched."""

    @property
    def name(self) -> str: ...

    @property
    def toolchain(self) -> selection.Toolchain: ...

    def build(self, job: Job, work: Path) -> BuildOutput:
        """Run the project's build. `work` is an empty folder inside the cache."""


def job_for(recipe: Recipe, cell: Cell, source: StagedSource, options: Options) -> Job:
    if options.as_is:
        quick = replace(recipe.test, command=(), gpu_command=(), kernels_command=())
        quick = quick if quick.smoke_command else Tests(imports=quick.imports)
        # The recipe's tests would need the requirements that --no-deps leaves out.
        recipe = replace(recipe, test=quick if options.dependencies else Tests())
        if not _has_kernels(source):
            recipe = replace(recipe, waivers={NO_DEVICE_CODE: "its source has no kernels"} | recipe.waivers)
        # Loading compiled files takes none of the packages that the Python code needs.
        options = replace(options, dependencies=options.dependencies and recipe.test != Tests())
    chosen = cell_archs(recipe, cell, options)
    gpus = selection.gpus_of(chosen) or [""]
    # A script that is told of the newest GPU compiles all its kernels. Under the waiver it is told of the
    # oldest, since code for that one may run on the others.
    gpu = gpus[0] if GPU_DEPENDENT in recipe.waivers else gpus[-1]
    return Job(recipe, cell, source, options, cache.new_log(cell.id), chosen, gpu)


def _has_kernels(source: StagedSource) -> bool:
    """Tell whether the source has CUDA files and a build script that speaks of CUDA.

    A repository may hold somebody else's CUDA files, which no script of its own compiles.
    """
    has_files = any(name.endswith((".cu", ".cu.in", ".ptx")) for name in source.files)
    return has_files and bool(
        re.search(r"CUDAExtension|\bCUDA\b|(?i:nvcc)|\.cu\b|\.ptx\b", source.script_text)
    )


def for_this_machine(recipe: Recipe, cell: Cell, options: Options) -> Options:
    """Return the options of `install` and `develop`, which build on this host as pip would."""
    chosen = selection.local_archs(cell.torch, options, recipe.build.cuda_archs)
    return replace(options, as_is=True, builder="native", cuda_archs=chosen)


def archs_from_environment(recipe: Recipe, options: Options) -> str | None:
    """Return the shell's `TORCH_CUDA_ARCH_LIST`, if it is what decides this recipe's archs."""
    return None if options.cuda_archs or recipe.build.cuda_archs else settings.get("TORCH_CUDA_ARCH_LIST")


def cell_archs(recipe: Recipe, cell: Cell, options: Options) -> tuple[str, ...]:
    if not (accelerator := selection.accelerator(cell.torch)):
        return ()
    chosen = options.cuda_archs or recipe.build.cuda_archs
    # The project sees the job's variables last, so a list given that way must be the one that is promised.
    if text := {**recipe.build.env_for(cell.variant), **options.env}.get("TORCH_CUDA_ARCH_LIST"):
        chosen = options.cuda_archs or archs.parse(text)
    elif text := archs_from_environment(recipe, options):
        chosen = archs.parse(text)
    return accelerator.archs(() if chosen == UPSTREAM_ARCHS else chosen)
