"""Fetch a source from a package index, a URL or git into the cache, where it then serves offline."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urldefrag, urlsplit

from packaging.requirements import Requirement
from packaging.utils import InvalidSdistFilename, canonicalize_name, parse_sdist_filename
from packaging.version import InvalidVersion, Version

from torchkiln import process, report, settings
from torchkiln.build.sources import git
from torchkiln.build.sources.build_scripts import BuildScripts
from torchkiln.errors import BadInput, Forbidden, NotFound, Unavailable
from torchkiln.recipes.schema import Recipe
from torchkiln.store import atomic, cache, download, hashing, package_pages

_KIND = "source"
_HOLD_ADDRESSES = ("FETCH_HEAD", "logs", "modules")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def fetch(recipe: Recipe) -> Path:
    """Return an archive, or a checkout's folder. Neither may be written to."""
    source = recipe.source
    if source.git:
        return _checkout(recipe, _git_address(recipe), source.rev or "HEAD")

    def fill(folder: Path) -> None:
        if source.url:
            require_reachable(source.url)
        url = source.url or _find_sdist(source.pypi or "", source.version or "", source.sha256 or "")
        download.fetch(url, folder / (Path(download.file_name(url)).name or "source"), sha256=source.sha256)

    name = cache.keyed(recipe.name, [source.pypi, source.version, source.sha256])
    return next(cache.entry(_KIND, name, fill).iterdir())


def require_reachable(address: str) -> None:
    """Refuse a host that the user's settings rule out."""
    if host := _host(address):
        settings.require_online(address)
    if host in (None, "localhost", "127.0.0.1", "::1") or not settings.registries_only():
        return
    if host not in map(_host, package_pages.configured("pip")):
        raise Unavailable(
            f"the source is on {host}, and TORCHKILN_REGISTRIES_ONLY allows only the configured registries",
            "unset it, or take the source from a folder or from the package index",
        )


def _host(address: str) -> str | None:
    if scp := re.match(r"(?:[^/@]+@)?([^/:]+):(?!//)", address):
        return scp[1]
    try:
        return urlsplit(address).hostname
    except ValueError as error:
        raise BadInput(f"{address} is not a usable URL", "write it like https://host/path") from error


def _find_sdist(project: str, version: str, sha256: str) -> str:
    """Find its link through the simple API, since `pip download` would run the sdist's setup.py."""
    try:
        wanted = Version(version)
    except InvalidVersion as error:
        raise BadInput(f"source.version {version!r} is not a version", 'write it like "1.2.0"') from error
    versions: set[Version] = set()
    other_bytes = failure = None
    for page in package_pages.configured(project):
        try:
            links = package_pages.links(page)
        except Unavailable as error:
            if isinstance(error, Forbidden) or not isinstance(error, NotFound):
                failure = failure or error
            continue
        for link, found in _sdists(links, project):
            versions.add(found)
            stated = urldefrag(link).fragment.partition("sha256=")[2]
            if found == wanted and stated in ("", sha256):
                return link
            if found == wanted:
                other_bytes = f"{download.file_name(link)} has sha256 {stated}, but {sha256} was expected"
    if other_bytes:
        raise BadInput(other_bytes, "if the index's file is the right one, correct the hash")
    known = ", ".join(map(str, sorted(versions)[-8:]))
    raise failure or BadInput(
        f"the package index has no sdist of {project} {version}",
        f"its newest sdists are: {known}" if known else "check the name, or use a git or url source",
    )


def newest_sdist(wanted: Requirement) -> dict[str, str]:
    """Return the `[source]` table of the newest sdist that fits and is not yanked."""
    hashes: dict[Version, str] = {}
    for page in package_pages.configured(wanted.name):
        for link, version in _sdists(package_pages.answer(page) or [], wanted.name):
            if sha256 := urldefrag(link).fragment.partition("sha256=")[2]:
                hashes.setdefault(version, sha256)
    newest = max(wanted.specifier.filter(hashes), default=None)
    if newest is None:
        known = ", ".join(map(str, sorted(hashes)[-8:]))
        raise BadInput(
            f"the package index lists no sdist of {wanted} with its hash",
            f"its newest sdists are: {known}" if known else "check the name, or give a folder or git+URL",
        )
    return {"pypi": wanted.name, "version": str(newest), "sha256": hashes[newest]}


def _sdists(links: list[str], project: str) -> Iterator[tuple[str, Version]]:
    for link in links:
        try:
            name, version = parse_sdist_filename(download.file_name(link))
        except (InvalidSdistFilename, InvalidVersion):
            continue
        if name == canonicalize_name(project):
            yield link, version


def _git_address(recipe: Recipe) -> str:
    address = recipe.source.git or ""
    return address if "://" in address or _host(address) else str((recipe.folder / address).resolve())


def _checkout(recipe: Recipe, address: str, rev: str) -> Path:
    commit = rev.lower() if _COMMIT.fullmatch(rev.lower()) else _resolve(address, rev)

    def fill(folder: Path) -> None:
        require_reachable(address)
        with report.step(f"fetch {address} at {rev}"):
            _git(folder, address, "init", "--quiet")
            _git(folder, address, "remote", "add", "origin", address)
            # A server may refuse to send one commit alone, and cannot look up a short hash.
            if _git(folder, address, "fetch", "--depth=1", "origin", commit, check=False).status:
                _git(folder, address, "fetch", "--tags", "origin")
            if _git(folder, address, "checkout", "--quiet", "--detach", commit, check=False).status:
                raise BadInput(f"{address} has no revision {rev!r}", "correct the revision")
            _git(folder, address, "submodule", "update", "--init", "--recursive")
            names = _git(folder, address, "ls-files", "-z").stdout.split("\0")
            if BuildScripts(folder, set(names), recipe.source.subdirectory).use_git:
                is_shallow = (folder / ".git/shallow").exists()
                _git(folder, address, "fetch", "--tags", *(["--unshallow"] if is_shallow else []), "origin")
        # The history stays, for scripts that ask git. The address may hold a password.
        atomic.write(folder / ".git/config", _without_passwords((folder / ".git/config").read_text()))
        for private in (*folder.glob("*/**/.git"), *(folder / ".git" / name for name in _HOLD_ADDRESSES)):
            cache.remove_tree(private)

    # With `rev`, since a new tag on an old commit changes a version that comes from git.
    inputs = [address, commit, rev, recipe.source.subdirectory]
    return cache.entry(_KIND, cache.keyed(recipe.name, inputs), fill)


def _without_passwords(config: str) -> str:
    return "".join(f"{git.without_credentials(line)}\n" for line in config.splitlines())


def _resolve(address: str, rev: str) -> str:
    """Return the commit that a tag or branch names now or, when its host does not answer, named last time."""
    note = settings.cache_dir() / "answers" / hashing.value_sha256(["git", address, rev])[:32]
    try:
        require_reachable(address)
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
    done = process.run(["git", *options, *arguments], cwd=folder, env=settings.git_environment(), check=False)
    if check and done.status:
        raise Unavailable(
            f"git {arguments[0]} failed for {address}:\n{done.tail(5)}",
            "check the address, the network and your credentials",
        )
    return done
