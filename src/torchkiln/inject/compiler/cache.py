"""Keep the results of compiles and of their steps, under a hash of all that decides them."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO

from .. import pool
from ..config import Config
from . import stores

_COMPILER_VARIABLE = re.compile(r"NVCC_|CUDAFE_|PTXAS_|OPENCC_|CICC_|GCC_|COMPILER_PATH$|CCACHE_NAMESPACE$")
_LINE_MARKER = re.compile(r'\n(# \d+ ")([^\n]*)')
_BUILD_TOOLS_FOLDER = re.compile(r"(?<=/build/tmp/tmp)\w{8}")


class Cache:
    def __init__(self, config: Config, kind: str, scratch: Path) -> None:
        self._config, self._scratch = config, scratch
        self._store = stores.Ccache(config, scratch) if config.ccache else stores.Files(config)
        # All that CUDA means to gcc shows in the text, so variants share its objects.
        self._nvcc = config.cuda.identity if kind == "nvcc" else ""

    def key(self, *inputs: object) -> str:
        """Hash these together with the compilers, and with the flags that the wrappers add to their calls."""
        variables = sorted(pair for pair in os.environ.items() if _COMPILER_VARIABLE.match(pair[0]))
        added = [self._config.identity, self._config.flags, self._config.cpu.flags]
        text = self.without_folders(json.dumps([added, self._nvcc, variables, inputs]))
        return hashlib.sha256(text.encode()).hexdigest()

    def without_folders(self, text: str) -> str:
        """Name the folders of this build and of this cache as every other build's are named."""
        text = text.replace(str(self._scratch), "/scratch").replace(self._config.work, "/build")
        return _BUILD_TOOLS_FOLDER.sub("", text.replace(self._config.cache, "/torchkiln"))

    def digest(self, text: str) -> str:
        """Hash a step's input. Folders are ignored only in line markers, never in the code."""
        names: dict[str, str] = {}

        def marker(found: re.Match[str]) -> str:
            if found[2] not in names:
                # Under -g, one marker names the current folder.
                names[found[2]] = "" if found[2].endswith('//"') else self.without_folders(found[2])
            return f"\n{found[1]}{names[found[2]]}"

        return hashlib.sha256(_LINE_MARKER.sub(marker, "\n" + text).encode("latin-1")).hexdigest()

    def get(self, key: str) -> dict[str, bytes] | None:
        content = None if self._config.project.recompile else self._store.get(key)
        with suppress(zipfile.BadZipFile, zlib.error), zipfile.ZipFile(io.BytesIO(content or b"")) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
        return None

    def put(self, key: str, files: dict[str, bytes]) -> None:
        # ccache compresses by itself.
        packed, method = io.BytesIO(), zipfile.ZIP_STORED if self._config.ccache else zipfile.ZIP_DEFLATED
        with zipfile.ZipFile(packed, "w") as archive:
            for name, content in files.items():
                archive.writestr(zipfile.ZipInfo(name), content, method, compresslevel=1)
        self._store.put(key, packed.getvalue())

    def wait_for_twin(self, key: str) -> IO[str]:
        """Wait for a build that is compiling the same text, since all that start together would miss."""
        # Few names, so that the files do not pile up. A chance match only makes one job wait.
        return pool.wait_in_line(Path(self._config.pool.folder, f"twin{key[:3]}"))
