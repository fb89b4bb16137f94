"""Every derived file of a tree, as a pure function of its entries."""

from collections.abc import Collection, Sequence

from torchkiln.errors import BadInput
from torchkiln.index import catalogue, layout
from torchkiln.index.artifact import Reader
from torchkiln.index.catalogue import Entry

_NAMES = (layout.PAGE, layout.TABLE, layout.CATALOGUE, "repodata.json", "repodata.json.zst")


def render(entries: Sequence[Entry]) -> dict[str, bytes]:
    """By path, in the order to write them: no page comes before one that it leads to."""
    from torchkiln.index import repodata, simple, site

    return {
        **simple.render(entries),
        **repodata.render(entries),
        **site.render(entries),
        layout.CATALOGUE: catalogue.dump(entries),
    }


def is_page(path: str) -> bool:
    return path.endswith(_NAMES) and layout.file_name(path) in _NAMES


def refuse_foreign(listing: Collection[str], read: Reader, where: str) -> None:
    """Before the first catalogue is written: a site or channel that is already there must not be lost."""
    for path in sorted(listing):
        if is_page(path) and not path.endswith(".zst") and layout.GENERATOR.encode() not in read(path):
            raise BadInput(
                f"{where} already has a file {path} that torchkiln did not write, and would replace",
                "choose an empty folder, prefix or branch (`torchkiln index --add` brings older files along)",
            )
