"""Put the hook of `env --install` into an environment, or take it out."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torchkiln
from torchkiln import settings
from torchkiln.host.interpreter import Interpreter
from torchkiln.store import atomic, cache
from torchkiln.toolchain.activation import CODE

_PACKAGE = "_torchkiln_hook"


def install(interpreter: Interpreter, options: Sequence[str]) -> Path:
    """`options` are those of `torchkiln env` that the hook passes. Return the file that starts it."""
    folder, start = _places(interpreter)
    atomic.copy(CODE / "hooks/on_demand.py", folder / "__init__.py")
    atomic.copy(CODE / "hooks/imports.py", folder / "imports.py")
    # Isolated, so that the notebook's folder and its PYTHONPATH cannot hide torchkiln's own packages.
    package = Path(torchkiln.__file__).parent
    code = f"import sys; sys.path.append({str(package.parent)!a}); import torchkiln.__main__"
    command = [sys.executable, "-E", "-P", "-c", code, "env", "--shell", "json", *options]
    asked = {"needs": [sys.executable, str(package / "__main__.py")], "command": command}
    # An IDE or a server does not start from the shell that named the cache.
    variables = {"TORCHKILN_CACHE": str(settings.caches()[0])} if settings.get("TORCHKILN_CACHE") else {}
    atomic.write(folder / "command.json", json.dumps({**asked, "variables": variables}))
    atomic.write(start, f"import {_PACKAGE}; {_PACKAGE}.install()\n")
    return start


def uninstall(interpreter: Interpreter) -> bool:
    """Return whether it was there."""
    folder, start = _places(interpreter)
    was_there = start.exists()
    start.unlink(missing_ok=True)
    cache.remove_tree(folder)
    return was_there


def _places(interpreter: Interpreter) -> tuple[Path, Path]:
    return interpreter.platlib / _PACKAGE, interpreter.platlib / "torchkiln-hook.pth"
