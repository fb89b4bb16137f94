"""What a release still has to build, and how to share that among a workflow's jobs."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from torchkiln import formats, report
from torchkiln.errors import BadInput, Forbidden, NotFound
from torchkiln.index import catalogue
from torchkiln.model import layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.cell import Cell
from torchkiln.publish import targets
from torchkiln.recipes.fields import read_toml
from torchkiln.recipes.schema import Recipe, SourceOf, StagedSource

_LIMITED_API = re.compile(rb"(?i)limited.api|py.api\b|abi3")
MAX_SHARDS = 256  # the jobs that GitHub allows one matrix


def unpublished(
    chosen: Sequence[tuple[Recipe, Cell]], index: str, source_of: SourceOf
) -> list[tuple[Recipe, Cell]]:
    """The cells that `index` lacks. It is a tree's URL, or anything that `publish` writes to."""
    artifacts = _entries(index)
    done: dict[str, list[Artifact]] = {}
    for recipe in {recipe.name: recipe for recipe, _ in chosen}.values():
        if own := [artifact for artifact in artifacts if artifact.recipe == recipe.name]:
            done[recipe.name] = list(_published_builds(recipe, source_of(recipe), own).values())
    # A new patch of torch, or another Python of an abi3 wheel, would only make a name that is taken.
    left = [
        (recipe, cell)
        for recipe, cell in chosen
        if not any(formats.serves(one, cell) for one in done.get(recipe.name, ()))
    ]
    report.info(f"{len(chosen) - len(left)} of {len(chosen)} cells are already published")
    return left


def may_share_wheels(source: StagedSource) -> bool:
    """Whether its build files hint at an abi3 wheel, which two jobs must not both build."""
    files = (source.project / name for name in ("setup.py", "setup.cfg", "pyproject.toml", "meson.build"))
    return any(_LIMITED_API.search(file.read_bytes()) for file in files if file.is_file())


def shards(cells: Sequence[Cell], limit: int, sharing: Collection[str] = ()) -> list[list[Cell]]:
    """At most `limit` lists, with even downloads. The recipes in `sharing` keep a torch's Pythons together.
    Cells of one torch version share compiled objects, so a list holds two only when there are too few lists.
    """
    if not 1 <= limit <= MAX_SHARDS:
        raise BadInput(f"--shards is {limit}", f"give a number from 1 to {MAX_SHARDS}")
    riders: dict[Cell, list[Cell]] = {}
    firsts: dict[object, Cell] = {}
    for cell in cells:
        first = firsts.setdefault((cell.recipe, cell.torch), cell) if cell.recipe in sharing else cell
        riders.setdefault(first, []).append(cell)
    cells = list(riders)
    by_torch: dict[tuple[str, str], list[Cell]] = {}
    for cell in sorted(cells, key=lambda cell: (cell.variant, cell.python)):
        by_torch.setdefault((cell.format, cell.torch.version), []).append(cell)
    groups = sorted(by_torch.values(), key=_download_bytes, reverse=True)
    lists = groups[:limit]
    for group in groups[limit:]:
        min(lists, key=_download_bytes).extend(group)
    while len(lists) < min(limit, len(cells)):
        largest = max((shard for shard in lists if len(shard) > 1), key=_download_bytes)
        sums, half = (
            list(accumulate(cell.torch.download_bytes for cell in largest)),
            _download_bytes(largest) / 2,
        )
        middle = min(range(1, len(largest)), key=lambda count: abs(sums[count - 1] - half))
        lists.append(largest[middle:])
        del largest[middle:]
    lists = [[rider for cell in shard for rider in riders[cell]] for shard in lists]
    return sorted(lists, key=lambda shard: shard[0].id)


def _download_bytes(cells: Sequence[Cell]) -> int:
    return sum(cell.torch.download_bytes for cell in cells)


def _entries(index: str) -> Sequence[Artifact]:
    if targets.is_website(index):
        try:
            return catalogue.read_published(catalogue.root_of(index))
        except Forbidden as error:
            report.warn(f"{error.message}; taking it for a bucket that is still empty")
            return ()
        except NotFound:
            pass
    else:
        with targets.opened(index) as target:
            target.refresh()
            if layout.CATALOGUE in target.listing():
                return catalogue.load(target.read(layout.CATALOGUE), layout.CATALOGUE).artifacts
    report.info(f"{index} has no {layout.CATALOGUE} yet")
    return ()


def _published_builds(
    recipe: Recipe, source: StagedSource, artifacts: Sequence[Artifact]
) -> dict[str, Artifact]:
    version = recipe.source.version or _declared_version(source.project)
    found = catalogue.builds_of(
        artifacts, version=version, source_sha256=source.sha256, build_number=recipe.build.number
    )
    if any(artifact.source_sha256 != source.sha256 for artifact in found.values()):
        report.warn(
            f"{recipe.name} {version} was published from a source that differs from this one; "
            "to publish the change, raise its version or `build.number`"
        )
    return found


def _declared_version(project: Path) -> str | None:
    """As far as can be told without running the project's code."""
    with suppress(OSError, BadInput, LookupError, TypeError):
        return str(read_toml(project / "pyproject.toml")["project"]["version"])
    with suppress(OSError, ValueError):
        if match := re.search(r"^Version: *(\S+)", (project / "PKG-INFO").read_text("utf-8"), re.MULTILINE):
            return match[1]
    return None
