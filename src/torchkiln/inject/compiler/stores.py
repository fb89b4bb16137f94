"""Where the compiler cache keeps its results: in ccache, or in plain files on a machine that has none."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from ..config import Config

# For each of the 16 folders of plain files, which makes ccache's default of 5 GB.
_FOLDER_BYTES = (5 << 30) // 16


def ccache_variables(cache: str, remote: str | None) -> dict[str, str]:
    shared = {"CCACHE_REMOTE_STORAGE": remote, "CCACHE_RESHARE": "1"} if remote else {}
    return {"CCACHE_DIR": f"{cache}/ccache", **shared}


class Ccache:
    """To ccache, each result is the compile of a file that holds a key, by a compiler that copies."""

    def __init__(self, config: Config, scratch: Path) -> None:
        self._config, self._scratch = config, scratch

    def get(self, key: str) -> bytes | None:
        return (self._scratch / f"{key}.o").read_bytes() if self._call(key) else None

    def put(self, key: str, content: bytes) -> None:
        (self._scratch / f"{key}.zip").write_bytes(content)
        self._call(key, CCACHE_RECACHE="1")

    def _call(self, key: str, **settings: str) -> bool:
        (self._scratch / f"{key}.i").write_text(f"step {key}\n")
        command = [self._config.ccache, str(self._config.layout.copier), "-c", f"{key}.i", "-o", f"{key}.o"]
        settings.update(CCACHE_COMPILERCHECK="none", CCACHE_COMPILERTYPE="other", CCACHE_NODIRECT="1")
        variables = dict(os.environ)
        if not self._config.project.source:
            # These are the user's own, for their own ccache.
            variables = {name: value for name, value in variables.items() if not name.startswith("CCACHE_")}
            remote = None if "TORCHKILN_OFFLINE" in variables else variables.get("TORCHKILN_CCACHE_REMOTE")
            variables.update(ccache_variables(self._config.cache, remote))
        variables.update(settings, STEP=key)
        done = subprocess.run(command, cwd=self._scratch, env=variables, capture_output=True, check=False)
        return done.returncode == 0


class Files:
    """A failure here, such as a full disk or a pruned cache, costs only a later compile."""

    def __init__(self, config: Config) -> None:
        self._root = Path(config.cache, "compiled")

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            os.utime(self._root / key[0] / key)
            return (self._root / key[0] / key).read_bytes()
        return None

    def put(self, key: str, content: bytes) -> None:
        folder = self._root / key[0]
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            partial = folder / f".{os.urandom(8).hex()}"
            partial.write_bytes(content)
            partial.replace(folder / key)
            kept = 0
            for file in sorted(os.scandir(folder), key=lambda file: -file.stat().st_mtime):
                kept += file.stat().st_size
                if kept > _FOLDER_BYTES and file.name != key:
                    Path(file).unlink()
