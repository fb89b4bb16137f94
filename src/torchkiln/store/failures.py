"""What uv's and rattler's messages say about a failed download."""

import errno
import os
import re
from pathlib import Path

from torchkiln import settings
from torchkiln.errors import (
    BadInput,
    Forbidden,
    Interrupted,
    KilnError,
    NotFound,
    Unavailable,
    Unreachable,
    disk_full,
)

_LOG_IN = "check the user name and password, in .netrc or in {}"
# The first that matches decides.
_KINDS: tuple[tuple[str, type[Unavailable], str], ...] = (
    (r"\b(5\d\d|429|408) [A-Z][a-z]+ [A-Z]", Interrupted, "run this again when the host is back"),
    (r"\b(401 Unauthorized|407 Proxy)", Unavailable, _LOG_IN),
    (r"\b403 Forbidden", Forbidden, _LOG_IN),
    (r"\b(404 Not Found|410 Gone)", NotFound, "check {}"),
    (
        r"(?i)(hash|checksum) mismatch|bad crc|failed to extract",
        Interrupted,
        "a copy may be corrupt: check {}",
    ),
    (r"(?i)dns error|connect error|\(Connect\)", Unreachable, "check the network, and {}"),
    (
        r"(?i)failed to (fetch|download|read `--find-links`)|error (sending|decoding) re|timed out",
        Interrupted,
        "check the network, and {}",
    ),
)
_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)


def of_transfer(message: str, configuration: str) -> Unavailable | None:
    """None if the fault lies elsewhere. `configuration` is where the user names the host."""
    if "No space left" in message:
        return disk_full(message.splitlines()[0])
    # uv's words for an sdist that came, and did not build.
    text = message.replace("Failed to download and build", "")
    found = (
        kind(message, fix.format(configuration)) for pattern, kind, fix in _KINDS if re.search(pattern, text)
    )
    return next(found, None)


def from_os_error(error: OSError) -> KilnError:
    path = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | bytes | Path) else None
    cause = f"{error.strerror or error}" + (f": {path}" if path else "")
    if error.errno in _BAD_PATH:
        return BadInput(cause, "check that path")
    in_cache = path is None or path.absolute().is_relative_to(settings.cache_dir())
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        if path and not in_cache:
            return Unavailable(f"not enough disk space ({cause})", f"free some on the disk of {path.parent}")
        return disk_full(cause)
    return Unavailable(
        cause, "check the path's permissions" + (", or move TORCHKILN_CACHE" if in_cache else "")
    )
