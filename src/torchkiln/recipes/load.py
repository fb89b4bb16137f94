"""Find the recipes that the command line means."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln.archives.unpack import unpack
from torchkiln.errors import BadInput
from torchkiln.model import requirements
from torchkiln.recipes.fields import read_toml, suggestion
from torchkiln.recipes.parse import parse
from torchkiln.recipes.schema import Recipe
from torchkiln.store import cache

PROJECT_FILES = ("pyproject.toml", "setup.py")
_RECIPE = "recipe.toml"
_ARCHIVE = re.compile(r"(.+?)(?:-v?\d[^-]*)?\.(?:tar(?:\.(?:gz|bz2|xz))?|tgz|zip)", re.IGNORECASE)
_DECLARED_NAME = {
    "PKG-INFO": r"(?m)^Name: *(\S+)",
    "setup.cfg": r"(?ms)^\[metadata\].*?^name *[=:] *([\w.-]+)\s*$",
    "setup.py": r"""(?s)\bsetup\s*\(\s*name\s*=\s*["']([\w.-]+)["']""",
}


def find_recipes(arguments: Sequence[str]) -> list[Recipe]:
    """Each argument is a recipe's name, a recipe's file or folder, a project's folder or an sdist."""
    recipes: dict[str, Recipe] = {}
    for recipe in [_named(argument) for argument in arguments] or _default():
        if recipes.setdefault(canonicalize_name(recipe.name), recipe) != recipe:
            raise BadInput(
                f"two recipes are named {recipe.name}, so their files would have one name",
                "build them one at a time, each with its own --dist",
            )
    return list(recipes.values())


def repository() -> dict[str, Path]:
    """The recipe files under ./recipes, by folder name."""
    return _files_in(Path("recipes"))


@functools.cache
def shipped() -> dict[str, Path]:
    """The recipe files that come with torchkiln. In a checkout, they lie beside its src/."""
    package = Path(__file__).parents[1]
    packed = package / "shipped_recipes"
    files = _files_in(packed if packed.is_dir() else package.parents[1] / "recipes")
    return {name: file for name, file in files.items() if "path" not in read_toml(file).get("source", {})}


def by_name() -> dict[str, Path]:
    return {**shipped(), **repository()}


def required(name: str, *, beside: Path) -> Recipe | None:
    """The recipe for a requirement of the recipe in that folder. Its own collection comes first."""
    own = [beside.parent] if beside.parent.name == "recipes" else []
    for folder in (*own, Path("recipes")):
        if file := _files_in(folder).get(name):
            return _from_file(file)
    file = shipped().get(name)
    return _from_file(file) if file else None


def find_again(name: str, location: Path | None) -> Recipe | None:
    """Return the recipe of that name where it last was, or else in this folder or under ./recipes."""
    if location and (location.is_file() or _is_project(location)):
        recipe = _named(str(location))
        if canonicalize_name(recipe.name) == name:
            return recipe
    here = Path()
    if (here / _RECIPE).is_file() or _own_tables(_pyproject(here)) is not None:
        recipe = _from_folder(here)
        if canonicalize_name(recipe.name) == name:
            return recipe
    file = repository().get(name)
    return _from_file(file) if file else None


def with_source(described: Path, source: dict[str, str], name: str) -> Recipe:
    """What a recipe's file or a project's folder says, for the source in this table."""
    if described.is_file():
        return parse({**read_toml(described), "source": source}, str(described), described.parent.resolve())
    pyproject = _pyproject(described, f"{name}'s pyproject.toml")
    tables = {**(_own_tables(pyproject) or {}), "source": source}
    return parse(
        tables, f"{name} [tool.torchkiln]", described, name=_project_name(described, pyproject, name)
    )


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.fullmatch(name))


def _files_in(folder: Path) -> dict[str, Path]:
    return {canonicalize_name(file.parent.name): file for file in sorted(folder.glob(f"*/{_RECIPE}"))}


def _default() -> list[Recipe]:
    here = Path()
    if (here / _RECIPE).is_file() or _own_tables(_pyproject(here)) is not None or not repository():
        return [_from_folder(here)]
    recipes = [_from_file(file) for file in repository().values()]
    return [recipe for recipe in recipes if recipe.source.path] or recipes


def _named(argument: str) -> Recipe:
    known, path = repository(), Path(argument)
    if not path.exists():  # a folder that has a shipped recipe's name is still meant
        known = known if canonicalize_name(argument.strip()) in known else by_name()
    if "/" not in argument and (name := canonicalize_name(argument.strip())) in known:
        return _from_file(known[name])
    if path.is_dir():
        return _from_folder(path)
    if not path.is_file():
        fix = suggestion(argument, known)
        raise BadInput(f"there is no recipe, folder or file {argument!r}", fix)
    if path.name in PROJECT_FILES:
        return _from_project(path.parent)
    if path.suffix.lower() in (".whl", ".conda"):
        raise BadInput(f"{path.name} is already built", "name its source, or adopt it with `index --add`")
    if archive := _ARCHIVE.fullmatch(path.name):
        return _from_archive(path, archive[1])
    return _from_file(path)


def _from_file(file: Path) -> Recipe:
    folder = file.parent.resolve()
    recipe = parse(read_toml(file), str(file), folder, source=folder if _is_project(folder) else None)
    return replace(recipe, location=folder / file.name)


def _from_folder(folder: Path) -> Recipe:
    if (folder / _RECIPE).is_file():
        return _from_file(folder / _RECIPE)
    if not _is_project(folder):
        raise BadInput(
            f"{folder.resolve()} holds no {_RECIPE}, pyproject.toml or setup.py",
            "name a recipe, a project's folder or an sdist; `torchkiln init NAME` starts a new project",
        )
    return _from_project(folder)


def _from_project(folder: Path) -> Recipe:
    pyproject, root = _pyproject(folder), folder.resolve()
    name = _project_name(root, pyproject, root.name)
    shown = f"{folder / 'pyproject.toml'} [tool.torchkiln]"
    recipe = parse(_own_tables(pyproject) or {}, shown, root, name=name, source=root)
    # A folder means its recipe.toml, also one that is written later.
    return replace(recipe, location=root / PROJECT_FILES[0] if (root / _RECIPE).is_file() else root)


def _from_archive(archive: Path, stem: str) -> Recipe:
    """An sdist brings its own [tool.torchkiln], less `source`, which describes the checkout it came from."""

    def describes_project(member: str) -> bool:
        parts = Path(member).parts
        return len(parts) == 2 and parts[1] in ("pyproject.toml", "PKG-INFO")

    with cache.workspace() as scratch:
        unpack(archive, scratch, None if archive.suffix.lower() == ".zip" else describes_project)
        tops = list(scratch.iterdir())
        top = tops[0] if len(tops) == 1 else scratch
        pyproject = _pyproject(top, f"pyproject.toml in {archive.name}")
        name = _project_name(top, pyproject, stem)
    tables = {key: value for key, value in (_own_tables(pyproject) or {}).items() if key != "source"}
    # The archive stands for the recipe's folder: files that happen to lie beside it are no part of it.
    path = archive.resolve()
    return parse(tables, f"{archive.name} [tool.torchkiln]", path, name=name, source=path)


def _is_project(folder: Path) -> bool:
    return any((folder / name).is_file() for name in PROJECT_FILES)


def _pyproject(folder: Path, shown: str | None = None) -> dict[str, Any]:
    file = folder / "pyproject.toml"
    return read_toml(file, shown) if file.is_file() else {}


def _own_tables(pyproject: dict[str, Any]) -> dict[str, Any] | None:
    tool = pyproject.get("tool")
    tables = tool.get("torchkiln") if isinstance(tool, dict) else None
    if tables is not None and not isinstance(tables, dict):
        raise BadInput("tool.torchkiln in pyproject.toml must be a table", "start it with [tool.torchkiln]")
    return tables


def _project_name(folder: Path, pyproject: dict[str, Any], fallback: str) -> str:
    """As far as can be told without running the project's code. It only names the cells."""
    project = pyproject.get("project")
    names = [project.get("name")] if isinstance(project, dict) else []
    for file, pattern in _DECLARED_NAME.items():
        if (folder / file).is_file():
            match = re.search(pattern, (folder / file).read_text(encoding="utf-8-sig", errors="replace"))
            names.append(match and match[1])
    name = next((name for name in names if isinstance(name, str)), fallback)
    return canonicalize_name(re.sub(r"[^A-Za-z0-9]", "-", name))[:100].strip("-") or "extension"


def requirements_by_name(lines: Iterable[str], python: str) -> dict[str, Requirement]:
    """Those that apply under that Python, apart from torch and from any that name a URL."""
    found: dict[str, Requirement] = {}
    for wanted in map(requirements.parse, lines):
        if not wanted.url and not requirements.is_torch(wanted) and requirements.applies(wanted, python):
            found.setdefault(canonicalize_name(wanted.name), wanted).specifier &= wanted.specifier
    return found


def recipe_for_requirement(
    name: str, dependent: Recipe, given: Mapping[str, Recipe] | None = None
) -> Recipe | None:
    """`given` holds the command line's recipes, which come first."""
    if name == canonicalize_name(dependent.name):
        return None
    if given and name in given:
        return given[name]
    return required(name, beside=dependent.folder)
