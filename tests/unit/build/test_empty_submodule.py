"""The message for a build that fails for want of a submodule, from what real tools print."""

import subprocess

import pytest

from support.cells import cell_of
from support.files import write_files
from support.git import commit_all, git
from torchkiln.build import diagnosis
from torchkiln.build.job import Options, job_for
from torchkiln.build.sources.stage import staged
from torchkiln.recipes.load import find_recipes

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.fixture
def clone(tmp_path):
    """A checkout whose own submodules are empty, but for one, which has an empty one of its own."""
    commit_all(write_files(tmp_path / "library", {"a.h": ""}))
    commit_all(write_files(tmp_path / "raster", {"setup.py": ""}))
    commit_all(write_files(tmp_path / "origin", {"ops/setup.py": "include_dirs=['../vendor/maths']"}))
    for owner, url, path in (
        ("raster", "library", "third_party/glm"),
        ("origin", "library", "vendor/maths"),
        ("origin", "library", "viewer"),
        ("origin", "raster", "raster"),
    ):
        git(tmp_path / owner, "submodule", "add", tmp_path / url, path)
        commit_all(tmp_path / owner)
    git(tmp_path, "clone", "origin", "clone")
    git(tmp_path / "clone", "submodule", "update", "--init", "raster")
    return tmp_path / "clone"


def fail(project, text, file="a.c", *, as_is=True):
    write_files(project, {"a.c": text})
    said = subprocess.run(["cc", "-c", file], cwd=project, capture_output=True, text=True).stderr
    (recipe,) = find_recipes([str(project)])
    with staged(recipe, as_is=as_is) as source:
        job = job_for(recipe, cell_of("x", "2.11.0", "cpu", "3.11"), source, Options(as_is=as_is))
        return diagnosis.failure(said, job)


@pytest.mark.parametrize(
    ("project", "header", "submodule"),
    [
        ("raster", "glm/glm.hpp", "third_party/glm"),
        ("raster", "../viewer/window.h", "../viewer"),
        ("ops", "Eigen/Absent", "../vendor/maths"),
    ],
)
def test_a_header_names_its_submodule_before_conda_forge(clone, monkeypatch, project, header, submodule):
    monkeypatch.chdir(clone)
    error = fail(clone / project, f'\n#include "{header}"')
    assert error.message.startswith(
        f"{submodule} is an empty git submodule, and a.c:2 includes <{header}> from it"
    )
    assert error.fix == "git submodule update --init --recursive"


def test_a_source_names_its_submodule_and_the_fix_works_from_anywhere(clone):
    error = fail(clone / "raster", "", "third_party/glm/detail.c")
    assert error.message.startswith("third_party/glm is an empty git submodule, and the build needs it")
    subprocess.run(error.fix.replace("git ", "git -c protocol.file.allow=always "), shell=True, check=True)
    assert (clone / "raster/third_party/glm/a.h").exists()


def test_a_submodule_that_has_no_part_in_it_is_not_blamed(clone):
    assert "conda-forge's libwebp-base" in fail(clone / "raster", "#include <webp/absent.h>").message
    assert "torch 1.11 removed" in fail(clone / "ops", "#include <THC/THCAbsent.h>").message
    assert fail(clone / "raster", "#include <webp/absent.h>", as_is=False).fix.endswith(
        "[tool.torchkiln.build]"
    )
