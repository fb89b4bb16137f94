"""Tell a build script of the machine that it builds for, and not of this one.

Scripts ask whether there is a GPU, which one, where CUDA is, and what the CPU can do. The honest answers
about the host would quietly give a CPU build for a CUDA cell, or code that other machines cannot run.
"""

from __future__ import annotations

import builtins
import io
import os
import re
import sys
from types import SimpleNamespace
from typing import Any, Callable

from ..compiler.toolkits import USUAL_FOLDER
from ..config import Config
from .imports import Finder
from .watch import note

_CPUINFO = "/proc/cpuinfo"


def install(config: Config, finder: Finder) -> None:
    finder.after("torch", lambda torch: _describe_gpu(config, torch))
    if config.cpu.baseline:
        finder.after("torch", lambda torch: _describe_cpu_in_torch(config, torch))
        finder.after("cpuinfo", lambda cpuinfo: _describe_cpu_in_cpuinfo(config, cpuinfo))
        builtins.open = io.open = _Open(config, io.open)  # type: ignore[assignment]
    finder.after("subprocess", lambda subprocess: _redirect_commands(config, subprocess))
    system = os.system
    os.system = lambda command: system(_redirected(config, os.fsdecode(command)))


def _answer(config: Config, owner: Any, name: str, value: object, topic: str = "") -> None:
    """Replace a function with one that returns `value`.

    torch's own code keeps the true answer, or it would try to start a GPU that is not there.
    """
    real = getattr(owner, name)

    def answer(*arguments: object, **options: object) -> object:
        frame = sys._getframe(1)
        is_torch = frame.f_globals.get("__name__", "").partition(".")[0] == "torch"
        # Except where it looks for archs, because the script has unset TORCH_CUDA_ARCH_LIST.
        if is_torch and frame.f_code.co_name != "_get_cuda_arch_flags":
            return real(*arguments, **options)
        if topic:
            note(config, topic)
        return value

    setattr(owner, name, answer)


def is_a_build_script() -> bool:
    """Tell whether a setup.py or a back end is importing torch. The user's own program is never misled."""
    frame: Any = sys._getframe()
    while frame:
        file = str(frame.f_globals.get("__file__"))
        if file.rpartition("/")[2] == "setup.py" and frame.f_globals.get("__name__") == "__main__":
            return True
        if file.endswith("/_in_process.py") or frame.f_code.co_name in ("build_wheel", "build_editable"):
            return True
        frame = frame.f_back
    return False


def _describe_gpu(config: Config, torch: Any) -> None:
    has_cuda = bool(config.cuda.version)
    if config.project.source:
        torch.version.cuda = config.cuda.version or None
    elif not is_a_build_script():
        return
    if has_cuda and not config.gpu:
        return
    _answer(config, torch.cuda, "is_available", has_cuda)
    _answer(config, torch.cuda, "device_count", int(has_cuda))
    _answer(config, torch.backends.cuda, "is_built", has_cuda)
    if has_cuda:
        major, minor = map(int, config.gpu.split("."))
        gpu = SimpleNamespace(major=major, minor=minor, name=f"sm_{major}{minor}")
        _answer(config, torch.cuda, "current_device", 0)
        _answer(config, torch.cuda, "get_device_capability", (major, minor), "gpu")
        _answer(config, torch.cuda, "get_device_name", gpu.name, "gpu")
        _answer(config, torch.cuda, "get_device_properties", gpu, "gpu")
        _answer(config, torch.cuda, "is_bf16_supported", major >= 8, "gpu")
        names = ["sm_" + arch.partition("+")[0].replace(".", "") for arch in config.cuda.archs]
        _answer(config, torch.cuda, "get_arch_list", names)


def _describe_cpu_in_torch(config: Config, torch: Any) -> None:
    if hasattr(torch.backends, "cpu"):
        flags = config.cpu.features
        level = "AVX512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "DEFAULT"
        _answer(config, torch.backends.cpu, "get_cpu_capability", level, "cpu")


def _describe_cpu_in_cpuinfo(config: Config, cpuinfo: Any) -> None:
    """Answer for py-cpuinfo, which would ask the processor itself."""
    if hasattr(cpuinfo, "get_cpu_info"):
        facts = {
            **dict.fromkeys(("brand_raw", "brand", "hz_advertised_friendly"), config.cpu.baseline),
            "arch": "ARM_8" if config.cpu.machine == "aarch64" else "X86_64",
            "arch_string_raw": config.cpu.machine,
            "bits": 64,
            "vendor_id_raw": config.cpu.vendor,
            "count": os.cpu_count(),
            "flags": config.cpu.features,
        }
        _answer(config, cpuinfo, "get_cpu_info", facts, "cpu")


def _redirected(config: Config, text: str) -> str:
    """Name our CPU and our toolkit, in a path or a command."""
    if config.cpu.baseline and _CPUINFO in text:
        note(config, "cpu")
        text = text.replace(_CPUINFO, str(config.layout.cpuinfo))
    if "/cuda" in text and (config.cuda.version or config.project.source):
        home = str(config.layout.cuda_home)
        text, count = re.subn(rf"(?<![^\s=:'\"]){USUAL_FOLDER}(?=/bin/)", lambda _: home, text)
        if count:
            note(config, "toolkit")
    return text


def _redirect_commands(config: Config, subprocess: Any) -> None:
    start = subprocess.Popen._execute_child

    def start_redirected(popen: object, command: Any, *rest: object) -> None:
        words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
        start(popen, [_redirected(config, os.fsdecode(word)) for word in words], *rest)

    subprocess.Popen._execute_child = start_redirected


class _Open:
    """Stands in for `open`. A function would become a method where a class keeps it as an attribute."""

    def __init__(self, config: Config, real: Callable[..., object]) -> None:
        self._config, self._real = config, real

    def __call__(self, file: object, *arguments: object, **options: object) -> object:
        if isinstance(file, (str, os.PathLike)) and os.fspath(file) == _CPUINFO:
            file = _redirected(self._config, _CPUINFO)
        return self._real(file, *arguments, **options)
