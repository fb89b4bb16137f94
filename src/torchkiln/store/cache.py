"""The one cache: entries that are filled once, shared between builds, and safe under a kill.

An entry is the folder `KIND/NAME`, filled in place because conda prefixes and virtual environments
cannot be moved. It counts only once its manifest `KIND/NAME.json` exists. `KIND/NAME.fill` admits one
filler, and each process that uses the entry shares `KIND/NAME.use`, which keeps `prune` away.
"""

import json
import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchkiln import report, settings
from torchkiln.errors import BadInput, Unavailable, disk_full
from torchkiln.store import atomic, hashing, locks

ENTRIES = "entries"
DOWNLOADS_LOCK = "downloads.use"
_in_use: dict[Path, int | None] = {}
_verified: set[Path] = set()
# setuptools, ninja, gcc's specs, linker options and conda-build's scripts all leave paths unquoted.
_UNSAFE = re.compile(r"""[\s'"`$\\;&|()<>*?#%:,]""")


def path_of(kind: str, name: str) -> Path:
    """Return the entry's folder: in a read-only cache if that has it whole."""
    places = [root / ENTRIES / kind / name for root in settings.caches()]
    return next((folder for folder in places[:-1] if sidecar(folder, "json").exists()), places[-1])


def keyed(label: str, inputs: object) -> str:
    """An entry's name: readable, and different for different inputs."""
    return f"{label}-{hashing.value_sha256(inputs)[:12]}"


def holds(kind: str, name: str) -> bool:
    return sidecar(path_of(kind, name), "json").exists()


def sidecar(folder: Path, suffix: str) -> Path:
    return folder.with_name(f"{folder.name}.{suffix}")


def entry(
    kind: str, name: str, fill: Callable[[Path], None], on_damage: Callable[[], None] | None = None
) -> Path:
    """The entry's folder, after `fill(folder)` if it was missing or damaged.

    `on_damage` runs before a damaged entry is filled again, to drop what it shares files with.
    """
    folder = path_of(kind, name)
    manifest = sidecar(folder, "json")
    if hold(folder) and folder in _verified:
        return folder
    if not folder.is_relative_to(settings.cache_dir()):
        if damaged := _first_damage(folder):
            raise Unavailable(
                f"the read-only cache's {kind} {name} is damaged ({damaged})",
                "have its owner run the same command, or point TORCHKILN_CACHE elsewhere",
            )
        _verified.add(folder)
        return folder
    with locks.locked(sidecar(folder, "fill")):
        if manifest.exists() and (damaged := _first_damage(folder)):
            report.warn(f"the cached {kind} {name} is damaged ({damaged}); making it again")
            manifest.unlink()
            if on_damage:
                on_damage()
        if not manifest.exists():
            remove_tree(folder)
            folder.mkdir()
            try:
                fill(folder)
                atomic.write(manifest, json.dumps({"schema": 1, "files": _survey(folder)}))
            except BaseException:
                remove_tree(folder)
                raise
    _verified.add(folder)
    return folder


def hold(folder: Path) -> bool:
    """Keep `prune` away from an entry while this process lives, and tell whether it is whole."""
    if folder not in _in_use:
        _in_use[folder] = locks.acquire(sidecar(folder, "use"), shared=True)
    with suppress(OSError):
        os.utime(sidecar(folder, "json"))
    return sidecar(folder, "json").exists()


def in_use() -> list[Path]:
    return [folder for folder in _in_use if sidecar(folder, "json").exists()]


def held_locks() -> list[int]:
    return list(filter(None, _in_use.values()))


def release(folder: Path) -> None:
    """This process is done with an entry. Without this, each would hold a file open until it ends."""
    _verified.discard(folder)
    if (descriptor := _in_use.pop(folder, None)) is not None:
        os.close(descriptor)


def release_all() -> None:
    for folder in list(_in_use):
        release(folder)


@contextmanager
def sharing_downloads() -> Iterator[None]:
    """Keep `prune` away from uv's and rattler's own caches while entries are linked from them."""
    with locks.locked(settings.cache_dir() / DOWNLOADS_LOCK, shared=True):
        yield


def note(fact: object, answer: object = None) -> None:
    """Remember something that cost time to find out, such as a host that does not answer."""
    atomic.write(_note_path(fact), json.dumps(answer))


def recall(fact: object) -> Any:
    """The answer that was noted, however long ago, or None."""
    for root in reversed(settings.caches()):
        with suppress(OSError, ValueError):
            return json.loads((root / "notes" / _note_path(fact).name).read_bytes())
    return None


def noted(fact: object, *, within: float = 3600) -> bool:
    try:
        return time.time() - _note_path(fact).stat().st_mtime < within
    except OSError:
        return False


@contextmanager
def workspace() -> Iterator[Path]:
    """An empty folder on the cache's disk, removed afterwards, or by a later run after a kill."""
    parent = settings.cache_dir() / "work"
    parent.mkdir(parents=True, exist_ok=True)
    with locks.locked(parent):
        for leftover in parent.glob("[!.]*"):
            with suppress(OSError):
                if locks.is_free(leftover):
                    remove_tree(leftover)
        folder = Path(tempfile.mkdtemp(prefix="", dir=parent))
        descriptor = locks.acquire(folder)
    try:
        yield folder
    finally:
        remove_tree(folder)
        if descriptor is not None:
            os.close(descriptor)
        remove_tree(folder)  # Windows kept the lock's file while it was open


def new_log(name: str) -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    return settings.cache_dir() / "logs" / f"{name}-{stamp}-{os.getpid()}.log"


def require_space(needed: int, what: str) -> None:
    root = settings.cache_dir()
    root.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(root).free
    if free < needed:
        raise disk_full(f"{what} needs {report.size(needed)}, and {root} has {report.size(free)} free")


def remove_tree(folder: Path) -> None:
    if folder.is_symlink() or not folder.is_dir():
        folder.unlink(missing_ok=True)
        return
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        # Build tools leave read-only folders behind. git leaves read-only files, which Windows keeps.
        for parent, _, files in os.walk(folder):
            for name in (".", *(files if sys.platform == "win32" else ())):
                with suppress(OSError):
                    Path(parent, name).chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


def _survey(folder: Path) -> dict[str, list[int]]:
    """Each file's size and time. Python rewrites bytecode as it likes, so that is left out."""
    files = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            if not name.endswith(".pyc"):
                path = f"{parent}/{name}"
                files[path[len(str(folder)) + 1 :]] = _fingerprint(path)
    return files


def _fingerprint(path: str) -> list[int]:
    status = os.lstat(path)
    return [status.st_size, 0 if stat.S_ISLNK(status.st_mode) else int(status.st_mtime)]


def _first_damage(folder: Path) -> str | None:
    try:
        for name, fingerprint in json.loads(sidecar(folder, "json").read_bytes())["files"].items():
            if _fingerprint(f"{folder}/{name}") != fingerprint:
                return f"{name} has changed"
    except OSError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        return "its manifest cannot be read"
    return None


def _note_path(fact: object) -> Path:
    return settings.cache_dir() / "notes" / hashing.value_sha256(fact)[:32]


def require_usable_path() -> None:
    if found := _UNSAFE.search(str(settings.cache_dir())):
        raise BadInput(
            f"compilers cannot work in the cache {settings.cache_dir()}, whose path holds {found[0]!r}",
            "point TORCHKILN_CACHE at a folder whose path has only letters, digits and . _ -",
        )
