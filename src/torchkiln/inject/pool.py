"""One pool of cores and memory for the compiles of every build on this machine."""

from __future__ import annotations

import os
import threading
import time
import zlib
from pathlib import Path
from typing import IO, Callable, Sequence

from . import resources
from .config import Pool

MEMORY_UNIT = 500 << 20
# What a file is taken to need in those units, until it or one beside it has been compiled.
MEMORY_COSTS = {"gcc": 3, "nvcc": 6}
_BUILD_LINES = 251  # each is a file that stays; two builds that get the same one share their turns


def here(pool: Pool) -> Pool:
    """Return this machine's pool, since the nodes of a cluster may share the cache."""
    folder = Path(pool.folder, resources.boot())
    folder.mkdir(parents=True, exist_ok=True)
    jobs = os.environ.get("MAX_JOBS", "")
    cores = pool.cores or (int(jobs) if jobs.isdecimal() else 0) or resources.cores()
    return Pool(str(folder), cores, pool.memory or max(1, resources.free_memory() // MEMORY_UNIT))


def wait_for_room(pool: Pool, memory: int, build: str) -> list[IO[str]]:
    """Take one core and some units of memory, each a locked file. Jobs wait in line, so none starves.

    Only one job of a build stands in the line for cores, so builds take turns however many jobs each starts.
    """
    folder = Path(pool.folder)
    # Lines for each MAX_JOBS, or a build that is held to one core would keep the others from the rest.
    with wait_in_line(folder / f"build-line{pool.cores}-{zlib.crc32(os.fsencode(build)) % _BUILD_LINES}"):
        core = _take(folder, "core", pool.cores, 1, line=f"core-line{pool.cores}")
    return core + _take(folder, "memory", pool.memory, min(memory, pool.memory), line="memory-line")


def side_by_side(pool: Pool, tasks: Sequence[Callable[[], None]], memory: int) -> None:
    """Run tasks on the caller's own core, and on those that no compile waits for. Raise the first failure.

    A task on another core reserves `memory` units.
    """
    waiting = list(reversed(tasks))
    failures: list[Exception] = []
    all_begun = threading.Event()

    def run_next() -> None:
        try:
            task = waiting.pop()
        except IndexError:
            all_begun.set()
            return
        try:
            task()
        except Exception as failure:
            failures.append(failure)
            waiting.clear()

    def help_out() -> None:
        while waiting:
            held = _spare_room(pool, memory)
            if held:
                run_next()
            for file in held:
                file.close()
            all_begun.wait(0.05 if held else 0.25)

    helpers = [threading.Thread(target=help_out, daemon=True) for _ in range(min(len(tasks), pool.cores) - 1)]
    for helper in helpers:
        helper.start()
    while not all_begun.is_set():
        run_next()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]


def _spare_room(pool: Pool, memory: int) -> list[IO[str]]:
    folder = Path(pool.folder)
    lines = _free(folder, [f"core-line{pool.cores}", "memory-line"], 2)
    held = _free(folder, _names("core", pool.cores), 1) if len(lines) == 2 else []
    held += _free(folder, _names("memory", pool.memory), memory) if held else []
    is_enough = len(held) == 1 + memory
    for file in lines if is_enough else lines + held:
        file.close()
    return held if is_enough else []


def wait_in_line(line: Path) -> IO[str]:
    """Wait until this file can be locked, and return it. Closing it lets the next in line go on."""
    import fcntl  # Windows lacks it, and imports this module only for its types

    turn = line.open("a")
    fcntl.flock(turn, fcntl.LOCK_EX)
    return turn


def _take(folder: Path, name: str, total: int, wanted: int, line: str) -> list[IO[str]]:
    with wait_in_line(folder / line):
        held = _free(folder, _names(name, total), wanted)
        while len(held) < wanted:
            time.sleep(0.02)
            held += _free(folder, _names(name, total), wanted - len(held))
        return held


def _names(name: str, total: int) -> list[str]:
    return [f"{name}{number}" for number in range(total)]


def _free(folder: Path, names: list[str], wanted: int) -> list[IO[str]]:
    """Lock up to `wanted` of those that nobody holds."""
    import fcntl

    held: list[IO[str]] = []
    for name in names:
        file = (folder / name).open("a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            continue
        held.append(file)
        if len(held) == wanted:
            break
    return held
