"""Run an artifact's tests, and say which level it passes."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from torchkiln.testing.runner import cuda_marker, machine
from torchkiln.testing.runner.manifest import BundledFile, Failure, Skip
from torchkiln.testing.runner.placement import HIDE_GPU, EnvironmentPool, Placement, gpu_obstacle

_PYTEST_RAN_NOTHING = 5


def run(pool: EnvironmentPool, bundled: BundledFile, *, smoke: bool) -> Iterator[dict[str, Any]]:
    # A CUDA artifact usually has its `import` level from the build, and a GPU host's time is dear.
    if bundled.interpreter or not bundled.cuda_major or (bundled.needs_import and not pool.misfit(bundled)):
        result = _Attempt(pool, bundled, "smoke" if smoke else "import", smoke).finish()
        yield result
        if result["outcome"] != "passed":
            return
    if bundled.cuda_major is not None:
        yield _Attempt(pool, bundled, "gpu", smoke).finish()


class _Attempt:
    """One result in the making."""

    def __init__(self, pool: EnvironmentPool, bundled: BundledFile, kind: str, smoke: bool) -> None:
        self._pool = pool
        self._bundled = bundled
        self._kind = kind
        self._suite = pool.manifest.suites[bundled.recipe]
        self._result: dict[str, Any] = {"schema": 1, "artifact": bundled.file, "sha256": bundled.sha256}
        gpu_level = "kernels" if self._suite.commands.keys() & {"full", "kernels"} == {"kernels"} else "full"
        self._result.update(level=gpu_level if kind == "gpu" else "import", smoke=smoke)

    def finish(self) -> dict[str, Any]:
        try:
            if self._kind == "gpu":
                self._on_gpu()
            else:
                self._on_import()
            self._result["outcome"] = "passed"
        except Failure as failure:
            self._result.update(outcome="failed", detail=str(failure))
            if failure.facts:
                self._note(failure.facts, with_gpu=self._kind == "gpu")
        except Skip as skip:
            self._result.update(outcome="skipped", detail=str(skip), image=None)
        return {
            **self._result,
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "tests": self._suite.fingerprints["smoke" if self._kind == "smoke" else self._result["level"]],
            "run": os.urandom(8).hex(),
        }

    def _note(self, facts: dict[str, Any], *, with_gpu: bool) -> None:
        self._result.update(torch=facts["torch"], python=facts["python"], **machine.place(facts["machine"]))
        if with_gpu and "gpu" in facts:
            self._result.update(gpu=facts["gpu"], driver=machine.driver())

    def _on_import(self) -> None:
        misfit = self._pool.misfit(self._bundled)
        if misfit:
            raise Skip(misfit)
        env = self._pool.installed(self._bundled)
        # Suites that add CUDA cases when they see a GPU must not see one that this build cannot use.
        sees_gpu = not gpu_obstacle(self._bundled, env.facts)
        self._note(env.facts, with_gpu=sees_gpu)
        kind = self._kind if self._kind in self._suite.commands else "import"
        if kind in self._suite.commands:
            self._judge(kind, Placement(env, {} if sees_gpu else HIDE_GPU))
        elif self._bundled.imports:
            self._result["passed"] = len(self._bundled.imports)
        else:
            raise Skip("it has no module to import, and its recipe has no test.command")

    def _on_gpu(self) -> None:
        commands = self._suite.commands
        if "full" not in commands and "kernels" not in commands:
            raise Skip("its recipe has no test.gpu-command")
        obstacle = self._pool.misfit(self._bundled)
        if not obstacle and not self._bundled.interpreter:
            obstacle = gpu_obstacle(self._bundled, self._pool.host().facts)
        if not obstacle:
            env = self._pool.installed(self._bundled)
            obstacle = gpu_obstacle(self._bundled, env.facts)
            if not obstacle and "full" in commands:
                self._judge("full", Placement(env, {}))
                return
            if not obstacle:
                self._judge("kernels", self._pool.unpacked(self._bundled, env))
                return
        if "kernels" not in commands:
            raise Skip(obstacle)
        self._result["level"] = "kernels"
        self._judge("kernels", self._pool.launched(self._bundled, obstacle))

    def _judge(self, kind: str, place: Placement) -> None:
        try:
            self._run_command(kind, place)
        except Failure as failure:
            raise place.env.doubt(failure) from None
        if place.env.lacking:
            self._result["detail"] = f"this host lacks all or part of {', '.join(place.env.lacking)}"

    def _run_command(self, kind: str, place: Placement) -> None:
        facts, dirs = place.env.facts, self._pool.dirs
        variables, watch = dict(place.variables), dirs.scratch()
        if self._kind == "gpu":
            self._note(facts, with_gpu=True)
            self._result.update(level=kind, image=machine.image(self._bundled.device_code, facts["arch"]))
            shutil.copyfile(cuda_marker.__file__, str(watch / "sitecustomize.py"))
            variables["PYTHONPATH"] = str(watch)
        command = self._suite.commands[kind]
        ran, file = place.env.run_suite(self._suite, command, dirs.log(self._bundled), variables)
        report = read_junit(file)
        if report:
            self._result.update(passed=report.passed, failed=len(report.failures), skipped=len(report.skips))
        if report and report.images and self._kind == "gpu":
            self._result["image"] = ", ".join(report.images)
        if report and report.failures:
            raise Failure("\n".join(report.failures[:3]))
        if report and report.skips and not report.passed and ran.status in (0, _PYTEST_RAN_NOTHING):
            raise Skip(f"every test was skipped, such as {report.skips[0]}")
        if ran.status:
            raise Failure(ran.cause())
        if kind == "smoke" and not file.exists():
            self._result["passed"] = 1
        elif not report:
            raise Failure("the command wrote no JUnit XML to $TORCHKILN_RESULT")
        elif not report.passed:
            raise Failure("the command ran no test")
        elif (
            kind == "full" and report.skips and not report.images and not (watch / cuda_marker.MARK).exists()
        ):
            raise Skip(f"the tests that passed never used the GPU, and it skipped {report.skips[0]}")


@dataclass
class JUnitReport:
    passed: int = 0
    failures: list[str] = field(default_factory=list)  # each test's name and message
    skips: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)  # values of the property `image`


def read_junit(path: Path) -> JUnitReport | None:
    """Counts the test cases themselves, not the totals that the file claims. None if it is unreadable."""
    try:
        root = ElementTree.parse(str(path)).getroot()
    except (OSError, ValueError, LookupError, ElementTree.ParseError):
        return None
    report = JUnitReport()
    for case in root.iter("testcase"):
        faults = case.findall("failure") + case.findall("error")
        skips = case.findall("skipped")
        if faults:
            report.failures.append(_explain(case, faults[0]))
        elif skips or case.get("status") in ("notrun", "disabled"):
            report.skips.append(_explain(case, skips[0] if skips else case))
        else:
            report.passed += 1
    images = (entry.get("value", "") for entry in root.iter("property") if entry.get("name") == "image")
    report.images = list(dict.fromkeys(filter(None, images)))
    return report


def _explain(case: ElementTree.Element, outcome: ElementTree.Element) -> str:
    # pytest's message for a module that does not import is only "collection failure".
    marked = [line[1:].strip() for line in (outcome.text or "").splitlines() if line.startswith("E  ")]
    lines = marked or (outcome.get("message") or outcome.text or "").strip().splitlines()
    return f"{case.get('name', 'a test')}: {' '.join(' '.join(lines[:4]).split())}"[:300]
