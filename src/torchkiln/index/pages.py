"""Every derived file of a tree, as a pure function of its entries."""

from collections.abc import Sequence

from torchkiln.index import catalogue, layout, repodata, simple
from torchkiln.index.catalogue import Entry


def render(entries: Sequence[Entry]) -> dict[str, bytes]:
    """By path, in the order to write them: no page comes before one that it leads to."""
    return {
        **simple.render(entries),
        **repodata.render(entries),
        layout.CATALOGUE: catalogue.dump(entries),
    }


def is_page(path: str) -> bool:
    return layout.file_name(path) in (layout.PAGE, "repodata.json", "repodata.json.zst")
