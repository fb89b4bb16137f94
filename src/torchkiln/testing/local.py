"""Run the runner on this machine, each artifact under its own torch."""

import sys
from collections.abc import Sequence
from pathlib import Path

from torchkiln import process, report, settings
from torchkiln.errors import Failed, disk_full
from torchkiln.model.codec import read_json
from torchkiln.model.results import TestResult
from torchkiln.recipes.schema import SourceOf, StagedSource
from torchkiln.store import cache
from torchkiln.testing import environments
from torchkiln.testing.job import TestJob
from torchkiln.testing.packing import Packer
from torchkiln.testing.run_report import RunReport


def run(
    gate: str,
    jobs: Sequence[TestJob],
    log: Path,
    source_of: SourceOf,
    *,
    launchers: Sequence[TestJob] = (),
    script: Path | None = None,
    options: Sequence[str] = (),
) -> RunReport:
    """`launchers` run the kernels of those whose own torch cannot use the GPU."""
    with cache.workspace() as work:
        packer = Packer(work / "bundle", gate, source_of)
        if script:
            packer.add_script(script)
        for number, job in enumerate([*launchers, *(one for one in jobs if one not in launchers)]):
            prepared = environments.prepare(job, work / f"environment{number}")
            packer.add(job, prepared, under_test=job in jobs, is_launcher=job in launchers)
        results = work / "results.json"
        done = process.run(
            [sys.executable, "-E", packer.finish(), "--out", results, *options],
            env={**settings.environment(), "TMPDIR": str(work)},
            log=log,
            check=False,
        )
        written = "".join(path.read_text(errors="replace") for path in sorted(work.glob("results-logs/*")))
        with log.open("a", encoding="utf-8") as file:
            file.write(report.redact(written))
        if done.status and "No space left on device" in written:
            raise disk_full("a test could not write")
        if not results.exists() or not (written_report := read_json(RunReport, results)).finished:
            raise Failed(f"the test runner stopped early:\n{done.tail()}\nfull log: {log}")
        return written_report


def smoke_test(job: TestJob, source: StagedSource, log: Path) -> list[TestResult]:
    """Install from a scratch index, import and test; on the GPU too, where its torch can use one."""
    return list(run("smoke", [job], log, lambda _: source).results)


def error_of(results: Sequence[TestResult], log: Path) -> Failed | None:
    for result in results:
        if result.outcome == "failed" or (result.level == "import" and result.outcome != "passed"):
            return Failed(
                f"{result.artifact} did not pass its smoke test: {result.detail}\nfull log: {log}",
                "correct the package or the recipe's [test] table",
            )
    return None
