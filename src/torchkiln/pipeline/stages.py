"""The way of one cell to its artifact: toolchain and builder -> stamp -> audit."""

from dataclasses import replace
from pathlib import Path

from torchkiln import report
from torchkiln.archives.unpack import unpack
from torchkiln.audit import coverage, rules
from torchkiln.audit.expected import expected_of
from torchkiln.builders import hard_coded, select, shell
from torchkiln.builders.job import Compile, Job
from torchkiln.builders.shims import Shims
from torchkiln.packages import contents
from torchkiln.pipeline import build_log, dependencies, findings, gpu_dependence, notes, packers, record
from torchkiln.pipeline.result import Built
from torchkiln.stamp import libraries, numpy_pin, origins
from torchkiln.store import cache


def build(job: Job, builder: str, folder: Path) -> Built:
    """Run the project's build, and write the finished file into `folder`.

    It always runs, since nothing can know all that a build reads. The compiler cache makes that quick.
    """
    with build_log.masked(job) as job, cache.workspace() as work:
        try:
            output = select.plan(job, builder).build(work)
        finally:
            shell.name_what_was_missed(job, Shims(work / "shims"))
        tree, observed = work / "unpacked", output.observed
        found = findings.refuse_errors(list(observed.swallowed), job, observed)
        unpack(output.path, tree)
        hard_coded.restore(tree, work)
        found += origins.settle(tree, output.linked, job.source) + libraries.without_device_link(tree)
        findings.refuse_errors(found, job, observed)
        found += findings.refuse_errors(gpu_dependence.check(job, builder, output, tree), job, observed)
        with report.step("stamp"):
            libraries.repair(tree, output.site_packages, output.strip)
            supplied = dependencies.supply(job, output, tree)
            built = record.build_record(job, output, tree, [*supplied.adjustments, *numpy_pin.add(tree)])
            for adjustment in built.adjustments:
                report.info(f"adjustment: {adjustment}")
            artifact = packers.PACKERS[job.cell.format](job, output, tree, built, folder)
        with report.step("audit"):
            packed = contents.read(folder / artifact.file)
            expected = expected_of(packed, archs=built.archs)
            audited = rules.check(packed, expected, site_packages=supplied.site_packages, ours=True)
            found += findings.refuse_errors(audited, job, observed, packed.files)
        device_code = coverage.listing(code for file in packed.files for code in file.kernels)
        remarks = notes.of(job, tree, packed, expected)
        local = replace(artifact, local_file=folder / artifact.file)
        return Built(local, tuple(found), output.compiles, device_code, remarks)


def compile_part(job: Job, builder: str) -> tuple[Compile, ...]:
    """What the build makes lacks the other parts' code, and goes with the workspace."""
    with build_log.masked(job) as job, cache.workspace() as work:
        return select.plan(job, builder).build(work).compiles
