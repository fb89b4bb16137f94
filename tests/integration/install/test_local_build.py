"""`torchkiln install` with no index builds for the environment."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from support.command import REPOSITORY, torchkiln
from support.files import write_files
from support.projects import plain_project
from support.torch_index import environment_with_real_torch
from torchkiln.store import hashing
from torchkiln.toolchain import tools

CPU = ("--variant", "cpu")


def environment(folder):
    return environment_with_real_torch(folder, "2.11.0")


def answer(python):
    done = subprocess.run([python, "-c", "import tiny; print(tiny.answer())"], capture_output=True, text=True)
    return done.stdout.strip()


def git(folder, *words):
    options = ["-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "protocol.file.allow=always"]
    subprocess.run(["git", *options, *words], cwd=folder, check=True, capture_output=True)


def committed(folder):
    for words in (["init"], ["add", "."], ["commit", "-m", "a"]):
        git(folder, *words)
    return folder


@pytest.mark.slow
def test_a_git_url_with_a_submodule_is_built_for_two_environments(tmp_path):
    vendored = committed(write_files(tmp_path / "vendored", {"value.h": f"#define ANSWER 7 // {tmp_path}\n"}))
    project = committed(plain_project(tmp_path / "tiny", files={"answer.h": '#include "vendor/value.h"\n'}))
    git(project, "submodule", "add", vendored, "vendor")
    git(project, "commit", "-m", "b")
    git(project, "tag", "v1")
    for name in ("first", "second"):
        python = environment(tmp_path / name)
        done = torchkiln("install", f"git+{project.as_uri()}@v1", "--interpreter", python, *CPU, cwd=tmp_path)
        assert "download what the cache lacks of gcc" in done.stdout
        assert "substitution: " in done.stderr and "2.11.0+cu130" in done.stderr
        assert answer(python) == "7"
    assert not (tmp_path / "dist").exists()


@pytest.mark.slow
def test_a_failed_smoke_test_leaves_the_environment_as_it_was(tmp_path):
    python = environment(tmp_path / "env")
    before = sorted((tmp_path / "env").glob("lib/*/site-packages/*"))
    plain_project(tmp_path / "tiny", files={"tiny/__init__.py": "raise ImportError('broken')\n"})
    write_files(tmp_path / "tiny", {"recipe.toml": 'name = "tiny"\n[test]\nimports = ["tiny"]'})
    done = torchkiln("install", "./tiny", "--interpreter", python, *CPU, cwd=tmp_path, status=1)
    assert "did not pass its smoke test" in done.stderr
    assert sorted((tmp_path / "env").glob("lib/*/site-packages/*")) == before


def test_no_deps_installs_a_package_whose_recipe_imports_what_needs_them(tmp_path):
    python = environment(tmp_path / "env")
    plain_project(tmp_path / "tiny", files={"tiny/__init__.py": "import a_requirement_left_out\n"})
    write_files(tmp_path / "tiny", {"recipe.toml": 'name = "tiny"\n[test]\nimports = ["tiny"]'})
    done = torchkiln("install", "./tiny", "--no-deps", "--interpreter", python, *CPU, cwd=tmp_path)
    assert "installed tiny" in done.stdout


@pytest.mark.slow
def test_build_takes_the_newest_sdist_when_the_index_has_no_fit(tmp_path):
    python = environment(tmp_path / "env")
    links = []
    for version in ("1.0", "2.0"):
        plain_project(tmp_path / f"tiny-{version}", prelude=f"version = '{version}'")
        archive = shutil.make_archive(tmp_path / f"pypi/tiny-{version}", "gztar", tmp_path, f"tiny-{version}")
        links.append(f'<a href="../tiny-{version}.tar.gz#sha256={hashing.file_sha256(Path(archive))}"></a>')
    write_files(tmp_path / "pypi", {"tiny/index.html": "".join(links)})
    (tmp_path / "dist").mkdir()
    torchkiln("index", cwd=tmp_path)
    words = ("install", "tiny<2", "--index", "dist", "--build", "--interpreter", python, *CPU)
    done = torchkiln(*words, cwd=tmp_path, PIP_EXTRA_INDEX_URL=(tmp_path / "pypi").as_uri())
    assert "installed tiny 1.0+cpu.torch2.11" in done.stdout
    assert answer(python) == "42"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("no-such-recipe", "add --build"),
        ("torchsrot", "torchsort"),
        ("torchsort<0.1", "the recipe for torchsort builds 0.1.10"),
        ("git+nowhere", "not a git URL"),
        ("./missing", "no recipe, folder or file"),
    ],
)
def test_nothing_is_fetched_for_a_name_without_a_recipe(name, said, kiln, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = kiln("install", name)
    assert (done.status, said in done.err) == (2, True)


def test_a_shipped_recipe_is_known_in_any_folder(kiln, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listed = {one["name"]: one for one in kiln("recipes", "--json").json["recipes"]}
    assert listed["nerfacc"]["version"] == "0.5.3" and "diffadam" not in listed
    assert all(one["summary"] for one in listed.values())
    words = ("install", "Causal_Conv1d", "--interpreter", environment(tmp_path / "env"), "--dry-run")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6")
    plan = "\n".join(kiln(*words, "--json").json["plan"])
    assert "causal-conv1d 1.7.0" in plan and "arch 8.6" in plan and "nvcc 13.0" in plan
    assert "only CUDA builds" in kiln(*words, *CPU).err


def test_a_folder_or_a_local_recipe_comes_before_a_shipped_one(kiln, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain_project(tmp_path / "nerfacc")
    assert {cell["recipe"] for cell in kiln("matrix", "nerfacc", "--json").json["cells"]} == {"tiny"}
    recipe = 'name = "mine"\n[source]\npath = "../../nerfacc"\n'
    write_files(tmp_path, {"recipes/torchsort/recipe.toml": recipe})
    assert {cell["recipe"] for cell in kiln("matrix", "torchsort", "--json").json["cells"]} == {"mine"}


@pytest.mark.slow
def test_torchkilns_wheel_holds_the_recipes(tmp_path):
    subprocess.run([tools.uv(), "build", "--system-certs", "--out-dir", tmp_path, REPOSITORY], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert not list(tmp_path.glob("site/**/diffadam"))
    assert (tmp_path / "site/torchkiln/shipped_recipes/torch-scatter/test_scatter.py").is_file()
    listed = torchkiln("recipes", "--json", cwd=tmp_path / "site").stdout
    assert json.loads(listed) == json.loads(torchkiln("recipes", "--json").stdout)
