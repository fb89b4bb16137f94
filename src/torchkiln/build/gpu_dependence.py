"""A build script that asks about the GPU may put the answer into more than nvcc's arch flags."""

from dataclasses import replace
from pathlib import Path

from torchkiln import report
from torchkiln.archives.unpack import unpack
from torchkiln.build.backends import hard_coded
from torchkiln.build.job import GPU_DEPENDENT, Builder, BuildOutput, Job
from torchkiln.errors import Failed
from torchkiln.model.records import Finding
from torchkiln.store import cache
from torchkiln.toolchain.selection import gpus_of


def check(job: Job, builder: Builder, output: BuildOutput, tree: Path) -> list[Finding]:
    """Build again as for the oldest GPU, and compare. Where nothing differs, every object is in ccache."""
    gpus = gpus_of(job.archs)
    if not output.observed.asked_gpu or len(gpus) < 2:
        return []
    if GPU_DEPENDENT in job.recipe.waivers:
        return [
            _finding(job, f"it was built as for arch {job.gpu}, and not compared with a build for another")
        ]
    report.info(f"the build script asked about the GPU, so it runs again as for arch {gpus[0]}")
    again = replace(
        job, gpu=gpus[0], expected=output.observed.signatures, options=replace(job.options, rebuild=False)
    )
    with cache.workspace() as work:
        try:
            other = builder.build(again, work)
        except Failed as error:
            lines = error.message.splitlines()
            difference = lines[min(1, len(lines) - 1)].strip().replace(":1: error: it", "")
        else:
            unpack(other.path, work / "unpacked")
            hard_coded.restore(work / "unpacked", work)
            difference = _first_difference(tree, work / "unpacked")
            if len(other.observed.swallowed) > len(output.observed.swallowed):
                difference = f"{other.observed.swallowed[-1].path} is compiled in another way"
    if not difference:
        return []
    return [_finding(job, f"for a GPU of arch {gpus[0]} rather than {job.gpu}, {difference}")]


def _first_difference(ours: Path, other: Path) -> str:
    for path in sorted(path for path in other.rglob("*") if path.suffix in (".py", ".json")):
        name = path.relative_to(other)
        is_metadata = name.parts[0] == "info" or path.parent.suffix == ".dist-info"
        if not is_metadata and not (
            (ours / name).is_file() and (ours / name).read_bytes() == path.read_bytes()
        ):
            return f"{name} is different"
    return ""


def _finding(job: Job, message: str) -> Finding:
    return Finding(
        GPU_DEPENDENT,
        "error",
        job.recipe.name,
        f"its build depends on which GPU is there, so it may be wrong on the others: {message}",
        "set the project's own switch for its archs with --env, or patch it to test __CUDA_ARCH__. "
        f"If the value is only a minimum, waive {GPU_DEPENDENT} under [audit]: the script is then told "
        "of the oldest arch",
    )
