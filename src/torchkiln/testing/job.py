"""An artifact with the recipe and the cell to test it under, and what its own bytes say about that."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from torchkiln import formats
from torchkiln.archives import reader
from torchkiln.errors import BadInput, Failed
from torchkiln.model.artifact import Artifact, version_order
from torchkiln.model.cell import Cell
from torchkiln.model.requirements import applies, is_torch, name_of
from torchkiln.packages import contents
from torchkiln.packages.metadata import read_metadata
from torchkiln.recipes import load
from torchkiln.recipes.schema import Recipe, Tests

_MODULE = re.compile(r"((?:\w+/)*?\w+)(?:/__init__\.py|\.py|\.(?:cpython-[\w-]+|abi3)\.so)")
LOAD_MODULES = Path(__file__).with_name("runner") / "load_modules.py"
_TRITON = re.compile(rb"^\s*(?:import|from) triton\b", re.MULTILINE)
# Packages ship these by accident, and they import what only a developer has.
_NOT_THE_PRODUCT = ("benchmark", "benchmarks", "docs", "example", "examples", "setup", "test", "tests")


@dataclass(frozen=True)
class TestJob:
    __test__ = False

    artifact: Artifact
    recipe: Recipe
    cell: Cell
    beside: tuple[Artifact, ...] = field(default=(), compare=False)  # builds that may meet its requirements

    @property
    def file(self) -> Path:
        assert self.artifact.local_file
        return self.artifact.local_file

    @property
    def pip_installs(self) -> bool:
        return formats.of(self.artifact.format).PIP_INSTALLS

    @property
    def needs_import(self) -> bool:
        """Whether it has yet to pass the level `import`, or has a failure there."""
        failed = (one for one in self.artifact.tests if one.outcome == "failed" and one.level == "import")
        return not self.artifact.has_own_import or any(one in self.artifact.standing for one in failed)

    @property
    def pythons(self) -> list[str]:
        admitted = formats.of(self.artifact.format).pythons(self.artifact) or (self.cell.python,)
        if self.artifact.stable_abi:
            return list(admitted)
        return [python for python in self.cell.torch.pythons if python in (*admitted, self.cell.python)]

    @cached_property
    def modules(self) -> list[str]:
        site_paths = map(formats.of(self.artifact.format).site_path, read_metadata(self.file).members)
        return top_level_modules(filter(None, site_paths))

    @cached_property
    def _cuda_files(self) -> tuple[contents.File, ...]:
        return contents.read(self.file).files if self.cell.cuda else ()

    def device_code(self) -> list[str]:
        return sorted({code.arch for file in self._cuda_files for code in file.kernels})

    def links(self, library: str) -> bool:
        return any(file.elf and library in file.elf.needed for file in self._cuda_files)

    def requirements(self) -> list[Requirement]:
        """A wheel's Requires-Dist under the cell's Python, without extras."""
        try:
            listed = [Requirement(line) for line in self.artifact.requires if self.pip_installs]
        except InvalidRequirement as error:
            raise BadInput(f"{self.file.name} has a broken Requires-Dist: {error}", "correct it") from error
        return [wanted for wanted in listed if applies(wanted, self.cell.python, self.cell.platform)]

    def other_requirements(self) -> list[str]:
        """What it and its `needs` take from an index."""
        of_needs = (Requirement(line) for one in self.needs for line in one.requires)
        listed = [
            *self.requirements(),
            *(one for one in of_needs if applies(one, self.cell.python, self.cell.platform)),
        ]
        return self.without_needs(str(wanted) for wanted in listed if not is_torch(wanted))

    def without_needs(self, lines: Iterable[str]) -> list[str]:
        built = {canonicalize_name(one.name) for one in self.needs}
        return [line for line in lines if name_of(line) not in built]

    @cached_property
    def needs(self) -> list[Artifact]:
        """The wheels for this cell of the extensions that it or its tests require."""
        lines = [*map(str, self.requirements()), *self.recipe.test.requires] if self.pip_installs else []
        return _needed_wheels(lines, self.recipe, self.cell, self.beside)

    def only_loading(self) -> "TestJob":
        """Return the job whose whole test is that the compiled files load."""
        command = ("python", str(LOAD_MODULES), *libraries_to_load(contents.read(self.file)))
        return replace(self, recipe=replace(self.recipe, test=Tests(("torch",), smoke_command=command)))

    def imports_triton(self) -> bool:
        """torch brings triton, so a wheel may use it without saying so."""
        with reader.opened(self.file, lambda name: name.endswith(".py")) as modules:
            return any(_TRITON.search(module.open().read()) for module in modules)


def libraries_to_load(packed: contents.Contents) -> list[str]:
    """Return a package's libraries that no other one of them loads, as they lie below site-packages."""
    assert packed.metadata
    files = [file for file in packed.files if file.elf and file.name.endswith(".so")]
    needed = {name for file in files if file.elf for name in file.elf.needed}
    site_path = formats.of(packed.metadata.format).site_path
    return list(filter(None, (site_path(file.path) for file in files if file.name not in needed)))


def top_level_modules(site_paths: Iterable[str]) -> list[str]:
    """The outermost packages and modules; under a namespace package, those inside it."""
    found = {tuple(module[1].split("/")) for module in map(_MODULE.fullmatch, site_paths) if module}
    outermost = sorted(
        parts
        for parts in found
        if not any(parts[:length] in found for length in range(1, len(parts)))
        and all(part.isidentifier() and not part.startswith("__") for part in parts)
    )
    # Loose scripts in a folder without __init__.py are data, unless the artifact has nothing else.
    product = [parts for parts in outermost if parts[0] not in _NOT_THE_PRODUCT] or outermost
    return [".".join(parts) for parts in [parts for parts in product if len(parts) == 1] or product]


def _needed_wheels(
    lines: Sequence[str], recipe: Recipe, cell: Cell, built: Sequence[Artifact]
) -> list[Artifact]:
    """For these requirements and for theirs. Any that has neither a wheel here nor a recipe is an index's."""
    found: dict[str, Artifact] = {}
    waiting = list(load.requirements_by_name(lines, cell.python).items())
    for name, wanted in waiting:
        if name in found or name == canonicalize_name(recipe.name):
            continue
        fitting = [
            one
            for one in built
            if canonicalize_name(one.name) == name
            and not one.yanked
            and formats.runs_in(one, cell)
            and wanted.specifier.contains(one.version, prereleases=True)
        ]
        if fitting:
            found[name] = max(fitting, key=lambda one: (version_order(one.version), one.build_number))
            waiting += load.requirements_by_name(found[name].requires, cell.python).items()
        elif load.recipe_for_requirement(name, recipe):
            raise Failed(
                f"{recipe.name} requires {wanted}, and there is no build of that for {cell.label.local} "
                f"and Python {cell.python} beside it",
                f"run `torchkiln build {name}` with the same selectors and --dist",
            )
    return list(found.values())
