from types import SimpleNamespace

import pytest

from support import artifacts as tiny
from torchkiln.index.describe import describe
from torchkiln.pipeline import stages
from torchkiln.pipeline.result import Built


@pytest.fixture
def mock_compiler(tmp_path, monkeypatch):
    """`build` makes a tiny wheel that depends on the source alone. Its smoke test has the outcome `smoke`."""
    mock = SimpleNamespace(smoke="passed", runs=0)

    def build(job, *_):
        file = tiny.wheel(tmp_path / "built", str(job.cell.variant), "2.11.0", body=f"# {job.source.sha256}")
        return Built(describe(file), (), (), "", ())

    def smoke_test(job, *_):
        mock.runs += 1
        return [tiny.result(job.file, "import", mock.smoke, smoke=True, run=str(mock.runs))]

    monkeypatch.setattr(
        "torchkiln.builders.select.plan", lambda *_: SimpleNamespace(substitutions=(), builder="")
    )
    monkeypatch.setattr(stages, "build", build)
    monkeypatch.setattr("torchkiln.testing.smoke.smoke_test", smoke_test)
    return mock
