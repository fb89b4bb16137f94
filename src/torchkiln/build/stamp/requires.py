"""Add to what an unpacked wheel or conda package requires."""

import json
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln.build.stamp import metadata
from torchkiln.errors import Failed
from torchkiln.model import requirements
from torchkiln.packages import contents
from torchkiln.store import atomic


def declared(tree: Path) -> list[str]:
    return [line for file in _metadata_files(tree) for line in _read(file).all("Requires-Dist")]


def add(tree: Path, lines: Sequence[str], conda_specs: Sequence[str]) -> None:
    """Add requirements. `conda_specs` are the same ones as conda spells them."""
    for file in _metadata_files(tree):
        headers = _read(file)
        kept = [line for line in headers.all("Requires-Dist") if line not in lines]
        headers.set("Requires-Dist", [*kept, *lines])
        atomic.write(file, str(headers))
    if not any(tree.glob("*.dist-info")):
        index = json.loads((tree / "info/index.json").read_bytes())
        atomic.write_json(
            tree / "info/index.json", index | {"depends": sorted({*index["depends"], *conda_specs})}
        )


def _metadata_files(tree: Path) -> list[Path]:
    return [*tree.glob("*.dist-info/METADATA"), *tree.glob("lib/*/site-packages/*.dist-info/METADATA")]


def _read(file: Path) -> metadata.Headers:
    return metadata.Headers(file.read_text(encoding="utf-8"))


def pin_numpy(tree: Path) -> list[str]:
    """Keep code that was compiled for NumPy 1 from NumPy 2. Return what was done, for the record."""
    if not any(getattr(file, "numpy_1_use", None) for file in contents.read(tree).files):
        return []
    for wanted in map(requirements.parse, declared(tree)):
        _refuse_conflict(wanted)
    add(tree, ["numpy<2"], ["numpy <2"])
    return ["it was compiled for NumPy 1, so it requires numpy<2"]


def _refuse_conflict(wanted: Requirement) -> None:
    is_numpy = canonicalize_name(wanted.name) == "numpy" and not wanted.marker
    floors = (one.version for one in wanted.specifier if one.operator[0] in "=>~")
    if is_numpy and any(not floor.startswith(("0", "1")) for floor in floors):
        raise Failed(
            f"the project requires {wanted}, but was compiled for NumPy 1",
            'make "numpy>=2" a build requirement; torch can use NumPy 2 from release 2.3 on',
        )
