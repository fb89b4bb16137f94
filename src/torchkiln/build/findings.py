"""What an audit's findings mean for a build."""

from collections.abc import Sequence

from torchkiln.audit import stable_abi
from torchkiln.audit.context import AuditContext, LoadFailure
from torchkiln.audit.environment import Environment
from torchkiln.audit.expected import Expected
from torchkiln.build import diagnosis
from torchkiln.build.job import NO_DEVICE_CODE, Job, Observed
from torchkiln.errors import Failed
from torchkiln.model import archs, gpu_support
from torchkiln.model.records import Finding
from torchkiln.model.versions import has_stable_abi
from torchkiln.packages.contents import Contents, File

_PATCH = "remove the project's own arch flags with a patch (source.patches), and it gets the cell's archs"
_NAMED = 8


def refuse_errors(
    findings: list[Finding], job: Job, observed: Observed, files: Sequence[File] = ()
) -> list[Finding]:
    """Raise for any error that is not waived. `files` are the artifact's, once it is packed.

    In a build for the user's own environment, most errors are doubts, which loading the code settles.
    """
    errors = doubts(findings, job)
    if job.options.as_is:
        errors = [found for found in errors if _is_fatal_anywhere(found, job)]
    if errors:
        lines = "".join(f"\n  {found.code}: {found.path}: {found.message}" for found in errors)
        known = diagnosis.known_failure(job, lines)
        cause = f"\ncause: {known.cause}" if known else ""
        fix = known.fix if known else _fix(errors[0], job, observed, files)
        raise Failed(
            f"the audit failed:{lines}{cause}\nfull log: {job.log}", diagnosis.for_its_recipe(fix, job)
        )
    return findings


def doubts(findings: Sequence[Finding], job: Job) -> list[Finding]:
    """Return the errors that the recipe does not waive."""
    return [found for found in findings if found.severity == "error" and found.code not in job.recipe.waivers]


def _is_fatal_anywhere(error: Finding, job: Job) -> bool:
    """Tell whether the package cannot work although it may load, or cannot load and will not be tried."""
    is_incomplete = error.code in ("compile-error", "missing-arch", NO_DEVICE_CODE)
    return is_incomplete or (isinstance(error, LoadFailure) and not job.options.test)


def _fix(error: Finding, job: Job, observed: Observed, files: Sequence[File]) -> str:
    if error.code in ("missing-arch", "ptx-only-arch"):
        return _fix_for_archs(job, observed, files)
    if error.code == "no-device-code" and observed.ran_nvcc:
        return "nvcc compiled kernels, but the package holds none: link them, or add their files to its data"
    if error.code == "no-device-code" and job.options.as_is:
        return (
            "the project has kernels and skipped them: look in its setup.py for the switch that turns "
            "them on, and pass it as in --env FORCE_CUDA=1; or do without them, with --variant cpu"
        )
    if error.code == "no-device-code":
        return (
            "the project built no kernels: look in its setup.py for the switch that turns CUDA on "
            "(often FORCE_CUDA=1), and pass it with --env or under [build.cuda.env]"
        )
    if error.code == "cuda-in-cpu-build":
        return (
            "look in the project's setup.py for the switch that turns CUDA off, and pass it "
            "with --env or under [build.cpu.env]"
        )
    return error.fix


def _fix_for_archs(job: Job, observed: Observed, files: Sequence[File]) -> str:
    """Advise on missing archs, but never in a way that gives an artifact for a single GPU."""
    if job.options.as_is:
        return "the project compiles for GPUs of its own choice: take its arch flags out of its build script"
    lists = observed.hard_coded_archs
    if lists and all(len(listed) > 1 for listed in lists):
        own = " ".join(sorted(sorted(lists), key=len)[0])
        return f"the project hard-codes the archs {own}: accept them with --cuda-arch upstream, or {_PATCH}"
    libraries = [
        [code.target for code in file.kernels if code.target.is_cubin] for file in files if file.kernels
    ]
    served = [arch for arch in job.archs if all(gpu_support.best(one, archs.bare(arch)) for one in libraries)]
    if len(served) > 1:
        return f'if the project needs a newer GPU, pass --cuda-arch "{";".join(served)}"; otherwise {_PATCH}'
    return f"the project compiles for a GPU of its own choice: {_PATCH}"


def notes(job: Job, packed: Contents, expected: Expected) -> tuple[str, ...]:
    """Return what the user should know of an artifact, and its record must not say."""
    notes = []
    if left_out := job.source.left_out:
        more = f" and {len(left_out) - _NAMED} more" if len(left_out) > _NAMED else ""
        notes.append(
            f"not committed, so left out: {', '.join(left_out[:_NAMED])}{more} (source.include can name them)"
        )
    audit = AuditContext(packed, expected, Environment(), ours=True)
    if not job.cell.stable_abi and has_stable_abi(job.cell.torch.version) and stable_abi.oldest_torch(audit):
        notes.append(
            'it uses only the stable ABI: with torch-abi = "stable", it would serve every later torch too'
        )
    return tuple(notes)
