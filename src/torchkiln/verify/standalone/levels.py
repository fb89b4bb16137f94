"""Run an artifact's tests, and say which level they earn."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from typing import Any

from . import junit, machine, witness
from .placement import HIDE_GPU, Place, Placer, gpu_obstacle
from .plan import Failure, Skip, Subject

_PYTEST_RAN_NOTHING = 5


def run(placer: Placer, subject: Subject, *, smoke: bool) -> Iterator[dict[str, Any]]:
    # A CUDA artifact has its `import` level from the build, and a GPU host's time is dear.
    if subject.interpreter or subject.variant == "cpu":
        result = _Attempt(placer, subject, "smoke" if smoke else "import").finish()
        yield result
        if result["outcome"] != "passed":
            return
    if subject.variant != "cpu":
        yield _Attempt(placer, subject, "gpu").finish()


class _Attempt:
    """One result in the making."""

    def __init__(self, placer: Placer, subject: Subject, kind: str) -> None:
        self._placer = placer
        self._subject = subject
        self._kind = kind
        self._suite = placer.plan.suites[subject.recipe]
        self._result: dict[str, Any] = {"schema": 1, "artifact": subject.file, "sha256": subject.sha256}
        self._result["level"] = "full" if kind == "gpu" else "import"

    def finish(self) -> dict[str, Any]:
        try:
            if self._kind == "gpu":
                self._on_gpu()
            else:
                self._on_import()
            self._result["outcome"] = "passed"
        except Failure as failure:
            self._result.update(outcome="failed", detail=str(failure))
        except Skip as skip:
            self._result.update(outcome="skipped", detail=str(skip), image=None)
        return {**self._result, "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}

    def _on_import(self) -> None:
        misfit = self._placer.misfit(self._subject)
        if misfit:
            raise Skip(misfit)
        site = self._placer.installed(self._subject)
        self._result.update(torch=site.facts["torch"], python=site.facts["python"])
        kind = self._kind if self._kind in self._suite.commands else "import"
        if kind in self._suite.commands:
            # Suites that add CUDA cases when they see a GPU must not see one that this build cannot use.
            self._judge(kind, Place(site, HIDE_GPU if gpu_obstacle(self._subject, site.facts) else {}))
        elif self._subject.imports:
            self._result["passed"] = len(self._subject.imports)
        else:
            raise Skip("it has no module to import, and its recipe has no test.command")

    def _on_gpu(self) -> None:
        commands = self._suite.commands
        if "full" not in commands and "kernels" not in commands:
            raise Skip("its recipe has no test.gpu-command")
        obstacle = self._placer.misfit(self._subject)
        if not obstacle and not self._subject.interpreter:
            obstacle = gpu_obstacle(self._subject, self._placer.host().facts)
        if not obstacle:
            site = self._placer.installed(self._subject)
            obstacle = gpu_obstacle(self._subject, site.facts)
            if not obstacle and "full" in commands:
                self._judge("full", Place(site, {}))
                return
            if not obstacle:
                self._judge("kernels", self._placer.unpacked(self._subject, site))
                return
        if "kernels" not in commands:
            raise Skip(obstacle)
        self._result["level"] = "kernels"
        self._judge("kernels", self._placer.hosted(self._subject, obstacle))

    def _judge(self, kind: str, place: Place) -> None:
        facts, shop = place.site.facts, self._placer.shop
        variables, watch = dict(place.variables), shop.scratch()
        if self._kind == "gpu":
            image = machine.image(self._subject.device_code, facts["capability"])
            self._result.update(level=kind, torch=facts["torch"], python=facts["python"])
            self._result.update(gpu=facts["gpu"], driver=machine.driver(), image=image)
            shutil.copyfile(witness.__file__, str(watch / "sitecustomize.py"))
            variables["PYTHONPATH"] = str(watch)
        command = self._suite.commands[kind]
        ran, file = place.site.run_suite(self._suite, command, shop.log(self._subject), variables)
        report = junit.read(file)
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
        elif kind == "full" and report.skips and not report.images and not (watch / witness.MARK).exists():
            raise Skip(f"the tests that passed never used the GPU, and it skipped {report.skips[0]}")
