"""A folder as a destination."""

import errno
import hashlib
import os
import shlex
import sys
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from torchkiln import report
from torchkiln.errors import BadInput
from torchkiln.index import pages
from torchkiln.model import layout
from torchkiln.publish.targets.base import Conflict, Target, Upload
from torchkiln.store import atomic, locks
from torchkiln.store.hashing import file_sha256

_SYNCS_AT_ONCE = 16


class FolderTarget(Target):
    """Each write checks its condition under a lock on the folder, which the kernel drops on a kill."""

    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise BadInput(f"{root} is a file", "name a folder to publish to")
        self.root = root
        self._unsynced: set[Path] = set()
        self._has_unsynced_files = False

    def listing(self) -> Mapping[str, str]:
        return {path: self.sha256(path) if pages.is_page(path) else "" for path in layout.listing(self.root)}

    def versions(self, pages: Collection[str]) -> Mapping[str, str]:
        return {path: self.sha256(path) for path in pages if (self.root / path).exists()}

    def read(self, path: str) -> bytes:
        return (self.root / path).read_bytes()

    def sha256(self, path: str) -> str:
        return file_sha256(self.root / path)

    def sizes(self, paths: Collection[str]) -> Mapping[str, int]:
        return {path: (self.root / path).stat().st_size for path in paths}

    def arrivals(self, paths: Collection[str]) -> Mapping[str, datetime]:
        return {path: datetime.fromtimestamp((self.root / path).stat().st_mtime, UTC) for path in paths}

    def prepare(self) -> None:
        new = [folder for folder in (self.root, *self.root.parents) if not folder.exists()]
        self.root.mkdir(parents=True, exist_ok=True)
        self._unsynced.update(folder.parent for folder in new)
        with locks.locked(self.root):
            layout.remove_partial_files(self.root)

    def create(self, path: str, content: Upload | bytes) -> bool:
        with locks.locked(self.root):
            if (self.root / path).exists():
                return False
            self._write(path, content)
            return True

    def restore(self, path: str, content: Upload | bytes) -> None:
        with locks.locked(self.root):
            self._write(path, content)

    def holds(self, version: str, content: bytes) -> bool:
        return version == hashlib.sha256(content).hexdigest()

    def replace(self, path: str, content: bytes, version: str | None) -> None:
        # No page may reach the disk before a file that it links to.
        if self._has_unsynced_files:
            self._sync()
        with locks.locked(self.root):
            if version != (self.sha256(path) if (self.root / path).exists() else None):
                raise Conflict
            with atomic.replacing(self.root / path) as partial:
                partial.write_bytes(content)
                _fsync(partial)
        self._unsynced.update(self._folders_of(path))

    def commit(self, message: str) -> None:
        self._sync()
        written = (self.root, self.root / layout.CATALOGUE)
        if any(path.exists() and not path.stat().st_mode & 0o044 for path in written):
            report.warn(
                f"only you can read {self.root}, so a web server cannot serve it; "
                f"run `chmod -R a+rX {shlex.quote(str(self.root))}`, and publish under `umask 022`"
            )

    def _write(self, path: str, content: Upload | bytes) -> None:
        if isinstance(content, Upload):
            atomic.copy(content.source, self.root / path)
        else:
            atomic.write(self.root / path, content)
        self._unsynced.update([self.root / path, *self._folders_of(path)])
        self._has_unsynced_files = True

    def _folders_of(self, path: str) -> list[Path]:
        return [self.root / folder for folder in Path(path).parents]

    def _sync(self) -> None:
        """Side by side, so that a file system can serve many with one write to its journal."""
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            paths = list(self._unsynced)
            shares = (paths[start::_SYNCS_AT_ONCE] for start in range(_SYNCS_AT_ONCE))
            list(pool.map(lambda share: _fsync(*share), shares))
        self._unsynced, self._has_unsynced_files = set(), False


def _fsync(*paths: Path) -> None:
    for path in paths:
        # Windows syncs only what is open for writing, and opens no folder.
        if sys.platform == "win32" and path.is_dir():
            continue
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems cannot sync a folder.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)
