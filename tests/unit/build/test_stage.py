"""Sources from a folder, an archive, a package index and git; and patches."""

import difflib
import io
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings, strategies as st

from support.files import contents
from support.git import commit_all, git
from support.servers import flaky, served
from torchkiln.build.sources.patches import apply_patch
from torchkiln.build.sources.stage import copy_for_build, staged
from torchkiln.errors import BadInput, Unavailable
from torchkiln.recipes.load import find_recipes
from torchkiln.settings import cache_dir
from torchkiln.store.hashing import file_sha256, tree_sha256

SHARED_CACHE = cache_dir()
PATCH = "--- a/setup.py\n+++ b/setup.py\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "simple").as_uri())
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    monkeypatch.chdir(tmp_path)


def write(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())


def stage(source, **options):
    write("recipe.toml", f'name = "x"\n[source]\n{source}')
    with staged(find_recipes(["recipe.toml"])[0], **options) as copy:
        return contents(copy.root), copy.sha256


def sdist(path, files=("setup.py",), links=()):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as tar:
        for name in files:
            member = tarfile.TarInfo(f"x-1.0/{name}")
            member.size = 8
            tar.addfile(member, io.BytesIO(b"one\ntwo\n"))
        for name, target in links:
            member = tarfile.TarInfo(f"x-1.0/{name}")
            member.type, member.linkname = tarfile.SYMTYPE, target
            tar.addfile(member)
    return file_sha256(Path(path))


def test_what_earlier_builds_left_stays_behind_and_changes_no_hash():
    kept = ["setup.py", "x/build/__init__.py", "x/data/dist/table.txt"]
    for name in kept:
        write(f"src/{name}")
    clean = stage('path = "src"')
    leftovers = (
        "build/lib/x.py dist/x.whl x/_C.so x/a.o x/libx.so.1 .git/HEAD x.egg-info/PKG-INFO env/pyvenv.cfg"
    )
    for name in [*leftovers.split(), "out/torchkiln-index.json", "gpu/torchkiln-bundle.json"]:
        write(f"src/{name}")
    before = contents("src")
    assert stage('path = "src"') == clean
    assert sorted(clean[0]) == kept
    assert contents("src") == before


def test_a_dependency_that_the_user_built_first_is_there_for_install():
    for name in ("setup.py", "dep/setup.py", "dep/build/lib/libdep.a", "dep/build/CMakeCache.txt"):
        write(f"src/{name}")
    assert sorted(stage('path = "src"', as_is=True)[0]) == [
        "dep/build/lib/libdep.a",
        "dep/setup.py",
        "setup.py",
    ]
    assert sorted(stage('path = "src"')[0]) == ["dep/setup.py", "setup.py"]


def test_include_takes_globs_and_keeps_a_library_that_it_names():
    for name in ("pkg/setup.py", "a.h", "b.txt", "vendor/libv.a"):
        write(f"src/{name}")
    files, _ = stage('path = "src"\ninclude = ["pkg", "*.h", "vendor/libv.a"]\nsubdirectory = "pkg"')
    assert sorted(files) == ["a.h", "pkg/setup.py", "vendor/libv.a"]
    with pytest.raises(BadInput, match="names 'absent'"):
        stage('path = "src"\ninclude = ["absent"]')
    with pytest.raises(BadInput, match=r"no pyproject\.toml or setup\.py"):
        stage('path = "src"')


def test_an_absolute_link_within_the_source_leads_into_the_copy():
    write("src/setup.py", "one\ntwo\n")
    Path("src/alias.py").symlink_to(Path("src/setup.py").resolve())
    write("fix.patch", PATCH)
    assert stage('path = "src"\npatches = ["fix.patch"]')[0]["alias.py"] == b"one\n2\n"
    assert Path("src/setup.py").read_text() == "one\ntwo\n"


def test_an_sdist_keeps_its_file_list_and_loses_stale_builds():
    sdist("x.tar.gz", ["setup.py", "x.egg-info/SOURCES.txt", "build/lib.linux/x.py", "x/_C.so"])
    assert sorted(stage('path = "x.tar.gz"')[0]) == ["setup.py", "x.egg-info/SOURCES.txt", "x/_C.so"]


@pytest.mark.parametrize(
    "members", [{"files": ["../../out"]}, {"links": [("up", "../../..")]}, {"links": [("up", "..")]}]
)
def test_an_sdist_that_leaves_its_folder_is_refused(members):
    sdist("x.tar.gz", **members)
    with pytest.raises(BadInput, match="leaves its folder"):
        stage('path = "x.tar.gz"')


def test_pypi_follows_the_configured_index_checks_the_hash_and_then_works_offline(monkeypatch):
    digest = sdist("served/files/my_x-1.0.tar.gz")
    write("served/simple/my-x/index.html", f'<a href="../../files/my_x-1.0.tar.gz#sha256={digest}">x</a>')
    source = f'pypi = "My.X"\nversion = "1.0.0"\nsha256 = "{digest}"'
    with served(Path("served").resolve()) as url:
        monkeypatch.setenv("PIP_INDEX_URL", f"{url}/simple")
        with pytest.raises(BadInput, match=f"has sha256 {digest}"):
            stage(source.replace(digest, "0" * 64))
        with pytest.raises(BadInput, match=f"has sha256 {digest}"):
            stage(f'url = "{url}/files/my_x-1.0.tar.gz"\nsha256 = "{"0" * 64}"')
        with pytest.raises(BadInput, match=r"no sdist of My\.X 2") as error:
            stage(source.replace("1.0.0", "2"))
        assert error.value.fix == "its newest sdists are: 1.0"
        online = stage(source)
    assert stage(source) == online
    assert list(online[0]) == ["setup.py"]


def test_an_index_that_refuses_is_not_said_to_lack_the_sdist(tmp_path, monkeypatch, pauses):
    with flaky(tmp_path) as server:
        server.outage = [403] * 99
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        with pytest.raises(Unavailable, match="HTTP 403"):
            stage(f'pypi = "x"\nversion = "1"\nsha256 = "{"0" * 64}"')


def test_registries_only_keeps_other_hosts_out(monkeypatch):
    monkeypatch.setenv("TORCHKILN_REGISTRIES_ONLY", "1")
    monkeypatch.setattr("torchkiln.store.download.fetch", lambda *_, **__: pytest.fail("it went out"))
    with pytest.raises(Unavailable, match="TORCHKILN_REGISTRIES_ONLY"):
        stage(f'url = "https://host.invalid/x.tar.gz"\nsha256 = "{"0" * 64}"')


def commit(folder, name, text):
    write(f"{folder}/{name}", text)
    return commit_all(folder)


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_git_gives_a_revision_with_its_submodules_and_follows_a_branch():
    commit("library", "library.h", "header")
    commit("project", "setup.py", "zeroth")
    git("project", "submodule", "add", "../library", "third_party")
    first = commit("project", "setup.py", "first")
    git("project", "tag", "-a", "v1", "-m", "v1")
    expected = stage('git = "project"\nrev = "main"')
    assert sorted(expected[0]) == [".gitmodules", "setup.py", "third_party/library.h"]
    commit("project", "setup.py", "second")
    assert stage('git = "project"\nrev = "main"')[0]["setup.py"] == b"second"
    for rev in (first, first[:10], "v1"):
        assert stage(f'git = "project"\nrev = "{rev}"') == expected
    with pytest.raises(BadInput, match="no revision 'absent'"):
        stage('git = "project"\nrev = "absent"')
    shutil.rmtree("project")
    assert stage('git = "project"\nrev = "v1"') == expected


def test_an_archives_hash_is_that_of_its_whole_tree():
    sdist("x.tar.gz", ["setup.py", "a/b", "a.b", "a-b/c", "results.json"], [("alias", "a/b")])
    with staged(find_recipes(["x.tar.gz"])[0]) as copy:
        assert len(copy.files) == 6
        assert copy.sha256 == tree_sha256(copy.root)


SETUP = """
import helper.flags
sources = glob("csrc/*.cu") + ["main.cpp"]
version = open("about.txt").read()
"""
READ = ("helper/flags.py", "tuning.json", "about.txt", "main.cpp", "lib/a.h", "csrc/k.cu", "x/sub/ops.py")
UNREAD = ("a.txt", "a.py", "a.cu", "csrc/notes.md", "x/out.log", "tests/t.py", "scripts/plot.py", "lib/b.h")


@pytest.mark.parametrize("name", READ + UNREAD)
def test_a_folders_hash_covers_what_its_scripts_name(name):
    write("src/setup.py", SETUP)
    write("src/x/__init__.py")
    write("src/helper/flags.py", "load('tuning.json')")
    write("src/main.cpp", '#include "lib/a.h"')
    before = stage('path = "src"')
    write(f"src/{name}", "changed")
    files, after = stage('path = "src"')
    assert name in files
    assert (after != before[1]) == (name in READ)


def test_a_committed_file_stays_whatever_it_looks_like_but_for_an_old_builds_output():
    kept = [
        "setup.py",
        "build/generate.py",
        "dist/a.js",
        "x/.vscode/a",
        "x/a.cubin",
        "x/a.orig",
        "x/lib.a",
        "a.log",
    ]
    old = ["build/lib.linux/x.py", "build/temp.linux/a.o", "out/CMakeCache.txt", "out/a.o", "CMakeFiles/a.o"]
    for name in (*kept, *old):
        write(f"src/{name}")
    commit_all("src")
    for name in ("build/a.txt", "x/.vscode/b", "x/b.cubin"):
        write(f"src/{name}")
    assert sorted(stage('path = "src"')[0]) == sorted(kept)


def test_a_folder_that_is_taken_as_it_is_has_what_git_ignores_and_its_neighbours():
    write("top/src/setup.py")
    commit("top/src", ".gitignore", "*.pt\ndata/\nenv/\nbuild/\n")
    for name in ("x/w.pt", "x/_C.so", "data/rows", "env/pyvenv.cfg", "build/lib/x.py", "../shared/a.h"):
        write(f"top/src/{name}", name)
    os.truncate("top/src/data/rows", 65 << 20)
    Path("top/src/x/out.h").symlink_to("../../shared/a.h")
    with staged(find_recipes(["top/src"])[0], as_is=True) as source:
        root = copy_for_build(source, Path("copy").resolve())
    assert sorted(source.files) == [".gitignore", "data", "setup.py", "x/_C.so", "x/out.h", "x/w.pt"]
    assert (root / "data").is_symlink() and (root / "data/rows").is_file()
    assert (root / "x/out.h").read_text() == (root / "../shared/a.h").read_text() == "../shared/a.h"
    assert (root / "x/_C.so").stat().st_mtime < (root / "setup.py").stat().st_mtime
    assert (root / "setup.py").stat().st_mtime_ns == Path("top/src/setup.py").stat().st_mtime_ns


def test_what_git_ignores_is_left_out_unless_it_is_tracked_or_included():
    commit("library", ".gitignore", "*.tmp\n")
    commit("src", "setup.py", "")
    git("src", "submodule", "add", "../library", "library")
    commit("src", "tracked.dat", "")
    write("src/.gitignore", "*.dat\nvendor/\n")
    for name in ("a.dat", "new/b.dat", "new/c.py", "vendor/v.h", "library/d.tmp"):
        write(f"src/{name}")
    kept = {".gitignore", ".gitmodules", "library/.gitignore", "new/c.py", "setup.py", "tracked.dat"}
    assert set(stage('path = "src"')[0]) == kept
    assert set(stage('path = "src"\ninclude = [".", "vendor"]')[0]) == {*kept, "vendor/v.h"}
    assert set(stage('path = "src"\ninclude = ["setup.py", "*/*.h", "*.dat"]')[0]) == {
        "setup.py",
        "tracked.dat",
    }


@pytest.mark.parametrize("pattern", ["*", "outer/", "src/"])
def test_a_project_that_git_ignores_whole_is_no_part_of_that_checkout(pattern, capsys):
    commit("home", ".gitignore", pattern)
    for name in ("setup.py", "x/a.py"):
        write(f"home/outer/src/{name}")
    assert sorted(stage('path = "home/outer/src"')[0]) == ["setup.py", "x/a.py"]
    assert capsys.readouterr().err == ""


def test_a_builds_copy_of_a_checkout_is_clean_and_keeps_its_submodules():
    commit("library", "library.h", "header")
    commit("src", "setup.py", "run(['git', 'describe'])")
    git("src", "submodule", "add", "../library", "third_party")
    commit("src", "left_out.so", "")
    git("src", "worktree", "add", "../linked")
    git("linked", "submodule", "update", "--init")
    write("linked/untracked.txt")
    hashes = set()
    for tag in ("v1", "v2"):
        git("src", "tag", tag)
        with staged(find_recipes(["linked"])[0]) as source:
            root = copy_for_build(source, Path(tag).resolve())
        hashes.add(source.sha256)
        git(root, "submodule", "update", "--init", "third_party")
        assert git(root, "status", "--porcelain") == ""
        assert git(root, "log", "--format=%H") == git("src", "log", "--format=%H")
    assert len(hashes) == 2


def patched(before, patch):
    write("src/setup.py", before)
    write("fix.patch", patch)
    apply_patch(Path("fix.patch"), Path("src"))
    return contents("src")


@pytest.mark.parametrize(
    ("before", "patch", "after"),
    [
        ("zero\none\ntwo\n", PATCH, "zero\none\n2\n"),
        ("one\ntwo\n", "\ufeff" + PATCH.replace("\n", "\r\n"), "one\n2\n"),
        ("one\r\ntwo\r\n", PATCH, "one\r\n2\r\n"),
        ("one\ntwo\n", f"Subject: x\n---\n{PATCH}\\ No newline at end of file\n-- \n2.39\n", "one\n2"),
        ("\ntwo\n", PATCH.replace(" one", "").replace("a/", "").replace("b/", ""), "\n2\n"),
    ],
)
def test_patches_apply(before, patch, after):
    assert patched(before, patch) == {"setup.py": after.encode()}


def test_a_patch_adds_and_deletes_files():
    patch = (
        "--- /dev/null\n+++ b/new/x\n@@ -0,0 +1 @@\n+x\n--- a/setup.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-one\n"
    )
    assert patched("one\n", patch) == {"new/x": b"x\n"}


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        (PATCH.replace("two", "three"), "Hunk #1 FAILED"),
        (PATCH.replace("setup", "other"), "No file to patch"),
        (PATCH.replace("/setup", "/../setup"), "leaves the source"),
        (PATCH.removesuffix("+2\n"), "malformed patch|unexpected end"),
        (PATCH.replace("-two", "-2").replace("+2", "+two").replace("-2", "-3"), "Hunk #1 FAILED"),
        ("diff --git a/x b/x\nGIT binary patch\n", "changes a binary file"),
        ("", "does not apply"),
    ],
)
def test_a_patch_that_does_not_apply_is_refused(patch, cause):
    with pytest.raises(BadInput, match=cause):
        patched("one\ntwo\n", patch)


LINES = st.lists(st.sampled_from(["a\n", "b\n", "\n", "-- a\n", "++ b\n", "@@ -1 +1 @@\n"]), max_size=12)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(LINES, LINES, st.integers(0, 3))
def test_any_diff_turns_its_old_text_into_its_new(old, new, context):
    assume(old != new)
    with tempfile.TemporaryDirectory() as folder:
        write(f"{folder}/f", "".join(old))
        write(f"{folder}/p", "".join(difflib.unified_diff(old, new, "a/f", "b/f", n=context)))
        apply_patch(Path(folder, "p"), Path(folder))
        assert Path(folder, "f").read_text() == "".join(new)


@pytest.mark.parametrize("installed", [True, False])
def test_a_patch_adds_empty_files_renames_and_sets_modes(monkeypatch, installed):
    if not installed:
        monkeypatch.setenv("TORCHKILN_CACHE", str(SHARED_CACHE))
        monkeypatch.setenv("PATH", "")
    patch = (
        "diff --git a/pkg/__init__.py b/pkg/__init__.py\nnew file mode 100644\nindex 0000000..e69de29\n"
        "diff --git a/run b/run\nnew file mode 100755\n--- /dev/null\n+++ b/run\n@@ -0,0 +1 @@\n+x\n"
        "diff --git a/setup.py b/old.py\nsimilarity index 100%\nrename from setup.py\nrename to old.py\n"
    )
    assert patched("one\n", patch) == {"pkg/__init__.py": b"", "run": b"x\n", "old.py": b"one\n"}
    assert os.access("src/run", os.X_OK)
