"""The author's inner loop: build in place, for the torch and the GPU that are here."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import report, settings
from torchkiln.builders import environment, observed, pep517
from torchkiln.builders.job import Compile, Job
from torchkiln.builders.progress import Progress
from torchkiln.errors import BadInput
from torchkiln.host.interpreter import Interpreter
from torchkiln.host.torch_install import InstalledTorch
from torchkiln.model import platforms
from torchkiln.model.cell import Cell
from torchkiln.model.variant import Variant
from torchkiln.pipeline import build_log, findings, jobs
from torchkiln.recipes.schema import Recipe
from torchkiln.sources import stage
from torchkiln.store import cache, locks
from torchkiln.toolchain import cache_path, cuda, layers, resolve, selection
from torchkiln.toolchain.torch import TorchChoice
from torchkiln.upstream import installed


@dataclass(frozen=True)
class Developed:
    job: Job
    compiles: tuple[Compile, ...]


def develop(recipe: Recipe, target: Interpreter, variant: Variant | None, options: jobs.Options) -> Developed:
    platforms.host()
    cache_path.require_usable()
    root = recipe.source.path
    if root is None or not root.is_dir() or recipe.source.patches:
        raise BadInput(
            f"{recipe.name} is built from a download or with patches, so there is no place to build it in",
            "unpack its source, and run `torchkiln develop FOLDER`",
        )
    cell = Cell(recipe.name, installed.build_in(target, variant), target.python)
    cell = resolve.resolved(cell, options.cuda_home)
    assert target.torch
    options = jobs.for_this_machine(cell, options)
    if cell.cuda and not options.cuda_archs and "TORCH_CUDA_ARCH_LIST" not in options.env:
        options = replace(options, cuda_archs=jobs.local_archs(cell.cuda))
    job = jobs.job_for(recipe, cell, stage.in_place(recipe), options)
    # The same folder each time, since build tools compile again when a compiler's path changes.
    work = settings.cache_dir() / "develop" / cache.keyed(recipe.name, [str(root), str(target.executable)])
    with cache.workspace(), locks.locked(cache.sidecar(work, "fill")):
        cache.remove_tree(work)
        work.mkdir()
        with build_log.masked(job) as private:
            return Developed(job, _build(private, target, target.torch, work))


def _build(job: Job, target: Interpreter, torch: InstalledTorch, work: Path) -> tuple[Compile, ...]:
    cell, build = job.cell, job.recipe.build
    source = cuda.choose(cell.cuda, build.cuda_compilers, job.cuda_home) if cell.cuda else None
    for substitution in cuda.substitutions(source, cell.cuda):
        report.info(f"substitution: {substitution}")
    tools = selection.fetch_compilers(cell, source)
    from_conda = environment.fetch_conda_requires(job)
    front, variables = environment.configure(
        job, tools, from_conda, work=work, source=job.source.root, torch_site=torch.folder.parent
    )
    if from_conda:
        # Nothing is bundled here, so the libraries load from the cache.
        rpath = shlex.quote(f"-Wl,-rpath,{from_conda.prefix}/lib")
        variables["LDFLAGS"] = f"{variables.get('LDFLAGS', '')} {rpath}"
    choice = TorchChoice(cell.torch, cell.python)
    backend, _ = environment.backend_for(
        job, job.source.project, choice, work=work, variables=variables, site_packages=target.site_packages
    )
    with report.step("compile", status=Progress(front)):
        wheel = pep517.build_wheel(backend, work / "wheel", hook="build_editable")
    seen = observed.collect(job, front, tools.gcc.program("gcc"))
    findings.refuse_errors(list(seen.swallowed), job, seen)
    layers.run_uv(
        ["pip", "install", "--python", target.executable, "--no-deps", "--no-cache", "--reinstall", wheel]
    )
    for adjustment in seen.adjustments:
        report.info(f"adjustment: {adjustment}")
    return front.compiles()
