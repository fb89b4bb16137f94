"""Which artifacts of the output tree to test, and which builds can launch the kernels of others."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln import formats, report
from torchkiln.errors import Failed
from torchkiln.host import gpu
from torchkiln.host.interpreter import Interpreter
from torchkiln.index import tree
from torchkiln.model import gpu_support, table
from torchkiln.model.artifact import Artifact, version_order
from torchkiln.model.cell import Cell
from torchkiln.model.platforms import Platform
from torchkiln.model.torch import FormatName
from torchkiln.model.variant import CPU
from torchkiln.model.versions import numbers, release_of
from torchkiln.recipes.cells import Selection
from torchkiln.recipes.matrix import Matrix
from torchkiln.recipes.schema import Recipe
from torchkiln.testing.job import TestJob
from torchkiln.toolchain import torch
from torchkiln.upstream import facts
from torchkiln.upstream.builds import Upstream


def chosen(
    dist: Path, recipes: Sequence[Recipe], selection: Selection, interpreter: Interpreter | None = None
) -> list[TestJob]:
    """A file comes once for each Python and torch that it serves and that the selection names."""
    artifacts = tree.artifacts(dist)
    found = [job for recipe in recipes for job in _of_recipe(artifacts, recipe, selection)]
    if interpreter:
        found = [job for one in each_file_once(found) if (job := _in_environment(one, interpreter))]
    names = ", ".join(recipe.name for recipe in recipes)
    if not found:
        labels = ", ".join(sorted({f"{one.name} {one.label.local}" for one in artifacts})) or "nothing"
        raise Failed(
            f"no artifact of {names} in {dist} fits the selectors; it holds: {labels}",
            "run `torchkiln build` with the same selectors first, or name the output tree with --dist",
        )
    for variant in selection.variants:
        if not any(job.cell.variant == variant for job in found):
            raise Failed(f"{dist} has no {variant} artifact of {names} that fits", "build it first")
    return found


def with_newest_torches(jobs: Sequence[TestJob]) -> list[TestJob]:
    return [
        replace(job, cell=cell)
        for job in jobs
        for cell in (job.cell, *under_newest_torch(job.recipe, job.cell))
    ]


def each_file_once(jobs: Sequence[TestJob]) -> list[TestJob]:
    return list({job.file: job for job in jobs}.values())


def possible_launchers(dist: Path, recipe: Recipe) -> list[TestJob]:
    """The recipe's CUDA wheels, newest first, if it can test one build's kernels under another."""
    if not recipe.test.kernels_command:
        return []
    wheels = _of_recipe(tree.artifacts(dist), recipe, Selection(formats=(FormatName.WHEEL,)))
    return sorted(
        (one for one in wheels if one.cell.cuda),
        key=lambda one: (
            version_order(one.artifact.public_version),
            numbers(one.cell.torch.version),
            one.cell.torch.on_pypi,
        ),
        reverse=True,
    )


def local_launchers(dist: Path, jobs: Sequence[TestJob]) -> list[TestJob]:
    """One for each recipe with a job whose own torch cannot use this machine's GPU."""
    machine = gpu.survey()
    if not machine.gpus or not machine.driver:
        return []
    supported = numbers(machine.driver.cuda)

    def drives_gpu(job: TestJob) -> bool:
        if job.cell.platform.is_foreign:
            return False
        build = (
            torch.choose(job.cell.torch, job.cell.python, sibling=True).build
            if job.pip_installs
            else job.cell.torch
        )
        target = gpu_support.best(gpu_support.from_archs(build.archs), machine.gpus[0].arch)
        return target is not None and target.cuda_needed(build.variant.version) <= supported

    launchers = []
    for recipe in {
        one.recipe.name: one.recipe for one in jobs if one.cell.cuda and not drives_gpu(one)
    }.values():
        if found := next(filter(drives_gpu, possible_launchers(dist, recipe)), None):
            launchers.append(next((one for one in jobs if one.file == found.file), found))
        elif recipe.test.kernels_command:
            report.warn(f"{dist} has no build of {recipe.name} for a torch that can use this GPU: build one")
    return launchers


def _of_recipe(artifacts: Sequence[Artifact], recipe: Recipe, selection: Selection) -> list[TestJob]:
    found, beside = [], tuple(artifacts)
    for artifact in artifacts:
        if artifact.yanked or canonicalize_name(recipe.name) not in map(
            canonicalize_name, (artifact.name, artifact.recipe)
        ):
            continue
        if artifact.platform is None or artifact.variant.backend == "rocm":
            report.info_once(
                f"{artifact.file} is left out: torchkiln tests only CPU and CUDA builds for Linux"
            )
            continue
        job = _job(artifact, artifact.platform, recipe)
        if job is None:
            report.warn(f"{artifact.file} is left out: no torch was found for its label")
            continue
        job = replace(job, beside=beside)
        asked = [
            *selection.python,
            *(cell.python for cell in selection.cells if cell.label == artifact.label),
        ]
        cells = [replace(job.cell, python=python) for python in job.pythons if python in asked] or [job.cell]
        cells += [later for cell in cells for later in _under_named_torches(recipe, cell, selection)]
        found += [replace(job, cell=cell) for cell in cells if selection.admits(cell)]
    return found


def _under_named_torches(recipe: Recipe, cell: Cell, selection: Selection) -> Iterator[Cell]:
    upstream = Upstream(recipe.conda_channels, cell.platform)
    for torch_name in selection.torch if cell.stable_abi else ():
        for version in upstream.versions(torch_name, None, cell.format):
            if numbers(release_of(version)) > numbers(cell.torch.release):
                yield from filter(None, [_under_torch(recipe, cell, version, upstream)])


def _in_environment(job: TestJob, interpreter: Interpreter) -> TestJob | None:
    artifact, own = job.artifact, facts.build_in(interpreter, CPU)
    assert interpreter.torch
    refused = formats.of(artifact.format).objections(
        artifact, interpreter.python, interpreter.glibc, own.platform.machine
    )
    is_other_cuda = artifact.variant.cuda_major not in (None, interpreter.torch.variant.cuda_major)
    if not job.pip_installs or not artifact.label.serves(own.version) or any(refused) or is_other_cuda:
        return None
    build = facts.build_in(interpreter, artifact.variant)
    return replace(job, cell=replace(job.cell, torch=build, python=interpreter.python))


def _job(artifact: Artifact, platform: Platform, recipe: Recipe) -> TestJob | None:
    """Under the cell that built it or, for a file that was built elsewhere, the one that its name tells."""
    built, upstream = (
        artifact.record.cell if artifact.record else None,
        Upstream(recipe.conda_channels, platform),
    )
    version = built.torch if built else artifact.torch
    build = table.find(version, artifact.variant, artifact.format, platform)
    if build is None and len(artifact.variant.version) != 1:
        build = upstream.look_up(version, artifact.variant, artifact.format)
    if built:
        # A torch that no index has can still be met on a GPU host, or through --interpreter.
        build = build or table.assumed(version, artifact.variant, built.python, artifact.format, platform)
        build = replace(build, pythons=tuple(dict.fromkeys([*build.pythons, built.python])))
        return TestJob(artifact, recipe, Cell(recipe.name, build, built.python, stable_abi=built.stable_abi))
    if build is None:
        return None
    named = formats.of(artifact.format).pythons(artifact) or build.pythons
    pythons = tuple(one for one in named if one in build.pythons or build.conda_build)
    return (
        TestJob(artifact, recipe, Cell(recipe.name, build, table.nearest_python(pythons)))
        if pythons
        else None
    )


def under_newest_torch(recipe: Recipe, cell: Cell) -> list[Cell]:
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
        if found := _under_torch(recipe, cell, version, upstream):
            return [found]
    return []


def _under_torch(recipe: Recipe, cell: Cell, version: str, upstream: Upstream) -> Cell | None:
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
