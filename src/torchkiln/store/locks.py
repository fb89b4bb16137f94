"""File locks. The kernel drops them when their process ends, so a kill leaves none behind."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

if sys.platform == "win32":
    import ctypes
    import msvcrt
    import time

    _IN_FOLDER = ".torchkiln-lock"  # Windows cannot lock a folder itself
    _AT_ONCE, _EXCLUSIVE, _IS_TAKEN = 1, 2, 33
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)

    def _open(path: Path, shared: bool) -> int:
        try:
            return os.open(path / _IN_FOLDER if path.is_dir() else path, os.O_RDONLY | os.O_CREAT)
        except PermissionError:
            if not (shared and path.is_dir()):
                raise
            return os.open(__file__, os.O_RDONLY)  # any file will do: a read-only tree needs no lock

    def _lock(descriptor: int, shared: bool, wait: bool) -> None:
        handle, at_start = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), ctypes.create_string_buffer(32)
        # It asks again and again, since Ctrl-C would not end a wait inside Windows.
        while not _kernel.LockFileEx(handle, _AT_ONCE | (0 if shared else _EXCLUSIVE), 0, 1, 0, at_start):
            if ctypes.get_last_error() != _IS_TAKEN:
                raise ctypes.WinError(ctypes.get_last_error())
            if not wait:
                raise BlockingIOError
            time.sleep(0.05)

else:
    import fcntl

    def _open(path: Path, shared: bool) -> int:
        is_only_read = path.is_dir() or (shared and path.exists())
        return os.open(path, os.O_RDONLY if is_only_read else os.O_RDWR | os.O_CREAT, 0o666)

    def _lock(descriptor: int, shared: bool, wait: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))


def acquire(path: Path, *, shared: bool = False, wait: bool = True) -> int | None:
    """Lock a file (made if missing) or a folder. Returns a descriptor to close, or None when it is taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = _open(path, shared)
    try:
        _lock(descriptor, shared, wait)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_free(path: Path) -> bool:
    with locked(path, wait=False) as had:
        return had


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Hold a lock for a block, against other processes and threads. Yields whether it was had."""
    descriptor = acquire(path, shared=shared, wait=wait)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)
