"""What the landing page offers to somebody whose torch has no build."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from support import artifacts as tiny
from support.files import write_files
from support.git import commit_all, git
from support.pages import paste, pick
from support.projects import plain_project, tiny_project, without_local_version
from support.servers import served
from support.torch_index import environment_with_real_torch
from torchkiln.store.hashing import file_sha256

REPOSITORY = "https://github.com/owner/tiny"


@pytest.fixture
def landing_page(visit, kiln, tmp_path):
    """Opens the page of a wheel with that source in its record and those lines in its metadata."""

    def landing_page(source, *headers, **options):
        tiny.add(tmp_path / "dist", tiny.wheel(tmp_path, recipe={"source": source}, headers=headers))
        # The catalogue of an earlier release says nothing of the source, so the files beside it must.
        catalogue = json.loads((tmp_path / "dist/torchkiln-index.json").read_text())
        for key in ("project_url", "source_pypi", "source_rev", "source_folder"):
            catalogue["artifacts"][0].pop(key, None)
        (tmp_path / "dist/torchkiln-index.json").write_text(json.dumps(catalogue))
        (tmp_path / "dist/index.html").unlink()
        assert kiln("index", "--dist", tmp_path / "dist").status == 0
        return visit((tmp_path / "dist/index.html").as_uri(), **options)

    return landing_page


@pytest.mark.parametrize(
    ("source", "headers", "arguments", "said"),
    [
        ({"pypi": "Tiny_Ops", "version": "0.1"}, [], '"Tiny_Ops==0.1" --build', "on PyPI"),
        (
            {"rev": "v1", "subdirectory": "a b/c"},
            ["Home-page: https://example.org", f"Project-URL: Source Code, {REPOSITORY}/"],
            f'"tiny @ git+{REPOSITORY}@v1#subdirectory=a%20b/c"',
            REPOSITORY,
        ),
        ({}, [f"Home-page: {REPOSITORY}"], f'"tiny @ git+{REPOSITORY}"', REPOSITORY),
        ({}, [f"Project-URL: Source, {REPOSITORY}/tree/main/ops"], ".", f"from {REPOSITORY}/tree/main/ops"),
        ({}, ["Project-URL: Source, http://example.org/tiny.git"], ".", "from http://example.org/tiny.git"),
        ({}, ["Project-URL: Source, https://me:secret@example.org/tiny.git"], ".", "does not say where"),
        ({}, ["Project-URL: Source, http://[broken/tiny.git"], ".", "from http://[broken/tiny.git"),
        ({"subdirectory": "pkg"}, [], "./pkg", "the folder that holds pkg/"),
        ({"pypi": "$(id)", "subdirectory": "<b>;id"}, [], "'./<b>;id'", "holds <b>;id/"),
    ],
)
def test_the_command_names_the_packages_own_source(landing_page, source, headers, arguments, said):
    page = landing_page(source, *headers)
    with_torchkiln, with_pip = paste(page, "2.5.1+cu121")
    assert with_torchkiln == f"torchkiln install {arguments}"
    assert with_pip.endswith(" " + arguments.removesuffix(" --build"))
    assert said in page.inner_text("#answer") and "secret" not in page.content()


def test_the_commands_are_there_without_javascript(landing_page):
    page = landing_page({"pypi": "tiny", "version": "0.1"}, java_script_enabled=False)
    page.press("xpath=//summary[.='My torch is not listed']", "Enter")
    with_torchkiln, with_pip = pick(page)
    assert with_torchkiln == 'torchkiln install "tiny==0.1" --build'
    assert with_pip.endswith('--no-binary tiny "tiny==0.1"')


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["torchkiln", "pip"])
@pytest.mark.parametrize("place", ["repository", "sdist", "checkout"])
def test_the_command_runs_to_its_end_and_gives_that_package(landing_page, tmp_path, tool, place):
    # As in diffadam's repository, the project at the top is another one.
    checkout = write_files(tmp_path / "tiny", {"setup.py": "raise SystemExit('the wrong project')"})
    if tool == "torchkiln":
        tiny_project(checkout / "pkg", with_cuda=True)
    else:
        plain_project(checkout / "pkg")  # so that the test needs no CUDA toolkit
    without_local_version(checkout / "pkg")
    commit_all(checkout)
    git(tmp_path, "clone", "--bare", checkout, "host/tiny.git")
    git(tmp_path / "host/tiny.git", "update-server-info")
    write_files(checkout / "pkg", {"PKG-INFO": "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"})
    with tarfile.open(tmp_path / "host/tiny-1.0.tar.gz", "w:gz") as sdist:
        sdist.add(checkout / "pkg", "tiny-1.0")
    link = f'<a href="/tiny-1.0.tar.gz#sha256={file_sha256(Path(sdist.name))}">tiny-1.0.tar.gz</a>'
    write_files(tmp_path / "host", {"simple/tiny/index.html": link})
    python = environment_with_real_torch(tmp_path / "env", "2.11.0")
    pip = write_files(python.parent, {"pip": '#!/bin/sh\nexec python -m pip "$@"\n'}) / "pip"
    pip.chmod(0o755)
    path = os.pathsep.join([str(python.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {
        **os.environ,
        "PATH": path,
        "VIRTUAL_ENV": str(tmp_path / "env"),
        "TORCH_CUDA_ARCH_LIST": "8.0",
    }

    def shell(line, folder=tmp_path):
        done = subprocess.run(["sh", "-c", line], cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with served(tmp_path / "host") as host:
        headers = [f"Project-URL: Repository, {host}/tiny.git"] if place == "repository" else []
        source = {"pypi": "tiny", "version": "1.0"} if place == "sdist" else {"subdirectory": "pkg"}
        # The server stands for PyPI.
        variables |= {"PIP_INDEX_URL": f"{host}/simple"} if place == "sdist" else {}
        page = landing_page(source, *headers)
        commands = paste(page, shell(page.inner_text("#hint code")))
        assert "tiny is not built for torch 2.11.0" in page.inner_text("#answer h2")
        [command] = [command for command in commands if command.startswith(tool)]
        shell(command, checkout if place == "checkout" else tmp_path)
    assert shell("python -c 'import tiny; print(tiny.answer())'", "/") == "42\n"
