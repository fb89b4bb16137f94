"""The build record of a job."""

from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln import __version__, report
from torchkiln.build.job import BuildOutput, Job
from torchkiln.build.masking import leaked_into, public_value
from torchkiln.model.gpu_support import READS_ZSTD
from torchkiln.model.records import BuildRecord
from torchkiln.model.variant import Variant
from torchkiln.packages import contents
from torchkiln.packages.metadata import read_metadata
from torchkiln.store import hashing


def build_record(job: Job, output: BuildOutput, tree: Path, adjustments: list[str]) -> BuildRecord:
    """Describe the build whose output is unpacked in `tree`."""
    built = read_metadata(output.path)
    if job.recipe.name_is_stated and canonicalize_name(built.name) != canonicalize_name(job.recipe.name):
        report.warn(f"the recipe is named {job.recipe.name}, but its package is {built.name}")
    inside = _other_sources(job, output, tree)
    others = sorted(inside | output.observed.compiled_outside)
    return BuildRecord(
        # setuptools says so of a setup() that has no name, and uv installs no such package.
        name=job.recipe.name if built.name == "UNKNOWN" else built.name,
        version=built.version.partition("+")[0],
        cell=job.cell.spec,
        source_sha256=job.source.sha256,
        recipe=job.recipe.recorded,
        builder=output.builder,
        torch=output.torch,
        cxx11_abi=job.cell.torch.cxx11_abi,
        compilers=output.compilers,
        archs=() if job.keep_archs else job.archs,
        flags={name: public_value(name, value) for name, value in sorted(job.flags.items())},
        requires=output.requires,
        waivers=job.recipe.waivers,
        substitutions=output.substitutions,
        build_number=job.recipe.build.number,
        publish_require=job.recipe.publish_require,
        torchkiln=__version__,
        cpu_baseline=job.cpu_baseline,
        cpu_features=output.observed.cpu_features,
        adjustments=(*output.observed.adjustments, *adjustments),
        other_inputs_sha256=hashing.value_sha256(others) if others else "",
        other_sources=tuple(sorted(digest[:16] for digest in inside)) if others else None,
        secrets=leaked_into(tree, job, f"{built.name} {built.version}"),
        fast_compile=job.fast_compile,
        ports=tuple(sorted(output.observed.ports)),
        local=job.options.provider.is_local,
        driver_cuda=driver_cuda(job.cell.variant, tree),
    )


def driver_cuda(variant: Variant, tree: Path) -> str:
    """Return the CUDA that a driver needs to unpack the tree's kernels, if the variant asks for less."""
    if not variant.is_cuda or variant.version[0] > READS_ZSTD[0]:
        return ""
    is_packed = any(code.zstd for file in contents.read(tree).files for code in file.kernels)
    return "{}.{}".format(*READS_ZSTD) if is_packed else ""


def _other_sources(job: Job, output: BuildOutput, tree: Path) -> set[str]:
    """Hash each of the files that were compiled or packed although the source's hash leaves them out.

    Two builds with equal records share their test results, so these must tell them apart.
    """
    digests = {name: entry.partition(" ")[2] for name, entry in job.source.files.items()}
    left_out = set(digests.values()).difference(digests[name] for name in job.source.hashed)
    # conda's info/ holds copies of the recipe and the tests.
    payload = (path for path in tree.rglob("*") if path.is_file() and not path.is_relative_to(tree / "info"))
    packed = {hashing.file_sha256(path) for path in payload if left_out and path.stat().st_size}
    return left_out & (packed | output.observed.compiled)
