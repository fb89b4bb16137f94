"""Facts about the machine that torch does not tell, and which device code a GPU runs."""

from __future__ import annotations

import platform
import re
import subprocess
from contextlib import suppress
from functools import lru_cache
from pathlib import Path


@lru_cache(maxsize=None)
def driver() -> str | None:
    texts = []
    with suppress(OSError):
        texts.append(Path("/proc/driver/nvidia/version").read_text().partition("\n")[0])
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        texts.insert(0, subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout)
    found = re.search(r"\b\d{3,}\.\d+(?:\.\d+)?", "\n".join(texts))
    return found[0] if found else None


def processor() -> str:
    with suppress(OSError):
        found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        if found:
            return found[1].strip()
    return platform.machine()


def image(device_code: list[str], capability: list[int]) -> str | None:
    """What the driver picks: the newest cubin of the GPU's major, else the newest PTX that is not too new."""
    gpu = (capability[0], capability[1])
    usable = []
    for arch in device_code:
        match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", arch)
        if not match:
            continue
        is_cubin, version, suffix = match[1] == "sm", (int(match[2]), int(match[3])), match[4]
        oldest = gpu if suffix == "a" else (gpu[0], 0) if is_cubin or suffix else (0, 0)
        if oldest <= version <= gpu:
            usable.append((is_cubin, version, arch))
    if not usable:
        return None
    is_cubin, _, arch = max(usable)
    return f"cubin {arch}" if is_cubin else f"PTX {arch} through the JIT"
