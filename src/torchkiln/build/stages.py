"""Every stage of one cell: requirements, toolchain and compile, checks, stamp, audit, smoke test, index."""

from dataclasses import replace
from pathlib import Path

from torchkiln import formats, report
from torchkiln.archives.unpack import unpack
from torchkiln.audit import coverage, rules
from torchkiln.audit.expected import expected_of
from torchkiln.build import findings, first_use, gpu_dependence, masking, record
from torchkiln.build.backends import hard_coded, observed, workspace
from torchkiln.build.delivery import Delivery
from torchkiln.build.job import NO_DEVICE_CODE, Builder, BuildOutput, Job
from torchkiln.build.plan import Built, Plan, PlannedCell, allow
from torchkiln.build.stamp import dependencies, libraries, packers, requires
from torchkiln.inject.config import Layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.records import Finding
from torchkiln.packages import contents
from torchkiln.store import cache


def advance(plan: Plan, planned: PlannedCell, delivery: Delivery, folder: Path) -> bool:
    """Take a cell as far as it can go, and return whether it is finished. Its file waits in `folder`."""
    job, leader = planned.job, planned.leader
    if leader and leader.artifact and formats.serves(leader.artifact, job.cell):
        planned.is_served, planned.error = True, None
    if planned.is_served or planned.error:
        return True
    if not planned.built:
        planned.wheels([*planned.to_run, *planned.to_test])  # their failure would waste the compile
        planned.built = build(planned, folder)
        if not planned.built:
            return True
        lines = [*planned.built.artifact.requires, *job.recipe.test.requires]
        if any(plan.requirements(job, lines, job.cell)):
            return False
    artifact = planned.built.artifact
    assert artifact.record
    allow(artifact.record.substitutions, job.options)
    planned.is_new = all(one.sha256 != artifact.sha256 for one in delivery.known)
    for_tests = tuple(wheel for need in planned.to_test for wheel in planned.wheels([need]))
    planned.wheels(planned.to_run)
    # The smoke test, and then the output tree.
    planned.artifact = delivery.deliver(job, artifact, for_tests)
    cache.remove_tree(folder)
    return True


def build(planned: PlannedCell, folder: Path) -> Built | None:
    """Run the project's build, and write the finished file into `folder`. Under `--part` there is none.

    It always runs, since nothing can know all that a build reads. The compiler cache makes that quick.
    """
    builder, job = planned.builder, replace(planned.job, needs=planned.wheels(planned.to_build))
    assert builder
    for substitution in builder.toolchain.substitutions:
        report.info(f"substitution: {substitution}")
    with masking.masked_log(job) as job, cache.workspace() as work:
        try:
            output = builder.build(job, work)
        finally:
            workspace.name_missed_variables(job, work)
        planned.compiles, tree = output.observed.compiles, work / "unpacked"
        if job.options.part:
            return None
        found = _unpack_and_check(job, builder, output, tree)
        with report.step("stamp"):
            artifact, site_packages = _stamp(job, output, tree, folder)
        with report.step("audit"):
            assert artifact.record
            packed = contents.read(folder / artifact.file)
            expected = expected_of(packed, archs=artifact.record.archs)
            audited = rules.check(packed, expected, site_packages=site_packages, ours=True)
            compiling = first_use.compiling_modules(tree) if job.options.as_is else {}
            if first_use.brings_its_own_kernels(tree, compiling):
                audited = [one for one in audited if one.code != NO_DEVICE_CODE]
            found += findings.refuse_errors(audited, job, output.observed, packed.files)
        if not job.options.dependencies:
            artifact = artifact.without_dependencies()
        device_code = coverage.listing(code for file in packed.files for code in file.kernels)
        notes = (
            first_use.notes(tree, compiling, job.source)
            if job.options.as_is
            else findings.notes(job, packed, expected)
        )
        return Built(artifact, tuple(found), device_code, notes)


def _unpack_and_check(job: Job, builder: Builder, output: BuildOutput, tree: Path) -> list[Finding]:
    """Refuse a build that lost a module, packed a stranger's binary, or depends on the GPU."""
    work, seen = tree.parent, output.observed
    found = findings.refuse_errors(list(seen.swallowed), job, seen)
    unpack(output.path, tree)
    hard_coded.restore(tree, work)
    found += libraries.check_origins(tree, Layout(work).linked, job.source) + libraries.without_device_link(
        tree
    )
    findings.refuse_errors(found, job, seen)
    return found + findings.refuse_errors(gpu_dependence.check(job, builder, output, tree), job, seen)


def _stamp(job: Job, output: BuildOutput, tree: Path, folder: Path) -> tuple[Artifact, tuple[Path, ...]]:
    """Repair, label and pack the tree. Return the artifact, and where the libraries that it needs lie."""
    libraries.repair(tree, output.site_packages, output.strip)
    supplied = dependencies.supply(job, output, tree)
    built = record.build_record(job, output, tree, [*supplied.adjustments, *requires.pin_numpy(tree)])
    observed.announce(output.observed, built.adjustments)
    folder.mkdir(exist_ok=True)
    artifact = packers.PACKERS[job.cell.format](job, output, tree, built, folder)
    return replace(artifact, local_file=folder / artifact.file), supplied.site_packages
