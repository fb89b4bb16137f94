"""Run the standalone runner on this machine, each artifact under its own torch."""

import sys
from collections.abc import Sequence
from pathlib import Path

from torchkiln import process, report, settings
from torchkiln.errors import Failed, disk_full
from torchkiln.model import read_json
from torchkiln.recipes.schema import StagedSource
from torchkiln.store import cache
from torchkiln.verify import environments
from torchkiln.verify.candidates import Candidate
from torchkiln.verify.outcome import Outcome
from torchkiln.verify.packing import Packer


def run(
    gate: str,
    candidates: Sequence[Candidate],
    log: Path,
    *,
    hosts: Sequence[Candidate] = (),
    source: StagedSource | None = None,
    script: Path | None = None,
    options: Sequence[str] = (),
) -> Outcome:
    """`hosts` run the kernels of those whose own torch cannot use the GPU."""
    with cache.workspace() as work:
        packer = Packer(work / "bundle", gate)
        if script:
            packer.add_script(script)
        for number, candidate in enumerate([*hosts, *(one for one in candidates if one not in hosts)]):
            packer.add_suite(candidate.recipe, source)
            prepared = environments.prepare(candidate, work / f"environment{number}")
            packer.add(candidate, prepared, under_test=candidate in candidates, is_host=candidate in hosts)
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
        if not results.exists() or not (outcome := read_json(Outcome, results)).finished:
            raise Failed(f"the test runner stopped early:\n{done.tail()}\nfull log: {log}")
        return outcome
