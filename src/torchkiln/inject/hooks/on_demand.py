"""Activates torchkiln's toolchain when Python is about to compile. `torchkiln env --uninstall` removes it.

`env --install` copies this file and `imports.py` into an environment, where they must outlast torchkiln.
"""

from __future__ import annotations

import os
import sys

from .imports import Finder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# By bare name only. ctypes runs gcc by its path to look for a library, which is no reason for a download.
_COMPILERS = ("c++", "cc", "cmake", "g++", "gcc", "make", "ninja", "nvcc")
_OF_TORCH = ("load", "load_inline", "CppExtension", "CUDAExtension", "is_ninja_available")
_CPP_EXTENSION = "torch.utils.cpp_extension"
_torchs_own: dict[str, Callable[..., object]] = {}
_replaced: dict[str, str | None] = {}  # the variables as they were before
_has_started = _has_failed = False


def install() -> None:
    global _has_started
    # Python reads a virtual environment's .pth files twice. In a build, torchkiln has its own hooks.
    if _has_started or "TORCHKILN_BUILD_CONFIG" in os.environ:
        return
    _has_started, finder = True, Finder()
    finder.after(_CPP_EXTENSION, _watch_torch)
    finder.after("subprocess", _watch_programs)
    finder.after("shutil", _watch_which)
    finder.after("setuptools.command.build_ext", lambda module: _activate_before(module.build_ext, "run"))
    for name in ("triton.runtime.build", "triton.common.build"):
        finder.after(name, lambda module: _activate_before(module, "_build"))


def _activate() -> None:
    global _has_failed
    if _has_failed or "torchkiln" in sys.modules or _is_active():
        return
    variables = _ask_torchkiln()
    if variables is None:
        _has_failed = True
        return
    for name, value in variables.items():
        _replaced.setdefault(name, os.environ.get(name))
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "_torchkiln" not in sys.modules:
        sys.path.append(os.environ["PYTHONPATH"].partition(":")[0])
        # The hooks wrap torch's own functions, and ours then go around theirs.
        if _torchs_own:
            vars(sys.modules[_CPP_EXTENSION]).update(_torchs_own)
        __import__("_torchkiln.hooks").hooks.install()
        if _torchs_own:
            _watch_torch(sys.modules[_CPP_EXTENSION])


def _is_active() -> bool:
    """Tell whether this process has a toolchain, of which the cache has lost no part since."""
    from pathlib import Path

    folder = os.environ.get("TORCHKILN_ACTIVE")
    parts = list(Path(folder, "uses").glob("*")) if folder else []
    return bool(parts) and all(part.exists() for part in parts)


def _ask_torchkiln() -> dict[str, str | None] | None:
    """Return the toolchain's variables. None if torchkiln is gone, or has printed why it cannot."""
    import json
    import subprocess
    from pathlib import Path

    asked = json.loads(Path(__file__).with_name("command.json").read_bytes())
    if not all(map(os.path.exists, asked["needs"])):
        return None
    command = [*asked["command"], "--interpreter", sys.executable]
    with subprocess.Popen(
        command,
        env={**asked["variables"], **os.environ},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as child:
        # Through Python's stream, which a notebook shows.
        for line in child.stderr or ():
            print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        printed = child.communicate()[0]
    return None if child.returncode else dict(json.loads(printed))


def _activate_before(owner: Any, name: str) -> None:
    import functools

    function = getattr(owner, name, None)
    if function:

        @functools.wraps(function)
        def activated(*arguments: object, **options: object) -> object:
            _activate()
            return function(*arguments, **options)

        setattr(owner, name, activated)


def _watch_torch(cpp_extension: Any) -> None:
    import functools

    def watch(name: str) -> None:
        _torchs_own[name] = vars(cpp_extension)[name]

        @functools.wraps(_torchs_own[name])
        def activated(*arguments: object, **options: object) -> object:
            _activate()
            return _torchs_own[name](*arguments, **options)

        setattr(cpp_extension, name, activated)

    class Watched(type(sys)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> object:
            # A script compiles no kernels if it finds no toolkit here.
            if name == "CUDA_HOME":
                _activate()
            return super().__getattribute__(name)

    for name in _OF_TORCH:
        watch(name)
    cpp_extension.__class__ = Watched


def _watch_programs(subprocess: Any) -> None:
    import functools

    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def activated(self: object, args: Any, *rest: object, **options: Any) -> None:
        first = args if isinstance(args, str) else args[0] if isinstance(args, (list, tuple)) and args else ""
        if _starts_a_compiler(str(first)):
            _activate()
        given = options.get("env")
        if _replaced and given is not None and given.get("PATH") == _replaced.get("PATH"):
            # A copy of the environment from before the toolchain.
            stale = (name for name, value in _replaced.items() if given.get(name) == value)
            options["env"] = {**given, **{name: os.environ[name] for name in stale if name in os.environ}}
        start(self, args, *rest, **options)

    subprocess.Popen.__init__ = activated


def _starts_a_compiler(line: str) -> bool:
    commands = line.replace("&&", ";").split(";")
    return any(command.split()[0] in _COMPILERS for command in commands if command.strip())


def _watch_which(shutil: Any) -> None:
    import functools

    which = shutil.which

    @functools.wraps(which)
    def activated(cmd: object, *rest: object, **options: object) -> object:
        if cmd == "nvcc" and not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            _activate()
        return which(cmd, *rest, **options)

    shutil.which = activated
