"""What each artifact's recipe asks for today, where that recipe can be found."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name

from torchkiln import report
from torchkiln.errors import Unavailable
from torchkiln.index import ledger
from torchkiln.model.artifact import Artifact
from torchkiln.recipes import load
from torchkiln.recipes.schema import Recipe, SourceOf
from torchkiln.testing import suite


def find_recipes(artifacts: Sequence[Artifact]) -> dict[str, Recipe]:
    """Return, by path, the recipe that last built or tested each file here, or else this folder's."""
    locations = ledger.recipe_locations(artifacts)
    find = functools.cache(load.find_again)
    names = ((one, canonicalize_name(one.recipe or one.name)) for one in artifacts)
    return {one.path: found for one, name in names if (found := find(name, locations.get(one.sha256)))}


def apply(artifacts: Sequence[Artifact], recipes: dict[str, Recipe], source_of: SourceOf) -> list[Artifact]:
    """Return the artifacts with their results counted by today's tests, and today's required level."""
    distinct = {id(recipe): recipe for recipe in recipes.values()}
    tests = {key: _fingerprints(recipe, source_of) for key, recipe in distinct.items()}

    def today(artifact: Artifact, recipe: Recipe) -> Artifact:
        current = tests[id(recipe)] or artifact.current_tests
        return replace(artifact, require=recipe.publish_require, current_tests=current).with_results(
            artifact.results
        )

    return [today(one, recipes[one.path]) if one.path in recipes else one for one in artifacts]


def _fingerprints(recipe: Recipe, source_of: SourceOf) -> dict[str, str]:
    try:
        if recipe.test.files and sys.platform == "win32":
            raise Unavailable("a checkout on Windows may have other line ends and no links")
        source = source_of(recipe) if recipe.test.files else None
    except Unavailable as error:
        report.warn(f"{error.message}; the tests of {recipe.name} count as `build` or `test` last saw them")
        return {}
    return suite.fingerprints(recipe, suite.files(recipe, source, strict=False))
