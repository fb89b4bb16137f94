"""Write a folder that tests and times artifacts on a GPU host with no network and no torchkiln."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln import report
from torchkiln.audit import secrets
from torchkiln.errors import BadInput, Failed
from torchkiln.model import evidence, table
from torchkiln.model.versions import numbers
from torchkiln.recipes.schema import SourceOf
from torchkiln.store import cache
from torchkiln.testing import requirements, selection
from torchkiln.testing.job import TestJob
from torchkiln.testing.packing import RUNNER, Packer
from torchkiln.testing.runner import manifest

# Launchers are added until the artifacts weigh this much, which leaves room for the tests under 50 MB.
_ARTIFACT_BYTES = 40 * 10**6
_OWN_ENTRIES = (
    manifest.FILE,
    RUNNER,
    "README.txt",
    "conda",
    "index",
    "requirements",
    "runner",
    "script",
    "tests",
)
_USUAL_HOST_PYTHON = "3.10"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    size: int
    needs: dict[str, str]  # what a host must have, by artifact
    instructions: list[str]

    def show(self, *, as_json: bool) -> None:
        if as_json:
            report.result_json(
                {"ok": True, "bundle": str(self.folder), "size": self.size, "needs": self.needs}
            )
            return
        report.table(("artifact", "runs on a host with"), list(self.needs.items()))
        report.result("\n".join(["", f"Wrote {self.folder} ({report.size(self.size)}).", *self.instructions]))


def write(
    target: Path,
    gate: str,
    dist: Path,
    jobs: Sequence[TestJob],
    source_of: SourceOf,
    script: Path | None = None,
) -> Bundle:
    target = target.resolve()
    if (
        target.exists()
        and not (target / manifest.FILE).is_file()
        and (target.is_file() or any(target.iterdir()))
    ):
        raise BadInput(f"{target} is there already, and is not a bundle", "name a new or empty folder")
    tested = selection.each_file_once([one for one in jobs if one.cell.cuda] or jobs)
    if len(tested) < len(selection.each_file_once(jobs)):
        report.info("cpu artifacts stay out of the bundle: they need no GPU host")
    if not script and not any(_has_something_to_run(job) for job in tested):
        names = ", ".join(dict.fromkeys(job.recipe.name for job in tested))
        raise BadInput(
            f"the recipe of {names} has no GPU test, so a bundle would run nothing", evidence.ADD_GPU_COMMAND
        )
    launchers = [] if script else _launchers(dist, tested)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        packer = Packer(partial, gate, source_of)
        if script:
            packer.add_script(script)
        under_test, launching = {one.file for one in tested}, {one.file for one in launchers}
        carried = selection.each_file_once([*launchers, *tested])
        for job in carried:
            packer.add(job, under_test=job.file in under_test, is_launcher=job.file in launching)
        lacking = _carry_requirements(packer, carried)
        packer.finish()
        _refuse_secrets(partial, carried)
        (partial / "README.txt").write_text("\n".join(_instructions(gate, ".", lacking)) + "\n")
        size = sum(path.stat().st_size for path in partial.rglob("*") if path.is_file())
        _replace(target, partial)
    finally:
        cache.remove_tree(partial)
    needs = {job.file.name: _needs(job, launchers) for job in tested}
    return Bundle(target, size, needs, _instructions(gate, target.name, lacking))


def _refuse_secrets(folder: Path, carried: Sequence[TestJob]) -> None:
    artifacts = [one for job in carried for one in (job.artifact, *job.needs)]
    waivers = {path for job in carried for path in job.recipe.waived_secrets}
    waivers.update(
        path for job in carried for one in job.needs if one.record for path in one.record.waived_secrets
    )
    recorded = [secret for artifact in artifacts for secret in secrets.recorded(artifact)]
    secrets.refuse(dict.fromkeys([*recorded, *secrets.in_folder(folder)]), waivers, "write the bundle")


def _launchers(dist: Path, tested: Sequence[TestJob]) -> list[TestJob]:
    carried = {job.file for job in tested}
    room = _ARTIFACT_BYTES - sum(file.stat().st_size for file in carried)
    launchers: list[TestJob] = []
    for recipe in {one.recipe.name: one.recipe for one in tested if one.cell.cuda}.values():
        for rank, launcher in enumerate(selection.possible_launchers(dist, recipe)):
            cost = 0 if launcher.file in carried else launcher.file.stat().st_size
            if cost <= max(room, 0) or rank == 0:
                launchers.append(launcher)
                room -= cost
            else:
                report.info(f"{launcher.file.name} is not carried as a launcher, to keep the bundle small")
    return launchers


def _carry_requirements(packer: Packer, carried: Sequence[TestJob]) -> list[str]:
    lacking: list[str] = []
    for name, suite in packer.manifest.suites.items():
        wheels = [one for one in carried if one.recipe.name == name and one.pip_installs]
        requires = {
            line for one in wheels for line in (*one.without_needs(suite.requires), *one.other_requirements())
        }
        requires.update(() if wheels else suite.requires)
        # What an older Python needs serves the newer ones too, so two sets cover every host.
        pythons = {python for one in wheels for python in one.pythons} or {_USUAL_HOST_PYTHON}
        oldest = min(pythons, key=numbers)
        usual = table.nearest_python(tuple(pythons), _USUAL_HOST_PYTHON)
        one_python = bool(wheels) and len(pythons) == 1
        folder = packer.folder / "requirements"
        for platform in sorted({one.cell.platform for one in carried if one.recipe.name == name}):
            lacking += requirements.carry(
                sorted(requires), usual, folder / usual, compiled=one_python, platform=platform
            )
        if oldest != usual:
            try:
                requirements.carry(sorted(requires), oldest, folder / oldest)
            except Failed:
                report.info(f"the tests of {name} require what Python {oldest} cannot have")
    return sorted(set(lacking))


def _has_something_to_run(job: TestJob) -> bool:
    tests = job.recipe.test
    return not job.cell.cuda or job.needs_import or tests.has_gpu_test or bool(tests.bench_command)


def _needs(job: TestJob, launchers: Sequence[TestJob]) -> str:
    cell = job.cell
    if not _has_something_to_run(job):
        return "nothing: its recipe has no test.gpu-command"
    ways = []
    if job.pip_installs:
        ways.append(
            f"{job.artifact.label.torches} and Python {', '.join(job.pythons)}"
            + f", on {cell.platform.machine}" * bool(cell.platform.suffix)
        )
    own = (cell.label.torch, cell.platform) if ways else None
    cells = (one.cell for one in launchers if one.recipe.name == job.recipe.name)
    if others := {one.label.torch for one in cells if (one.label.torch, one.platform) != own}:
        ways.append(f"for its kernels alone, torch {', '.join(sorted(others, key=numbers))}")
    return "; or, ".join(ways) or "nothing: it needs test.kernels-command, and a wheel for the host's torch"


def _instructions(gate: str, folder: str, lacking: Sequence[str]) -> list[str]:
    return [
        f"On the GPU host, with a Python that has {', '.join(['torch', 'pip', *lacking])}:",
        f"  python {shlex.quote(f'{folder}/{RUNNER}')} --out results.json",
        "Then bring that file back:",
        f"  torchkiln {gate} --results results.json",
    ]


def _replace(target: Path, fresh: Path) -> None:
    """Swap the folders. Results that lie in an older bundle move to the new one."""
    old = fresh.with_suffix(".old")
    if target.exists():
        target.rename(old)
    fresh.rename(target)
    if old.exists():
        for entry in old.iterdir():
            if entry.name not in _OWN_ENTRIES:
                entry.rename(target / entry.name)
        cache.remove_tree(old)
