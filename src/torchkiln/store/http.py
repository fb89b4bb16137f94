"""The one HTTP session. It follows pip's certificates, proxy and trusted hosts, and .netrc."""

import functools
import ssl
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
import urllib3

from torchkiln import __version__, process, settings
from torchkiln.errors import (
    BadInput,
    Forbidden,
    Interrupted,
    KilnError,
    NotFound,
    Stalled,
    Unavailable,
    Unreachable,
)
from torchkiln.store import mirrors

_LOG_IN = "check the user name and password, in the URL or in .netrc"
_FIX = "check the network, proxy and mirror settings"
_CONNECT_SECONDS = 6
# A body that brings less than this has stalled. A socket's own timeout starts again with every byte.
STALL_BYTES, STALL_SECONDS = 16_000, 30.0
_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError, ValueError)


@contextmanager
def get(
    url: str, headers: Mapping[str, str], timeout: float, *, decode: bool
) -> Iterator[tuple[Mapping[str, str], Iterator[bytes]]]:
    """Yield the reply's headers, and its body in chunks. `timeout` is the longest silence."""
    try:
        with _request(url, headers, timeout) as response:
            _check_status(url, response)
            yield response.headers, _body(response, url, decode)
    except _ERRORS as error:
        raise _explain(url, error) from error


def send(method: str, url: str, headers: Mapping[str, str], **options: Any) -> requests.Response:
    """One call of an API, whatever its status. `Authorization` follows a redirect only on the same host."""
    try:
        # Without `auth`, .netrc would replace the header. The first timeout is also for each write.
        return _through_session(
            method, url, headers=headers, auth=lambda sent: sent, timeout=(60, 300), **options
        )
    except _ERRORS as error:
        raise _explain(url, error) from error


def _body(response: requests.Response, url: str, decode: bool) -> Iterator[bytes]:
    due, deadline = STALL_BYTES, time.monotonic() + STALL_SECONDS
    while chunk := response.raw.read1(1 << 20, decode_content=decode):
        process.check_stopping()
        yield chunk
        if (due := due - len(chunk)) <= 0:
            due, deadline = STALL_BYTES, time.monotonic() + STALL_SECONDS
        elif time.monotonic() > deadline:
            raise _stalled(url)


def _stalled(url: str) -> Stalled:
    return Stalled(f"cannot fetch {url}: the host sends nothing, or too slowly", _FIX)


def _request(url: str, headers: Mapping[str, str], timeout: float) -> requests.Response:
    """A password follows a redirect only on the same host."""
    parts = urlsplit(url)
    return _through_session(
        "GET",
        parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(),
        auth=(unquote(parts.username), unquote(parts.password or "")) if parts.username else None,
        headers=headers,
        timeout=(_CONNECT_SECONDS, timeout),
        stream=True,
    )


def _through_session(method: str, url: str, **options: Any) -> requests.Response:
    settings.require_online(url)
    pip, system = mirrors.pip_mirrors(), ssl.get_default_verify_paths()
    return _session(pip).request(
        method,
        url,
        **options,
        # Given here, since the environment would override the session's.
        verify=pip.cert or settings.get("REQUESTS_CA_BUNDLE") or system.cafile or system.capath or True,
        proxies=dict.fromkeys(("http", "https"), pip.proxy) if pip.proxy else None,
    )


def _check_status(url: str, response: requests.Response) -> None:
    status = response.status_code
    if status in (404, 410):
        raise NotFound(f"{url} is not there (HTTP {status})", "check the URL")
    if status == 403:
        raise Forbidden(f"{url} is forbidden (HTTP 403)", f"{_LOG_IN}; S3 also says so of a wrong URL")
    if status in (401, 407):
        raise Unavailable(f"{url} needs a login that it accepts (HTTP {status})", _LOG_IN)
    if status >= 500 or status in (408, 429):
        error = Interrupted(f"cannot fetch {url}: HTTP {status}", "run this again when the host is back")
        with suppress(urllib3.exceptions.InvalidHeader):
            error.retry_after = urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
        raise error
    if status >= 400:
        raise Unavailable(f"cannot fetch {url}: HTTP {status}", _FIX)


def _explain(url: str, error: Exception) -> KilnError:
    if isinstance(error, ValueError):
        return BadInput(f"{url} is not a usable URL", "write it like https://host/path")
    causes: list[BaseException] = [error]
    while deeper := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(deeper)
    if any(isinstance(cause, urllib3.exceptions.ReadTimeoutError) for cause in causes):
        return _stalled(url)
    unconnected = (
        urllib3.exceptions.ConnectTimeoutError,  # also a refusal, and a name that does not resolve
        urllib3.exceptions.ProxyError,
        requests.exceptions.SSLError,
    )
    kind = Unreachable if any(isinstance(cause, unconnected) for cause in causes) else Interrupted
    return kind(f"cannot fetch {url}: {causes[-1]}", _FIX)


class _Unverified(requests.adapters.HTTPAdapter):
    def send(self, *arguments: Any, **options: Any) -> requests.Response:
        warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
        return super().send(*arguments, **{**options, "verify": False})


@functools.cache
def _session(pip: mirrors.PipMirrors) -> requests.Session:
    session = requests.Session()
    session.headers["User-Agent"] = f"torchkiln/{__version__}"
    session.cert = pip.client_cert
    for host in pip.trusted_hosts:
        for end in "/" if ":" in host else "/:":
            session.mount(f"https://{host}{end}", _Unverified())
    return session
