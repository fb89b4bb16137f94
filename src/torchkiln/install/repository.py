"""Find a repository's requirements, and the torch extensions inside it."""

import ast
import os
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from torchkiln import report
from torchkiln.build.sources import git
from torchkiln.build.sources.build_scripts import BuildScripts
from torchkiln.errors import BadInput
from torchkiln.install.requirements_file import Reader
from torchkiln.install.wanted import Wanted
from torchkiln.recipes.fields import read_toml
from torchkiln.recipes.load import PROJECT_FILES

# The first that is there is read.
_REQUIREMENTS = (
    *("requirements.txt", "requirement.txt", "requirements/requirements.txt", "requirements/runtime.txt"),
    *("requirements/base.txt", "environment.yml", "environment.yaml", "env.yml", "env.yaml"),
)
_NOT_SOURCE = re.compile(
    r"\..*|__pycache__|site-packages|node_modules|build|dist|_skbuild|wandb|.*\.egg-info"
)
_MANY = 2000  # a folder with more entries and no Python file holds data
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu")
_USES_TORCH = re.compile(
    r"cpp_extension|(?i:find_package)\(\s*Torch\b|torch\.utils\.ffi|find_spec\(.torch.\)"
)
_IMPORTS_TORCH = re.compile(r"(?m)^(?:import (?:[\w.]+, *)*|from )torch\b")
_IMPORT = re.compile(
    r"(?m)^[ \t]*(?:from +(\.*)([\w.]*) +import\b *(\([^)]*\)|(?:\\\n|[^\n#])*)|import +([^\n#]*))"
)
_BY_NAME = re.compile(r"""import_module\(\s*["'](\.*)([\w.]+)["']""")


class Use(IntEnum):
    """How much a project's build has to do with torch."""

    NONE = 0
    OPTIONAL = 1  # its scripts can compile against torch
    REQUIRED = 2  # they do not run without it


@dataclass(frozen=True)
class Import:
    file: Path  # relative to the checkout
    level: int  # the number of leading dots
    parts: tuple[str, ...]


class Checkout:
    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def files(self) -> list[str]:
        """Its files, without those of tools, environments, earlier builds and data sets."""
        found: list[str] = []
        for parent, folders, names in os.walk(self.root):
            is_data = len(folders) + len(names) > _MANY and not any(name.endswith(".py") for name in names)
            if parent != str(self.root) and (is_data or "pyvenv.cfg" in names or "conda-meta" in folders):
                folders.clear()
                continue
            folders[:] = sorted(name for name in folders if not _NOT_SOURCE.fullmatch(name))
            prefix = Path(parent).relative_to(self.root).as_posix()
            found += (f"{prefix}/{name}".removeprefix("./") for name in sorted(names))
        return found

    @cached_property
    def code(self) -> dict[Path, str]:
        """The text of each Python file."""
        files = (Path(name) for name in self.files if name.endswith(".py") and (self.root / name).is_file())
        return {file: (self.root / file).read_text(encoding="utf-8", errors="replace") for file in files}

    @cached_property
    def imports(self) -> list[Import]:
        """Read by pattern, since old code may not parse."""
        found: list[Import] = []
        for file, text in self.code.items():
            for dots, package, members, plain in _IMPORT.findall(text) if file.name != "setup.py" else ():
                listed = re.findall(r"[\w.]+|\*", re.sub(r"\bas +\w+|#.*", "", members or plain))
                found += (
                    Import(file, len(dots), tuple(filter(None, f"{package}.{name}".split("."))))
                    for name in listed
                )
            found += (
                Import(file, len(dots), tuple(name.split("."))) for dots, name in _BY_NAME.findall(text)
            )
        return [one for one in found if one.parts]

    def projects(self) -> list[Path]:
        folders = {Path(name).parent for name in self.files if Path(name).name in PROJECT_FILES}
        found = []
        for folder in sorted(folders):
            # Such as a template. A fault in the top one is the user's to know.
            with suppress(*([BadInput] if folder.parts else [])):
                found += [folder] if is_project(self.root / folder) else []
        return found


def is_project(folder: Path) -> bool:
    """A pyproject.toml may hold nothing but a linter's settings."""
    has_script = any((folder / name).is_file() for name in ("setup.py", "recipe.toml"))
    tables = pyproject(folder)
    return (
        has_script
        or bool({"project", "build-system"} & tables.keys())
        or "torchkiln" in tables.get("tool", {})
    )


def pyproject(folder: Path) -> dict[str, Any]:
    return read_toml(folder / "pyproject.toml") if (folder / "pyproject.toml").is_file() else {}


def build_requirements(project: Path) -> list[str]:
    system = pyproject(project).get("build-system")
    lines = system.get("requires") if isinstance(system, dict) else None
    names = (re.match(r"[\w.-]+", str(line)) for line in (lines if isinstance(lines, list) else ()))
    return [canonicalize_name(name[0]) for name in names if name]


def use_of_torch(project: Path, files: Collection[str]) -> Use:
    """Tell from its scripts, without running them. `files` are relative to the project."""
    script = _text(project / "setup.py")
    if "torch" in build_requirements(project) or _IMPORTS_TORCH.search(script):
        return Use.REQUIRED
    return Use.OPTIONAL if BuildScripts(project, own_files(files), ".").mention(_USES_TORCH) else Use.NONE


def own_files(files: Collection[str]) -> set[str]:
    """Return a project's files without those of the projects inside it."""
    inner = tuple(name.removesuffix("setup.py") for name in files if name.endswith("/setup.py"))
    return {name for name in files if not name.startswith(inner)}


def has_compiled_code(files: Collection[str], suffixes: tuple[str, ...] = _COMPILED) -> bool:
    return any(name.endswith(suffixes) for name in own_files(files))


def declared(project: Path, key: str) -> str:
    """Return a project's `name` or `version`, where that can be read without running its code."""
    stated = re.search(rf"(?mi)^{key}: *(\S+)", _text(project / "PKG-INFO"))
    found = stated[1] if stated else _literal(project, key, key)
    return found if isinstance(found, str) else ""


def declared_requirements(project: Path) -> list[str]:
    found = _literal(project, "dependencies", "install_requires")
    return [line for line in found if isinstance(line, str)] if isinstance(found, list | tuple) else []


def _literal(project: Path, key: str, argument: str) -> object:
    """Return a key of `[project]`, or else an argument of `setup()` that is written out."""
    table = pyproject(project).get("project")
    if isinstance(table, dict) and key in table:
        return table[key]
    with suppress(SyntaxError, ValueError, TypeError), warnings.catch_warnings(action="ignore"):
        nodes = list(ast.walk(ast.parse(_text(project / "setup.py"))))
        assignments = [node for node in nodes if isinstance(node, ast.Assign | ast.AugAssign)]
        targets = [
            ast.unparse(one.targets[0] if isinstance(one, ast.Assign) else one.target) for one in assignments
        ]
        # A name that is set twice has no one value.
        assigned = {
            name: one.value
            for name, one in zip(targets, assignments, strict=True)
            if targets.count(name) == 1
        }
        calls = (
            node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("setup")
        )
        for value in (word.value for call in calls for word in call.keywords if word.arg == argument):
            return ast.literal_eval(assigned.get(ast.unparse(value), value))
    return None


def add_contents(reader: Reader, top: Wanted, checkout: Checkout, *, with_requirements: bool) -> None:
    """Add what a folder on the command line stands for. It is in the request already."""
    root, request = checkout.root, reader.request
    if (root / "recipe.toml").is_file():
        return
    projects = checkout.projects()
    extensions = [folder for folder in projects if _is_extension(checkout, folder)]
    file = next((name for name in _REQUIREMENTS if (root / name).is_file()), None)
    if Path() not in projects:
        request.wanted.remove(top)
        if not (file or extensions or git.empty_submodules(root)):
            raise BadInput(
                f"{root} holds no project, requirements.txt, environment.yml or torch extension",
                "name the folder that has one; start code that compiles as it runs with `torchkiln run`",
            )
    if file and with_requirements and (Path() not in projects or not _states_requirements(root)):
        try:
            replace(reader, base=root).read(file)
        except BadInput as error:
            request.failures[file] = error  # the extensions are built all the same
    elif file and with_requirements:
        report.info(f"the project states its own requirements, so {file} is not read; -r adds it")
    for folder in filter(lambda one: one != Path(), extensions):
        is_part = any(above in (extensions if above == Path() else projects) for above in folder.parents)
        if is_part and not _is_imported(checkout, folder):
            report.info(f"{folder} has an extension that no code outside it imports, so it is not built")
        elif all(one.path != root / folder for one in request.wanted):
            request.wanted.append(Wanted(url=(root / folder).as_uri(), editable=top.editable, by="file"))
    kernels = (name for name in checkout.files if name.endswith(".cu"))
    if loose := next((name for name in kernels if not any(map(Path(name).is_relative_to, projects))), None):
        report.info(f"no setup.py builds {loose}; start the script that compiles it with `torchkiln run`")


def _is_extension(checkout: Checkout, folder: Path) -> bool:
    prefix = "" if folder == Path() else f"{folder.as_posix()}/"
    files = [name.removeprefix(prefix) for name in checkout.files if name.startswith(prefix)]
    project = checkout.root / folder
    return BuildScripts(project, own_files(files), ".").mention(_USES_TORCH)


def _states_requirements(project: Path) -> bool:
    texts = (re.sub(r"(?m)#.*", "", _text(project / name)) for name in (*PROJECT_FILES, "setup.cfg"))
    return any(re.search(r"(install_requires|dependencies)\b(?!\s*=\s*\[\s*\])", text) for text in texts)


def _is_imported(checkout: Checkout, folder: Path) -> bool:
    def provided() -> Iterator[str]:
        yield folder.name
        yield from (init.parent.name for init in (checkout.root / folder).glob("*/__init__.py"))
        yield from re.findall(
            r"""Extension\(\s*(?:name\s*=\s*)?["'](\w+)""", _text(checkout.root / folder / "setup.py")
        )

    names = set(provided()) - {"tests", "utils", "functions", "modules"}
    return any(
        not one.file.is_relative_to(folder) and not names.isdisjoint(one.parts) for one in checkout.imports
    )


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8-sig", errors="replace") if file.is_file() else ""
