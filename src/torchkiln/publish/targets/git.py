"""A git branch as a destination, such as the one that GitHub Pages serves.

Nothing is checked out. The branch's newest commit is fetched without its files' contents, one commit is
made on top, and the push, which is never forced, is the conditional write.
"""

import hashlib
import re
import shutil
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from torchkiln import process, settings
from torchkiln.errors import BadInput, Unavailable
from torchkiln.model import layout
from torchkiln.publish.targets.base import Conflict, Limits, Target, Upload
from torchkiln.store.hashing import file_sha256

GITHUB_LIMITS = Limits(file=100 << 20, site=10**9)  # of a push, and of GitHub Pages
_DEFAULT_BRANCH = "gh-pages"
_HOST = re.compile(r"(?:\w+://)?(?:[^/]*@)?([\w.-]+)")
_TIP = "refs/heads/published"
# A repository on this machine is served by our own git, which can be told to leave contents out.
_LOCAL_SERVER = "git -c uploadpack.allowFilter=true -c uploadpack.allowAnySHA1InWant=true upload-pack"


class GitTarget(Target):
    def __init__(self, destination: str, scratch: Path) -> None:
        url, _, place = destination.removeprefix("git+").partition("#")
        branch, _, folder = place.partition(":")
        self._branch = f"refs/heads/{branch or _DEFAULT_BRANCH}"
        self._prefix = "".join(f"{part}/" for part in folder.split("/") if part not in ("", "."))
        self._scratch = scratch
        self._options: list[str] = []
        self._variables: dict[str, str] = {}
        self._parent: str | None = None
        self._blobs: dict[str, str] = {}
        self._staged: dict[str, Path] = {}
        is_path = ":" not in url.partition("/")[0] or bool(Path(url).drive)
        self._url = settings.user_path(url).absolute().as_uri() if is_path else url
        if not url or url.startswith("-") or {"..", ".git"} & set(self._prefix.lower().split("/")):
            raise BadInput(f"{destination} is not a git destination", "write it like git+URL#branch:folder")
        host, github = (
            _HOST.match(self._url),
            ("github.com", "ssh.github.com", urlsplit(settings.github_server()).hostname),
        )
        self._on_github = bool(host and host[1].lower() in github)
        self._git("init", "--quiet", "--bare", "--template=")
        if self._run("check-ref-format", self._branch).status:
            raise BadInput(f"{branch!r} cannot name a git branch", "write it like git+URL#gh-pages")

    def limits(self, path: str) -> Limits:
        return replace(GITHUB_LIMITS, site_is_certain=self._on_github)

    def refresh(self) -> None:
        self._staged, self._blobs, self._parent = {}, {}, None
        if self._remote_tip() is None:
            return
        self._fetch("--depth=1", f"+{self._branch}:{_TIP}")
        self._parent = self._git("rev-parse", _TIP).strip()
        for line in self._git("ls-tree", "-r", "-z", _TIP).split("\0")[:-1]:
            facts, _, name = line.partition("\t")
            if name.startswith(self._prefix):
                self._blobs[name.removeprefix(self._prefix)] = facts.split()[2]

    def listing(self) -> Mapping[str, str]:
        files = dict.fromkeys(self._staged, "") | self._blobs
        return {path: blob for path, blob in files.items() if layout.is_inside(path)}

    def versions(self, pages: Collection[str]) -> Mapping[str, str]:
        return {path: self._blobs[path] for path in pages if path in self._blobs}

    def read(self, path: str) -> bytes:
        if path in self._staged:
            return self._staged[path].read_bytes()
        return self._git("cat-file", "blob", self._blobs[path]).encode()

    def sha256(self, path: str) -> str:
        # Our commits bring a file and its description together, so someone else put this one here.
        return file_sha256(self._scratch / self._git("unpack-file", self._blobs[path]).strip())

    def sizes(self, paths: Collection[str]) -> Mapping[str, int]:
        # A size would fetch the file, but an empty one is known by its name.
        return {path: 0 for path in paths if self.holds(self._blobs.get(path, ""), b"")}

    def arrivals(self, paths: Collection[str]) -> Mapping[str, datetime]:
        self._fetch(f"--depth={2**31 - 1}", f"+{self._branch}:refs/heads/history")
        # Finding renames would fetch the files' contents.
        additions = ("--diff-filter=A", "--no-renames", "--root", "--first-parent", "-m", "--name-only")
        found: dict[str, datetime] = {}
        for commit in self._git("log", *additions, "--reverse", "--format=%x00%ct", "-z", _TIP).split("\0\0"):
            seconds, *names = (word.lstrip("\n") for word in commit.strip("\0").split("\0"))
            found |= dict.fromkeys(names, datetime.fromtimestamp(int(seconds), UTC))
        return {path: found[self._prefix + path] for path in paths if path in self._blobs}

    def create(self, path: str, content: Upload | bytes) -> bool:
        if path in self._blobs:
            return False
        self._stage(path, content)
        return True

    def restore(self, path: str, content: Upload | bytes) -> None:
        self._stage(path, content)

    def holds(self, version: str, content: bytes) -> bool:
        return (
            version == hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()
        )

    def replace(self, path: str, content: bytes, version: str | None) -> None:
        self._stage(path, content)

    def commit(self, message: str) -> None:
        if not self._staged:
            return
        files = {self._prefix + path: link for path, link in self._staged.items()}
        if self._parent is None:
            # Without it, GitHub Pages runs Jekyll over every file.
            files[".nojekyll"] = self._scratch / "empty"
            files[".nojekyll"].touch()
        names = "".join(f"{link.name}\n" for link in files.values())
        blobs = self._git("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=names).split()
        self._git("read-tree", self._parent or "--empty")
        rows = "".join(f"100644 {blob}\t{path}\0" for path, blob in zip(files, blobs, strict=True))
        self._git("update-index", "-z", "--index-info", stdin=rows)
        tree = self._git("write-tree", "--missing-ok").strip()
        parents = ["-p", self._parent] if self._parent else []
        commit = self._git(*self._identity(), "commit-tree", tree, *parents, "-m", message).strip()
        # A thin pack would fetch old files, to send the new ones as differences from them.
        pushed = self._run("push", "--quiet", "--no-thin", "origin", f"{commit}:{self._branch}")
        if pushed.status and (self._remote_tip() != self._parent or "cannot lock ref" in pushed.stderr):
            raise Conflict
        self._check(pushed)

    def _stage(self, path: str, content: Upload | bytes) -> None:
        staged = self._scratch / hashlib.sha256(path.encode()).hexdigest()
        staged.unlink(missing_ok=True)
        if not isinstance(content, Upload):
            staged.write_bytes(content)
        elif sys.platform == "win32":  # where a link needs a privilege
            shutil.copyfile(content.source, staged)
        else:
            staged.symlink_to(content.source.absolute())
        self._staged[path] = staged

    def _fetch(self, depth: str, refspec: str) -> None:
        self._git("fetch", "--quiet", depth, "--filter=blob:none", "--no-tags", "origin", refspec)

    def _remote_tip(self) -> str | None:
        rows = (line.split() for line in self._git("ls-remote", "origin", self._branch).splitlines())
        return next((commit for commit, name in rows if name == self._branch), None)

    def _identity(self) -> list[str]:
        fallbacks = {"user.name": "torchkiln", "user.email": "torchkiln@localhost"}
        unset = [name for name in fallbacks if self._run("config", name).status]
        return [word for name in unset for word in ("-c", f"{name}={fallbacks[name]}")]

    def _git(self, *arguments: str, stdin: str | None = None) -> str:
        return self._check(self._run(*arguments, stdin=stdin))

    def _check(self, done: process.Completed) -> str:
        if done.status:
            raise Unavailable(
                f"git cannot publish to {self._url}:\n{done.tail(8)}",
                "check the URL, and that git may push to that branch without asking for a password",
            )
        return done.stdout

    def _run(self, *arguments: str, stdin: str | None = None) -> process.Completed:
        variables = settings.git_environment() | self._variables
        variables |= {"GIT_DIR": str(self._scratch / "git"), "LC_ALL": "C"}
        # The URL may hold a token, so it is written to no file.
        options = [f"remote.origin.url={self._url}", "gc.auto=0", "maintenance.auto=false", *self._options]
        if self._url.startswith("file:"):
            options.append(f"remote.origin.uploadpack={_LOCAL_SERVER}")
        return process.run(
            ["git", *(word for option in options for word in ("-c", option)), *arguments],
            cwd=self._scratch,
            env=variables,
            stdin=None if stdin is None else stdin.encode(errors="surrogateescape"),
            check=False,
        )
