"""Fetch a source from a package index, a URL or git into the cache, where it then serves offline."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from packaging.utils import InvalidSdistFilename, parse_sdist_filename
from packaging.version import InvalidVersion, Version

from torchkiln import process, report, settings
from torchkiln.errors import BadInput, Unavailable
from torchkiln.recipes.load import canonical
from torchkiln.recipes.schema import Recipe
from torchkiln.store import atomic, cache, download, hashing, mirrors

_KIND = "source"
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def fetch(recipe: Recipe) -> Path:
    """An archive, or a checkout's folder. Neither may be written to."""
    source = recipe.source
    if source.git:
        return _checkout(recipe.name, _git_address(recipe), source.rev or "HEAD")

    def fill(folder: Path) -> None:
        if source.url:
            _require_reachable(source.url)
        url = source.url or _find_sdist(source.pypi or "", source.version or "", source.sha256 or "")
        download.fetch(url, folder / (Path(_file_name(url)).name or "source"), sha256=source.sha256)

    name = cache.keyed(recipe.name, [source.pypi, source.version, source.sha256])
    return next(cache.entry(_KIND, name, fill).iterdir())


def _require_reachable(address: str) -> None:
    host = _host(address)
    if host in (None, "localhost", "127.0.0.1", "::1") or not settings.registries_only():
        return
    if host not in map(_host, _pages("pip")):
        raise Unavailable(
            f"the source is on {host}, and TORCHKILN_REGISTRIES_ONLY allows only the configured registries",
            "unset it, or use a pypi or path source",
        )


def _host(address: str) -> str | None:
    if scp := re.match(r"(?:[^/@]+@)?([^/:]+):(?!//)", address):
        return scp[1]
    try:
        return urlsplit(address).hostname
    except ValueError as error:
        raise BadInput(f"{address} is not a usable URL", "write it like https://host/path") from error


def _find_sdist(project: str, version: str, sha256: str) -> str:
    """Through the simple API, since `pip download` would run the sdist's setup.py."""
    try:
        wanted = Version(version)
    except InvalidVersion as error:
        raise BadInput(f"source.version {version!r} is not a version", 'write it like "1.2.0"') from error
    versions: set[Version] = set()
    other_bytes = failure = None
    for page in _pages(project):
        try:
            links = _links(page)
        except download.NotFound:
            continue
        except Unavailable as error:
            failure = failure or error
            continue
        for link, found in _sdists(links, project):
            versions.add(found)
            stated = urldefrag(link).fragment.partition("sha256=")[2]
            if found == wanted and stated in ("", sha256):
                return link
            if found == wanted:
                other_bytes = f"{_file_name(link)} has sha256 {stated}, but {sha256} was expected"
    if other_bytes:
        raise BadInput(other_bytes, "if the index's file is the right one, correct the hash")
    known = ", ".join(map(str, sorted(versions)[-8:]))
    raise failure or BadInput(
        f"the package index has no sdist of {project} {version}",
        f"its newest sdists are: {known}" if known else "check the name, or use a git or url source",
    )


def _pages(project: str) -> list[str]:
    pip = mirrors.pip_mirrors()
    indexes = [index for index in (pip.index_url, *pip.extra_index_urls) if index]
    pages = [f"{index.rstrip('/')}/{canonical(project)}/" for index in indexes] + list(pip.find_links)
    return [page if "://" in page else Path(page).resolve().as_uri() for page in pages]


def _links(page: str) -> list[str]:
    if page.startswith("file:") and (folder := Path(unquote(urlsplit(page).path))).is_dir():
        if not (folder / "index.html").is_file():
            return [file.as_uri() for file in sorted(folder.iterdir())]
        page = (folder / "index.html").as_uri()
    anchors = _Anchors()
    anchors.feed(download.read(page, headers={"Accept": "text/html"}).decode(errors="replace"))
    return [urljoin(page, href) for href in anchors.found]


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (href := dict(attrs).get("href")):
            self.found.append(href)


def _sdists(links: list[str], project: str) -> Iterator[tuple[str, Version]]:
    for link in links:
        try:
            name, version = parse_sdist_filename(_file_name(link))
        except (InvalidSdistFilename, InvalidVersion):
            continue
        if name == canonical(project):
            yield link, version


def _file_name(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2])


def _git_address(recipe: Recipe) -> str:
    address = recipe.source.git or ""
    return address if "://" in address or _host(address) else str((recipe.folder / address).resolve())


def _checkout(name: str, address: str, rev: str) -> Path:
    commit = rev.lower() if _COMMIT.fullmatch(rev.lower()) else _resolve(address, rev)

    def fill(folder: Path) -> None:
        _require_reachable(address)
        with report.step(f"fetch {address} at {rev}"):
            _git(folder, address, "init", "--quiet")
            _git(folder, address, "remote", "add", "origin", address)
            # A server may refuse to send one commit alone, and cannot look up a short hash.
            if _git(folder, address, "fetch", "--depth=1", "origin", commit, check=False).status:
                _git(folder, address, "fetch", "--tags", "origin")
            if _git(folder, address, "checkout", "--quiet", "--detach", commit, check=False).status:
                raise BadInput(f"{address} has no revision {rev!r}", "correct source.rev")
            _git(folder, address, "submodule", "update", "--init", "--recursive")
        for history in list(folder.rglob(".git")):
            cache.remove_tree(history)

    return cache.entry(_KIND, cache.keyed(name, [address, commit]), fill)


def _resolve(address: str, rev: str) -> str:
    """The commit that a tag or branch names now or, when its host does not answer, named last time."""
    note = settings.cache_dir() / "answers" / hashing.value_sha256(["git", address, rev])[:32]
    try:
        _require_reachable(address)
        listing = _git(None, address, "ls-remote", address, rev, f"{rev}^{{}}").stdout
    except Unavailable:
        if not note.exists():
            raise
        report.warn(f"cannot ask {address} about {rev}; using the commit that was fetched before")
        return note.read_text()
    commits = {ref: commit for commit, _, ref in (line.partition("\t") for line in listing.splitlines())}
    refs = (f"refs/tags/{rev}^{{}}", f"refs/tags/{rev}", f"refs/heads/{rev}", rev)
    commit = next((commits[ref] for ref in refs if ref in commits), rev)
    atomic.write(note, commit)
    return commit


def _git(folder: Path | None, address: str, *arguments: str, check: bool = True) -> process.Completed:
    # Only a repository on this machine may have submodules on this machine.
    options = ["-c", "core.autocrlf=false", *(() if _host(address) else ("-c", "protocol.file.allow=always"))]
    # A git hook that runs torchkiln passes these on, and they would steer git to the user's repository.
    inherited = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    variables = {name: value for name, value in settings.environment().items() if name not in inherited}
    done = process.run(
        ["git", *options, *arguments], cwd=folder, env={**variables, "GIT_TERMINAL_PROMPT": "0"}, check=False
    )
    if check and done.status:
        raise Unavailable(
            f"git {arguments[0]} failed for {address}:\n{done.tail(5)}",
            "check source.git, the network and your credentials",
        )
    return done
