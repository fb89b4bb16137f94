"""Whose file is this? Only its real place says so, never the look of its path."""

from __future__ import annotations

import os
from typing import Iterable


class Folders:
    """Tells whether a file really lies in one of some folders, wherever links lead."""

    def __init__(self, folders: Iterable[str]) -> None:
        self._roots = tuple(os.path.realpath(folder) + "/" for folder in folders if folder)
        self._real: dict[str, str] = {}

    def hold(self, file: str) -> bool:
        if os.path.islink(file):  # noqa: PTH114
            return os.path.realpath(file).startswith(self._roots)
        folder = os.path.dirname(file)  # noqa: PTH120
        if folder not in self._real:
            self._real[folder] = os.path.realpath(folder) + "/"
        return self._real[folder].startswith(self._roots)
