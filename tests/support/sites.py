"""Destinations of `publish`, read back as a user would."""

import hashlib
import io
import itertools
import json
import posixpath
import re
import subprocess
import tarfile
import urllib.request
from urllib.parse import quote, unquote

from support import s3_servers
from support.files import as_workspace, contents
from torchkiln.build.sources import stage
from torchkiln.cli import main
from torchkiln.publish import release, targets

_numbers = itertools.count()


class Site:
    """An empty destination of one kind."""

    def __init__(self, kind, folder, endpoint=None):
        self.kind, self.endpoint, name = kind, endpoint, f"site{next(_numbers)}"
        self.path, self.prefix = folder / f"my {name}", f"{name}/"
        self.dest = {
            "folder": str(self.path),
            "git": f"git+{self.path}#pages",
            "s3": f"s3://{s3_servers.BUCKET}/{name}",
        }[kind]
        self.url = f"{endpoint}/{s3_servers.BUCKET}/{name}"
        if kind == "git":
            git("init", "--quiet", "--bare", self.path)

    def publish(self, dist, *flags):
        return main(["publish", self.dest, "--dist", str(dist), *flags])

    def files(self):
        return as_workspace(self.stored())

    def stored(self):
        if self.kind == "folder":
            return contents(self.path)
        if self.kind == "s3":
            found = s3_servers.client(self.endpoint).list_objects_v2(
                Bucket=s3_servers.BUCKET, Prefix=self.prefix
            )
            keys = [row["Key"].removeprefix(self.prefix) for row in found.get("Contents", ())]
            paths = [key for key in keys if key and not key.endswith(("/", "-probe", "-published"))]
            return {path: urllib.request.urlopen(f"{self.url}/{quote(path)}").read() for path in paths}
        if not git("-C", self.path, "branch"):
            return {}
        with tarfile.open(fileobj=io.BytesIO(git("-C", self.path, "archive", "pages"))) as archive:
            files = [member for member in archive if member.isfile() and not member.name.startswith(".")]
            return {member.name: archive.extractfile(member).read() for member in files}


def git(*words):
    return subprocess.run(["git", *words], check=True, capture_output=True).stdout


def offered(files):
    """The artifacts that pages offer, after checking that each link leads to the bytes it promises."""
    promised = {}
    for path, content in files.items():
        folder = posixpath.dirname(path)
        if path.endswith(".html"):
            for href, sha256, metadata in re.findall(r'href="(.+)#sha256=(\w+).*=(\w+)">', content.decode()):
                file = posixpath.normpath(f"{folder}/{unquote(href)}")
                promised |= {file: sha256, f"{file}.metadata": metadata}
            for project in re.findall(r'href="([\w-]+/)"', content.decode()):
                assert f"{folder}/{project}index.html" in files
        elif path.endswith("repodata.json"):
            promised |= {
                f"{folder}/{name}": row["sha256"] for name, row in json.loads(content)["packages"].items()
            }
        elif path == "torchkiln-index.json":
            rows = json.loads(content)["artifacts"]
            promised |= {row["path"]: row["sha256"] for row in rows if not row.get("yanked")}
    assert {path: hashlib.sha256(files[path]).hexdigest() for path in promised} == promised
    return {path for path in promised if not path.endswith(".metadata")}


class Watched:
    """A target that calls `hook(method, path)` before each call."""

    def __init__(self, target, hook):
        self._target, self._hook = target, hook

    def __getattr__(self, name):
        member = getattr(self._target, name)
        if not callable(member):
            return 1 if name == "parallel_writes" else member

        def call(*arguments):
            self._hook(name, arguments[0] if arguments else None)
            return member(*arguments)

        return call


def publish_watched(site, dist, hook=lambda *_: None):
    with targets.opened(site.dest) as target, stage.each_once() as source_of:
        return release.publish(dist, Watched(target, hook), source_of)
