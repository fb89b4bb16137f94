"""Edit a wheel's METADATA, WHEEL and RECORD files."""

import base64
import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from torchkiln.errors import Failed
from torchkiln.model.cell import Cell
from torchkiln.model.requirements import is_torch
from torchkiln.model.versions import newest_patch, numbers
from torchkiln.store import atomic, hashing


class Headers:
    """Edits a file of headers. Every line that is not set stays as it was."""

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


def label(metadata: Headers, version: str, cell: Cell, *, pin_torch: bool = True) -> None:
    """Set the full version, pin torch whatever the project said, and admit only Pythons that torch has."""
    metadata.set("Version", [version])
    others = [line for line in metadata.all("Requires-Dist") if not _is_on_torch(line)]
    metadata.set("Requires-Dist", [f"torch{cell.label.specifier}" if pin_torch else "torch", *others])
    metadata.set("Requires-Python", [_requires_python(",".join(metadata.all("Requires-Python")), cell)])


def write_record(listing: Path, names: Iterable[str]) -> None:
    """Write pip's list of the installed files, which `pip uninstall` and importlib.metadata read."""
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for name in names:
        path = listing.parent.parent / name
        # A script's first line changes on install, so it has no lasting hash.
        if path == listing or name.startswith("../"):
            rows.writerow([name, "", ""])
        else:
            digest = base64.urlsafe_b64encode(bytes.fromhex(hashing.file_sha256(path))).rstrip(b"=")
            rows.writerow([name, f"sha256={digest.decode()}", path.stat().st_size])
    atomic.write(listing, text.getvalue())


def _requires_python(declared: str, cell: Cell) -> str:
    try:
        admitted = SpecifierSet(declared)
    except InvalidSpecifier as error:
        raise Failed(f"the project's Requires-Python, {declared!r}, is malformed", "patch it") from error
    minors = [numbers(python)[1] for python in (*cell.torch.pythons, cell.python)]
    if newest_patch(cell.python) not in admitted and f"3.{minors[-1]}.0" not in admitted:
        raise Failed(
            f"the project requires Python {declared}, not {cell.python}", "use a Python that it admits"
        )
    # A later torch brings later Pythons.
    limit = "" if cell.stable_abi else f",<3.{max(minors) + 1}"
    return str(admitted & SpecifierSet(f">=3.{min(minors)}{limit}"))


def _is_on_torch(line: str) -> bool:
    try:
        return is_torch(Requirement(line))
    except InvalidRequirement as error:
        raise Failed(f"the project's requirement {line!r} is malformed", "patch it") from error


def _is(field: str, name: str) -> bool:
    return field.partition(":")[0].lower() == name.lower()
