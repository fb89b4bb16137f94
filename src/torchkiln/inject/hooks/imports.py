"""Run a patch when its module is imported, so that nothing is imported for the patch's sake."""

from __future__ import annotations

import sys

# Under `env --install` each Python loads this file, and `typing` is slow to import.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    Patch = Callable[[Any, Callable[[], None]], None]


class Finder:
    def __init__(self) -> None:
        self._patches: dict[str, list[Patch]] = {}
        sys.meta_path.insert(0, self)

    def around(self, name: str, patch: Patch) -> None:
        """Call `patch` with the module and a function that runs its code, or at once if it has run."""
        if name in sys.modules:
            patch(sys.modules[name], lambda: None)
        else:
            self._patches.setdefault(name, []).append(patch)

    def after(self, name: str, patch: Callable[[Any], None]) -> None:
        def run_and_patch(module: Any, execute: Callable[[], None]) -> None:
            execute()
            patch(module)

        self.around(name, run_and_patch)

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self._patches:
            return None
        import functools
        import importlib.util

        patches = self._patches.pop(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            # A script may only look whether the module is there, and import it later.
            self._patches[name] = patches
        if not spec or not spec.loader:
            return None
        own = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute = functools.partial(own, module)
            for patch in patches:
                execute = functools.partial(patch, module, execute)
            execute()

        spec.loader.exec_module = exec_module
        return spec
