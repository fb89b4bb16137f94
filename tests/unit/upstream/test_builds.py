"""Torches beyond the variants table, on mocks of PyPI and of PyTorch's index."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from support.servers import dead_url, flaky
from support.torch_index import publish_torch, version_py
from torchkiln.cli import main
from torchkiln.errors import BadInput
from torchkiln.model import spelling

ROOT = Path("index")


@pytest.fixture
def server(scratch, monkeypatch, pauses):
    publish_torch(ROOT, "2.17.0", files=version_py("2.17.0+cu134", "13.4"), folder="simple")
    for version in (
        "2.11.0+cu129",
        "2.16.1+cpu",
        "2.17.0+cpu",
        "2.17.0+cu132",
        "2.17.0+cu134",
    ):
        publish_torch(ROOT, version)
    publish_torch(ROOT, "2.17.1+cpu", folder="test/cpu")
    for version in ("2.18.0.dev20261219+cpu", "2.18.0.dev20261220+cpu", "2.18.0.dev20261219+cu134"):
        publish_torch(ROOT, version)
    publish_torch(ROOT, "2.11.0+cpu", "3.14t")
    with flaky(ROOT.absolute()) as running:
        monkeypatch.setenv("TORCHKILN_TORCH_INDEX", running.url)
        monkeypatch.setenv("PIP_INDEX_URL", f"{running.url}/simple")
        monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
        monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
        yield running


@pytest.fixture
def matrix(server, capsys):
    def run(selectors="", block=""):
        Path("recipe.toml").write_text(f'name = "x"\n[source]\npath = "."\n{block and "[[matrix]]"}\n{block}')
        status = main(["matrix", "--json", *selectors.split()])
        printed = json.loads(capsys.readouterr().out)
        if status:
            return f"{status}: {printed['error']}"
        return ", ".join(f"{cell['torch']}+{cell['variant']}" for cell in printed["cells"])

    return run


@pytest.mark.parametrize(
    ("selectors", "cells"),
    [
        ("--torch 2.17", "2.17.0+cu134"),
        ("--torch 2.17 --variant cu132", "2.17.0+cu132"),
        ("--torch 2.11 --variant cu129", "2.11.0+cu129"),
        ("--torch 2.16.1 --variant cpu", "2.16.1+cpu"),
        ("--torch 2.17.1RC1 --variant cpu", "2.17.1+cpu"),
        ("--cell x-torch2.17.1-cpu-py3.11-linux-64-wheel", "2.17.1+cpu"),
        ("--torch Latest", "2.17.0+cu134"),
        ("--torch latest --variant cpu", "2.17.0+cpu"),
        ("--variant cu134", "2.17.0+cu134"),
        ("--torch nightly --variant cpu,cu134", "2.18.0.dev20261219+cu134, 2.18.0.dev20261220+cpu"),
        ("--torch nightly", "2.18.0.dev20261220+cpu"),
        ("--torch >=2.14 --variant cpu", "2.14.1+cpu, 2.15.0+cpu, 2.16.1+cpu, 2.17.0+cpu"),
        ("--torch >=2.8,<2.12,1.13 --variant cu129,cu116", "1.13.1+cu116, 2.8.0+cu129, 2.11.0+cu129"),
        ("--torch 2.11 --variant cpu --python 3.14t", "2.11.0+cpu"),
        ("--cell x-torch2.18.0.dev20261219-cpu-py3.11-linux-64-wheel", "2.18.0.dev20261219+cpu"),
        ("--torch 2.18 --variant cpu", "2: PyTorch's index has no torch 2.18 for cpu, and nor have pip's"),
        (
            "--torch 2.10 --variant cu129",
            "2: PyTorch's index has no torch 2.10 for cu129, and nor have pip's",
        ),
        (
            "--torch 2.10 --variant cpu --python 3.14t",
            "2: torch 2.10 (cpu) has no wheel build for Python 3.14t",
        ),
        ("--torch 2.11.0+cu130", "2: the torch version '2.11.0+cu130' names a variant"),
    ],
)
def test_what_the_selectors_mean(matrix, selectors, cells):
    assert matrix(selectors) == cells


def test_the_table_decides_a_matrix_of_listed_releases_with_no_network(matrix, server):
    block = 'torch = ["2.8", "2.11", "2.16"]\nvariants = ["cpu", "cu129"]'
    assert matrix(block=block) == "2.8.0+cpu, 2.8.0+cu129, 2.11.0+cpu, 2.16.0+cpu"
    assert server.paths == []


@pytest.mark.parametrize(
    ("block", "cells"),
    [
        ('torch = ["2.16", "2.17"]\nvariants = ["cu132"]', "2.16.0+cu132, 2.17.0+cu132"),
        ('torch = [">=2.9"]\nvariants = ["cu129"]', "2.11.0+cu129"),
        ('torch = [">=2.15"]\nvariants = ["cpu"]\nexclude = [{torch = "<2.17"}]', "2.17.0+cpu"),
        ('torch = ["latest"]\nvariants = ["cu118", "cu134"]', "2.17.0+cu134"),
        ('torch = ["2.10", "2.11"]\nvariants = ["cpu"]\npython = ["3.14t"]', "2.11.0+cpu"),
        ('torch = ["2.11", "2.111"]', "2: PyTorch's index has no torch 2.111, and nor have pip's"),
        (
            'torch = ["2.11"]\nvariants = ["cpu", "cu131"]',
            "2: PyTorch's index has no torch 2.11 for cu131, and nor have pip's",
        ),
    ],
)
def test_what_a_matrix_means(matrix, block, cells):
    assert matrix(block=block) == cells


def test_a_torch_is_seen_as_soon_as_it_appears_and_is_then_cached(matrix, server):
    assert matrix("--torch 2.19 --variant cpu").startswith("2: ")
    assert matrix("--torch latest --variant cpu") == "2.17.0+cpu"
    publish_torch(ROOT, "2.19.0+cpu")
    assert matrix("--torch 2.19 --variant cpu") == matrix("--torch latest --variant cpu") == "2.19.0+cpu"
    server.paths.clear()
    assert (matrix("--torch 2.19 --variant cpu"), server.paths) == ("2.19.0+cpu", [])


def test_a_yanked_release_is_not_the_latest(matrix):
    page = publish_torch(ROOT, "2.19.0", folder="simple").parent / "torch/index.html"
    page.write_text(page.read_text().replace('<a href="../torch-2.19', '<a data-yanked href="../torch-2.19'))
    assert matrix("--torch latest") == "2.17.0+cu134"


@pytest.mark.parametrize("selectors", ["--torch 2.17 --variant cpu", "--torch >=2.16 --variant cpu"])
def test_an_outage_is_no_answer(matrix, server, selectors):
    server.outage = [503] * 99
    assert matrix(selectors).startswith("3: cannot fetch")
    server.outage = []
    assert "2.17.0+cpu" in matrix(selectors)


def test_without_pytorchs_index_nothing_is_said_not_to_exist(matrix, monkeypatch):
    monkeypatch.delenv("TORCHKILN_TORCH_INDEX")
    monkeypatch.setenv("TORCHKILN_REGISTRIES_ONLY", "1")
    assert matrix("--torch 2.17 --variant cpu,cu134") == "2.17.0+cpu, 2.17.0+cu134"
    for selectors in ("--torch 2.11 --variant cu129", "--torch 2.17 --variant cu132", "--torch nightly"):
        assert matrix(selectors).startswith("3: found no torch")
    monkeypatch.setenv("PIP_INDEX_URL", dead_url())
    assert matrix("--torch 2.19").startswith("3: found no torch")


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(
        st.sampled_from(["2", "11", "0", ".", ".", ">=", "<", "==", "*", ",", "+", "dev", "a", "v", " ", "!"])
    )
)
def test_a_spelled_torch_is_refused_or_spells_itself(parts):
    try:
        spelled = spelling.torch("".join(parts))
    except BadInput:
        return
    assert spelling.torch(spelled) == spelled
