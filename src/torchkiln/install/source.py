"""The recipe for what a user asks to have built: a name, a folder, an sdist or a git URL."""

import re
from pathlib import Path
from urllib.parse import parse_qs

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln.build.sources import fetch
from torchkiln.errors import BadInput
from torchkiln.install import request
from torchkiln.recipes import load
from torchkiln.recipes.fields import suggestion
from torchkiln.recipes.parse import parse
from torchkiln.recipes.schema import Recipe


def recipe_for(text: str, *, from_pypi: bool) -> Recipe:
    """Without `from_pypi`, a name gives only the source that its recipe pins."""
    text = text.strip()
    if text.startswith("git+"):
        return _from_git(text.removeprefix("git+"))
    if "/" in text or text in (".", "..") or (load.is_archive(text) and Path(text).is_file()):
        return load.find_recipes([text])[0]
    return _named(request.parse_request(text), from_pypi=from_pypi)


def _named(wanted: Requirement, *, from_pypi: bool) -> Recipe:
    known = load.by_name()
    file = known.get(canonicalize_name(wanted.name))
    pinned = load.find_recipes([str(file)])[0] if file else None
    version = pinned and pinned.source.version
    if pinned and (wanted.specifier.contains(version, prereleases=True) if version else not wanted.specifier):
        return pinned
    if not from_pypi:
        pypi = "add --build to build PyPI's sdist, which runs its code"
        if pinned:
            raise BadInput(
                f"the recipe for {wanted.name} builds {version or 'its own source'}, not {wanted}", pypi
            )
        folder = f"write ./{wanted.name} for the folder; " * Path(wanted.name).is_dir()
        raise BadInput(
            f"there is no recipe for {wanted.name}, and no --index; nothing was changed",
            f"{folder}give --index ROOT, or {pypi}. As for the recipes, {suggestion(wanted.name, known)}",
        )
    table = fetch.newest_sdist(wanted)
    if file:
        return load.with_source(file, table, wanted.name)
    # The sdist may hold a [tool.torchkiln] table.
    return load.find_recipes([str(fetch.fetch(_bare(wanted.name, table)))])[0]


def _from_git(url: str) -> Recipe:
    """As pip spells it: URL[@REV][#subdirectory=FOLDER]."""
    url, _, fragment = url.partition("#")
    parts = re.fullmatch(r"(\w+://[^/]*/[^@]+)(?:@(.+))?", url)
    if not parts:
        raise BadInput("that is not a git URL", "write it like git+https://host/owner/project@TAG")
    table = {"git": parts[1], "rev": parts[2] or "HEAD"}
    if folders := parse_qs(fragment).get("subdirectory"):
        table["subdirectory"] = folders[-1]
    name = re.sub(r"[^A-Za-z0-9]+", "-", Path(parts[1]).name.removesuffix(".git")).strip("-") or "extension"
    bare = _bare(name, table)
    return load.with_source(fetch.fetch(bare) / bare.source.subdirectory, table, name)


def _bare(name: str, source: dict[str, str]) -> Recipe:
    return parse({"source": source}, name, Path(), name=name)


def describe(recipe: Recipe) -> str:
    source = recipe.source
    if source.pypi:
        return f"{source.pypi} {source.version}, from the package index's sdist"
    return f"{recipe.name}, from {source.path or source.url or f'{source.git} at {source.rev}'}"
