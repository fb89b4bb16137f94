"""Which artifacts of the output tree to test, and which builds can host the kernels of others."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from torchkiln import report
from torchkiln.errors import Failed
from torchkiln.host import gpu
from torchkiln.index import tree
from torchkiln.index.artifact import Artifact
from torchkiln.model import Cell
from torchkiln.recipes.cells import Selection
from torchkiln.recipes.load import canonical
from torchkiln.recipes.schema import Recipe
from torchkiln.toolchain import torch
from torchkiln.variants import archs, table
from torchkiln.verify.candidates import Candidate, tagged_pythons


def chosen(dist: Path, recipes: Sequence[Recipe], selection: Selection) -> list[Candidate]:
    """A wheel that serves several Pythons comes once for each that the selection names."""
    artifacts = tree.artifacts(dist)
    found = [candidate for recipe in recipes for candidate in _of_recipe(dist, artifacts, recipe, selection)]
    names = ", ".join(recipe.name for recipe in recipes)
    if not found:
        labels = ", ".join(sorted({f"{one.name} {one.label.local}" for one in artifacts})) or "nothing"
        raise Failed(
            f"no artifact of {names} in {dist} fits the selectors; it holds: {labels}",
            "run `torchkiln build` with the same selectors first, or name the output tree with --dist",
        )
    for variant in selection.variants:
        if not any(candidate.cell.variant == variant for candidate in found):
            raise Failed(f"{dist} has no {variant} artifact of {names} that fits", "build it first")
    return found


def each_file_once(candidates: Sequence[Candidate]) -> list[Candidate]:
    return list({candidate.file: candidate for candidate in candidates}.values())


def possible_hosts(dist: Path, recipe: Recipe) -> list[Candidate]:
    """The recipe's CUDA wheels, newest first, if it can test one build's kernels under another."""
    if not recipe.test.kernels_command:
        return []
    wheels = _of_recipe(dist, tree.artifacts(dist), recipe, Selection(formats=("wheel",)))
    return sorted(
        (wheel for wheel in wheels if wheel.cell.cuda),
        key=lambda wheel: (
            Version(Version(wheel.metadata.version).public),
            table.numbers(wheel.cell.torch),
            wheel.cell.upstream.on_pypi,
        ),
        reverse=True,
    )


def local_hosts(dist: Path, candidates: Sequence[Candidate]) -> list[Candidate]:
    """A host for each recipe with a candidate whose own torch cannot use this machine's GPU."""
    machine = gpu.survey()
    if not machine.gpus or not machine.driver:
        return []
    major, minor, _ = archs.capability(machine.gpus[0].arch)
    newest_cuda = table.numbers(machine.driver.cuda)[0]

    def drives_gpu(cell: Cell) -> bool:
        build = torch.choose(cell, sibling=True).build if cell.format == "wheel" else cell.upstream
        cuda = table.cuda(build.variant)
        has_code = any((major, 0) <= archs.capability(arch)[:2] <= (major, minor) for arch in build.archs)
        return cuda is not None and cuda.major <= newest_cuda and has_code

    needy = {one.recipe.name: one.recipe for one in candidates if one.cell.cuda and not drives_gpu(one.cell)}
    hosts = []
    for recipe in needy.values():
        if host := next((one for one in possible_hosts(dist, recipe) if drives_gpu(one.cell)), None):
            hosts.append(next((one for one in candidates if one.file == host.file), host))
        elif recipe.test.kernels_command:
            report.warn(f"{dist} has no build of {recipe.name} for a torch that can use this GPU: build one")
    return hosts


def _of_recipe(
    dist: Path, artifacts: Sequence[Artifact], recipe: Recipe, selection: Selection
) -> list[Candidate]:
    found = []
    for artifact in artifacts:
        names = (artifact.name, artifact.record.cell.recipe if artifact.record else "")
        if artifact.yanked or canonical(recipe.name) not in map(canonical, names):
            continue
        built = _cell(artifact, recipe)
        if built is None:
            report.warn(f"{artifact.file} is left out: the variants table has no torch for its label")
            continue
        pythons = tagged_pythons(artifact.file, built) if built.format == "wheel" else [built.python]
        asked = [*selection.python, *(cell.python for cell in selection.cells if cell.label == built.label)]
        cells = [replace(built, python=python) for python in pythons if python in asked] or [built]
        found += [Candidate(recipe, cell, dist / artifact.path) for cell in cells if selection.admits(cell)]
    return found


def _cell(artifact: Artifact, recipe: Recipe) -> Cell | None:
    """The cell that built it or, for a file that was built elsewhere, the one that its name tells."""
    cell = artifact.record.cell if artifact.record else None
    build = table.find(cell.torch if cell else artifact.label.torch, artifact.label.variant, artifact.format)
    if build is None:
        return None
    if cell:
        return replace(cell, recipe=recipe.name)
    cell = Cell(
        recipe.name, build.torch, build.variant, table.nearest_python(build.pythons), format=build.format
    )
    if artifact.format == "wheel":
        pythons = tagged_pythons(artifact.file, cell)
    else:
        pythons = [f"3.{minor}" for minor in re.findall(r"py3(\d+)", artifact.file)] or [cell.python]
    return replace(cell, python=table.nearest_python(tuple(pythons))) if pythons else None
