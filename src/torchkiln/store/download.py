"""HTTP and file URLs, with retries and hashes, through one session that is set up as pip's is."""

import functools
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from torchkiln import process, report, settings
from torchkiln.errors import BadInput, Forbidden, Interrupted, NotFound, Stalled, Unavailable, Unreachable
from torchkiln.store import atomic, cache, http

_T = TypeVar("_T")
# A CDN says 403 when it throttles, and S3 when a file is missing.
_ATTEMPTS: dict[type[Unavailable], int] = {Interrupted: 6, Unreachable: 3, Forbidden: 3, Stalled: 2}
_LONGEST_PAUSE = 60
_PROBE_SECONDS = 10
_PAGE_LIMIT = 256 << 20


def file_name(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2])


def read(url: str, *, headers: Mapping[str, str] | None = None, timeout: float = 60) -> bytes:
    """A page or another small file."""

    def attempt() -> bytes:
        body = bytearray()
        with _opened(url, headers or {}, timeout, decode=True) as (_, chunks):
            for chunk in chunks:
                body += chunk
                if len(body) > _PAGE_LIMIT:
                    raise BadInput(f"{url} is larger than {report.size(_PAGE_LIMIT)}", "check the URL")
        return bytes(body)

    return retried(attempt)


def read_range(url: str, span: str) -> tuple[bytes, int] | None:
    """The bytes in a span such as `0-99`, and the whole file's size. None if the host serves no ranges."""

    def attempt() -> tuple[bytes, int] | None:
        asked = {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        with _opened(url, asked, 60, decode=False) as (headers, chunks):
            size = headers.get("Content-Range", "").rpartition("/")[2]
            return (b"".join(chunks), int(size)) if size.isdecimal() else None

    return retried(attempt)


def fetch(url: str, target: Path, *, sha256: str | None, size: int | None = None) -> None:
    """Stream a file to `target`, which appears only when it is whole and has that hash."""
    title = f"download {file_name(url)}" + (f" ({report.size(size)})" if size else "")
    with report.step(title, size) as advance, atomic.replacing(target) as partial:

        def attempt() -> str:
            digest = hashlib.sha256()
            # Some hosts call a .tar.gz "gzip-encoded", and its hash is that of the compressed bytes.
            with (
                _opened(url, {"Accept-Encoding": "identity"}, 60, decode=False) as (_, chunks),
                partial.open("wb") as file,
            ):
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
                    advance(len(chunk))
            return digest.hexdigest()

        first = retried(attempt)
        if not sha256 or first == sha256.lower():
            return
        # Once more, which tells damage on the way from a host that has other bytes.
        second = retried(attempt)
        if second not in (first, sha256.lower()):
            raise Unavailable(
                f"{file_name(url)} was corrupted on its way, twice", "check the proxy and the mirror"
            )
        if second == first:
            # Only the lock and a host's own manifest know a file's size beforehand.
            own_hash = "; if the file is the right one, correct the hash" if size is None else ""
            host = urlsplit(url).hostname or "that path"
            raise BadInput(
                f"{file_name(url)} has sha256 {first}, but {sha256} was expected",
                f"its copy at {host} may be corrupt: try another mirror{own_hash}",
            )


def is_blocked(url: str, error: Unreachable) -> bool:
    """Whether to take it that this machine cannot use the host, so that a build may do without it.

    That is kept for a while, to save the wait.
    """
    if blocked := not settings.must_answer(url):
        report.warn(f"{error.message}; going on without that host")
        cache.note(_blocked(url))
    return blocked


def was_blocked(url: str) -> bool:
    return settings.offline() or (not settings.must_answer(url) and cache.noted(_blocked(url), within=900))


def is_within_reach(url: str) -> bool:
    """Tell whether the host answers at all. It is asked once, and for a few seconds."""
    return url.startswith(("file:", "/")) or (not settings.offline() and _answers(url))


@functools.cache
def _answers(url: str) -> bool:
    try:
        with _opened(url, {"Range": "bytes=0-0"}, _PROBE_SECONDS, decode=False):
            return True
    except Unavailable as error:
        return not isinstance(error, Unreachable | Stalled)


def retried(attempt: Callable[[], _T]) -> _T:
    """Outlast a passing outage, with longer and longer pauses."""
    number = 1
    while True:
        try:
            return attempt()
        except Unavailable as error:
            if number >= _ATTEMPTS.get(type(error), 1):
                raise
            asked = error.retry_after if isinstance(error, Interrupted) else 0
            pause = min(max(2 ** (number - 2), asked), _LONGEST_PAUSE)
            if pause > 1 or isinstance(error, Stalled):
                report.warn(f"{error.message.splitlines()[0].rstrip(':')}; trying again in {pause:.0f} s")
        _pause(pause)
        number += 1


def _pause(seconds: float) -> None:
    for _ in range(round(seconds * 10)):
        process.check_stopping()
        time.sleep(0.1)


def _blocked(url: str) -> object:
    """Through another proxy, the host may answer."""
    return ["blocked", urlsplit(url).netloc.rpartition("@")[2], settings.network_environment()]


@contextmanager
def _opened(
    url: str, headers: Mapping[str, str], timeout: float, *, decode: bool
) -> Iterator[tuple[Mapping[str, str], Iterator[bytes]]]:
    if not url.lower().startswith("file:"):
        with http.get(url, headers, timeout, decode=decode) as reply:
            yield reply
    elif (path := settings.path_of_url(url)).is_file():
        with path.open("rb") as file:
            yield {}, iter(functools.partial(file.read, 1 << 20), b"")
    else:
        raise NotFound(f"{url} is not there", "check the path")
