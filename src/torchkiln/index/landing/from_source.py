"""The commands that build a package for a torch that the index has no build for."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote

from torchkiln.index.landing.offers import is_prerelease
from torchkiln.model import layout
from torchkiln.model.artifact import Artifact, version_order

_PINNED = re.compile(r"(\w[\w.-]*)==[\w.+-]+", re.ASCII)
_REPOSITORY = re.compile(r"[^\[\]]+\.git|https://(github\.com|gitlab\.com|codeberg\.org)(/[\w.-]+){2}")
# pip would keep an installed build, or take one from its cache, that is for another torch.
_PIP = "pip install --no-build-isolation --no-deps --no-cache-dir --force-reinstall"


@dataclass(frozen=True)
class SourceBuild:
    where: str  # a sentence that says where the source is
    torchkiln: str
    pip: str


def by_package(artifacts: Iterable[Artifact]) -> dict[str, SourceBuild]:
    """Return the commands for each package's newest stable version."""

    def preference(one: Artifact) -> tuple[object, ...]:
        knowledge = bool(one.source_pypi), one.source_folder not in ("", "."), bool(one.project_url)
        return one.name, not is_prerelease(one), version_order(one.public_version), knowledge

    newest = {one.name: one for one in sorted(artifacts, key=preference)}
    return {name: _commands(artifact) for name, artifact in newest.items()}


def _commands(artifact: Artifact) -> SourceBuild:
    """PyPI is named only on the build record's word: there, the same name may be a stranger's."""
    name, url, folder = artifact.name, artifact.project_url.rstrip("/"), artifact.source_folder or "."
    if pinned := _PINNED.fullmatch(artifact.source_pypi):
        return SourceBuild(
            f"You can build {name} yourself, from its source on PyPI.",
            f'torchkiln install "{pinned[0]}" --build',
            f'{_PIP} --no-binary {pinned[1]} "{pinned[0]}"',
        )
    if _REPOSITORY.fullmatch(url) and not layout.untrusted_host(url):
        where = f"You can build {name} yourself, from its source at {url}."
        revision = f"@{quote(artifact.source_rev)}" if artifact.source_rev else ""
        subdirectory = f"#subdirectory={quote(folder)}" if folder != "." else ""
        source = f'"{name} @ git+{url}{revision}{subdirectory}"'
    else:
        lead = f"from {url}" if url else "from its authors (this index does not say where it is)"
        place = "that holds its setup.py or pyproject.toml" if folder == "." else f"that holds {folder}/"
        where = f"You can build {name} yourself. Get its source {lead}, and go to the folder {place}."
        source = "." if folder == "." else shlex.quote(f"./{folder}")
    return SourceBuild(where, f"torchkiln install {source}", f"{_PIP} {source}")
