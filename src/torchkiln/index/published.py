"""A tree as its users see it: through its catalogue, at a URL or in a folder."""

from collections.abc import Iterable

from packaging.utils import canonicalize_version

from torchkiln.index import catalogue, layout
from torchkiln.index.catalogue import Entry
from torchkiln.index.instructions import local_folder
from torchkiln.store import download


def root_of(text: str) -> str:
    """People also paste the address of the landing page."""
    root = text.strip()
    for page in (layout.PAGE, layout.TABLE, layout.CATALOGUE):
        root = root.removesuffix(f"/{page}")
    return root


def read(root: str) -> tuple[Entry, ...]:
    """Raises download.NotFound when there is no tree at `root`."""
    folder = local_folder(root)
    url = f"{folder.as_uri() if folder else root.rstrip('/')}/{layout.CATALOGUE}"
    return catalogue.load(download.read(url, headers={"Cache-Control": "no-cache"}, timeout=30), url)


def builds_of(
    entries: Iterable[Entry], *, version: str | None, source_sha256: str, build_number: int
) -> dict[str, Entry]:
    """By cell id, the published files of one build of a source. A yanked one counts: its name is taken.

    Where only a build can tell the version, the source's hash stands for it.
    """
    wanted = version and canonicalize_version(version.partition("+")[0])
    return {
        entry.cell: entry
        for entry in entries
        if entry.build_number == build_number
        and (entry.source_sha256 == source_sha256 or canonicalize_version(entry.public_version) == wanted)
    }
