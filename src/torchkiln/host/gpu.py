"""The NVIDIA driver and the GPUs, asked of the driver itself. Needs neither torch nor a toolkit."""

import json
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln import process
from torchkiln.errors import KilnError
from torchkiln.model import platforms
from torchkiln.process import SCRIPTS

_SCRIPT = SCRIPTS / "describe_gpus.py"
_KERNEL_MODULE = Path("/proc/driver/nvidia/version")
_TIMEOUT = 60


@dataclass(frozen=True)
class Driver:
    version: str  # "580.65.06", or "unknown"
    cuda: str  # the newest CUDA that it supports


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str


@dataclass(frozen=True)
class Survey:
    driver: Driver | None = None
    gpus: tuple[Gpu, ...] = ()
    problem: str | None = None  # why CUDA programs cannot use the GPUs


def driver() -> Driver | None:
    return survey().driver


def gpus() -> list[Gpu]:
    """Those that a program started now could use, so CUDA_VISIBLE_DEVICES counts."""
    found = survey()
    return [] if found.problem else list(found.gpus)


def survey() -> Survey:
    # A child asks, so that a broken driver cannot hang or crash us, and we hold no GPU open.
    try:
        lines = process.run([sys.executable, "-IS", _SCRIPT], timeout=_TIMEOUT).stdout.splitlines()
        answer = json.loads(lines[-1])
    except (KilnError, ValueError, IndexError):
        return Survey(problem="the driver's library crashes or does not answer")
    if answer is None:
        return _from_nvidia_smi()
    return Survey(
        Driver(answer["version"] or _kernel_module_version(), answer["cuda"]),
        tuple(Gpu(**gpu) for gpu in answer["gpus"]),
        answer["problem"],
    )


def _kernel_module_version() -> str:
    with suppress(OSError):
        if match := re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", _KERNEL_MODULE.read_text(errors="replace")):
            return match[1]
    return "unknown"


def _from_nvidia_smi() -> Survey:
    """A container can be given nvidia-smi, and still lack the library that CUDA programs need.

    On Windows, nvidia-smi is all that is asked.
    """
    program = shutil.which("nvidia-smi")
    if program is None:
        return Survey()
    query = ["--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        banner = process.run([program], timeout=_TIMEOUT).stdout
        listing = process.run([program, *query], timeout=_TIMEOUT).stdout
    except KilnError:
        return Survey()
    cuda = re.search(r"CUDA Version: *(\d+\.\d+)", banner)
    rows = re.findall(r"^(.+), *(\d+\.\d), *([\d.]+)\s*$", listing, re.MULTILINE)
    if not rows:
        return Survey()
    return Survey(
        Driver(rows[0][2], cuda[1]) if cuda else None,
        tuple(Gpu(name, arch) for name, arch, _ in rows),
        "nvidia-smi sees a GPU, but libcuda.so.1 cannot be loaded" if platforms.is_linux() else None,
    )
