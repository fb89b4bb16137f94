"""Make a private, clean and patched copy of a recipe's source."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from torchkiln import process
from torchkiln.archives.reader import Budget
from torchkiln.archives.unpack import unpack
from torchkiln.archives.writer import OLDEST_TIME
from torchkiln.build.sources import fetch, git
from torchkiln.build.sources.build_scripts import BuildScripts
from torchkiln.build.sources.listing import FILE, FOLDER, LINK, Listing
from torchkiln.build.sources.patches import apply_patch
from torchkiln.errors import BadInput
from torchkiln.recipes.load import PROJECT_FILES
from torchkiln.recipes.schema import Recipe, SourceOf, StagedSource
from torchkiln.store import atomic, cache, hashing

_CHUNK = 1 << 20
_OLDEST_NS = OLDEST_TIME * 10**9
_YEAR_NS = 365 * 86400 * 10**9


@contextmanager
def staged(recipe: Recipe, *, as_is: bool = False) -> Iterator[StagedSource]:
    """Yield the staged copy. With `as_is`, a folder keeps what git ignores, and what lies around it."""
    has_tests_beside = recipe.test.files and recipe.folder.is_dir()
    ignored = frozenset(git.ignored(recipe.folder) if has_tests_beside else ())
    if not recipe.source.is_folder:
        yield replace(_unchanging(recipe), ignored_beside_recipe=ignored)
        return
    assert recipe.source.path
    if recipe.source.sha256:
        raise BadInput(f"source.sha256 is for an archive, and {recipe.source.path} is a folder", "remove it")
    with cache.workspace() as work:
        listing = Listing(recipe, recipe.source.path, as_is=as_is)
        source = _working_folder(recipe, listing, work / "source")
        yield replace(source, origin=listing.origin if as_is else None, ignored_beside_recipe=ignored)


@contextmanager
def each_once(
    at_hand: Mapping[str, StagedSource] | None = None, *, as_is: bool = False
) -> Iterator[SourceOf]:
    """Yield a function that stages a recipe when first asked. The copies last as long as the block."""
    done = dict(at_hand or {})
    with ExitStack() as stack:

        def source_of(recipe: Recipe) -> StagedSource:
            if recipe.name not in done:
                done[recipe.name] = stack.enter_context(staged(recipe, as_is=as_is))
            return done[recipe.name]

        yield source_of


def in_place(recipe: Recipe) -> StagedSource:
    """Describe a folder itself, for a build that writes to it."""
    root = recipe.source.path
    assert root
    project = root / recipe.source.subdirectory
    files = {path.name for path in project.glob("*") if path.is_file()}
    files |= {"CMakeLists.txt"} if any(project.glob("*/CMakeLists.txt")) else set()
    return StagedSource(root, project, "", runs_cmake=BuildScripts(project, files, ".").run_cmake)


def copy_for_build(source: StagedSource, folder: Path, *, nested: bool = True) -> Path:
    """Make a copy that a build may write to, and return its root.

    With `nested`, it lies below `folder` by the source's prefix.
    """
    root = folder / source.prefix if nested else folder
    shutil.copytree(source.root, root, symlinks=True)
    depth = len(root.relative_to(folder).parts)
    for ours, theirs in zip(
        root.parents[:depth], source.origin.parents if source.origin else (), strict=False
    ):
        with suppress(PermissionError):
            for neighbour in theirs.iterdir():
                if neighbour.name != ".git" and not (ours / neighbour.name).exists():
                    (ours / neighbour.name).symlink_to(neighbour)
    if source.history:
        above = len(Path(source.history.prefix).parts) if nested else 0
        git.recreate(source.history, [root, *root.parents][above])
    return root


def _working_folder(recipe: Recipe, listing: Listing, root: Path) -> StagedSource:
    files = _copy(recipe, listing, root)
    scripts = BuildScripts(root, files, recipe.source.subdirectory)
    source = replace(_describe(recipe, root, files, listing.origin, scripts), left_out=listing.left_out)
    return _with_hash(source, scripts, scripts.sources())


def _unchanging(recipe: Recipe) -> StagedSource:
    """Stage an archive or a commit, once for all builds."""
    origin, identity = _fetched(recipe)

    def fill(folder: Path) -> None:
        with cache.workspace() as work:
            listing = Listing(recipe, origin if origin.is_dir() else _unpacked(origin, work))
            files = _copy(recipe, listing, folder / "tree")
        atomic.write(folder / "files.json", json.dumps(files))

    patches = [hashing.file_sha256(patch) if patch.is_file() else "" for patch in recipe.source.patches]
    rules = hashing.tree_sha256(Path(__file__).parent)
    inputs = [identity, patches, recipe.source.include, rules]
    folder = cache.entry("staged", cache.keyed(recipe.name, inputs), fill)
    files = json.loads((folder / "files.json").read_bytes())
    scripts = BuildScripts(folder / "tree", files, recipe.source.subdirectory)
    checkout = origin if (origin / ".git").is_dir() else None
    return _with_hash(_describe(recipe, folder / "tree", files, checkout, scripts), scripts, set(files))


def _fetched(recipe: Recipe) -> tuple[Path, str]:
    """Return an archive or a checkout, and what tells it from any other."""
    path, wanted = recipe.source.path, recipe.source.sha256
    if path is None:
        path = fetch.fetch(recipe)
        return path, wanted or path.name
    if not path.exists():
        raise BadInput(f"the source of {recipe.name}, {path}, is not there", "correct source.path")
    found = hashing.file_sha256(path)
    if wanted and found != wanted:
        raise BadInput(
            f"{path.name} has sha256 {found}, but {wanted} was expected",
            "check where it came from; if the file is the right one, correct the hash",
        )
    return path, found


def _unpacked(archive: Path, scratch: Path) -> Path:
    unpack(archive, scratch)
    tops = list(scratch.iterdir())
    return tops[0] if len(tops) == 1 and tops[0].is_dir() else scratch


def _describe(
    recipe: Recipe, root: Path, files: dict[str, str], checkout: Path | None, scripts: BuildScripts
) -> StagedSource:
    project = root / recipe.source.subdirectory
    if not any((project / name).is_file() for name in PROJECT_FILES):
        raise BadInput(
            f"the source of {recipe.name} has no pyproject.toml or setup.py "
            f"in {recipe.source.subdirectory!r}",
            "set source.subdirectory to the folder that has one, and check source.include",
        )
    history = git.history(checkout) if checkout and scripts.use_git else None
    return StagedSource(
        root,
        project,
        "",
        files,
        history=history,
        runs_cmake=scripts.run_cmake,
        scripts=scripts.names,
        variables=scripts.variables,
    )


def _with_hash(source: StagedSource, scripts: BuildScripts, names: set[str]) -> StagedSource:
    """Hash the named files. For a whole tree, that is `hashing.tree_sha256`, which published records hold."""
    entries = [
        [name, *source.files[name].split(" ", 1)] for name in sorted(names, key=lambda n: n.split("/"))
    ]
    if source.history and scripts.take_version_from_git:
        entries += [[".git", "tag", tag] for tag in source.history.tags]
    return replace(source, sha256=hashing.value_sha256(entries), hashed=frozenset(names))


def _patch(recipe: Recipe, root: Path) -> dict[str, str]:
    for patch in recipe.source.patches:
        apply_patch(patch, root)
    files = {}
    for path in root.rglob("*"):
        if path.is_symlink():
            files[path.relative_to(root).as_posix()] = f"{LINK} {path.readlink()}"
        elif path.is_file():
            files[path.relative_to(root).as_posix()] = _read(str(path), None)
    return files


def _copy(recipe: Recipe, listing: Listing, root: Path) -> dict[str, str]:
    """Copy, patch and hash the files. Each is read once, so an edit cannot come between."""
    files, budget = {}, Budget(f"the source of {recipe.name}")
    root.mkdir()
    made = {""}
    for name, kind in listing.kinds.items():
        process.check_stopping()
        folder = name if kind == FOLDER else name.rpartition("/")[0]
        if folder not in made:
            (root / folder).mkdir(parents=True, exist_ok=True)
            made.add(folder)
        if kind == LINK:
            files[name] = f"{LINK} {listing.links[name]}"
            (root / name).symlink_to(listing.links[name])
        elif kind == FILE:
            with suppress(FileNotFoundError):  # an editor's or a test's, which has just gone
                files[name] = _read(f"{listing.origin}/{name}", f"{root}/{name}", budget)
    return _patch(recipe, root) if recipe.source.patches else files


def _read(path: str, copy: str | None, budget: Budget | None = None) -> str:
    digest = hashlib.sha256()
    with ExitStack() as stack:
        source = stack.enter_context(open(path, "rb", buffering=0))  # noqa: PTH123
        status = os.fstat(source.fileno())
        if budget:
            budget.admit("", status.st_size)
        is_program = status.st_mode & 0o100
        target = stack.enter_context(open(copy, "wb")) if copy else None  # noqa: PTH123
        while chunk := source.read(min(status.st_size + 4096, _CHUNK)):
            digest.update(chunk)
            if target:
                target.write(chunk)
        if target:
            target.flush()
            os.fchmod(target.fileno(), 0o755 if is_program else 0o644)
            modified = _time_in_a_copy(path, status.st_mtime_ns)
            os.utime(target.fileno(), ns=(modified, modified))
    return f"{'program' if is_program else FILE} {digest.hexdigest()}"


def _time_in_a_copy(name: str, modified: int) -> int:
    """Objects and modules become older than all else, in their own order, so that make remakes them."""
    if name.endswith((".o", ".so")):
        return _OLDEST_NS + max(modified, 0) // 1000
    return max(modified, _OLDEST_NS + _YEAR_NS)
