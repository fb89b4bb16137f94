from types import SimpleNamespace

import pytest

from support import artifacts as tiny
from torchkiln.build import stages
from torchkiln.build.plan import Built
from torchkiln.errors import Failed
from torchkiln.index.describe import describe
from torchkiln.testing import suite


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    """The cache remembers failures, and many tests make the same bytes."""
    monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def mock_compiler(tmp_path, monkeypatch):
    """`build` makes a tiny wheel that depends on the source alone. Its smoke test has the outcome `smoke`."""
    mock = SimpleNamespace(smoke="passed", runs=0, compiles=True, built=None)

    def compile_wheel(job):
        if not mock.compiles:
            raise Failed("the mock compiler fails")
        mock.built = tiny.wheel(
            tmp_path / "built",
            str(job.cell.variant),
            "2.11.0",
            python=job.cell.python,
            number=job.recipe.build.number,
            source_sha256=job.source.sha256,
        )
        return describe(mock.built)

    def smoke_test(job, source, *_):
        mock.runs += 1
        tests = suite.fingerprints(job.recipe, suite.files(job.recipe, source))["smoke"]
        return [tiny.result(job.file, "import", mock.smoke, smoke=True, tests=tests, run=str(mock.runs))]

    monkeypatch.setattr(
        "torchkiln.build.plan._choose_builder",
        lambda _: SimpleNamespace(toolchain=SimpleNamespace(substitutions=()), name=""),
    )
    monkeypatch.setattr(stages, "build", lambda planned, _: Built(compile_wheel(planned.job), (), "", ()))
    monkeypatch.setattr("torchkiln.testing.local.smoke_test", smoke_test)
    return mock
