"""Edit a wheel's METADATA and WHEEL files. Every other line stays as it was."""

import re
from collections.abc import Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln.errors import Failed
from torchkiln.model import Cell
from torchkiln.variants import table


class Headers:
    def __init__(self, text: str) -> None:
        head, _, self._body = text.replace("\r\n", "\n").partition("\n\n")
        self._fields = re.split(r"\n(?![ \t])", head.strip("\n"))

    def all(self, name: str) -> list[str]:
        return [field.partition(":")[2].strip() for field in self._fields if _is(field, name)]

    def set(self, name: str, values: Sequence[str]) -> None:
        place = next((n for n, field in enumerate(self._fields) if _is(field, name)), len(self._fields))
        self._fields = [field for field in self._fields if not _is(field, name)]
        self._fields[place:place] = [f"{name}: {value}" for value in values]

    def __str__(self) -> str:
        return "\n".join(self._fields) + "\n\n" + self._body


def label(metadata: Headers, version: str, cell: Cell) -> None:
    """Set the full version, pin torch whatever the project said, and admit only Pythons that torch has."""
    metadata.set("Version", [version])
    others = [line for line in metadata.all("Requires-Dist") if not _is_on_torch(line)]
    metadata.set("Requires-Dist", [f"torch=={cell.label.torch}.*", *others])
    metadata.set("Requires-Python", [_requires_python(",".join(metadata.all("Requires-Python")), cell)])


def _requires_python(declared: str, cell: Cell) -> str:
    try:
        admitted = SpecifierSet(declared)
    except InvalidSpecifier as error:
        raise Failed(f"the project's Requires-Python, {declared!r}, is malformed", "patch it") from error
    first, last = cell.upstream.pythons[0], cell.upstream.pythons[-1]
    if f"{cell.python}.99" not in admitted and f"{cell.python}.0" not in admitted:
        raise Failed(
            f"the project requires Python {declared}, not {cell.python}", "choose another with --python"
        )
    return str(admitted & SpecifierSet(f">={first},<3.{table.numbers(last)[1] + 1}"))


def _is_on_torch(line: str) -> bool:
    try:
        return canonicalize_name(Requirement(line).name) == "torch"
    except InvalidRequirement as error:
        raise Failed(f"the project's requirement {line!r} is malformed", "patch it") from error


def _is(field: str, name: str) -> bool:
    return field.partition(":")[0].lower() == name.lower()
