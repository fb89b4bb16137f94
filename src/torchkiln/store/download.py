"""HTTP and file URLs, with credentials, retries and hashes."""

import base64
import hashlib
import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import unquote, urlsplit

from torchkiln import __version__, report
from torchkiln.errors import BadInput, Unavailable
from torchkiln.store import atomic

_T = TypeVar("_T")
_ATTEMPTS = 3
_CHUNK = 1 << 20
_PAGE_LIMIT = 256 << 20


class NotFound(Unavailable):
    """The host answered, and has no such file."""


def read(
    url: str, *, headers: Mapping[str, str] | None = None, timeout: float = 60, attempts: int = _ATTEMPTS
) -> bytes:
    """A page or another small file."""

    def receive(response: IO[bytes]) -> bytes:
        body = response.read(_PAGE_LIMIT + 1)
        if len(body) > _PAGE_LIMIT:
            raise BadInput(f"{url} is larger than {report.size(_PAGE_LIMIT)}", "check the URL")
        _require_whole(response)
        return body

    return _request(url, receive, headers or {}, timeout, attempts)


def fetch(url: str, target: Path, *, sha256: str | None, size: int | None = None) -> None:
    """Stream a file to `target`, which appears only when it is whole and has that hash."""
    name = unquote(urlsplit(url).path.rpartition("/")[2])
    title = f"download {name}" + (f" ({report.size(size)})" if size else "")
    with report.step(title, size) as advance, atomic.replacing(target) as partial:

        def receive(response: IO[bytes]) -> str:
            digest = hashlib.sha256()
            with partial.open("wb") as file:
                while chunk := response.read(_CHUNK):
                    digest.update(chunk)
                    file.write(chunk)
                    advance(len(chunk))
            _require_whole(response)
            return digest.hexdigest()

        found = _request(url, receive, {}, 180, _ATTEMPTS)
        if sha256 and found != sha256.lower():
            raise BadInput(
                f"{name} has sha256 {found}, but {sha256} was expected",
                "check where it came from; if the file is the right one, correct the hash",
            )


def _require_whole(response: IO[bytes]) -> None:
    """A read of a given size does not notice that the host hung up early."""
    if getattr(response, "length", None):
        raise http.client.IncompleteRead(b"")


def _request(
    url: str, receive: Callable[[IO[bytes]], _T], headers: Mapping[str, str], timeout: float, attempts: int
) -> _T:
    cause = ""
    for attempt in range(attempts):
        time.sleep(attempt / 2)
        try:
            with urllib.request.urlopen(_prepare(url, headers), timeout=timeout) as response:
                return receive(response)
        except urllib.error.HTTPError as error:
            cause = f"HTTP {error.code}"
            # S3 answers 403 for a missing key.
            if error.code in (403, 404, 410):
                raise NotFound(
                    f"{url} is not there ({cause})", "check the URL and your credentials"
                ) from error
            if error.code < 500 and error.code != 429:
                break
        except urllib.error.URLError as error:
            if isinstance(error.reason, FileNotFoundError | NotADirectoryError | IsADirectoryError):
                raise NotFound(f"{url} is not there", "check the path") from error
            cause = str(error.reason)
        except (http.client.InvalidURL, ValueError) as error:
            raise BadInput(f"{url} is not a usable URL", "write it like https://host/path") from error
        except (http.client.HTTPException, ConnectionError, TimeoutError) as error:
            cause = str(error) or type(error).__name__
    raise Unavailable(f"cannot fetch {url}: {cause}", "check the network, proxy and mirror settings")


def _prepare(url: str, headers: Mapping[str, str]) -> urllib.request.Request:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https", "file"):
        raise ValueError(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(
        parts._replace(netloc=host, fragment="").geturl(),
        headers={"User-Agent": f"torchkiln/{__version__}", **headers},
    )
    if login:
        pair = unquote(login if ":" in login else login + ":")
        # A redirect may lead to another host, which must not see the password.
        request.add_unredirected_header("Authorization", "Basic " + base64.b64encode(pair.encode()).decode())
    return request
