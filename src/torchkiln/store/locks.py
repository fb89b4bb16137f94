"""File locks. The kernel drops them when their process ends, so a kill leaves none behind."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def acquire(path: Path, *, shared: bool = False, wait: bool = True) -> int | None:
    """Lock a file (made if missing) or a folder. Returns a descriptor to close, or None when it is taken."""
    import fcntl  # Windows lacks it, and can still run the commands that only read.

    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(
        path, os.O_RDONLY if path.is_dir() or (shared and path.exists()) else os.O_RDWR | os.O_CREAT, 0o666
    )
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Hold a lock for a block, against other processes and threads. Yields whether it was had."""
    descriptor = acquire(path, shared=shared, wait=wait)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)
