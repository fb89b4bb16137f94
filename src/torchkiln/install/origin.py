"""Where an installed extension's code came from, so that the same code can be built again."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from packaging.requirements import Requirement

from torchkiln.build.sources import fetch, git
from torchkiln.errors import BadInput
from torchkiln.install import wanted
from torchkiln.install.wanted import Wanted
from torchkiln.model.codec import read_json, to_json
from torchkiln.packages.installed import Distribution
from torchkiln.recipes import load
from torchkiln.recipes.fields import suggestion
from torchkiln.recipes.parse import parse
from torchkiln.recipes.schema import Recipe, Source
from torchkiln.store import atomic, cache, download, hashing

_DIRECT_URL = "direct_url.json"


@dataclass(frozen=True)
class Origin:
    """`*.dist-info/torchkiln-origin.json` of an installed package. It is in no wheel, and has no secret."""

    SCHEMA: ClassVar[int] = 1
    FILE: ClassVar[str] = "torchkiln-origin.json"

    source: dict[str, str] = field(default_factory=dict)  # as a recipe's [source] table
    recipe: str = ""  # a shipped recipe's name, or a recipe's file
    index: str = ""  # the root of the index that the wheel was chosen from
    is_listed: bool = False  # the package index gave the source's URL
    editable: bool = False
    wheel: str = ""  # the URL and hash of the authors' wheel, if that was taken
    variant: str = ""  # as --variant gave it
    port: bool = True
    env: dict[str, str] = field(default_factory=dict)
    config_settings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    unrecorded: tuple[str, ...] = ()  # the names of variables and settings whose values are not kept
    key: str = ""  # as `LocalBuild.key` gave it

    def __str__(self) -> str:
        source = self.source
        if "pypi" in source:
            return f"the package index's sdist of version {source['version']}"
        place = (
            f"{source['git']} at {source['rev']}"
            if "git" in source
            else source.get("path") or source.get("url")
        )
        return "/".join(filter(None, [place or self.index, source.get("subdirectory")]))


def of_url(one: Wanted) -> Origin:
    """Read a path, an archive's URL, or git+URL[@REV][#subdirectory=FOLDER]."""
    url, folder = one.url.partition("#")[0], wanted.fragment_of(one.url, "subdirectory")
    if one.path:
        source = {"path": str(one.path)}
    elif not url.startswith("git+"):
        source = {"url": url, "sha256": wanted.fragment_of(one.url, "sha256")}
    elif parts := re.fullmatch(r"git\+(\w+://[^/]*/[^@]+)(?:@(.+))?", url):
        source = {"git": parts[1], "rev": parts[2] or "HEAD"}
    else:
        raise BadInput("that is not a git URL", "write it like git+https://host/owner/project@TAG")
    return Origin(source | ({"subdirectory": folder} if folder else {}), editable=one.editable)


def of_name(one: Wanted, *, from_pypi: bool) -> Origin:
    """Without `from_pypi`, a name gives only the source that its recipe pins."""
    if pinned := of_recipe(one):
        return pinned
    known = load.by_name()
    if from_pypi:
        return of_sdist(one.name, fetch.newest_sdist(Requirement(f"{one.name}{one.specifier}")))
    pypi = "add --build to build PyPI's sdist, which runs its code"
    if one.name in known:
        version = _recipe_named(one.name).source.version
        raise BadInput(f"the recipe for {one.name} builds {version or 'its own source'}, not {one}", pypi)
    folder = f"write ./{one.name} for the folder; " if Path(one.name).is_dir() else ""
    raise BadInput(
        f"there is no recipe for {one.name}, and no --index; nothing was changed",
        f"{folder}give --index ROOT, or {pypi}. As for the recipes, {suggestion(one.name, known)}",
    )


def of_recipe(one: Wanted) -> Origin | None:
    """Return the source that a name's recipe pins, if that is a version which is asked for."""
    if one.name not in load.by_name():
        return None
    source = _recipe_named(one.name).source
    fits = one.specifier.contains(source.version, prereleases=True) if source.version else not one.specifier
    return Origin(_table(source), _recipe_key(one.name)) if fits else None


def of_sdist(name: str, source: dict[str, str]) -> Origin:
    """An sdist of a package that has a recipe is built with that recipe's settings."""
    return Origin(source, _recipe_key(name) if name in load.by_name() else "", is_listed=True)


def load_recipe(origin: Origin) -> tuple[Recipe, Origin]:
    """Fetch what it takes to know the recipe. Return it, and the origin with its commit or hash filled in."""
    source = dict(origin.source)
    if "git" in source:
        checkout = fetch.fetch(_bare(source))
        source["rev"] = (checkout / ".git/HEAD").read_text().strip()
    given = _recipe_named(origin.recipe) if origin.recipe else None
    if given and _table(given.source) == origin.source:
        return given, replace(origin, source=source)
    if given and given.source.git and "git" in source:
        return replace(given, source=replace(given.source, git=source["git"], rev=source["rev"])), origin
    if "git" in source:
        project, name = checkout / source.get("subdirectory", "."), _bare(source).name
        return load.with_source(project, origin.source, name), replace(origin, source=source)
    path = Path(source["path"]) if "path" in source else _archive(source, is_listed=origin.is_listed)
    if path.is_file() and (load.is_archive(path.name) or "path" not in source):
        source["sha256"] = _checked_hash(path, source.get("sha256"))
    if given and given.location:
        return load.with_source(given.location, {"path": str(path)}, given.name), replace(
            origin, source=source
        )
    recipe = load.find_recipes([str(path)])[0]
    if "path" in source and recipe.source.path != path.resolve():
        return load_recipe(replace(origin, source=_table(recipe.source), recipe=str(path)))
    if folder := source.get("subdirectory"):
        recipe = replace(recipe, source=replace(recipe.source, subdirectory=folder))
    return recipe, replace(origin, source=source)


def files(origin: Origin) -> dict[str, Any]:
    """Return the JSON files that note an origin in a `.dist-info` folder: PEP 610's, and the full one."""
    source = {key: _public(value) if key in ("git", "url") else value for key, value in origin.source.items()}
    origin = replace(origin, source=source, index=_public(origin.index), wheel=_public(origin.wheel))
    direct = _direct_url(origin)
    return {**({_DIRECT_URL: direct} if direct else {}), Origin.FILE: to_json(origin)}


def record_index(distribution: Distribution, origin: Origin) -> None:
    """Note the index of a package that has just been installed from there."""
    listing = distribution.info / "RECORD"
    # The list comes first, so that an uninstall never leaves the note behind.
    rows = [
        *listing.read_text(encoding="utf-8").splitlines(),
        f"{distribution.info.name}/{Origin.FILE},,",
        "",
    ]
    atomic.write(listing, "\n".join(rows))
    atomic.write_json(distribution.info / Origin.FILE, files(origin)[Origin.FILE])


def own(distribution: Distribution) -> Origin | None:
    """Return what torchkiln noted of a package's origin. A damaged note counts as none."""
    with suppress(OSError, BadInput):
        return read_json(Origin, distribution.info / Origin.FILE)
    return None


def recorded(distribution: Distribution) -> Origin | None:
    """Return what torchkiln, pip or uv noted of a package's origin."""
    if known := own(distribution):
        return known
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        said = json.loads((distribution.info / _DIRECT_URL).read_bytes())
        url, folder = said["url"], {key: said[key] for key in ("subdirectory",) if key in said}
        if said.get("vcs_info", {}).get("vcs") == "git":
            return Origin({"git": url, "rev": said["vcs_info"]["commit_id"], **folder})
        if "dir_info" in said:
            path = wanted.path_of(url) / said.get("subdirectory", "")
            return Origin({"path": str(path)}, editable=bool(said["dir_info"].get("editable")))
        stated = said["archive_info"]
        sha256 = stated.get("hashes", {}).get("sha256") or stated.get("hash", "").partition("sha256=")[2]
        # With no hash, the file that is there now may be another.
        if sha256 and not url.endswith(".whl"):
            return Origin({"url": url, "sha256": sha256, **folder})
    return None


def _direct_url(origin: Origin) -> dict[str, Any]:
    source = origin.source
    folder = {key: source[key] for key in ("subdirectory",) if key in source}
    hashes = {"archive_info": {"hashes": {"sha256": source.get("sha256")}}}
    if origin.wheel:
        url, _, sha256 = origin.wheel.partition("#sha256=")
        return {"url": url, "archive_info": {"hashes": {"sha256": sha256}}}
    if "git" in source:
        return {"url": source["git"], "vcs_info": {"vcs": "git", "commit_id": source["rev"]}, **folder}
    if "path" in source:
        kind = hashes if "sha256" in source else {"dir_info": {"editable": True} if origin.editable else {}}
        return {"url": Path(source["path"]).as_uri(), **kind, **folder}
    return {"url": source["url"], **hashes, **folder} if "url" in source else {}


def _public(url: str) -> str:
    """Take the credentials out of a URL. The user `git` is none."""
    address, mark, fragment = url.partition("#")
    return (address if "://git@" in address else git.without_credentials(address)) + mark + fragment


def _recipe_key(name: str) -> str:
    file = load.by_name()[name]
    return name if load.shipped().get(name) == file else str(file.resolve())


def _recipe_named(key: str) -> Recipe:
    return load.find_recipes([str(load.by_name().get(key, key))])[0]


def _table(source: Source) -> dict[str, str]:
    keys = ("pypi", "version", "url", "sha256", "git", "rev", "path")
    return {
        key: str(value)
        for key in keys
        if (value := getattr(source, key)) and (key != "version" or source.pypi)
    }


def _bare(source: dict[str, str]) -> Recipe:
    stem = source.get("pypi") or Path(source["git"]).name.removesuffix(".git")
    name = re.sub(r"[^A-Za-z0-9]+", "-", stem).strip("-") or "extension"
    return parse({"source": source}, name, Path(), name=name)


def _archive(source: dict[str, str], *, is_listed: bool) -> Path:
    if "pypi" in source:
        return fetch.fetch(_bare(source))
    url, sha256 = source["url"], source.get("sha256") or None
    name = Path(download.file_name(url)).name
    name = name if load.is_archive(name) else "source.tar.gz"
    if url.startswith("file:"):
        return wanted.path_of(url)

    def fill(folder: Path) -> None:
        if not is_listed:
            fetch.require_reachable(url)
        download.fetch(url, folder / name, sha256=sha256)

    if sha256:
        return cache.entry("source", cache.keyed("archive", [name, sha256]), fill) / name
    with cache.workspace() as work:
        fill(work)
        key = cache.keyed("archive", [name, hashing.file_sha256(work / name)])
        return cache.entry("source", key, lambda folder: atomic.copy(work / name, folder / name)) / name


def _checked_hash(archive: Path, stated: str | None) -> str:
    found = hashing.file_sha256(archive)
    if stated and found != stated:
        raise BadInput(f"{archive} has sha256 {found}, but {stated} was expected", "check where it came from")
    return found
