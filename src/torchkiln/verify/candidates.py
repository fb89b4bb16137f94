"""An artifact with its recipe and cell, and what its own bytes say about testing it."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from functools import cached_property
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln.binary import contents, package
from torchkiln.errors import BadInput
from torchkiln.model import Cell
from torchkiln.recipes.schema import Recipe
from torchkiln.store import hashing
from torchkiln.variants import table

_INSTALLED_UNDER = re.compile(r"[^/]+\.data/(?:purelib|platlib)/|(?:lib/python[^/]+/)?site-packages/")
_MODULE = re.compile(r"((?:\w+/)*?\w+)(?:/__init__\.py|\.py|\.(?:cpython-[\w-]+|abi3)\.so)")
_TRITON = re.compile(rb"^\s*(?:import|from) triton\b", re.MULTILINE)
# Packages ship these by accident, and they import what only a developer has.
_NOT_THE_PRODUCT = ("benchmark", "benchmarks", "docs", "example", "examples", "setup", "test", "tests")


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    cell: Cell
    file: Path

    @cached_property
    def metadata(self) -> package.Metadata:
        return package.read_metadata(self.file)

    @cached_property
    def sha256(self) -> str:
        return hashing.file_sha256(self.file)

    def imports(self) -> list[str]:
        return list(self.recipe.test.imports) or top_level_modules(self.metadata.members, self.cell.format)

    @cached_property
    def _cuda_files(self) -> tuple[contents.File, ...]:
        return contents.read(self.file).files if self.cell.cuda else ()

    def device_code(self) -> list[str]:
        return sorted({code.arch for file in self._cuda_files for code in file.kernels})

    def links(self, library: str) -> bool:
        return any(file.elf and library in file.elf.needed for file in self._cuda_files)

    def pythons(self) -> list[str]:
        """Those that pip would install it for."""
        allowed = SpecifierSet(
            BytesHeaderParser().parsebytes(self.metadata.core_metadata)["Requires-Python"] or ""
        )
        return [python for python in tagged_pythons(self.file.name, self.cell) if f"{python}.99" in allowed]

    def requirements(self) -> list[Requirement]:
        """A wheel's Requires-Dist under the cell's Python, without extras."""
        place = {
            "python_version": self.cell.python,
            "python_full_version": f"{self.cell.python}.99",
            "extra": "",
        }
        try:
            listed = [Requirement(line) for line in self.metadata.requires if self.cell.format == "wheel"]
        except InvalidRequirement as error:
            raise BadInput(f"{self.file.name} has a broken Requires-Dist: {error}", "correct it") from error
        return [wanted for wanted in listed if not wanted.marker or wanted.marker.evaluate(place)]

    def other_requirements(self) -> list[str]:
        return [str(wanted) for wanted in self.requirements() if not is_torch(wanted)]

    def imports_triton(self) -> bool:
        """torch brings triton, so a wheel may use it without saying so."""
        with zipfile.ZipFile(self.file) as wheel:
            modules = (wheel.read(name) for name in wheel.namelist() if name.endswith(".py"))
            return any(_TRITON.search(module) for module in modules)


def is_torch(requirement: Requirement) -> bool:
    return canonicalize_name(requirement.name) == "torch"


def tagged_pythons(wheel: str, cell: Cell) -> list[str]:
    """The Pythons of the cell's torch that a wheel's name admits."""
    interpreters, abi, _ = wheel.split("-")[-3:]
    minors = [int(minor) for minor in re.findall(r"cp3(\d+)", interpreters)]
    return [
        python
        for python in cell.upstream.pythons
        if not minors
        or table.numbers(python)[1] in minors
        or (abi == "abi3" and table.numbers(python)[1] > min(minors))
    ]


def top_level_modules(members: Sequence[str], format: str) -> list[str]:
    """The outermost packages and modules; under a namespace package, those inside it."""
    found = set()
    for member in members:
        prefix = _INSTALLED_UNDER.match(member)
        module = _MODULE.fullmatch(member[prefix.end() if prefix else 0 :])
        if module and (prefix or format == "wheel"):
            found.add(tuple(module[1].split("/")))
    outermost = sorted(
        parts
        for parts in found
        if not any(parts[:length] in found for length in range(1, len(parts)))
        and all(part.isidentifier() and not part.startswith("__") for part in parts)
    )
    # Loose scripts in a folder without __init__.py are data, unless the artifact has nothing else.
    product = [parts for parts in outermost if parts[0] not in _NOT_THE_PRODUCT] or outermost
    return [".".join(parts) for parts in [parts for parts in product if len(parts) == 1] or product]
