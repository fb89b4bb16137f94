"""The pages and indexes that a request names, and what those that are not used may have held."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from torchkiln import report, settings
from torchkiln.build.sources import fetch
from torchkiln.errors import Forbidden, NotFound, Unavailable
from torchkiln.install.own_torch import OwnTorch, label_of_page
from torchkiln.install.wanted import Request
from torchkiln.store import download, package_pages

# Beside these, PyTorch's index has only copies of PyPI's packages.
_FROM_PYTORCH = re.compile(
    r"torch[a-z\d]+(-.*)?|torch-(tensorrt|xla|tb).*|xformers|executorch|fbgemm.*|flash-attn-3"
)


class Pages:
    def __init__(self, request: Request, own: OwnTorch | None) -> None:
        """`usable` is the request without the pages that are for another torch, or do not answer."""
        self._aside: dict[str, bool] = {}  # whether each is an index
        self._own, self._trusted = own, request.trusted_hosts
        index = request.index_url
        self.usable = replace(
            request,
            index_url=index if index and not self._is_for_another_torch(index, is_index=True) else None,
            extra_index_urls=[url for url in request.extra_index_urls if self._keeps(url, is_index=True)],
            find_links=[url for url in request.find_links if self._keeps(url, is_index=False)],
        )

    def held(self, name: str) -> str | None:
        """Return a page that is set aside, and is known to hold a build of that name."""
        return next((url for url in self._aside if self._holds(url, name)), None)

    def may_have_held(self, name: str) -> str | None:
        return next((url for url in self._aside if self._holds(url, name) is not False), None)

    def _keeps(self, url: str, *, is_index: bool) -> bool:
        if self._is_for_another_torch(url, is_index=is_index):
            return False
        if urlsplit(url).hostname in self._trusted or (answers(url) if is_index else links(url) is not None):
            return True
        report.warn(f"{url} cannot be read, so it is passed over")
        self._aside[url] = is_index
        return False

    def _is_for_another_torch(self, url: str, *, is_index: bool) -> bool:
        has_every_variant = _is_pytorchs(url) and not re.search(r"cpu|cu\d|rocm", label_of_page(url))
        if self._own and (has_every_variant or self._own.is_another(label_of_page(url))):
            report.info_once(f"torch {self._own.torch.version} stays, so this page is set aside: {url}")
            self._aside[url] = is_index
        return url in self._aside

    def _holds(self, url: str, name: str) -> bool | None:
        if _is_pytorchs(url):
            return None if _FROM_PYTORCH.fullmatch(name) else False
        is_index = self._aside[url]
        listed = links(f"{url.rstrip('/')}/{name}/", missing=()) if is_index else links(url)
        if listed is None:
            return None
        files = [download.file_name(link) for link in listed]
        # An index may copy ordinary packages too. Its own builds have a label.
        own = (re.split(r"-\d", file)[0] for file in files if "+" in file or not is_index)
        return any(canonicalize_name(each) == name for each in own)


@cache
def links(page: str, missing: tuple[str, ...] | None = None) -> tuple[str, ...] | None:
    """Return a page's links, `missing` if there is no such page, and None if it cannot be read."""
    with suppress(Unavailable):
        try:
            return tuple(package_pages.links(page)) if answers(page) else None
        except NotFound as error:
            return None if isinstance(error, Forbidden) else missing
    return None


def answers(url: str) -> bool:
    """Tell whether the URL's host may be asked, and is there."""
    try:
        if not url.startswith(f"{settings.torch_index()}/"):
            fetch.require_reachable(url)
    except Unavailable:
        return False
    return download.is_within_reach(url)


def _is_pytorchs(url: str) -> bool:
    return urlsplit(url).hostname == urlsplit(settings.PYTORCH_INDEX).hostname
