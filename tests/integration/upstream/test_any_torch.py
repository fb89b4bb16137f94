"""Real torches that the variants table does not list."""

import json
import shlex
import subprocess
from dataclasses import asdict, fields

import pytest

from support.command import FOR_CU130, torchkiln
from support.projects import tiny_project
from support.servers import served
from support.torch_index import environment_with_real_torch, publish_real_torch, table_without
from support.wheels import device_code, member, only_wheel, record_of, run_installed
from torchkiln.model import table
from torchkiln.model.torch import TorchFacts
from torchkiln.model.variant import Variant
from torchkiln.store import cache
from torchkiln.toolchain.cuda import resolve
from torchkiln.upstream import facts
from torchkiln.upstream.builds import Upstream

CU130, CU132 = Variant.parse("cu130"), Variant.parse("cu132")
VENDOR = "2.11.0a0+abc123.nv26.02"


def known_of(build):
    names = [field.name for field in fields(TorchFacts)] + ["version", "variant", "on_pypi"]
    return {name: getattr(build, name) for name in names} | {
        "pythons": [python for python in build.pythons if not python.endswith("t")]
    }


def imports(python):
    return subprocess.run(
        [python, "-c", "import torch, tiny; print(tiny.answer())"], capture_output=True, text=True
    )


@pytest.mark.parametrize(("release", "variant"), [("2.13", "cu130"), ("1.13", "cu117")])
def test_the_facts_that_are_read_from_a_wheel_equal_the_tables(release, variant):
    row = table.find(release, Variant.parse(variant))
    with table_without(torch=release):
        assert not table.builds(release)
        assert known_of(facts.read(Upstream().look_up(release, None, row.format))) == known_of(row)


@pytest.mark.slow
def test_a_cuda_and_a_torch_that_the_table_lacks_are_read_and_built(tmp_path, kiln):
    row, project = table.find("2.13", CU132), tiny_project(tmp_path / "tiny")
    newest = table.find("2.16", CU132)
    with table_without(torch="2.13", cuda="cu132"):
        found = resolve.resolved(Upstream().require("2.16", CU132), None)
        assert known_of(found) == known_of(newest)
        assert asdict(found.cuda) == asdict(row.cuda) | {"driver": "", "ptx_driver": ""}
        for torch, variant in (("2.13", "cu130"), ("2.16", "cu132")):
            dist = tmp_path / variant
            flags = ("--torch", torch, "--variant", variant, "--builder", "native", "--no-substitutions")
            done = kiln("build", project, *flags, "--dist", dist)
            assert done.status == 0, done.err
            assert {"sm_75", "sm_120"} <= device_code(only_wheel(dist))
        assert "oldest driver unknown" in done.err


@pytest.mark.slow
def test_a_scheduled_release_builds_only_what_a_new_torch_adds_and_a_nightly_builds_too(
    tmp_path, monkeypatch
):
    recipe = '[tool.torchkiln]\nmatrix = [{torch = [">=2.17"], variants = ["cu130"], python = ["3.11"]}]\n'
    project = tiny_project(tmp_path / "tiny", files={"pyproject.toml": recipe})
    index, site, nightly = tmp_path / "index", tmp_path / "site", "2.18.0.dev20261220"
    for version in ("2.17.0", nightly):
        publish_real_torch(index, f"{version}+cu130")
    users = {one: environment_with_real_torch(tmp_path / one, f"{one}+cu130") for one in ("2.17.1", nightly)}
    # These must never enter the real cache.
    monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path / "cache"))

    def due():
        cells = json.loads(torchkiln("matrix", "--json", "--skip-published", site, cwd=project).stdout)[
            "cells"
        ]
        return [cell["id"] for cell in cells]

    def release(*selectors):
        dist = tmp_path / f"dist{len(list(tmp_path.glob('dist*')))}"
        torchkiln(
            "build", *selectors, "--cuda-arch", "8.0", "--builder", "native", "--dist", dist, cwd=project
        )
        torchkiln("publish", site, "--dist", dist, "--allow-untested")
        return only_wheel(dist)

    with served(index) as url:
        monkeypatch.setenv("TORCHKILN_TORCH_INDEX", url)
        (cell,) = due()
        assert "+cu130.torch2.17-" in release("--cell", cell).name
        with (index / "cu130/torch/index.html").open("a") as page:
            for version in ("2.17.1", "2.18.0"):
                page.write(f'<a href="../torch-{version}%2Bcu130-cp311-cp311-linux_x86_64.whl"></a>')
        assert [cell.split("-")[1] for cell in due()] == ["torch2.18.0"]
        wheel = release("--torch", "nightly", "--variant", "cu130")
    cache.remove_tree(index)
    assert f"+cu130.torch{nightly}-" in wheel.name
    assert f"Requires-Dist: torch=={nightly}\n" in member(wheel, "/METADATA").decode()
    for python in users.values():
        assert "warning" not in torchkiln("install", "tiny", "--index", site, "--interpreter", python).stderr
        assert imports(python).stdout == "42\n"
    cache.remove_tree(tmp_path / "cache")


@pytest.mark.slow
def test_a_vendors_torch_gets_a_wheel_for_exactly_that_version(tmp_path):
    python, project = environment_with_real_torch(tmp_path / "env", VENDOR), tiny_project(tmp_path / "tiny")
    torchkiln("build", project, "--interpreter", python, "--cuda-arch", "8.0", cwd=tmp_path)
    wheel = only_wheel(tmp_path / "dist")
    assert wheel.name.startswith("tiny-1.0+cu130.torch2.11.0a0.abc123.nv26.2-cp311-")
    assert "Requires-Dist: torch==2.11.0a0+abc123.nv26.2\n" in member(wheel, "/METADATA").decode()
    assert (record_of(wheel)["substitutions"], device_code(wheel)) == ([], {"sm_80"})

    assert "--interpreter" in torchkiln("test", project, cwd=tmp_path, status=3).stderr
    assert VENDOR in torchkiln("test", project, "--interpreter", python, cwd=tmp_path).stdout
    torchkiln("install", "tiny", "--index", tmp_path / "dist", "--interpreter", python)
    assert imports(python).stdout == "42\n"
    assert "unreleased-torch" not in torchkiln("doctor", "--json", "--interpreter", python).stdout
    refused = run_installed(wheel, tmp_path / "public", "import tiny")
    assert "built for torch 2.11.0a0+abc123.nv26.2, but torch 2.11.0+cu130 is installed" in refused.stderr


@pytest.mark.slow
def test_a_public_releases_wheel_meets_a_vendors_torch_with_a_warning(tmp_path):
    python = environment_with_real_torch(tmp_path / "env", VENDOR)
    uses_torch = "namespace c10 { bool InitCaffeLogging(int*, char**); }"
    project = tiny_project(tmp_path / "tiny")
    with (project / "module.cpp").open("a") as source:
        source.write(f"{uses_torch}\nbool logs() {{ return c10::InitCaffeLogging(nullptr, nullptr); }}\n")
    torchkiln("build", project, *FOR_CU130, "--cuda-arch", "8.0", cwd=tmp_path)
    done = torchkiln("install", "tiny", "--index", tmp_path / "dist", "--interpreter", python)
    assert f"{VENDOR} is a pre-release or a vendor's build" in done.stderr
    assert "unreleased-torch" in torchkiln("doctor", "--json", "--interpreter", python).stdout


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--torch 2.10", "other selectors rule out"),
        ("--format conda", "other selectors rule out"),
        ("--variant cu128", "cannot build cu128 against it"),
        ("--builder cibuildwheel", "leave --builder out"),
    ],
)
def test_what_contradicts_the_interpreter(flags, complaint, tmp_path, kiln):
    python = environment_with_real_torch(tmp_path / "env", VENDOR)
    done = kiln("build", tiny_project(tmp_path / "tiny"), "--interpreter", python, *shlex.split(flags))
    assert (done.status, complaint in done.err) == (2, True)


@pytest.mark.slow
def test_develop_takes_a_torch_that_is_newer_than_the_table(tmp_path):
    python = environment_with_real_torch(tmp_path / "env", "2.19.0a0+git1234567")
    torchkiln("develop", tiny_project(tmp_path / "tiny"), "--interpreter", python)
    assert imports(python).stdout == "42\n"


@pytest.mark.slow
def test_a_free_threaded_wheel_builds_and_imports(tmp_path):
    flags = ("--torch", "2.11", "--variant", "cpu", "--python", "3.14t")
    done = torchkiln("build", tiny_project(tmp_path / "tiny"), *flags, cwd=tmp_path)
    wheel = only_wheel(tmp_path / "dist")
    assert ("-cp314-cp314t-" in wheel.name, "tests passed" in done.stdout) == (True, True)
    code = "import sys, tiny; print(sys.abiflags, tiny.answer())"
    assert run_installed(wheel, tmp_path / "env", code, python="3.14t").stdout == "t 42\n"
