"""Wheels as release assets.

The wheels of one package and version go into the release `wheels-NAME-VERSION`. When that is full or
immutable, `-part2` follows. A release stays a draft until its files are there, since an immutable one takes
none afterwards. A finished asset under its right name is never deleted, for a page may link to it.
"""

import itertools
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlencode

from torchkiln import report
from torchkiln.errors import Interrupted, Unavailable
from torchkiln.model import layout
from torchkiln.model.codec import from_json
from torchkiln.publish.targets.base import Conflict
from torchkiln.publish.targets.github.api import GitHubApi, Rejected
from torchkiln.store import download

MAX_ASSETS = 1000
_SOURCE = "GitHub's answer"
_CLOSED = re.compile(r"already_exists|immutable|file_count")
_NOTES = "Wheels for the index on the branch `{branch}`, which links to them. Do not rename or delete them."
# For another publisher's upload of the same file, before it counts as abandoned.
_PATIENCE_SECONDS, _PATIENCE_BYTES_A_SECOND, _POLL_SECONDS = 60, 10**6, 5


@dataclass(frozen=True)
class GitHubRepository:
    html_url: str
    private: bool = False


@dataclass(frozen=True)
class GitHubRelease:
    id: int
    tag_name: str
    upload_url: str
    draft: bool
    immutable: bool = False


@dataclass(frozen=True)
class Asset:
    id: int
    name: str
    state: str  # "starter" during an upload, and after one that failed
    label: str | None = None  # the wheel's path in the tree
    digest: str | None = None

    @property
    def is_finished(self) -> bool:
        return self.state == "uploaded"

    def is_for(self, path: str) -> bool:
        """GitHub changes some characters of a name, and leaves a label alone."""
        return self.label == path if self.label else self.name == layout.file_name(path)


class Releases:
    def __init__(self, github: GitHubApi, branch: str) -> None:
        self._github = github
        self._branch = branch
        self._repository: GitHubRepository | None = None
        self._retired_tags: set[str] = set()
        self._drafts: dict[int, GitHubRelease] = {}  # that this attempt relies on
        self._listed_releases: dict[str, GitHubRelease] | None = None
        self._listed_assets: dict[int, dict[str, Asset]] = {}

    def repository(self) -> GitHubRepository:
        self._repository = self._repository or from_json(GitHubRepository, self._github.call("GET"), _SOURCE)
        return self._repository

    def start_attempt(self) -> None:
        self._drafts.clear()
        self._forget()

    def find(self, path: str, url: str = "") -> tuple[GitHubRelease, Asset] | None:
        """The finished asset for a wheel. With `url`, only the one that answers there."""
        for tag in _tags(path, url):
            release = self._by_tag().get(tag)
            if release is None and tag not in self._retired_tags:
                break
            asset = release and self._assets(release).get(layout.file_name(path))
            if release and asset and asset.is_finished and asset.is_for(path) and not (url and release.draft):
                return release, asset
        return None

    def sha256(self, asset: Asset) -> str:
        algorithm, _, digest = (asset.digest or "").partition(":")
        return digest if algorithm == "sha256" else self._github.sha256(f"/releases/assets/{asset.id}")

    def url(self, release: GitHubRelease, asset: Asset) -> str:
        """A draft's assets have other URLs, which do not last."""
        return f"{self.repository().html_url}/releases/download/{quote(release.tag_name)}/{quote(asset.name)}"

    def store(self, path: str, file: Path, url: str = "") -> tuple[GitHubRelease, Asset] | None:
        """The asset that has the name, which may be another publisher's. None if GitHub changes the name."""
        closed: set[int] = set()
        is_contested = False

        def attempt() -> tuple[GitHubRelease, Asset] | None:
            nonlocal is_contested
            try:
                return self._store_once(path, file, url, closed, is_contested=is_contested)
            except Interrupted:
                self._forget()
                raise
            except Rejected as error:
                # Somebody else took the name, or filled, sealed or deleted the release.
                is_contested = error.status == 404 or bool(_CLOSED.search(error.message))
                self._forget()
                raise Interrupted(error.message, error.fix) if is_contested else error from None

        stored = download.retried(attempt)
        if stored and stored[0].draft:
            self._drafts[stored[0].id] = stored[0]
        return stored

    def publish_drafts(self) -> None:
        """Raises Conflict if one cannot have its tag, and its files must go elsewhere."""
        for release in self._drafts.values():
            path = f"/releases/{release.id}"
            try:
                # The project's own release stays the latest.
                self._github.call(
                    "PATCH", path, {"tag_name": release.tag_name, "draft": False, "make_latest": "false"}
                )
            except Rejected as error:
                now = self._github.call("GET", path, missing_ok=True)
                if now and not now["draft"]:
                    continue
                if now and not _CLOSED.search(error.message):
                    raise
                self._github.call("DELETE", path, missing_ok=True)
                # A deleted immutable release keeps its tag from every later one.
                if "immutable" in error.message:
                    self._retired_tags.add(release.tag_name)
                raise Conflict from error

    def _store_once(
        self, path: str, file: Path, url: str, closed: set[int], *, is_contested: bool
    ) -> tuple[GitHubRelease, Asset] | None:
        if found := self.find(path, url):
            return found
        release = self._with_room(path, url, closed)
        assets = self._assets(release)
        for leftover in [asset for asset in assets.values() if asset.is_for(path)]:
            patience = _PATIENCE_SECONDS + file.stat().st_size / _PATIENCE_BYTES_A_SECOND
            now = self._settled(leftover, patience if is_contested else 0)
            if now and now.is_finished and now.name == layout.file_name(path):
                assets[now.name] = now
                return release, now
            self._delete(release, leftover)
        query = urlencode({"name": layout.file_name(path), "label": path})
        try:
            answer = self._github.upload(f"{release.upload_url.partition('{')[0]}?{query}", file)
        except Rejected as error:
            self._forget()
            if error.status == 422 and not any(one.is_for(path) for one in self._assets(release).values()):
                closed.add(release.id)
            raise
        asset = from_json(Asset, answer, _SOURCE)
        assets[asset.name] = asset
        if asset.name == layout.file_name(path):
            return release, asset
        report.warn(f"GitHub renames {layout.file_name(path)} to {asset.name}, which pip would not take")
        self._delete(release, asset)
        if release.draft and not self._assets_now(release):
            self._github.call("DELETE", f"/releases/{release.id}", missing_ok=True)
            self._forget()
        return None

    def _with_room(self, path: str, url: str, closed: set[int]) -> GitHubRelease:
        for tag in _tags(path, url):
            release = self._by_tag().get(tag)
            if release is None and tag not in self._retired_tags:
                return self._create(tag)
            if release and not release.immutable and release.id not in closed:
                others = [asset.name for asset in self._assets(release).values() if not asset.is_for(path)]
                if len(others) < MAX_ASSETS and layout.file_name(path) not in others:
                    return release
        raise Unavailable(
            f"{url} is gone, and its release takes no more files",
            "withdraw it with `torchkiln yank`, and publish a higher `build.number`",
        )

    def _create(self, tag: str) -> GitHubRelease:
        # On the pages' branch, the tag cannot change what `git describe` says of the source.
        fields = {"name": tag, "target_commitish": self._branch, "body": _NOTES.format(branch=self._branch)}
        answer = self._github.call("POST", "/releases", {"tag_name": tag, "draft": True, **fields})
        release = self._by_tag()[tag] = from_json(GitHubRelease, answer, _SOURCE)
        self._listed_assets[release.id] = {}
        return release

    def _settled(self, asset: Asset, patience: float) -> Asset | None:
        """The asset as it is now, or as soon as its upload ends."""
        for poll in itertools.count():
            answer = self._github.call("GET", f"/releases/assets/{asset.id}", missing_ok=True)
            now = from_json(Asset, answer, _SOURCE) if answer else None
            if now is None or now.is_finished or poll * _POLL_SECONDS >= patience:
                return now
            if not poll:
                report.info(f"waiting for another publisher's upload of {asset.name}")
            time.sleep(_POLL_SECONDS)
        raise AssertionError

    def _delete(self, release: GitHubRelease, asset: Asset) -> None:
        self._github.call("DELETE", f"/releases/assets/{asset.id}", missing_ok=True)
        del self._assets(release)[asset.name]

    def _by_tag(self) -> dict[str, GitHubRelease]:
        """Drafts may share a tag. Every publisher takes the published release, or else the oldest draft."""
        if self._listed_releases is None:
            # Without this, a repository that the token cannot see would look empty.
            self.repository()
            releases = [from_json(GitHubRelease, row, _SOURCE) for row in self._github.pages("/releases")]
            releases.sort(key=lambda release: (release.draft, release.id), reverse=True)
            self._listed_releases = {release.tag_name: release for release in releases}
        return self._listed_releases

    def _assets(self, release: GitHubRelease) -> dict[str, Asset]:
        if release.id not in self._listed_assets:
            rows = self._github.pages(f"/releases/{release.id}/assets")
            assets = (from_json(Asset, row, _SOURCE) for row in rows)
            self._listed_assets[release.id] = {asset.name: asset for asset in assets}
        return self._listed_assets[release.id]

    def _assets_now(self, release: GitHubRelease) -> dict[str, Asset]:
        del self._listed_assets[release.id]
        return self._assets(release)

    def _forget(self) -> None:
        self._listed_releases, self._listed_assets = None, {}


def _tags(path: str, url: str) -> Iterator[str]:
    if url:
        yield unquote(url.split("/")[-2])
        return
    first = "-".join(["wheels", *layout.package_of(path)]).replace("!", "_")
    # Such wheels share their names with those for other torches.
    if stated := layout.stated_by(path):
        first += f"-torch{stated[1]}-{stated[0]}"
    yield first
    yield from (f"{first}-part{number}" for number in itertools.count(2))
