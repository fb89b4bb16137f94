"""A recipe's test commands and files, and the fingerprints that bind a result to them."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from torchkiln.errors import BadInput
from torchkiln.model.evidence import HAS_COMMAND, HAS_SMOKE_COMMAND
from torchkiln.model.results import LEVELS
from torchkiln.recipes.schema import Recipe, StagedSource, matches
from torchkiln.store import hashing


def commands(recipe: Recipe) -> dict[str, tuple[str, ...]]:
    tests = recipe.test
    return {
        "smoke": tests.smoke_command,
        "import": tests.command,
        "full": tests.gpu_command,
        "kernels": tests.kernels_command,
        "bench": tests.bench_command,
    }


def files(recipe: Recipe, source: StagedSource | None, *, strict: bool = True) -> dict[str, Path]:
    """By the name that the tests see. Links are followed, since not every way to a GPU host keeps them."""
    found: dict[str, Path] = {}
    for pattern in recipe.test.files:
        roots = (
            ((source.root, frozenset[str]()), (recipe.folder, source.ignored_beside_recipe)) if source else ()
        )
        for root, ignored in roots:
            if root.is_dir() and (paths := matches(root, pattern)):
                named = {
                    file.relative_to(root).as_posix(): file for path in paths for file in _walk(path, ())
                }
                found |= {
                    name: file for name, file in named.items() if not _is_ignored(name, pattern, ignored)
                }
                break
        else:
            if strict:
                raise BadInput(
                    f"test.files of {recipe.name} names {pattern!r}, "
                    "which is not in its source or beside its recipe",
                    "correct it, or add it to source.include",
                )
    return found


def fingerprints(recipe: Recipe, files: Mapping[str, Path]) -> dict[str, str]:
    """For each kind of test command, a hash that changes with it or with what it runs on.

    A GPU command that the recipe lacks has an empty one.
    """
    shared = [
        {name: hashing.file_sha256(path) for name, path in files.items()},
        recipe.test.imports,
        recipe.test.requires,
    ]
    given = commands(recipe)
    given["smoke"] = given["smoke"] or given["import"]
    found = {
        kind: hashing.value_sha256([kind, given[kind], shared])[:16]
        if given[kind] or kind in ("smoke", "import")
        else ""
        for kind in ("smoke", *LEVELS)
    }
    if recipe.test.command:
        found[HAS_COMMAND] = found["import"]
    if recipe.test.smoke_command:
        found[HAS_SMOKE_COMMAND] = found["smoke"]
    return found


def _is_ignored(name: str, pattern: str, ignored: Collection[str]) -> bool:
    """What the pattern names outright is wanted, as in `source.include`."""
    outright = {pattern, *map(str, Path(pattern).parents)}
    return any(path in ignored and path not in outright for path in (name, *map(str, Path(name).parents)))


def _walk(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and path.name not in ("__pycache__", ".pytest_cache") and path.resolve() not in above:
        for child in path.iterdir():
            yield from _walk(child, (*above, path.resolve()))
