"""The author's inner loop: build in place, for the torch and the GPU that are here."""

from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import report, settings
from torchkiln.builders import pep517, workbench
from torchkiln.builders.job import Compile, Job
from torchkiln.errors import BadInput, Unavailable
from torchkiln.host import gpu
from torchkiln.host.interpreter import Interpreter
from torchkiln.host.torch_install import Torch
from torchkiln.model import Cell
from torchkiln.pipeline import jobs
from torchkiln.pipeline.run import require_supported_host
from torchkiln.recipes.schema import Recipe, StagedSource
from torchkiln.store import cache, locks
from torchkiln.toolchain import cuda, layers, plan
from torchkiln.toolchain.torch import TorchChoice
from torchkiln.variants import archs, table

# With no GPU to ask, one arch that nearly every variant has still proves that the kernels compile.
_ARCH_WITHOUT_GPU = (8, 0)


@dataclass(frozen=True)
class Developed:
    job: Job
    compiles: tuple[Compile, ...]


def develop(recipe: Recipe, target: Interpreter, variant: str | None, options: jobs.Options) -> Developed:
    require_supported_host()
    root = recipe.source.path
    if root is None or not root.is_dir() or recipe.source.patches:
        raise BadInput(
            f"{recipe.name} is built from a download or with patches, so there is no place to build it in",
            "unpack its source, and run `torchkiln develop FOLDER`",
        )
    if target.torch is None:
        raise Unavailable(f"{target.executable} has no torch", "install torch, or pass --interpreter")
    cell = _cell(recipe, target, target.torch, variant)
    if cell.cuda and not options.cuda_archs:
        options = replace(options, cuda_archs=_local_archs(cell))
    job = jobs.job_for(recipe, cell, StagedSource(root, root / recipe.source.subdirectory, ""), options)
    # The same folder each time, since build tools compile again when a compiler's path changes.
    work = settings.cache_dir() / "develop" / cache.keyed(recipe.name, [str(root), str(target.executable)])
    with cache.workspace(), locks.locked(cache.sidecar(work, "fill")):
        cache.remove_tree(work)
        work.mkdir()
        return Developed(job, _build(job, target, target.torch, work))


def _build(job: Job, target: Interpreter, torch: Torch, work: Path) -> tuple[Compile, ...]:
    cell, build = job.cell, job.recipe.build
    source = cuda.choose(cell.cuda, build.cuda_compilers, job.cuda_home) if cell.cuda else None
    if source and cell.cuda and source.version != cell.cuda.version:
        report.info(f"substitution: {source.kind} {source.version} stands in for {cell.cuda.version}")
    # conda's pytorch has the new C++ ABI even where the wheel has the old one.
    glibc = "2.28" if torch.cxx11_abi else cell.upstream.glibc
    tools = plan.fetch_compilers(cell.python, plan.gcc_for(cell.upstream, source), glibc, source)
    front, variables = workbench.equip(
        job, tools, work=work, source=job.source.root, torch_site=torch.folder.parent
    )
    choice = TorchChoice(cell.upstream, cell.python)
    backend, _ = workbench.backend_for(
        job, job.source.project, choice, work=work, variables=variables, site_packages=target.site_packages
    )
    with report.step("compile"):
        wheel = pep517.build_wheel(backend, work / "wheel", hook="build_editable")
    layers.run_uv(
        ["pip", "install", "--python", target.executable, "--no-deps", "--no-cache", "--reinstall", wheel]
    )
    return front.compiles()


def _cell(recipe: Recipe, target: Interpreter, torch: Torch, variant: str | None) -> Cell:
    variant = variant or torch.variant
    build = table.find(torch.version.partition("+")[0], variant) or table.require(torch.release, variant)
    return Cell(recipe.name, build.torch, variant, target.python)


def _local_archs(cell: Cell) -> tuple[str, ...]:
    assert cell.cuda
    present = [archs.capability(device.arch)[:2] for device in gpu.gpus()]
    if not present:
        report.info("no GPU here, so the kernels are compiled for one arch; --cuda-arch names another")
    known = [arch for arch in cell.cuda.compiler_archs if arch[-1].isdigit()]
    chosen = []
    for capability in present or [_ARCH_WITHOUT_GPU]:
        arch = next((arch for arch in reversed(known) if archs.capability(arch)[:2] <= capability), None)
        if arch is None:
            archs.check_compiles(["{}.{}".format(*capability)], cell.variant)
            continue
        # A GPU that is newer than the compiler runs PTX.
        chosen.append(arch if archs.capability(arch)[0] == capability[0] else arch + archs.PTX)
    return archs.parse(" ".join(chosen))
