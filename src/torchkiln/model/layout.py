"""Where things lie in a tree. Paths are relative to its root, and written with `/`."""

import ipaddress
import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from torchkiln import settings
from torchkiln.model.variant import Variant

CATALOGUE = "torchkiln-index.json"
PAGE = "index.html"
TABLE = "artifacts.html"
CHANNEL = "conda"
CONSTRAINTS = "whl/constraints"
# `publish` writes this, which tells its destination from a workspace.
PUBLISHED = ".torchkiln-published"
# Every page holds this, which tells it from a page that someone else wrote.
GENERATOR = "torchkiln index"

# What lies beside an artifact, by the suffix after its name.
DESCRIPTION = ".json"
METADATA = ".metadata"
RESULTS = ".tests"
YANKED = ".yanked"
UPLOADED = ".uploaded"
LINK = ".url"  # stands for a file that another host keeps
# Empty marks, only in a workspace.
STALE = ".stale"  # a later build of its cell has begun, and has not given these bytes
ADOPTED = ".adopted"  # it has a build record, but was not built into this tree

_ARTIFACT = re.compile(
    r"whl/(?:torch(?P<torch>\d+\.\d+)/)?(?P<variant>cpu|cu[1-9]\d{1,2}|rocm[1-9]\d?\.\d)/\w[\w.+!-]*\.whl"
    r"|conda/[a-z][a-z0-9_-]*/\w[\w.+!-]*\.(?:conda|tar\.bz2)",
    re.ASCII,
)


def is_artifact(path: str) -> bool:
    return _ARTIFACT.fullmatch(path) is not None


def stated_by(path: str) -> tuple[Variant, str] | None:
    """The variant and torch of a wheel that lies in their folder, because its name does not tell them."""
    match = _ARTIFACT.fullmatch(path)
    return (Variant.parse(match["variant"]), match["torch"]) if match and match["torch"] else None


def is_inside(path: str) -> bool:
    """Whether a path is the tree's business. Its root may hold other things too."""
    return path in (CATALOGUE, PAGE, TABLE, PUBLISHED) or path.startswith(("whl/", f"{CHANNEL}/"))


def is_published(listing: Collection[str]) -> bool:
    """Upload times tell it too, since `cp -r site/*` leaves the hidden mark behind."""
    return PUBLISHED in listing or any(path.endswith(UPLOADED) for path in listing)


def file_name(path: str) -> str:
    return path.rpartition("/")[2]


def relative(path: str, folder: str) -> str:
    """The way to `path` from a folder of the tree. The root is the empty string."""
    name = file_name(path)
    return _way(folder, path.removesuffix(name)) + name


@cache
def _way(start: str, end: str) -> str:
    ups = ""
    while start and not end.startswith(f"{start}/"):
        start, ups = start.rpartition("/")[0], f"../{ups}"
    return ups + end.removeprefix(f"{start}/")


def package_of(path: str) -> tuple[str, str]:
    """The name and the version, less its label, in the file name of a wheel or a conda package."""
    parts = file_name(path).split("-") if path.endswith(".whl") else file_name(path).rsplit("-", 2)
    return canonicalize_name(parts[0]), "".join(parts[1:2]).partition("+")[0]


def variant_folder(variant: Variant) -> str:
    return f"whl/{variant}"


def release_folder(variant: Variant | str, torch: str) -> str:
    """The import guard passes placeholders."""
    return f"whl/torch{torch}/{variant}"


def local_folder(root: str) -> Path | None:
    """The folder that a path or a file URL names; None for any other URL."""
    if root.lower().startswith("file:"):
        return settings.path_of_url(root)
    return None if "://" in root else settings.user_path(root).absolute()


def url(root: str, path: str) -> str:
    """`root` is a tree's URL or folder."""
    folder = local_folder(root)
    return f"{folder.as_uri() if folder else root.rstrip('/')}/{path}"


def untrusted_host(link: str) -> str | None:
    """pip passes over a page on plain HTTP, unless it is on this machine or its host is trusted."""
    if not link.lower().startswith("http://"):
        return None
    url = urlsplit(link)
    with suppress(ValueError):
        if url.hostname == "localhost" or ipaddress.ip_address(url.hostname or "").is_loopback:
            return None
    return url.netloc.rpartition("@")[2]


def listing(root: Path) -> set[str]:
    """Every file of the tree in a folder, less hidden ones, which are writes in progress."""
    found = {name for name in (CATALOGUE, PAGE, TABLE, PUBLISHED) if (root / name).is_file()}
    folders = [name for name in ("whl", CHANNEL) if (root / name).is_dir()]
    while folders:
        folder = folders.pop()
        with os.scandir(f"{root}/{folder}") as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                if entry.is_dir():
                    folders.append(f"{folder}/{entry.name}")
                else:
                    found.add(f"{folder}/{entry.name}")
    return found


def remove_partial_files(root: Path) -> None:
    """Clear away the writes that a kill cut short. The caller holds the folder's lock."""
    for pattern in ("", "whl/**/", f"{CHANNEL}/**/"):
        for leftover in root.glob(f"{pattern}.*.partial"):
            leftover.unlink()
