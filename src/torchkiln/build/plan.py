"""The cells of a run and what each needs, as a graph. Only one thread changes it, and none runs meanwhile.

A wheel's requirement that has a recipe is built for the same cell. conda's solver finds its own.
"""

import graphlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln import formats, report
from torchkiln.build.backends import cibuildwheel, conda_build, native, pep517
from torchkiln.build.job import Builder, Job, Options, job_for
from torchkiln.errors import BadInput, Failed, KilnError, Unavailable
from torchkiln.inject.reports import Compile
from torchkiln.model.artifact import Artifact
from torchkiln.model.cell import Cell
from torchkiln.model.records import Finding, Substitution
from torchkiln.model.torch import FormatName, TorchBuild
from torchkiln.model.versions import python_order
from torchkiln.recipes import load
from torchkiln.recipes.cells import with_abi
from torchkiln.recipes.schema import Recipe, SourceOf
from torchkiln.toolchain import torch

BUILDERS = ("auto", "native", "cibuildwheel")


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    findings: tuple[Finding, ...]  # warnings, and waived errors
    device_code: str  # such as "sm_80, compute_80"
    notes: tuple[str, ...]  # for this machine's user, and not for the record


@dataclass(frozen=True)
class Need:
    wanted: Requirement
    by: "PlannedCell"


@dataclass(eq=False)
class PlannedCell:
    """One cell, the cells that come before it, and what has become of it."""

    job: Job
    builder: Builder | None = None
    leader: "PlannedCell | None" = None  # of another Python, whose wheel may serve this one too
    to_build: list[Need] = field(default_factory=list)
    to_run: list[Need] = field(default_factory=list)
    to_test: list[Need] = field(default_factory=list)
    built: Built | None = None
    artifact: Artifact | None = None  # once it is in the output tree
    error: KilnError | None = None
    is_finished: bool = False
    is_new: bool = False  # the output tree lacked these bytes
    is_served: bool = False  # by its leader's wheel
    compiles: tuple[Compile, ...] = ()
    seconds: float = 0.0
    timings: list[report.StepTime] = field(default_factory=list)

    @property
    def earlier(self) -> list["PlannedCell"]:
        needed = [need.by for need in (*self.to_build, *self.to_run, *self.to_test)]
        return [*needed, self.leader] if self.leader else needed

    def wheels(self, needs: Sequence[Need]) -> tuple[Artifact, ...]:
        """Return the wheels that meet these needs, and those that they require in turn."""
        found: dict[str, Artifact] = {}
        for need in needs:
            made, name = need.by.leader if need.by.is_served else need.by, need.by.job.recipe.name
            if not made or not made.artifact:
                if error := need.by.error:
                    raise type(error)(f"it requires {name}, which failed")
                raise BadInput(f"it needs all of {name}, and --part builds a share", "build that first")
            _check_version(self.job, need.wanted, made.artifact.version)
            found |= {one.name: one for one in (made.artifact, *made.wheels(made.to_run))}
        return tuple(found.values())

    def fail(self, error: KilnError) -> None:
        self.error, self.is_finished = error, True


class Plan:
    def __init__(
        self,
        asked: Sequence[tuple[Recipe, Cell]],
        options: Options,
        known: Sequence[Artifact],
        source_of: SourceOf,
    ) -> None:
        """`known` are the artifacts of the output tree."""
        self.cells: dict[Cell, PlannedCell] = {}  # those that were asked for come first
        self._given = {str(canonicalize_name(recipe.name)): recipe for recipe, _ in asked}
        self._options, self._source_of = options, source_of
        self._leaders: dict[tuple[str, TorchBuild], Cell] = {}
        for recipe, cell in sorted(asked, key=lambda pair: python_order(pair[1].python)):
            if _may_share_a_wheel(recipe, cell):
                self._leaders.setdefault((cell.recipe, cell.torch), _served_before(cell, known) or cell)
        for recipe, cell in asked:
            self._add(recipe, cell, options)
        self._add_stated_needs(0)

    def ready(self) -> list[PlannedCell]:
        """Return the unfinished cells that wait for no other."""
        waiting = (one for one in self.cells.values() if not one.is_finished)
        return [one for one in waiting if all(other.is_finished for other in one.earlier)]

    def requirements(
        self, job: Job, lines: Sequence[str], under: Cell
    ) -> Iterator[tuple[Requirement, Recipe]]:
        """Yield those of a job's requirements that have a recipe."""
        named = (
            load.requirements_by_name(lines, under.python) if formats.of(under.format).PIP_INSTALLS else {}
        )
        for name, wanted in named.items():
            if recipe := load.recipe_for_requirement(name, job.recipe, self._given):
                yield wanted, recipe

    def add_needs_of_wheel(self, planned: PlannedCell, test_cells: Sequence[Cell]) -> None:
        """Add what a built wheel turns out to require, since a setup.py tells that only by running."""
        assert planned.built
        start, requires = len(self.cells), planned.built.artifact.requires
        try:
            planned.to_run += self._needs(planned.job, requires, planned.job.cell)
            for cell in test_cells:
                planned.to_test += self._needs(
                    planned.job, [*requires, *planned.job.recipe.test.requires], cell
                )
        except KilnError as error:
            planned.fail(error)
        self._add_stated_needs(start)

    def _add(self, recipe: Recipe, cell: Cell, options: Options) -> PlannedCell:
        if cell not in self.cells:
            first = self._leaders.setdefault((cell.recipe, cell.torch), cell)
            leader = (
                self._add(recipe, first, options)
                if first != cell and _may_share_a_wheel(recipe, cell)
                else None
            )
            planned = PlannedCell(job_for(recipe, cell, self._source_of(recipe), options), leader=leader)
            try:
                planned.builder = _choose_builder(planned.job)
                allow(planned.builder.toolchain.substitutions, options)
            except Unavailable as error:
                planned.error = error  # it is not finished, since its leader's wheel may yet serve it
            self.cells[cell] = planned
        return self.cells[cell]

    def _add_stated_needs(self, start: int) -> None:
        """Add what the recipes and projects of the cells from `start` on say that they require."""
        while start < len(self.cells):
            planned, start = list(self.cells.values())[start], start + 1
            job = planned.job
            try:
                if not planned.error:
                    planned.to_build = self._needs(
                        job, pep517.stated_requirements(job), torch.scripts_cell(job.cell)
                    )
                if not planned.error and not job.options.part:
                    stated = job.recipe.build.install_requires if job.options.dependencies else ()
                    planned.to_run = self._needs(job, stated, job.cell)
                    planned.to_test = self._needs(job, job.recipe.test.requires, job.cell)
            except KilnError as error:
                planned.fail(error)
        self._refuse_circles()

    def _needs(self, job: Job, lines: Sequence[str], under: Cell) -> list[Need]:
        found = []
        for wanted, recipe in self.requirements(job, lines, under):
            if recipe.source.version:
                _check_version(job, wanted, recipe.source.version)
            cell = with_abi(recipe, replace(under, recipe=recipe.name))
            if cell not in self.cells:
                report.info(f"{job.recipe.name} requires {recipe.name}, which is built for the same cell")
            found.append(Need(wanted, self._add(recipe, cell, replace(self._options, part=None))))
        return found

    def _refuse_circles(self) -> None:
        while True:
            graph = {one: one.earlier for one in self.cells.values() if not one.is_finished}
            try:
                return graphlib.TopologicalSorter(graph).prepare()
            except graphlib.CycleError as error:
                names = " -> ".join(one.job.recipe.name for one in reversed(error.args[1]))
                for one in error.args[1]:
                    one.fail(
                        BadInput(f"these recipes need each other: {names}", "remove one of the requirements")
                    )


def allow(substitutions: Sequence[Substitution], options: Options) -> None:
    if substitutions and not options.substitutions:
        first = substitutions[0]
        raise Unavailable(
            f"this cell needs a substitution ({first.component}: {first.used} for {first.wanted})",
            "drop --no-substitutions, or supply the exact one (TORCHKILN_TORCH_INDEX, --cuda-home)",
        )


def _choose_builder(job: Job) -> Builder:
    """Raise here whatever can be known before a large download."""
    cell, name = job.cell, job.options.builder
    pep517.declared_requirements(job.source.project)
    if cell.format is FormatName.CONDA:
        return conda_build.CondaBuilder(job.toolchain())
    if name == "cibuildwheel" and cell.torch.environment:
        raise BadInput("a container cannot use the torch of --interpreter", "leave --builder out")
    if name == "cibuildwheel" and cell.platform.is_foreign:
        raise BadInput(f"only the native builder cross-compiles for {cell.platform}", "leave --builder out")
    if name != "cibuildwheel" and job.source.configures_cibuildwheel:
        report.info_once(
            f"{job.recipe.name}'s [tool.cibuildwheel] is ignored; --builder cibuildwheel applies it"
        )
    if name == "native" or cell.torch.environment or cell.platform.is_foreign:
        return native.NativeBuilder(job.toolchain())
    return cibuildwheel.choose(job, insist=name == "cibuildwheel")


def _may_share_a_wheel(recipe: Recipe, cell: Cell) -> bool:
    """An abi3 wheel serves several Pythons, and only its build shows that. So one Python goes first."""
    return formats.of(cell.format).PIP_INSTALLS and recipe.build.python_abi and not cell.torch.environment


def _served_before(cell: Cell, known: Sequence[Artifact]) -> Cell | None:
    """Return the cell of another Python whose wheel in the output tree serves this one."""
    for wheel in known:
        built = wheel.record.cell if wheel.record and not wheel.yanked else None
        if built and replace(built, python=cell.python) == cell.spec and formats.serves(wheel, cell):
            return replace(cell, python=built.python)
    return None


def _check_version(job: Job, wanted: Requirement, version: str) -> None:
    if not wanted.specifier.contains(version, prereleases=True):
        raise Failed(
            f"{job.recipe.name} requires {wanted}, and the recipe for that builds {version}",
            f"write recipes/{canonicalize_name(wanted.name)}/recipe.toml for a version that fits",
        )
