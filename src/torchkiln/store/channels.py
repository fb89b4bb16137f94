"""Calls into py-rattler, with the retries and the errors that our own downloads have."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import rattler

from torchkiln import settings
from torchkiln.errors import Offline, Unavailable
from torchkiln.store import download, failures

_T = TypeVar("_T")


def gateway() -> Any:
    return rattler.Gateway(cache_dir=settings.cache_dir() / "repodata")


def run_rattler(what: str, call: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
    """`what` opens the message of a failure."""

    if settings.offline():
        raise Offline(f"{what}: nothing may be fetched", Offline.FIX)

    def attempt() -> _T:
        try:
            return asyncio.run(call())
        except Exception as error:  # rattler's errors share no base class
            cause = " ".join(str(error).split())[:600]
            mirror = "conda's mirror settings (.condarc)"
            raise failures.of_transfer(f"{what}: {cause}", mirror) or Unavailable(
                f"{what}: {cause}", f"check {mirror}"
            ) from error

    return download.retried(attempt)
