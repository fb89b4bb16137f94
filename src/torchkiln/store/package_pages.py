"""The files that pip's indexes and find-links offer for a project."""

from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import urljoin

from packaging.utils import canonicalize_name

from torchkiln import report, settings
from torchkiln.errors import Forbidden, NotFound, Unreachable
from torchkiln.store import cache, download, mirrors


def configured(project: str) -> list[str]:
    """The URL of each page that pip would read."""
    pip = mirrors.pip_mirrors()
    pages = [f"{index}/{canonicalize_name(project)}/" for index in (pip.index_url, *pip.extra_index_urls)]
    return [page if "://" in page else Path(page).resolve().as_uri() for page in (*pages, *pip.find_links)]


def links(page: str) -> list[str]:
    """`page` may be a folder of files."""
    if page.startswith("file:") and (folder := settings.path_of_url(page)).is_dir():
        if not (folder / "index.html").is_file():
            return [file.as_uri() for file in sorted(folder.iterdir())]
        page = (folder / "index.html").as_uri()
    return _absolute(page, _hrefs(page, yanked=True))


def answer(page: str, *, fresh_for: float = 0, may_be_a_bucket: bool = False) -> list[str] | None:
    """The links that the page has now or, when this machine is offline, had last. A missing page has none.

    Yanked files are left out. None when it is not known what the page holds.
    An outage is raised, and leaves no trace.
    """
    if page.startswith("file:"):
        with suppress(NotFound):
            return links(page)
        return []
    question = ["links", page]
    known: list[str] | None = cache.recall(question)
    if not (download.was_blocked(page) or cache.noted(question, within=fresh_for)):
        try:
            cache.note(question, known := _hrefs(page, yanked=False))
        except Forbidden as error:
            if known or not may_be_a_bucket:
                raise
            report.warn(f"{error.message}; a bucket says so of a page that it lacks")
            return None
        except NotFound:
            cache.note(question, known := [])
        except Unreachable as error:
            if not download.is_blocked(page, error) and known is None:
                raise
    return known and _absolute(page, known)


def _hrefs(page: str, *, yanked: bool) -> list[str]:
    anchors = _Anchors(yanked)
    anchors.feed(download.read(page, headers={"Accept": "text/html"}).decode(errors="replace"))
    return anchors.found


def _absolute(page: str, hrefs: list[str]) -> list[str]:
    return [href if "://" in href else urljoin(page, href) for href in hrefs]


class _Anchors(HTMLParser):
    def __init__(self, yanked: bool) -> None:
        super().__init__()
        self._yanked = yanked
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if (
            tag == "a"
            and (href := dict(attrs).get("href"))
            and (self._yanked or "data-yanked" not in dict(attrs))
        ):
            self.found.append(href)
