"""Under `install`, large files and folders are linked wherever the build cannot tell that from a copy."""

import os

import pytest

from support.files import write_files
from support.git import commit_all
from torchkiln.build.sources.stage import staged
from torchkiln.recipes.load import find_recipes

pytestmark = pytest.mark.usefixtures("scratch")


def many(folder, suffix):
    return {f"{folder}/{number}.{suffix}": "" for number in range(260)}


def stage(project):
    """Return the names that are linked, and those that are copied."""
    with staged(find_recipes([str(project)])[0], as_is=True) as source:
        linked = {name for name, entry in source.files.items() if entry.startswith("link ")}
        return linked, source.files.keys() - linked


@pytest.mark.parametrize("git", ["none", "untracked", "committed"])
def test_data_is_linked_whatever_git_says_of_it(tmp_path, git):
    project = write_files(
        tmp_path / "p", {"setup.py": "find_packages(exclude=['data'])", "x/__init__.py": ""}
    )
    if git == "untracked":
        commit_all(project)
    large = {"w.pt": "", "x/w.pt": "", "runs/a/last.pt": ""}
    write_files(project, many("data/train", "jpg") | many("x/cache", "npy") | many("baseline", "py") | large)
    if git == "committed":
        commit_all(project)
    for name in large:
        os.truncate(project / name, 5 << 30)
    assert stage(project) == (
        {"data", "x/cache", "x/w.pt", "baseline", "runs", "w.pt"},
        {"setup.py", "x/__init__.py"},
    )


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("include_dirs=['vendor']", many("vendor/lib", "h")),
        ("Path().rglob('*.cu')", many("kernels", "cu")),
        ("os.walk('x')", many("x/tables", "json")),
        ("setup_requires=['setuptools_scm']", many("x/tables", "json")),
        ("find_packages('src')", many("src/y", "py")),
        ("package_data={'x': ['lib/*']}", many("x/lib", "so")),
        ("import tools.make", many("tools", "py") | {"tools/make.py": "'vendor'"} | many("vendor", "h")),
    ],
)
def test_what_a_build_could_tell_from_a_link_is_copied(tmp_path, script, files):
    files = files | {"setup.py": script, "x/__init__.py": ""}
    assert stage(write_files(tmp_path / "p", files | many("data", "jpg"))) == ({"data"}, set(files))


def test_a_patch_never_reaches_the_users_folder(tmp_path):
    recipe = 'name = "x"\n[source]\npath = "p"\npatches = ["a.patch"]'
    patch = "--- a/data/a.txt\n+++ b/data/a.txt\n@@ -1 +1 @@\n-one\n+two\n"
    files = {"recipe.toml": recipe, "a.patch": patch, "p/setup.py": "", "p/data/a.txt": "one\n"}
    write_files(tmp_path, files | many("p/data", "txt"))
    assert stage(tmp_path / "recipe.toml")[0] == set()
    assert (tmp_path / "p/data/a.txt").read_text() == "one\n"


def test_the_links_that_install_made_are_no_source(tmp_path):
    project, site = (
        write_files(tmp_path / "p", {"setup.py": "", "x/__init__.py": ""}),
        tmp_path / "site-packages",
    )
    for name in ("x/_C.abi3.so", "x/libx.so.1", "torch/libc10.so"):
        (project / "x" / name.partition("/")[2]).symlink_to(site / name)
    write_files(site, {"x/libx.so.1": ""})
    assert stage(project)[0] == {"x/libc10.so"}
