"""Make one cell's artifact: build, stamp and audit."""

from pathlib import Path

from torchkiln import audit, report
from torchkiln.binary import package
from torchkiln.builders.job import Job, Planned
from torchkiln.errors import Failed
from torchkiln.model import Finding
from torchkiln.pipeline.made import Made
from torchkiln.pipeline.packers import PACKERS
from torchkiln.pipeline.record import build_record
from torchkiln.stamp import libraries
from torchkiln.store import cache

_HINTS = {
    "no-device-code": "the project built no kernels: look in its setup.py for the switch that turns CUDA on "
    "(often FORCE_CUDA=1), and pass it with --env or under [build.cuda.env]",
    "cuda-in-cpu-build": "look in the project's setup.py for the switch that turns CUDA off, and pass it "
    "with --env or under [build.cpu.env]",
    "missing-arch": "the project hard-codes its archs: accept them with --cuda-arch upstream "
    '(`cuda-archs = "upstream"`), or name those that it has',
}
_HINTS["ptx-only-arch"] = _HINTS["missing-arch"]


def make(job: Job, planned: Planned, folder: Path) -> Made:
    """Write the artifact into `folder`, or raise."""
    with cache.workspace() as work:
        raw = planned.build(work)
        record = build_record(job, raw)
        with report.step("stamp"):
            tree = work / "unpacked"
            package.extract(raw.path, tree)
            findings = _refuse_errors(libraries.foreign(tree, raw.linked), job)
            libraries.repair(tree, raw.site_packages, raw.strip)
            packed = PACKERS[job.cell.format](job, raw, tree, record, folder)
        with report.step("audit"):
            found = audit.audit_file(
                packed.path, archs=record.archs, site_packages=raw.site_packages, ours=True
            )
            findings += _refuse_errors(found, job)
    return Made(packed.path.name, record, tuple(findings), raw.compiles, packed.repodata)


def _refuse_errors(findings: list[Finding], job: Job) -> list[Finding]:
    errors = [
        found for found in findings if found.severity == "error" and found.code not in job.recipe.waivers
    ]
    if errors:
        lines = "".join(f"\n  {found.code}: {found.path}: {found.message}" for found in errors)
        raise Failed(
            f"the audit failed:{lines}\nfull log: {job.log}", _HINTS.get(errors[0].code, errors[0].fix)
        )
    return findings
