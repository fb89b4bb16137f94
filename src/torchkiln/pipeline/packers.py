"""The one table of packers: each turns a repaired tree into the finished file of its format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln.builders.job import Job, Raw
from torchkiln.model import BuildRecord
from torchkiln.stamp import conda, wheel
from torchkiln.toolchain import conda_tools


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


def _pack_conda(job: Job, raw: Raw, tree: Path, record: BuildRecord, folder: Path) -> Packed:
    host, work = raw.site_packages[0].parents[2], tree.parent
    file = conda.pack(tree, record, folder, host=host, work=work, index_url=job.recipe.index_url)
    return Packed(file, conda_tools.index_entry(file, work / "indexed", job.log))


PACKERS: dict[str, Callable[[Job, Raw, Path, BuildRecord, Path], Packed]] = {
    "wheel": _pack_wheel,
    "conda": _pack_conda,
}
