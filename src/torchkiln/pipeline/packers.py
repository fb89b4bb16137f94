"""The one table of packers: each turns a repaired tree into the finished file of its format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln.builders.job import Job, Raw
from torchkiln.model import BuildRecord
from torchkiln.stamp import wheel


@dataclass(frozen=True)
class Packed:
    path: Path
    repodata: dict[str, Any] | None = None


def _pack_wheel(job: Job, raw: Raw, tree: Path, record: BuildRecord, folder: Path) -> Packed:
    recipe = job.recipe
    return Packed(
        wheel.pack(
            tree, raw.path, record, folder, index_url=recipe.index_url, python_abi=recipe.build.python_abi
        )
    )


PACKERS: dict[str, Callable[[Job, Raw, Path, BuildRecord, Path], Packed]] = {"wheel": _pack_wheel}
