"""GitHub's REST API for one repository: the token, rate limits, outages and pagination."""

import hashlib
import itertools
import json
import re
import time
from collections.abc import Collection, Iterator
from contextlib import nullcontext, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from requests import Response

from torchkiln import report, settings
from torchkiln.errors import BadInput, Interrupted, Unavailable
from torchkiln.store import download, http

TOKEN_FIX = (
    "set GH_TOKEN to a token that may write the repository's contents, such as with GH_TOKEN=$(gh auth token)"
)
# Each divides the one before it, so that a listing can go on where it was.
_PAGE_SIZES = (100, 20, 5, 1)
_LONGEST_WAIT = 3700  # every limit of GitHub's starts again within the hour
_RATE_LIMIT_WAITS = 8


class Rejected(Unavailable):
    """GitHub understood a call, and will not do it."""

    def __init__(self, message: str, fix: str, status: int) -> None:
        super().__init__(message, fix)
        self.status = status


def token() -> str | None:
    found = settings.get("GH_TOKEN") or settings.get("GITHUB_TOKEN")
    # The error about a malformed header would quote it.
    if found and not re.fullmatch(r"[!-~]+", found):
        raise BadInput("the GitHub token holds a space, or a character that no token has", TOKEN_FIX)
    return found


class GitHubApi:
    def __init__(self, repository: str) -> None:
        self.repository = repository
        self._root = f"{settings.github_api()}/repos/{repository}"
        self._page_sizes: dict[str, list[int]] = {}

    def call(self, method: str, path: str = "", body: object = None, *, missing_ok: bool = False) -> Any:
        """Its JSON. An outage raises Interrupted at once for a POST, which may have had its effect."""

        def attempt() -> Any:
            reply = self._send(method, self._root + path, body, allowed=(404,) if missing_ok else ())
            return None if reply.status_code in (204, 404) else self._json(reply)

        return attempt() if method == "POST" else download.retried(attempt)

    def pages(self, path: str) -> Iterator[dict[str, Any]]:
        """Yield a list's rows. A release brings all its assets, and GitHub times out on too many of those."""
        sizes, seen = self._page_sizes.setdefault(path, list(_PAGE_SIZES)), 0

        def attempt() -> list[dict[str, Any]]:
            while True:
                url = f"{self._root}{path}?per_page={sizes[0]}&page={seen // sizes[0] + 1}"
                may_shrink = path == "/releases" and len(sizes) > 1
                reply = self._send("GET", url, None, allowed=(404, 502, 504) if may_shrink else (404,))
                if reply.status_code not in (502, 504):
                    return [] if reply.status_code == 404 else list(self._json(reply))
                del sizes[0]

        while True:
            yield from (rows := download.retried(attempt))
            seen += len(rows)
            if len(rows) < sizes[0]:
                return

    def upload(self, url: str, file: Path) -> Any:
        return self._json(self._send("POST", url, file))

    def sha256(self, path: str) -> str:
        """Of an asset, which GitHub serves by a redirect to another host."""
        digest = hashlib.sha256()
        with self._send("GET", self._root + path, None, raw=True) as reply:
            for chunk in reply.iter_content(1 << 20):
                digest.update(chunk)
        return digest.hexdigest()

    def _send(
        self, method: str, url: str, body: object, *, allowed: Collection[int] = (), raw: bool = False
    ) -> Response:
        headers = {
            "Accept": "application/octet-stream" if raw else "application/vnd.github+json",
            "X-GitHub-Api-Version": "2022-11-28",
            **(
                {"Content-Type": "application/zip" if isinstance(body, Path) else "application/json"}
                if body
                else {}
            ),
            **({"Authorization": f"Bearer {secret}"} if (secret := token()) else {}),
        }
        for waits in itertools.count():
            with (
                body.open("rb") if isinstance(body, Path) else nullcontext(body and json.dumps(body)) as data
            ):
                reply = http.send(method, url, headers, data=data, stream=raw)
            seconds = _rate_limit_wait(reply, waits)
            if seconds is None:
                break
            if seconds > _LONGEST_WAIT or waits == _RATE_LIMIT_WAITS or not secret:
                fix = "run this again later; it goes on where it stopped" if secret else TOKEN_FIX
                raise Unavailable("GitHub's rate limit is used up", fix)
            report.info(f"GitHub's rate limit is used up; waiting {seconds:.0f} s")
            time.sleep(seconds)
        if not reply.ok and reply.status_code not in allowed:
            raise self._failure(reply)
        return reply

    def _json(self, reply: Response) -> Any:
        try:
            return reply.json()
        except ValueError as error:
            raise Unavailable(
                f"{settings.github_api()} does not answer as GitHub's API does", "check GITHUB_API_URL"
            ) from error

    def _failure(self, reply: Response) -> Unavailable:
        status, said = reply.status_code, ""
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            answer = reply.json()
            said = f": {answer['message']}"
            said += "".join(
                f"; {one.get('message') or ' '.join((one['field'], one['code']))}" for one in answer["errors"]
            )
        message = f"GitHub answered HTTP {status} for {self.repository}{said}"
        if secret := token():
            message = message.replace(secret, "****")
        if status >= 500:
            return Interrupted(message, "run this again when GitHub is back; it goes on where it stopped")
        if status in (401, 403, 404):
            return Rejected(message, f"check the repository's name, and {TOKEN_FIX}", status)
        return Rejected(message, "check the repository's rules for tags and releases", status)


def _rate_limit_wait(reply: Response, waits: int) -> float | None:
    """None when the reply is about something else."""
    if reply.status_code not in (403, 429):
        return None
    headers = reply.headers
    with suppress(LookupError, ValueError):
        return max(int(headers["Retry-After"]), 1)
    with suppress(LookupError, ValueError):
        if headers["X-RateLimit-Remaining"] == "0":
            # By GitHub's clock, since ours may be wrong.
            now = parsedate_to_datetime(headers["Date"]).timestamp()
            return max(int(headers["X-RateLimit-Reset"]) - now, 0) + 1
    is_limit = reply.status_code == 429 or "rate limit" in reply.text.lower()
    return min(60 << waits, _LONGEST_WAIT) if is_limit else None
