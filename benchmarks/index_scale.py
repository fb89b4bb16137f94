"""Index many artifacts, add one more, and publish, each with the real command in a process of its own.

    python benchmarks/index_scale.py [--count 10000]

The peer is the least that any indexer must do: hash each wheel and read its METADATA.
Exits 1 when a target is missed.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import artifacts as tiny
from torchkiln.index import tree
from torchkiln.model import table

PEER = """
import hashlib, pathlib, sys, zipfile
for file in pathlib.Path(sys.argv[1]).iterdir():
    hashlib.sha256(file.read_bytes())
    with zipfile.ZipFile(file) as wheel:
        wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA")))
"""
# Runs torchkiln, and fails if it opens an artifact that was in the tree before.
WATCHED = """
import sys
from torchkiln.cli import main
old = []
sys.addaudithook(lambda event, facts: event == "open" and str(facts[0]).endswith(".whl")
                 and "package" in str(facts[0]).rpartition("/")[2] and old.append(facts[0]))
status = main(sys.argv[1:])
sys.exit(f"opened {len(old)} old artifacts" if old else status)
"""
ADD_AS_A_BUILD_DOES = """
import pathlib, sys
from torchkiln.index import tree
from torchkiln.index.describe import describe
tree.add(pathlib.Path(sys.argv[1]), describe(pathlib.Path(sys.argv[2])))
"""
MEGABYTES = 500


def make_wheels(folder: Path, count: int) -> None:
    builds = {(build.release, build.variant): build for build in table.builds()}
    cells = [(build, python) for build in builds.values() for python in build.pythons]
    wanted = ((number, *cell) for number in itertools.count() for cell in cells)
    for number, build, python in itertools.islice(wanted, count):
        name, version = f"package{number // 3}", f"0.{number % 3}"
        tiny.wheel(folder, str(build.variant), build.version, name=name, version=version, python=python)


def add_results(dist: Path) -> None:
    files = [dist / artifact.path for artifact in tree.artifacts(dist)]
    tree.add_results(dist, [tiny.result(file, level) for file in files for level in ("import", "kernels")])


def measure(*words: object) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes."""
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {words}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--add-results", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.add_results:
        add_results(args.add_results)
        return 0
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        dist, kiln = ("--dist", work / "dist"), ("-m", "torchkiln")
        make_wheels(work / "wheels", args.count)
        first, second = (tiny.wheel(work, "cpu", name=name) for name in ("one-more", "two-more"))
        steps = [
            ("peer: hash and read each wheel", None, ("-c", PEER, work / "wheels")),
            (f"index --add, {args.count} wheels", 30, (*kiln, "index", *dist, "--add", work / "wheels")),
            ("take in two results for each", None, (__file__, "--add-results", work / "dist")),
            ("publish all to a folder", None, (*kiln, "publish", work / "site", *dist)),
            ("index, from the small files alone", 30, ("-c", WATCHED, "index", *dist)),
            ("index --add, one more", 3, ("-c", WATCHED, "index", *dist, "--add", first)),
            ("one more, as a build adds it", 3, ("-c", ADD_AS_A_BUILD_DOES, work / "dist", second)),
            ("publish two more", None, ("-c", WATCHED, "publish", work / "site", *dist, "--allow-untested")),
        ]
        print(f"{'':36}{'s':>7}{'CPU s':>7}{'x peer':>8}{'MB':>6}  target")
        peer, missed = None, False
        for title, limit, words in steps:
            seconds, cpu, megabytes = measure(*words)
            peer = peer or cpu
            met = limit is None or (seconds < limit and megabytes < MEGABYTES)
            missed |= not met
            target = f"{limit} s, {MEGABYTES} MB: {'met' if met else 'MISSED'}" if limit else ""
            print(
                f"{title:36}{seconds:7.1f}{cpu:7.1f}{cpu / peer:8.1f}{megabytes:6.0f}  {target}", flush=True
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
