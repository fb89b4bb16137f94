"""Read the machine's table of processes."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path


def status(process: str) -> list[str]:
    """Return the fields after a process's name: the second is its parent, and the twentieth its start."""
    return Path("/proc", process, "stat").read_text(errors="replace").rpartition(")")[2].split()


def with_descendants(processes: list[int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has ended
            children.setdefault(int(status(folder.name)[1]), []).append(int(folder.name))
    found = list(processes)
    for process in found:
        found += children.pop(process, [])
    return found
