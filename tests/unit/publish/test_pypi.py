"""Which wheels `pypi` takes. The sdist, which needs a toolchain, is left to the integration test."""

import json
import tarfile
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import artifacts as tiny
from support.files import write_files
from support.servers import served
from torchkiln.build import sdist
from torchkiln.build.sources import stage
from torchkiln.recipes import load

PROJECT = '[project]\nname = "tiny"\nversion = "0.1.0"\n[[tool.torchkiln.matrix]]\n'
MATRIX = 'torch = ["2.9.1", "2.10.0"]\nvariants = ["cpu", "cu126", "cu128"]\npython = ["3.11", "3.12"]\n'


@pytest.fixture
def workspace(tmp_path, scratch, kiln, monkeypatch):
    monkeypatch.setattr(sdist, "build", lambda *_: None)
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "no-index").as_uri())

    def add(variant="cu128", torch="2.10.0", python="3.11", *, matrix=MATRIX, outcome="passed", **options):
        write_files(tmp_path / "tiny", {"pyproject.toml": PROJECT + matrix})
        with stage.staged(load.find_recipes(["./tiny"])[0]) as source:
            options = {"source_sha256": source.sha256, **options}
        file = tiny.wheel(tmp_path / "built", variant, torch, python=python, **options)
        tiny.add(
            tmp_path / "dist",
            file,
            results=[tiny.result(file, "import"), *([tiny.result(file, outcome=outcome)] if outcome else [])],
        )

    return SimpleNamespace(add=add, pypi=lambda *words: kiln("pypi", "out", "./tiny", *words))


def labels():
    found = (zipfile.ZipFile(file).read("tiny/__init__.py") for file in sorted(Path("out").glob("*.whl")))
    return [text.decode().split("'")[1] for text in found]


@pytest.mark.parametrize(
    ("words", "label"), [((), "cu128.torch2.10"), (("--torch", "2.9"), "cu128.torch2.9")]
)
def test_one_torchs_wheels_for_pypis_variant_lose_their_label(workspace, words, label):
    for variant, torch in (("cpu", "2.10.0"), ("cu126", "2.10.0"), ("cu128", "2.9.1"), ("cu128", "2.10.0")):
        for python in ("3.11", "3.12"):
            workspace.add(variant, torch, python)
    done = workspace.pypi(*words, "--json")
    assert done.json["files"] == [
        f"out/tiny-0.1.0-{cp}-{cp}-manylinux_2_17_x86_64.whl" for cp in ("cp311", "cp312")
    ]
    assert labels() == [label] * 2 and "warning" not in done.err
    assert workspace.pypi(*words).status == 0


def test_a_project_with_no_cuda_code_gives_its_cpu_wheels(workspace):
    workspace.add("cpu", matrix=MATRIX.replace(', "cu126", "cu128"', ""))
    done = workspace.pypi()
    assert labels() == ["cpu.torch2.10"] and "no wheel for Python 3.12" in done.err


@pytest.mark.parametrize(
    ("options", "words", "status", "message"),
    [
        ({"variant": "cpu"}, (), 1, "for torch 2.10 it is cu128"),
        ({"variant": "cu126"}, ("--variant", "cu126"), 1, "wheels are for cu126"),
        ({"outcome": None}, (), 1, "needs a pass at level kernels"),
        ({"outcome": "failed"}, ("--allow-untested",), 1, "failed its kernels tests"),
        ({"source_sha256": "1" * 64}, (), 1, "today's source"),
        ({"number": 1}, (), 1, "`build.number`"),
        ({"headers": ["Requires-Dist: a @ https://example.org/a.whl"]}, (), 1, "with a URL"),
        ({}, ("--format", "conda"), 2, "no conda package"),
    ],
)
def test_a_refusal_writes_nothing(workspace, options, words, status, message):
    workspace.add(**options)
    done = workspace.pypi(*words)
    assert (done.status, message in done.err, Path("out").exists()) == (status, True, False), done.err


def test_two_torches_changed_bytes_and_a_folder_with_other_files_are_refused(workspace):
    workspace.add(torch="2.9.1")
    workspace.add()
    assert "the same names" in workspace.pypi("--torch", "2.9,2.10").err
    write_files(Path("out"), {"old.whl": ""})
    assert "also holds old.whl" in workspace.pypi().err
    next(Path("dist").rglob("*torch2.10*.whl")).write_bytes(b"other")
    assert "has changed since" in workspace.pypi().err


@pytest.mark.parametrize(
    ("added", "is_named"),
    [
        ("tiny/table.csv", True),
        ("src/tiny/a/b.json", True),
        ("tests/table.csv", False),
        ("tiny/a.cuh", False),
    ],
)
def test_data_that_only_the_sdist_has_in_a_package_is_named(workspace, monkeypatch, added, is_named):
    def make_sdist(job, name, version, folder):
        with tarfile.open(folder / "tiny-0.1.0.tar.gz", "w:gz") as archive:
            archive.add(job.source.root, "tiny-0.1.0")
        return folder / "tiny-0.1.0.tar.gz"

    monkeypatch.setattr(sdist, "build", make_sdist)
    workspace.add()
    write_files(Path("tiny"), {added: "1"})
    done = workspace.pypi()
    assert (done.status, f"the sdist has {added}, which a wheel lacks" in done.err) == (0, is_named)


def test_a_recipe_with_a_bad_extra_page_is_refused(kiln, tmp_path):
    recipe = '[tool.torchkiln.publish]\nextra-pages = ["whl/{torch}.html"]\n'
    done = kiln("matrix", write_files(tmp_path, {"pyproject.toml": PROJECT + MATRIX + recipe}))
    assert done.status == 2 and "publish.extra-pages" in done.err and "lacks {variant}" in done.err


@pytest.mark.parametrize(
    ("listed", "days", "status"),
    [
        ("tiny-0.1.tar.gz", 15, 1),
        ("tiny-0.1.0.tar.gz", 13, 0),
        ("tiny-0.0.9.tar.gz", 15, 0),
        ("tiny-0.1.0-cp311-cp311-manylinux_2_17_x86_64.whl", 15, 0),
    ],
)
def test_a_release_takes_new_files_for_14_days(workspace, tmp_path, monkeypatch, listed, days, status):
    workspace.add()
    time = f"{datetime.now(UTC) - timedelta(days=days):%Y-%m-%dT%H:%M:%S.%fZ}"
    rows = [{"filename": name, "upload-time": time} for name in (listed, "tiny-0.0.1.win32.exe")]
    write_files(tmp_path, {"simple/tiny/index.html": json.dumps({"files": rows})})
    with served(tmp_path / "simple") as url:
        monkeypatch.setenv("PIP_INDEX_URL", url)
        done = workspace.pypi()
    assert (done.status, "over 14 days old" in done.err, Path("out").exists()) == (
        status,
        bool(status),
        not status,
    )
