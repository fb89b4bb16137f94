"""The test that an artifact must pass before it reaches the output tree."""

from pathlib import Path

from torchkiln.errors import Failed
from torchkiln.model import Cell, TestResult
from torchkiln.recipes.schema import Recipe, StagedSource
from torchkiln.verify import local
from torchkiln.verify.candidates import Candidate


def smoke_test(
    artifact: Path, recipe: Recipe, source: StagedSource, cell: Cell, log: Path
) -> list[TestResult]:
    """Install from a scratch index, import and test; on the GPU too, where its torch can use one.

    Returns the levels that it earned.
    """
    results = local.run("smoke", [Candidate(recipe, cell, artifact)], log, source=source).results
    for result in results:
        if result.outcome == "failed" or (result.level == "import" and result.outcome != "passed"):
            raise Failed(
                f"{artifact.name} did not pass its smoke test: {result.detail}\nfull log: {log}",
                "correct the package or the recipe's [test] table; --no-test skips the test",
            )
    return [result for result in results if result.outcome == "passed"]
