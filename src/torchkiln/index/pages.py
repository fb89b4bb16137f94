"""Every derived file of a tree, as a pure function of its artifacts."""

import re
from collections.abc import Collection, Iterable, Sequence

from torchkiln.errors import BadInput
from torchkiln.index import landing, repodata, simple
from torchkiln.index.catalogue import Catalogue
from torchkiln.index.sidecars import Reader
from torchkiln.model import layout
from torchkiln.model.artifact import Artifact

_NAMES = (layout.PAGE, layout.TABLE, layout.CATALOGUE, "repodata.json", "repodata.json.zst")


_OUR_FOLDERS = re.compile(r"whl/(torch\d[\w.]*(-cxx11abi\w+)?/)?(cpu|cu\d+)/|conda/")


def render(catalogue: Catalogue) -> dict[str, bytes]:
    """By path, in the order to write them: no page comes before one that it leads to."""
    artifacts = catalogue.artifacts
    return {
        **simple.render(artifacts),
        **repodata.render(artifacts),
        **landing.render(artifacts),
        layout.CATALOGUE: catalogue.dump(),
    }


def extra(artifacts: Sequence[Artifact]) -> set[str]:
    """The paths of the pages that recipes ask for. They may lie anywhere below the root, beyond a listing."""
    if not any(artifact.extra_pages for artifact in artifacts):
        return set()
    return set(simple.extra_pages(artifacts))


def is_page(path: str) -> bool:
    return path.startswith(f"{layout.CONSTRAINTS}/") or (
        path.endswith(_NAMES) and layout.file_name(path) in _NAMES
    )


def is_ours(path: str) -> bool:
    """Whether this version writes such a page. A newer one may have others, which must stay."""
    return is_page(path) and _OUR_FOLDERS.match(path) is not None


def refuse_foreign(listing: Collection[str], read: Reader, where: str) -> None:
    """Before the first catalogue is written: a site or channel that is already there must not be lost."""
    paths = (path for path in listing if is_page(path) and not path.endswith(".zst"))
    _refuse(
        paths,
        read,
        where,
        "choose an empty folder, prefix or branch (`torchkiln index --add` brings older files along)",
    )


def refuse_foreign_extra(paths: Iterable[str], read: Reader, where: str) -> None:
    _refuse(
        paths, read, where, "adopt the wheels that it lists with `torchkiln index --add`, and then delete it"
    )


def _refuse(paths: Iterable[str], read: Reader, where: str, fix: str) -> None:
    for path in sorted(paths):
        if layout.GENERATOR.encode() not in read(path):
            raise BadInput(
                f"{where} already has a file {path} that torchkiln did not write, and would replace", fix
            )
