"""What the cache holds, and removing some of it without harm to a running build."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from torchkiln import report, settings
from torchkiln.store import cache, locks

_T = TypeVar("_T")
# uv's, rattler's and conda's own caches. Entries are hard links into them, and outlive them.
_DOWNLOADS = ("uv", "conda-packages", "conda-pkgs", "repodata")
# Only what torchkiln made is listed, in case TORCHKILN_CACHE names a folder with other things in it.
_SHARED = (*_DOWNLOADS, "ccache", "compiled", "develop", "logs", "notes")


@dataclass(frozen=True)
class CacheItem:
    kind: str
    name: str
    folder: Path
    last_used: float
    files: dict[int, int]  # bytes on disk, by inode

    @property
    def size(self) -> int:
        return sum(self.files.values())

    @property
    def is_entry(self) -> bool:
        return self.folder.parent.parent.name == cache.ENTRIES


def items() -> list[CacheItem]:
    root = settings.cache_dir()
    found = [_item(folder.parent.name, folder) for folder in sorted(root.glob(f"{cache.ENTRIES}/*/*/"))]
    shared = (root / name for name in _SHARED if (root / name).is_dir())
    return found + [
        _item("downloads" if folder.name in _DOWNLOADS else "shared", folder) for folder in shared
    ]


def total_size(listed: list[CacheItem]) -> int:
    """A file that several items link to counts once."""
    return sum({inode: size for item in listed for inode, size in item.files.items()}.values())


@dataclass(frozen=True)
class PruneOutcome:
    removed: list[CacheItem]
    in_use: list[CacheItem]
    freed: int
    left: int


def in_batches(work: Iterable[_T], key: Callable[[_T], object], max_size: int) -> Iterator[list[_T]]:
    """Yield the work that shares a key, and prune the cache to `max_size` bytes in between."""
    batches: dict[object, list[_T]] = {}
    for item in work:
        batches.setdefault(key(item), []).append(item)
    for number, batch in enumerate(batches.values()):
        if number:
            cache.release_all()
            pruned = prune(max_size=max_size, older_than=None)
            report.info(
                f"pruned the cache: freed {report.size(pruned.freed)}, {report.size(pruned.left)} left"
            )
        yield batch


def prune(*, max_size: int | None, older_than: float | None) -> PruneOutcome:
    """Remove what has lain unused for `older_than` seconds, then the stalest down to `max_size` bytes."""

    def order(item: CacheItem) -> tuple[bool, bool, float]:
        # What cannot stay in any case goes early, which spares smaller and older items.
        return item.kind != "downloads", max_size is None or item.size <= max_size, item.last_used

    listed = sorted(items(), key=order)
    links = Counter(inode for item in listed for inode in item.files)
    before = left = total_size(listed)
    cutoff = time.time() - older_than if older_than is not None else None
    expired = [item for item in listed if cutoff is not None and item.last_used < cutoff]
    removed, in_use = [], []
    for item in listed:
        # An entry's files are freed only with the downloads that it links to.
        holds_expired = item.kind == "downloads" and any(
            not item.files.keys().isdisjoint(old.files) for old in expired
        )
        if not (item in expired or holds_expired or (max_size is not None and left > max_size)):
            continue
        if not _remove(item):
            in_use.append(item)
            continue
        removed.append(item)
        links.subtract(item.files.keys())
        left -= sum(size for inode, size in item.files.items() if not links[inode])
    return PruneOutcome(removed, in_use, before - left, left)


def _remove(item: CacheItem) -> bool:
    with ExitStack() as stack:
        if item.is_entry:
            guards = [cache.sidecar(item.folder, "use")]
        else:
            # Any build may reach for a shared folder, so none may be running, and none may start.
            with cache.workspace() as own:
                work = own.parent
            stack.enter_context(locks.locked(work))
            guards = [settings.cache_dir() / cache.DOWNLOADS_LOCK, *work.glob("[!.]*")]
        if not all(stack.enter_context(locks.locked(guard, wait=False)) for guard in guards):
            return False
        cache.sidecar(item.folder, "json").unlink(missing_ok=True)
        # One rename, so that a kill cannot leave half a package where a tool would trust it.
        doomed = settings.cache_dir() / "work" / f"pruned-{os.urandom(4).hex()}"
        doomed.parent.mkdir(exist_ok=True)
        if item.folder.exists():
            item.folder.rename(doomed)
    cache.remove_tree(doomed)
    return True


def _item(kind: str, folder: Path) -> CacheItem:
    files, newest = {}, 0.0
    for parent, _, names in os.walk(folder):
        for name in [".", *names]:
            try:
                status = os.lstat(f"{parent}/{name}")
            except OSError:  # a running build took it away
                continue
            files[status.st_ino] = status.st_size if sys.platform == "win32" else status.st_blocks * 512
            newest = max(newest, status.st_mtime)
    manifest = cache.sidecar(folder, "json")
    return CacheItem(
        kind, folder.name, folder, manifest.stat().st_mtime if manifest.exists() else newest, files
    )
