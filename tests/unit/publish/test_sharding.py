"""`matrix --shards` and `--skip-published`."""

import json

import pytest
from hypothesis import given, settings, strategies as st

from support import artifacts as tiny
from support.cells import cell_of
from support.servers import served
from torchkiln.build.sources import stage
from torchkiln.cli import main
from torchkiln.model import table
from torchkiln.model.cell import Cell
from torchkiln.publish import sharding
from torchkiln.recipes import load

CELLS = [Cell("a", build, python) for build in table.every_build() for python in build.pythons]
RECIPE = """
[tool.torchkiln]
matrix = [{{ torch = ["1.13.1"], variants = ["cpu", "cu116"], python = ["3.11"] }}]
build.number = {number}
"""


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(CELLS), unique=True, max_size=60), st.integers(1, 30))
def test_shards_hold_each_cell_once_and_mix_torches_only_when_they_must(cells, limit):
    shards = sharding.shards(cells, limit)
    assert sorted(cell.id for shard in shards for cell in shard) == sorted(cell.id for cell in cells)
    assert len(shards) == min(limit, len(cells)) and all(shards)
    if len({(cell.torch.version, cell.format) for cell in cells}) <= limit:
        assert all(len({(cell.torch.version, cell.format) for cell in shard}) == 1 for shard in shards)


def test_shards_are_evened_by_download_size_not_by_count():
    small = [cell_of("tiny", "2.8.0", "cpu", f"3.{minor}") for minor in range(9, 14)]
    large = [cell_of("tiny", "2.8.0", variant, "3.11") for variant in ("cu126", "cu128", "cu129")]
    assert sharding.shards(small + large, 3) == [[*small[1:], small[0], large[0]], large[1:2], large[2:]]


def test_the_whole_table_fits_githubs_limit():
    assert len(CELLS) > 256 == len(sharding.shards(CELLS, sharding.MAX_SHARDS))


@pytest.fixture
def matrix(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path / "cache"))
    (tmp_path / "tiny").mkdir()

    def run(*flags, version='version = "0.1.0"', number=0):
        text = f'[project]\nname = "tiny"\n{version}\n{RECIPE.format(number=number)}'
        (tmp_path / "tiny/pyproject.toml").write_text(text)
        main(["matrix", str(tmp_path / "tiny"), "--json", *map(str, flags)])
        return json.loads(capsys.readouterr().out)

    return run


def variants(answer):
    return [cell["variant"] for cell in answer["cells"]]


def test_only_the_same_version_and_build_number_are_skipped(tmp_path, matrix):
    assert variants(matrix("--skip-published", tmp_path / "site")) == ["cpu", "cu116"]
    tiny.add(tmp_path / "site", tiny.wheel(tmp_path, "cpu"))
    with served(tmp_path) as url:
        assert variants(matrix("--skip-published", f"{url}/site/")) == ["cu116"]
        assert variants(matrix("--skip-published", f"{url}/not-yet")) == ["cpu", "cu116"]
    assert variants(matrix("--skip-published", tmp_path / "site", number=1)) == ["cpu", "cu116"]
    assert variants(matrix("--skip-published", tmp_path / "site", version='version = "0.2"')) == [
        "cpu",
        "cu116",
    ]


def test_a_build_against_another_patch_of_the_same_torch_counts_as_published(tmp_path, matrix):
    tiny.add(tmp_path / "site", tiny.wheel(tmp_path, "cpu", "1.13.0"))
    assert variants(matrix("--skip-published", tmp_path / "site")) == ["cu116"]


def test_a_dynamic_version_is_known_by_its_source(tmp_path, matrix):
    dynamic = 'dynamic = ["version"]'
    matrix(version=dynamic)
    with stage.staged(load.find_recipes([str(tmp_path / "tiny")])[0]) as source:
        tiny.add(tmp_path / "site", tiny.wheel(tmp_path, "cpu", source_sha256=source.sha256))
    assert variants(matrix("--skip-published", tmp_path / "site", version=dynamic)) == ["cu116"]
    (tmp_path / "tiny/version.py").write_text("VERSION = 2")
    assert variants(matrix("--skip-published", tmp_path / "site", version=dynamic)) == ["cpu", "cu116"]


def test_shards_in_json_and_past_the_limit(matrix):
    answer = matrix("--shards", 1)
    assert answer["shards"] == [{"index": 0, "cells": [cell["id"] for cell in answer["cells"]]}]
    assert "from 1 to 256" in matrix("--shards", 257)["fix"]
