"""Describes the cell, not the build host, to a project's build script, and notes what the script asks.

Scripts ask whether there is a GPU, which one, where CUDA is, and what the CPU can do. The honest answers
about the host would quietly give a CPU build for a CUDA cell, or code that other machines cannot run.
"""

from __future__ import annotations

import builtins
import io
import json
import os
import sys
import warnings
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

_CPUINFO = "/proc/cpuinfo"
_config: dict[str, Any] = {}


class _AroundImport:
    """Each adjustment gets a module, and a function that runs its code."""

    def __init__(self, adjustments: dict[str, Callable[[Any, Callable[[], None]], None]]) -> None:
        self._adjustments = adjustments

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self._adjustments:
            return None
        import importlib.util

        adjust = self._adjustments.pop(name)
        spec: Any = importlib.util.find_spec(name)
        # A script may only look whether the module is there, and import it later.
        self._adjustments[name] = adjust
        if not spec or not spec.loader:
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: adjust(module, lambda: execute(module))
        return spec


def _note(topic: str, text: str = "", mode: int = os.O_APPEND) -> None:
    descriptor = os.open(f"{_config['asked']}/{topic}", os.O_WRONLY | os.O_CREAT | mode, 0o644)
    os.write(descriptor, os.fsencode(text))
    os.close(descriptor)


def _answer(owner: Any, name: str, value: object, topic: str | None = None) -> None:
    """torch's own code keeps the true answer, or it would try to start a GPU that is not there."""
    real = getattr(owner, name)

    def answer(*arguments: object, **options: object) -> object:
        frame = sys._getframe(1)
        is_torch = frame.f_globals.get("__name__", "").partition(".")[0] == "torch"
        # Except where it looks for archs, because the script has unset TORCH_CUDA_ARCH_LIST.
        if is_torch and frame.f_code.co_name != "_get_cuda_arch_flags":
            return real(*arguments, **options)
        if topic:
            _note(topic)
        return value

    setattr(owner, name, answer)


def _adjust_torch(torch: Any, execute: Callable[[], None]) -> None:
    execute()
    variant = os.environ["TORCHKILN_BUILD_VARIANT"]
    has_cuda = variant != "cpu"
    torch.version.cuda = f"{variant[2:-1]}.{variant[-1]}" if has_cuda else None
    _answer(torch.cuda, "is_available", has_cuda)
    _answer(torch.cuda, "device_count", int(has_cuda))
    _answer(torch.backends.cuda, "is_built", has_cuda)
    if hasattr(torch.backends, "cpu"):
        flags = _config["cpu_features"]
        level = "AVX512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "DEFAULT"
        _answer(torch.backends.cpu, "get_cpu_capability", level, "cpu")
    if has_cuda:
        major, minor = (int(part) for part in _config["gpu"].split("."))
        name = f"sm_{major}{minor}"
        _answer(torch.cuda, "current_device", 0)
        _answer(torch.cuda, "get_device_capability", (major, minor), "gpu")
        _answer(torch.cuda, "get_device_name", name, "gpu")
        _answer(
            torch.cuda, "get_device_properties", SimpleNamespace(major=major, minor=minor, name=name), "gpu"
        )
        _answer(torch.cuda, "is_bf16_supported", major >= 8, "gpu")
        names = ["sm_" + arch.partition("+")[0].replace(".", "") for arch in _config["archs"]]
        _answer(torch.cuda, "get_arch_list", names)


def _adjust_cpp_extension(cpp_extension: Any, execute: Callable[[], None]) -> None:
    is_old = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2])) < (2, 3)
    is_stub = is_old and _lend_packaging()
    try:
        execute()
    finally:
        if is_stub:
            del sys.modules["pkg_resources"]
    # Left alone, torch falls back on /usr/local/cuda.
    cpp_extension.CUDA_HOME = os.environ.get("CUDA_HOME")
    arch_flags: Any = getattr(cpp_extension, "_get_cuda_arch_flags", None)

    def known_arch_flags(*arguments: object, **options: object) -> object:
        try:
            return arch_flags(*arguments, **options)
        except ValueError:
            # torch refuses some archs that nvcc has, such as 10.0f. With no flags, nvcc gets the cell's.
            if os.environ.get("TORCH_CUDA_ARCH_LIST") != ";".join(_config["archs"]):
                raise
            return []

    cpp_extension._get_cuda_arch_flags = known_arch_flags


def _lend_packaging() -> bool:
    """Before 2.3, torch imports `packaging` through pkg_resources. Returns whether that is a stub.

    setuptools 70 took the name out of pkg_resources, and 82 dropped the module.
    """
    import packaging.version

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = __import__("pkg_resources")
    except ImportError:
        module = sys.modules["pkg_resources"] = ModuleType("pkg_resources")
    vars(module).setdefault("packaging", packaging)
    return module.__spec__ is None


def _adjust_cpuinfo(cpuinfo: Any, execute: Callable[[], None]) -> None:
    """py-cpuinfo asks the processor itself."""
    execute()
    if hasattr(cpuinfo, "get_cpu_info"):
        names = dict.fromkeys(("brand_raw", "brand", "hz_advertised_friendly"), _config["cpu_baseline"])
        arch = {"aarch64": "ARM_8"}.get(_config["machine"], "X86_64")
        machine = {
            "arch": arch,
            "arch_string_raw": _config["machine"],
            "bits": 64,
            "vendor_id_raw": _config["vendor"],
        }
        facts = {**names, **machine, "count": os.cpu_count(), "flags": _config["cpu_features"]}
        _answer(cpuinfo, "get_cpu_info", facts, "cpu")


def _redirected(text: str) -> str:
    """Name the cell's CPU and toolkit, in a path or a command."""
    if _CPUINFO in text:
        _note("cpu")
        text = text.replace(_CPUINFO, _config["cpuinfo"])
    if "/cuda" in text:
        import re

        home = f"{_config['work']}/cuda"
        text, count = re.subn(rf"(?<![^\s=:'\"]){_config['usual_cuda']}(?=/bin/)", lambda _: home, text)
        if count:
            _note("toolkit")
    return text


def _adjust_subprocess(subprocess: Any, execute: Callable[[], None]) -> None:
    execute()
    start = subprocess.Popen._execute_child

    def start_redirected(popen: object, command: Any, *rest: object) -> None:
        words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
        start(popen, [_redirected(os.fsdecode(word)) for word in words], *rest)

    subprocess.Popen._execute_child = start_redirected


def _adjust_build_ext(build_ext: Any, execute: Callable[[], None]) -> None:
    execute()
    run = build_ext.build_ext.run

    def list_and_run(command: Any) -> None:
        sources = [os.path.realpath(name) for one in command.extensions or () for name in one.sources]
        _note("sources", "".join(f"{name}\0" for name in sources), os.O_TRUNC)
        run(command)

    build_ext.build_ext.run = list_and_run


class _Open:
    """No function, which would become a method where a class keeps `open` as an attribute."""

    def __init__(self, real: Callable[..., object]) -> None:
        self._real = real

    def __call__(self, file: object, *arguments: object, **options: object) -> object:
        if isinstance(file, (str, os.PathLike)) and os.fspath(file) == _CPUINFO:
            _note("cpu")
            file = _config["cpuinfo"]
        return self._real(file, *arguments, **options)


def _watch_variables() -> None:
    """Note the withheld variables that the project's own code looks for."""
    kind: Any = type(os.environ)
    get, withheld = kind.__getitem__, set(_config["withheld"])

    def watched(variables: object, name: str) -> object:
        if name in withheld:
            frame: Any = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            if os.path.realpath(frame.f_globals.get("__file__", "/")).startswith(_config["source"] + "/"):
                _note("variables", f"{name}\n")
        return get(variables, name)

    kind.__getitem__ = watched


def _install(config_file: str) -> None:
    with open(config_file, "rb") as file:  # noqa: PTH123
        _config.update(json.load(file))
    adjustments: dict[str, Callable[[Any, Callable[[], None]], None]] = {
        "torch": _adjust_torch,
        "torch.utils.cpp_extension": _adjust_cpp_extension,
        "cpuinfo": _adjust_cpuinfo,
        "subprocess": _adjust_subprocess,
        "setuptools.command.build_ext": _adjust_build_ext,
    }
    if _config["cross"]:
        run_hosts = __import__("_torchkiln_cross").install(_config["cross"])
        adjustments["torch"] = lambda torch, _: _adjust_torch(torch, lambda: run_hosts(torch))
    for name in adjustments.keys() & sys.modules.keys():
        adjustments.pop(name)(sys.modules[name], lambda: None)
    sys.meta_path.insert(0, _AroundImport(adjustments))
    builtins.open = io.open = _Open(io.open)  # type: ignore[assignment]
    system = os.system
    os.system = lambda command: system(_redirected(os.fsdecode(command)))
    _watch_variables()


if "TORCHKILN_BUILD_CONFIG" in os.environ:
    _install(os.environ["TORCHKILN_BUILD_CONFIG"])
