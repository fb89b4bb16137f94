"""The cores and memory that this process may use, after any cgroup's limits."""

from __future__ import annotations

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Iterator


def cores(root: Path = Path("/")) -> int:
    limits = [len(os.sched_getaffinity(0))]
    for group in _cgroups(root, "cpu"):
        share = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(share) == 2:
            limits.append(math.ceil(share[0] / share[1]))
    return min(limits)


def free_memory(root: Path = Path("/")) -> int:
    """Bytes. File pages count as free, since the kernel drops them on demand."""
    limits = [_field(root / "proc/meminfo", "MemAvailable:") * 1024 or 4 << 30]
    for group in _cgroups(root, "memory"):
        for limit in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes"):
            used = _field(group / "memory.stat", "anon") + _field(group / "memory.stat", "total_rss")
            limits.append(max(limit - used, 0))
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups, v1 and v2, and their parents: a limit on any of them binds."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _field(path: Path, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", _text(path), re.MULTILINE)
    return int(match[1]) if match else 0


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def cpu_features() -> set[str] | None:
    """As /proc/cpuinfo names them. None where it does not say."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((set(line.split()[2:]) for line in lines if line.startswith("flags")), None)
    return None


def processor() -> str:
    """Return what decides the meaning of `-march=native` here."""
    first = _text(Path("/proc/cpuinfo")).partition("\n\n")[0]
    return "\n".join(
        re.findall(r"(?m)^(?:vendor_id|cpu family|model|flags|cache size|CPU [a-z]+|Features).*", first)
    )


def boot() -> str:
    """Return a name that all processes on this machine share, in containers too, and no other machine has."""
    return _text(Path("/proc/sys/kernel/random/boot_id")).strip() or os.uname().nodename
