"""A build against the stable ABI is also tested under torches that are newer than its own."""

from dataclasses import replace

from torchkiln import formats
from torchkiln.model import table
from torchkiln.model.cell import Cell
from torchkiln.model.versions import numbers
from torchkiln.recipes.matrix import Matrix
from torchkiln.recipes.schema import Recipe
from torchkiln.toolchain import torch
from torchkiln.upstream.builds import Upstream


def newest(recipe: Recipe, cell: Cell) -> list[Cell]:
    """The cell under the newest torch of the matrix that it can run beside, if that is not its own."""
    if not cell.stable_abi or cell.torch.environment:
        return []
    upstream = Upstream(recipe.conda_channels, cell.platform)
    builds = sorted(Matrix(recipe, upstream).listed, key=lambda build: build.order, reverse=True)
    later = (
        one.version
        for one in builds
        if one.format == cell.format and numbers(one.release) > numbers(cell.torch.release)
    )
    for version in dict.fromkeys(later):
        if found := under(recipe, cell, version, upstream):
            return [found]
    return []


def under(recipe: Recipe, cell: Cell, version: str, upstream: Upstream) -> Cell | None:
    """With its own variant of that torch or, for a wheel, else the usual one if that has its major CUDA."""
    is_wheel = formats.of(cell.format).PIP_INSTALLS
    for variant in (cell.variant, None) if is_wheel else (cell.variant,):
        listed = [one for one in upstream.listed(version, variant, cell.format) if variant or one.on_pypi]
        build = (
            listed[-1]
            if listed
            else None
            if table.lists(version)
            else upstream.look_up(version, variant, cell.format)
        )
        if build is None:
            continue
        if is_wheel and not recipe.build.python_abi:
            cell = replace(cell, python=table.nearest_python(build.pythons, cell.python))
        later = replace(cell, torch=build)
        if cell.python not in upstream.with_pythons(build, {cell.python} - {*table.pythons()}).pythons:
            continue
        used = torch.choose(later.torch, later.python, sibling=True).build if is_wheel else build
        if not cell.cuda or used.variant.cuda_major == cell.variant.cuda_major:
            return later
    return None
