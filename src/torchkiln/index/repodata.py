"""The conda channel's repodata, merged from each package's own artifact."""

import json
from collections.abc import Iterable
from datetime import datetime

import zstandard

from torchkiln.model import layout
from torchkiln.model.artifact import Artifact


def render(artifacts: Iterable[Artifact]) -> dict[str, bytes]:
    # conda takes a channel without noarch/ for no channel at all.
    subdirs: dict[str, list[Artifact]] = {"noarch": []}
    for artifact in artifacts:
        if artifact.repodata is not None:
            subdirs.setdefault(artifact.path.split("/")[1], []).append(artifact)
    if not any(subdirs.values()):
        return {}
    pages = {}
    for subdir, packages in subdirs.items():
        content = _repodata(subdir, packages)
        pages[f"{layout.CHANNEL}/{subdir}/repodata.json"] = content
        # Clients ask for this first, and a bucket may answer 403 when it is missing.
        pages[f"{layout.CHANNEL}/{subdir}/repodata.json.zst"] = zstandard.compress(content)
    return pages


def _entry(artifact: Artifact) -> dict[str, object]:
    entry = artifact.repodata or {}
    if not artifact.uploaded:
        return entry
    milliseconds = int(datetime.fromisoformat(artifact.uploaded).timestamp()) * 1000
    # `exclude-newer` in an older pixi knows only the build's time, which a reproducible package lacks.
    return {"timestamp": milliseconds, **entry, "indexed_timestamp": milliseconds}


def _repodata(subdir: str, packages: list[Artifact]) -> bytes:
    listed = {artifact.file: _entry(artifact) for artifact in packages if not artifact.yanked}
    repodata = {
        "schema": 1,
        "repodata_version": 1,
        "info": {"subdir": subdir, "generator": layout.GENERATOR},
        "packages": {file: row for file, row in listed.items() if not file.endswith(".conda")},
        "packages.conda": {file: row for file, row in listed.items() if file.endswith(".conda")},
        "removed": [],
    }
    return json.dumps(repodata, sort_keys=True).encode() + b"\n"
