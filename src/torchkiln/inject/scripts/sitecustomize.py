"""Installs the hooks in a Python that has its folder on PYTHONPATH, and runs the module that it hides."""

import os
import sys

if sys.version_info >= (3, 7):  # noqa: UP036
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    __import__("_torchkiln.hooks").hooks.install()
    _others = [entry for entry in sys.path if not os.path.isdir(entry + "/_torchkiln")]  # noqa: PTH112
    _hidden = PathFinder.find_spec(__name__, _others)
    if _hidden and _hidden.loader:
        sys.modules[__name__] = module_from_spec(_hidden)
        _hidden.loader.exec_module(sys.modules[__name__])
