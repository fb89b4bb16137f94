"""Turn a cell and the command line's options into a builder's job."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torchkiln import report, settings
from torchkiln.builders.job import Job
from torchkiln.host import gpu
from torchkiln.model import archs, gpu_support
from torchkiln.model.cell import Cell
from torchkiln.model.torch import CudaRelease
from torchkiln.recipes.schema import UPSTREAM_ARCHS, Recipe, StagedSource, Tests
from torchkiln.store import cache

GPU_DEPENDENT = "gpu-dependent-build"
# With no GPU to ask, one arch that nearly every variant has still proves that the kernels compile.
_ARCH_WITHOUT_GPU = "8.0"


@dataclass(frozen=True)
class Options:
    dist: Path
    builder: str = "auto"
    cuda_archs: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    cuda_home: Path | None = None
    substitutions: bool = True
    test: bool = True
    quick_tests: bool = False  # only the imports and the smoke command, since a whole suite can take an hour
    timings: bool = False
    rebuild: bool = False
    as_is: bool = False  # as pip would: with the shell's variables, and with the files that git ignores
    fast_compile: bool = True
    part: tuple[int, int] | None = None


def archs_from_environment(recipe: Recipe, options: Options) -> str | None:
    """`TORCH_CUDA_ARCH_LIST`, if it is what decides this recipe's archs."""
    return None if options.cuda_archs or recipe.build.cuda_archs else settings.get("TORCH_CUDA_ARCH_LIST")


def cell_archs(recipe: Recipe, cell: Cell, options: Options) -> tuple[str, ...]:
    if cell.cuda is None:
        return ()
    chosen = options.cuda_archs or recipe.build.cuda_archs
    # The project sees the job's variables last, so a list given that way must be the one that is promised.
    if text := {**recipe.build.env_for(cell.variant), **options.env}.get("TORCH_CUDA_ARCH_LIST"):
        chosen = options.cuda_archs or archs.parse(text)
    elif text := archs_from_environment(recipe, options):
        chosen = archs.parse(text)
    if chosen in ((), UPSTREAM_ARCHS):
        return archs.with_ptx(cell.torch.archs)
    chosen = archs.for_compiler(chosen, cell.cuda)
    archs.check_compiles(chosen, cell.cuda)
    return chosen


def local_archs(release: CudaRelease) -> tuple[str, ...]:
    present = [device.arch for device in gpu.gpus()]
    if not present:
        report.info("no GPU here, so the kernels are compiled for one arch; --cuda-arch names another")
    possible = gpu_support.from_archs(
        arch + archs.PTX for arch in release.compiler_archs if arch[-1].isdigit()
    )
    chosen = []
    for arch in present or [_ARCH_WITHOUT_GPU]:
        if target := gpu_support.best(possible, arch):
            chosen.append(target.arch if target.is_cubin else target.arch + archs.PTX)
        else:
            archs.check_compiles([arch], release)
    return archs.parse(" ".join(chosen))


def for_this_machine(cell: Cell, options: Options) -> Options:
    """Return the options of `install` and `develop`, which build on this host as pip would.

    The archs come from the command line, else from `TORCH_CUDA_ARCH_LIST`, else from the GPUs.
    """
    options = replace(options, as_is=True, builder="native")
    if not cell.cuda or options.cuda_archs or "TORCH_CUDA_ARCH_LIST" in options.env:
        return options
    if text := settings.get("TORCH_CUDA_ARCH_LIST"):
        return replace(options, cuda_archs=archs.parse(text))
    return replace(options, cuda_archs=local_archs(cell.cuda)) if gpu.gpus() else options


def gpus_of(arch_list: tuple[str, ...]) -> list[str]:
    """`("8.0", "9.0", "9.0a+PTX")` as `["8.0", "9.0"]`."""
    return list(dict.fromkeys(archs.bare(arch).rstrip("af") for arch in arch_list))


def job_for(recipe: Recipe, cell: Cell, source: StagedSource, options: Options) -> Job:
    if options.quick_tests:
        quick = replace(recipe.test, command=(), gpu_command=(), kernels_command=())
        recipe = replace(recipe, test=quick if quick.smoke_command else Tests(imports=quick.imports))
    env = {**recipe.build.env_for(cell.variant), **options.env}
    env.pop("TORCH_CUDA_ARCH_LIST", None)
    chosen = cell_archs(recipe, cell, options)
    gpus = gpus_of(chosen) or [""]
    return Job(
        recipe=recipe,
        cell=cell,
        source=source,
        archs=chosen,
        keep_archs=(options.cuda_archs or recipe.build.cuda_archs) == UPSTREAM_ARCHS,
        env=env,
        log=cache.new_log(cell.id),
        cuda_home=options.cuda_home,
        weigh_headers=options.timings,
        fast_compile=options.fast_compile and recipe.build.fast_compile,
        recompile=options.rebuild,
        shell=settings.environment() if options.as_is else {},
        part=options.part,
        # The newest turns on all that a project has. What was made for the oldest may run on the others.
        gpu=gpus[0] if GPU_DEPENDENT in recipe.waivers else gpus[-1],
    )
