from types import SimpleNamespace

import pytest

from support import artifacts as tiny
from torchkiln.build import stages
from torchkiln.build.plan import Built
from torchkiln.index.describe import describe


@pytest.fixture
def mock_compiler(tmp_path, monkeypatch):
    """`build` makes a tiny wheel that depends on the source alone. Its smoke test has the outcome `smoke`."""
    mock = SimpleNamespace(smoke="passed", runs=0)

    def build(planned, *_):
        job = planned.job
        file = tiny.wheel(tmp_path / "built", str(job.cell.variant), "2.11.0", body=f"# {job.source.sha256}")
        return Built(describe(file), (), "", ())

    def smoke_test(job, *_):
        mock.runs += 1
        return [tiny.result(job.file, "import", mock.smoke, smoke=True, run=str(mock.runs))]

    monkeypatch.setattr(
        "torchkiln.build.plan._choose_builder",
        lambda _: SimpleNamespace(toolchain=SimpleNamespace(substitutions=()), name=""),
    )
    monkeypatch.setattr(stages, "build", build)
    monkeypatch.setattr("torchkiln.testing.local.smoke_test", smoke_test)
    return mock
