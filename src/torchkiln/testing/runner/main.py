"""The command line of a bundle's `run.py`."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torchkiln.testing.runner import levels, timing
from torchkiln.testing.runner.manifest import SCHEMA, BundledFile, Manifest
from torchkiln.testing.runner.placement import EnvironmentPool
from torchkiln.testing.runner.venvs import RunDirs


class Journal:
    """The results file. It is whole after every step, so a run that is cut short keeps what it has."""

    def __init__(self, path: Path, script: str, after: list[str]) -> None:
        self.results: list[dict[str, Any]] = []
        self.timings: list[dict[str, Any]] = []
        self.finished = False
        self._path = path
        self._script = script
        self._after = sorted({*after, *_earlier_runs(path)})
        self._run = os.urandom(8).hex()
        self._lock = threading.Lock()
        self._started = time.monotonic()

    def note(self, line: str) -> None:
        with self._lock:
            content = {
                "schema": SCHEMA,
                "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
                "run": self._run,
                "after": self._after,
                "finished": self.finished,
                "script": self._script,
                "results": self.results,
                "timings": self.timings,
            }
            partial = self._path.with_name(f".{self._path.name}.partial")
            partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
            partial.replace(self._path)
            text = f"[{time.monotonic() - self._started:5.1f} s] {line}"
            print(text.encode("ascii", "backslashreplace").decode(), flush=True)


def _earlier_runs(path: Path) -> list[str]:
    """Return the runs in the results file that this one replaces, which it is thus known to follow."""
    try:
        earlier = json.loads(path.read_bytes()) if path.is_file() else {}
        failed = [result["run"] for result in earlier["results"] if result["outcome"] == "failed"]
        return [str(run) for run in (*earlier["after"], earlier["run"], *failed)]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def main(bundle: Path) -> int:
    manifest = Manifest.read(bundle)
    args = _arguments(bundle)
    subjects = [
        bundled
        for bundled in manifest.subjects
        if bundled.under_test and any(word in bundled.file for word in args.only or [""])
    ]
    out, gates = args.out.resolve(), args.gates or manifest.gates
    journal = Journal(out, Path(manifest.script).name, manifest.after)
    if not subjects:
        print(f"error: no artifact has {' or '.join(args.only)} in its name", file=sys.stderr)
        return 2
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        journal.note(f"{' and '.join(gates)}: {len(subjects)} artifacts")
    except OSError as error:
        print(f"error: cannot write {out}: {error.strerror}\nfix:   name another with --out", file=sys.stderr)
        return 3
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as work:
        pool = EnvironmentPool(
            manifest, RunDirs(bundle, Path(work), out.with_name(f"{out.stem}-logs"), args.timeout)
        )

        def test(bundled: BundledFile) -> None:
            for result in levels.run(pool, bundled, smoke="smoke" in gates):
                journal.results.append(result)
                journal.note(_describe(result))

        if gates != ["bench"]:
            with ThreadPoolExecutor(args.jobs) as threads:
                list(threads.map(test, subjects))
        if "bench" in gates:
            # Tests and benchmarks share a bundle, though not every recipe has both.
            timed = [s for s in subjects if manifest.script or "bench" in manifest.suites[s.recipe].commands]
            timing.run(pool, timed or subjects, args.rounds, journal.timings, journal.note)
    journal.finished = True
    takers = [f"`torchkiln {gate} --results {out.name}`" for gate in gates if gate != "smoke"]
    journal.note(f"wrote {out}" + (f"; take it back with {' and '.join(takers)}" if takers else ""))
    passed = all(result["outcome"] == "passed" for result in journal.results)
    return 0 if passed and not any("error" in entry for entry in journal.timings) else 1


def _arguments(bundle: Path) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Test or time this bundle's artifacts. Run it with the Python that has the host's torch."
    )
    parser.add_argument(
        "gates", nargs="*", metavar="test|bench", help="default: what the bundle was made for"
    )
    out = (bundle if os.access(str(bundle), os.W_OK) else Path()) / "results.json"
    parser.add_argument("--out", type=Path, default=out, metavar="FILE", help=f"default: {out}")
    parser.add_argument("--only", action="append", metavar="TEXT", help="artifacts with this in their name")
    parser.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="artifacts tested at once (default: 1)"
    )
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="benchmark rounds (default: 3)")
    parser.add_argument(
        "--timeout", type=float, default=3600, metavar="S", help="for a command (default: 3600)"
    )
    args = parser.parse_args()
    if not set(args.gates) <= {"test", "bench"}:
        parser.error("name test, bench or both")
    if min(args.jobs, args.rounds, args.timeout) <= 0:
        parser.error("--jobs, --rounds and --timeout must be above 0")
    args.gates = list(dict.fromkeys(args.gates))
    return args


def _describe(result: dict[str, Any]) -> str:
    counts = [f"{result[kind]} {kind}" for kind in ("passed", "failed", "skipped") if result.get(kind)]
    facts = [
        f"{name} {result[name]}"
        for name in ("platform", "gpu", "driver", "torch", "image")
        if result.get(name)
    ]
    line = f"{result['artifact']}: {result['level']} {result['outcome'].upper()}"
    return "\n    ".join(
        filter(None, [line, ", ".join(counts + facts), *result.get("detail", "").splitlines()])
    )
