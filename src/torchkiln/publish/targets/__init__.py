"""From what the user typed to a target."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torchkiln.errors import BadInput
from torchkiln.model import layout
from torchkiln.publish.targets.base import Target
from torchkiln.publish.targets.folder import FolderTarget
from torchkiln.publish.targets.git import GitTarget
from torchkiln.publish.targets.github import GitHubTarget
from torchkiln.publish.targets.s3 import S3Target
from torchkiln.store import cache

HELP = (
    "a folder, s3://BUCKET/PREFIX, github:OWNER/REPO[#BRANCH] or git+URL#BRANCH[:FOLDER] "
    "(the branch defaults to gh-pages)"
)
_GIT = re.compile(r"git\+.*|(?:git|ssh)://.*|\w[\w.-]*@[\w.-]+:.*|.*\.git/?(?:#.*)?", re.DOTALL)


def is_website(text: str) -> bool:
    return text.strip().lower().startswith(("http://", "https://")) and not _GIT.fullmatch(text.strip())


def is_github(text: str) -> bool:
    return text.strip().lower().startswith("github:")


@contextmanager
def opened(destination: str, *, single_publisher: bool = False) -> Iterator[Target]:
    text = destination.strip()
    if text.lower().startswith("s3://"):
        yield S3Target(text, single_publisher=single_publisher)
    elif is_github(text) or _GIT.fullmatch(text):
        with cache.workspace() as scratch:
            yield (GitHubTarget if is_github(text) else GitTarget)(text, scratch)
    elif text and not re.match(r"(?i)(?!file:|[a-z]:)\w+:", text) and (folder := layout.local_folder(text)):
        yield FolderTarget(folder)
    else:
        raise BadInput(f"cannot publish to {destination!r}", f"name {HELP}")
