"""Which files of a folder are source, and which were left there by tools, editors and earlier builds."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from torchkiln import settings
from torchkiln.build.sources import git
from torchkiln.build.sources.build_scripts import BuildScripts
from torchkiln.errors import BadInput
from torchkiln.recipes.load import PROJECT_FILES
from torchkiln.recipes.schema import Recipe, matches

FILE, FOLDER, LINK = "file", "folder", "link"

_NEVER_SOURCE = frozenset({".git", ".hg", ".svn", "_skbuild", "CMakeCache.txt", "CMakeFiles"})
_FROM_TOOLS = re.compile(
    r"\.(nox|tox|eggs|hypothesis|(mypy|pytest|ruff)_cache|DS_Store|coverage|idea|vscode|ipynb_checkpoints)"
    r"|\.(#.*|_.*|.*\.sw[a-p])|#.*#|__pycache__|.*\.pyc|Thumbs\.db"
)
# A folder that holds one of these is an environment, an index or a bundle, whatever its name.
_MARKERS = ("pyvenv.cfg", "conda-meta", "torchkiln-index.json", "torchkiln-bundle.json")
_OUTPUT_FOLDERS = ("build", "dist", "wheelhouse")
_BUILD_PRODUCTS = re.compile(r"lib|(?:lib|temp|bdist)\..*")
_BINARY = re.compile(r".*\.(?:so(?:\.\d+)*|o|a|pyd|dll|dylib|cubin|fatbin)")
_BACKUP = re.compile(r".*(~|\.orig|\.rej)")
_COMPILED = re.compile(r".*\.(c|cc|cpp|cxx|cu|pyx)")
_CODE = re.compile(
    rf"{_COMPILED.pattern}|.*\.(py|h|hh|hpp|hxx|cuh|in[cl]?|cmake|mk|sh)|CMakeLists\.txt|[Mm]akefile"
)
_INSTALLED_LIBRARY = re.compile(r".*/(site|dist)-packages/(?!torch/|nvidia/).*\.so[.\d]*")
# Ways to list a tree that pass over links to folders, or over links that leave the checkout.
_SKIPS_LINKS = (
    r"""\bwalk\(|rglob|GLOB_RECURSE|\bDIRECTORY\b|\bfind |glob\(["']\S*\*\*|[-_]scm\b"""
    r"""|build-backend *= *["'](?!setuptools)"""
)
# Past this many files or bytes, a folder or a file may be linked instead of copied.
_LARGE = (250, 8 << 20)
# Past these, what git ignores is a data set or checkpoints, whatever code it holds.
_HUGE = (2000, 64 << 20)


def is_below(name: str, folders: Iterable[str]) -> bool:
    return any(folder in (name, ".") or name.startswith(f"{folder}/") for folder in folders)


class Listing:
    """Names are strings relative to `origin`, since making a Path costs more than reading a small file."""

    def __init__(self, recipe: Recipe, origin: Path, *, as_is: bool = False) -> None:
        """With `as_is`, it has all that pip would see, but for the output of earlier builds."""
        self.origin = origin.resolve()
        self.kinds: dict[str, str] = {}
        self.links: dict[str, str] = {}  # each link's text in a copy
        self._left_out: set[str] = set()
        self._recipe, self._as_is = recipe, as_is
        self._project = self.origin / recipe.source.subdirectory
        self._cache = str(settings.cache_dir())
        self._is_working_folder = recipe.source.is_folder
        self._git_ignores: set[str] = set()
        self._committed: set[str] = set()
        # A patch must never reach the user's files through a link.
        self._links_large = as_is and self._is_working_folder and not recipe.source.patches
        self._large_folders = {""}
        self._undecided: dict[str, str] = {}  # the kind of each large file or folder
        self._ask_git("")
        for pattern in recipe.source.include or (".",):
            self._include(pattern)
        self._link_or_copy_large()

    @property
    def left_out(self) -> tuple[str, ...]:
        """What the project might have used. Files in its packages come first, and then code."""

        def rank(name: str) -> tuple[bool, bool, str]:
            in_package = any(f"{folder}/__init__.py" in self.kinds for folder in Path(name).parents)
            return not in_package, not _CODE.fullmatch(name), name

        return tuple(sorted(self._left_out - self.kinds.keys(), key=rank))

    def _ask_git(self, prefix: str) -> None:
        if self._is_working_folder:
            self._git_ignores |= {prefix + name for name in git.ignored(self.origin / prefix)}
            self._committed |= {prefix + name for name in git.committed(self.origin / prefix)}

    def _include(self, pattern: str) -> None:
        found = matches(self.origin, pattern)
        if not found:
            raise BadInput(
                f"source.include of {self._recipe.name} names {pattern!r}, which is not in the source",
                "correct it, or remove it",
            )
        for path in found:
            name = path.relative_to(self.origin).as_posix()
            self._require_inside(name, path.parent if path != self.origin else path)
            kind = LINK if path.is_symlink() else FOLDER if path.is_dir() else FILE if path.is_file() else ""
            # What is named outright is wanted, whatever it looks like.
            if path == self.origin / pattern:
                self._add(name, kind, outright=True)
            elif not is_below(name, self._git_ignores - {name}):
                self._add(name, kind)

    def _add(self, name: str, kind: str, *, outright: bool = False, only_committed: bool = False) -> None:
        base = name.rpartition("/")[2]
        if not kind or (not outright and self._is_an_old_build(name, base, kind)):
            return
        if self._is_working_folder and not outright:
            only_committed = only_committed or self._is_from_tools(name, base, kind)
            if name not in self._committed and (only_committed or self._leaves_out(name, base)):
                return
            if not only_committed and self._may_link(name, kind):
                self._undecided[name] = kind
                return
        elif kind == FOLDER:
            self._large_folders.add(name)
        self._keep(name, kind, only_committed=only_committed)

    def _keep(self, name: str, kind: str, *, only_committed: bool = False) -> None:
        if kind == LINK:
            self.links[name] = self._link_text(name)
        self.kinds[name] = kind
        if kind == FOLDER:
            self._add_children(name, only_committed=only_committed)

    def _add_children(self, name: str, *, only_committed: bool) -> None:
        prefix = "" if name == "." else f"{name}/"
        with os.scandir(f"{self.origin}/{name}") as entries:
            children = {entry.name: _kind_of(entry) for entry in entries}
        if prefix and ".git" in children:
            self._ask_git(prefix)
        for child, kind in children.items():
            if prefix + child not in self.kinds:
                self._add(prefix + child, kind, only_committed=only_committed)

    def _may_link(self, name: str, kind: str) -> bool:
        if not self._links_large or kind == LINK or name.rpartition("/")[0] not in self._large_folders:
            return False
        return _exceeds(f"{self.origin}/{name}", *_LARGE)

    def _link_or_copy_large(self) -> None:
        """Copy what a build could tell from a link. That may bring up more scripts, so it is asked again."""
        while self._undecided:
            scripts = BuildScripts(self.origin, self.kinds, self._recipe.source.subdirectory)
            needed = [name for name, kind in self._undecided.items() if self._needs_copy(name, kind, scripts)]
            if not needed:
                break
            self._large_folders.update(needed)
            for name in needed:
                self._keep(name, self._undecided.pop(name))
        for name in self._undecided:
            self.kinds[name], self.links[name] = LINK, f"{self.origin}/{name}"

    def _needs_copy(self, name: str, kind: str, scripts: BuildScripts) -> bool:
        path, skips_links = self.origin / name, scripts.mention(_SKIPS_LINKS)
        if self._project.is_relative_to(path):
            return True
        is_ignored = is_below(name, self._git_ignores)
        if skips_links and self._is_used(path.parent, scripts) and (kind == FOLDER or not is_ignored):
            return True
        if is_ignored and _exceeds(str(path), *_HUGE):
            return False
        if kind == FILE:
            return _is_code(str(path))
        if self._is_used(path, scripts):
            return any(map(_is_code, _files_in(str(path))))
        return skips_links and any(map(_COMPILED.fullmatch, _files_in(str(path))))

    def _is_used(self, folder: Path, scripts: BuildScripts) -> bool:
        """Tell whether it lies in a Python package, or in a folder that the build names or assumes."""
        return any(
            one.name == "src"
            or (one / "__init__.py").exists()
            or scripts.mention(rf"(?<![\w-]){re.escape(one.name)}(?![\w-])")
            for one in (folder, *folder.parents)
            if not self._project.is_relative_to(one)
        )

    def _leaves_out(self, name: str, base: str) -> bool:
        """Decide on a file that is not committed."""
        if self._as_is:
            return False
        is_ignored = name in self._git_ignores
        is_prebuilt = _BINARY.fullmatch(base) and "foreign-binary" not in self._recipe.waivers
        if is_left_out := bool(is_ignored or is_prebuilt or _BACKUP.fullmatch(base)):
            self._left_out.add(name)
        return is_left_out

    def _link_text(self, name: str) -> str:
        path = self.origin / name
        if self._as_is and not Path(real := os.path.realpath(path)).is_relative_to(self.origin):
            return real
        return os.path.relpath(self._require_inside(name, path), path.parent)

    def _require_inside(self, name: str, path: Path) -> Path:
        destination = Path(os.path.realpath(path))
        if not destination.is_relative_to(self.origin):
            raise BadInput(
                f"the source of {self._recipe.name} has a link that leaves its folder: {name}",
                "leave it out with source.include, or move source.path up and set source.subdirectory",
            )
        return destination

    def _is_an_old_build(self, name: str, base: str, kind: str) -> bool:
        """Tell whether an earlier build left this. Committed or not, it would replace this one's compiles."""
        if base in _NEVER_SOURCE:
            return True
        # `install` links a package's installed libraries into its checkout.
        if self._as_is and kind == LINK and _BINARY.fullmatch(base):
            return bool(_INSTALLED_LIBRARY.fullmatch(str((self.origin / name).readlink())))
        if kind == FILE or not (path := self.origin / name).is_dir():
            return False
        if path.parent == self._project / "build" and _BUILD_PRODUCTS.fullmatch(base):
            return not (path.parent / "__init__.py").exists()
        return (path.parent == self._project and _is_cmakes(path)) or str(path) == self._cache

    def _is_from_tools(self, name: str, base: str, kind: str) -> bool:
        if base.endswith(".egg-info"):
            # In an unpacked sdist, only this lists the package's data.
            return not (self._as_is or (self._project / "PKG-INFO").exists())
        if _FROM_TOOLS.fullmatch(base):
            return True
        if kind == FILE or not (path := self.origin / name).is_dir():
            return False
        if any(os.path.lexists(f"{path}/{marker}") for marker in _MARKERS):
            return True
        if self._as_is and path.parent != self._project:  # the user may have built a dependency first
            return False
        is_beside_a_project = any((path.parent / file).exists() for file in PROJECT_FILES)
        is_output = base in _OUTPUT_FOLDERS and is_beside_a_project and not (path / "__init__.py").exists()
        return is_output or _is_cmakes(path)


def _is_cmakes(folder: Path) -> bool:
    return os.path.lexists(f"{folder}/CMakeCache.txt") and not os.path.lexists(f"{folder}/CMakeLists.txt")


def _files_in(path: str) -> Iterator[str]:
    return (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)


def _exceeds(path: str, most_files: int, most_bytes: int) -> bool:
    sizes = []
    for file in (path, *itertools.islice(_files_in(path), most_files)):
        with suppress(OSError):  # a training run may be replacing its checkpoints
            sizes.append(os.lstat(file).st_size)
    return len(sizes) > most_files or sum(sizes) > most_bytes


def _is_code(file: str) -> bool:
    """A binary counts too, since the audit knows the project's own by their hashes."""
    base = file.rpartition("/")[2]
    if "." not in base and os.access(file, os.X_OK):
        return True
    return bool(_CODE.fullmatch(base) or _BINARY.fullmatch(base))


def _kind_of(entry: os.DirEntry[str]) -> str:
    """Empty for a socket, a pipe or a device."""
    return LINK if entry.is_symlink() else FOLDER if entry.is_dir() else FILE if entry.is_file() else ""
