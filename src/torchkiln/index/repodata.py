"""The conda channel's repodata, merged from each package's own entry."""

import json
from collections.abc import Iterable

from torchkiln.index import layout
from torchkiln.index.catalogue import Entry


def render(entries: Iterable[Entry]) -> dict[str, bytes]:
    # conda takes a channel without noarch/ for no channel at all.
    subdirs: dict[str, list[Entry]] = {"noarch": []}
    for entry in entries:
        if entry.format == "conda":
            subdirs.setdefault(entry.path.split("/")[1], []).append(entry)
    if not any(subdirs.values()):
        return {}
    import zstandard

    pages = {}
    for subdir, packages in subdirs.items():
        content = _repodata(subdir, packages)
        pages[f"{layout.CHANNEL}/{subdir}/repodata.json"] = content
        # Clients ask for this first, and a bucket may answer 403 when it is missing.
        pages[f"{layout.CHANNEL}/{subdir}/repodata.json.zst"] = zstandard.compress(content)
    return pages


def _repodata(subdir: str, packages: list[Entry]) -> bytes:
    listed = {entry.file: entry.repodata for entry in packages if not entry.yanked}
    repodata = {
        "schema": 1,
        "repodata_version": 1,
        "info": {"subdir": subdir, "generator": layout.GENERATOR},
        "packages": {file: row for file, row in listed.items() if not file.endswith(".conda")},
        "packages.conda": {file: row for file, row in listed.items() if file.endswith(".conda")},
        "removed": [],
    }
    return json.dumps(repodata, sort_keys=True).encode() + b"\n"
