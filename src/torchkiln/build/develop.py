"""The author's inner loop: build in place, for the torch and the GPU that are here."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import report, settings
from torchkiln.build import compile_commands, findings, masking
from torchkiln.build.backends import native, observed, pep517, workspace
from torchkiln.build.backends.progress import Progress
from torchkiln.build.job import Job, Options, for_this_machine, job_for
from torchkiln.build.sources import stage
from torchkiln.errors import BadInput
from torchkiln.host.interpreter import Interpreter
from torchkiln.inject.reports import Compile
from torchkiln.model.cell import Cell
from torchkiln.model.variant import Variant
from torchkiln.recipes.schema import Recipe
from torchkiln.store import cache, locks
from torchkiln.toolchain import local, selection


@dataclass(frozen=True)
class Developed:
    job: Job
    compiles: tuple[Compile, ...]
    wheel: Path  # the editable one, which is still to be installed


def develop(
    recipe: Recipe, target: Interpreter, variant: Variant | None, options: Options, folder: Path
) -> Developed:
    """Compile in the project's own folder, and write its editable wheel into `folder`."""
    cache.require_usable_path()
    root = recipe.source.path
    if root is None or not root.is_dir() or recipe.source.patches:
        raise BadInput(
            f"{recipe.name} is built from a download or with patches, so there is no place to build it in",
            "unpack its source, and run `torchkiln develop FOLDER`",
        )
    torch, options = local.settle(target, variant, options, accepted=recipe.build.cuda_compilers)
    cell = Cell(recipe.name, torch, target.python)
    options = for_this_machine(recipe, cell, options)
    if cell.cuda and not options.cuda_archs:
        options = replace(options, cuda_archs=selection.archs_without_a_gpu(torch))
        report.info(selection.NO_GPU.format(options.cuda_archs[0]))
    job = job_for(recipe, cell, stage.in_place(recipe), options)
    # The same folder each time, since build tools compile again when a compiler's path changes.
    work = settings.cache_dir() / "develop" / cache.keyed(recipe.name, [str(root), str(target.executable)])
    with cache.workspace(), locks.locked(cache.sidecar(work, "fill")):
        cache.remove_tree(work)
        work.mkdir()
        with masking.masked_log(job) as private:
            return Developed(job, *_build(private, target, work, folder))


def _build(job: Job, target: Interpreter, work: Path, folder: Path) -> tuple[tuple[Compile, ...], Path]:
    toolchain = job.toolchain()
    for substitution in toolchain.substitutions:
        report.info(f"substitution: {substitution}")
    from_conda = workspace.fetch_conda_requires(job)
    environment = workspace.prepare(job, toolchain.activate(work), job.source.root, from_conda)
    config = environment.config
    environment = environment.configured(project=config.project._replace(note_commands=True))
    if job.options.debug:
        environment = environment.configured(
            flags=[*config.flags, "-g"],
            cuda=config.cuda._replace(flags=[*config.cuda.flags, "-lineinfo"]),
            # Debug information names the checkout, so no other one may get these objects.
            identity=f"{config.identity} {job.source.root}",
        )
    if from_conda:
        # Nothing is bundled here, so the libraries load from the cache.
        rpath = shlex.quote(f"-Wl,-rpath,{from_conda.prefix}/lib")
        environment = environment.setting({"LDFLAGS": f"{environment.variables.get('LDFLAGS', '')} {rpath}"})
    backend = native.backend_for(job, job.source.project, toolchain, environment, target.site_packages)
    with report.step("compile", status=Progress(work)):
        try:
            wheel = pep517.build_wheel(backend, folder, hook="build_editable")
        finally:
            # An editor helps most with code that does not compile.
            private = masking.Masker(masking.private_among(job.shell | job.env))
            compile_commands.write(environment.config, job.source.project, private)
    seen = observed.collect(job, environment.config)
    findings.refuse_errors(list(seen.swallowed), job, seen)
    observed.announce(seen, seen.adjustments)
    return seen.compiles, wheel
