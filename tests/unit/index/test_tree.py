"""The workspace tree: what lies where, and what a change does to results and pages."""

import hashlib
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest
import zstandard

from support import artifacts as tiny
from support.files import contents
from torchkiln.cli import main
from torchkiln.errors import BadInput
from torchkiln.index import tree
from torchkiln.store import atomic


def unmarked(root):
    """A tree's files, less the marks that tell an adopted file from a built one."""
    return {path: content for path, content in contents(root).items() if not path.endswith(".adopted")}


@pytest.fixture
def dist(tmp_path):
    return tmp_path / "dist"


def index(dist, *sources):
    return main(["index", "--dist", str(dist), *(["--add", *map(str, sources)] if sources else [])])


def test_each_page_holds_one_variant_and_a_release_page_one_torch(tmp_path, dist):
    old, new = tiny.wheel(tmp_path, "cu116", "1.12.1"), tiny.wheel(tmp_path, "cu116", "1.13.1")
    cpu = tiny.wheel(tmp_path, "cpu", "1.13.1")
    tiny.add_tested(dist, old, new, cpu)
    expected = {
        "whl/cu116": [old.name, new.name],
        "whl/cpu": [cpu.name],
        "whl/torch1.12/cu116": [old.name],
        "whl/torch1.13/cu116": [new.name],
        "whl/torch1.13/cpu": [cpu.name],
    }
    found = {page.parent.relative_to(dist).as_posix(): tiny.links(page) for page in dist.rglob("*.html")}
    assert found == {".": [], **expected, **{f"{folder}/tiny": names for folder, names in expected.items()}}
    assert tiny.links(dist / "artifacts.html") == tiny.links(dist / "index.html") == []
    assert len(list(dist.rglob("*.whl"))) == 3
    assert not [folder for folder in dist.rglob("index.html") if "+" in str(folder.relative_to(dist))]


def test_links_are_relative_and_escaped_and_their_hashes_are_true(tmp_path, dist):
    tiny.add(dist, tiny.wheel(tmp_path, name="Tiny-Ops"))
    pages = list(dist.glob("whl/**/index.html"))
    assert {page.parent.name for page in pages} == {"cu116", "tiny-ops"}
    for page in pages:
        pattern = (
            r'href="(.+)#sha256=(\w+)" data-requires-python="&gt;=3.7" data-core-metadata="sha256=(\w+)"'
        )
        [(href, sha256, metadata_sha256)] = re.findall(pattern, page.read_text())
        assert "%2B" in href and "+" not in href and not href.startswith("/")
        file = page.parent / unquote(href)
        assert hashlib.sha256(file.read_bytes()).hexdigest() == sha256
        assert (
            hashlib.sha256(file.with_name(f"{file.name}.metadata").read_bytes()).hexdigest()
            == metadata_sha256
        )


def test_the_same_bytes_keep_their_results_and_other_bytes_invalidate_them(tmp_path, dist):
    file = tiny.wheel(tmp_path)
    tiny.add(dist, file, results=[tiny.result(file)])
    tree.add_results(dist, [tiny.speed(file, 1.1)])
    before = contents(dist)
    assert len(tiny.add(dist, file).results) == 2
    assert contents(dist) == before

    stale = tiny.result(file)
    rebuilt = tiny.add(dist, tiny.wheel(tmp_path, body="changed = True"))
    assert rebuilt.results == ()
    assert rebuilt.sha256 in (dist / "whl/cu116/index.html").read_text()
    with pytest.raises(BadInput, match="has no such bytes"):
        tree.add_results(dist, [tiny.result(file), stale])
    assert tree.artifacts(dist)[0].results == ()


def test_adding_one_more_reads_nothing_of_the_old_ones(tmp_path, dist):
    old = tiny.wheel(tmp_path, "cpu")
    tiny.add_tested(dist, old)
    for file in dist.glob("whl/cpu/*.whl*"):
        if file.is_file():
            file.write_text("unreadable")
    tiny.add(dist, tiny.wheel(tmp_path, "cu116"))
    assert tiny.result(old).sha256 in (dist / "whl/cpu/index.html").read_text()


def test_the_order_of_additions_does_not_show(tmp_path):
    files = [tiny.wheel(tmp_path, variant) for variant in ("cpu", "cu116", "cu117")]
    files.append(tiny.conda_package(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda file: tiny.add(tmp_path / "at-once", file), files))
    assert index(tmp_path / "reversed", *reversed(files)) == 0
    assert unmarked(tmp_path / "at-once") == unmarked(tmp_path / "reversed")


def test_repodata_merges_every_variant_and_keeps_conda_index_entries(tmp_path, dist):
    cpu, cuda = tiny.conda_package(tmp_path, "cpu"), tiny.conda_package(tmp_path, "cu116")
    given = {"name": "tiny", "version": "0.1.0", "build": "cpu_torch1.11_py39_0", "license": "MIT"}
    tiny.add(dist, cpu, repodata=given)
    tiny.add(dist, cuda)
    assert index(dist) == 0
    content = (dist / "conda/linux-64/repodata.json").read_bytes()
    packages = json.loads(content)["packages"]
    assert packages[cpu.name]["license"] == "MIT"
    assert "cudatoolkit 11.6.*" in packages[cuda.name]["depends"]
    assert packages[cuda.name]["md5"] == hashlib.md5(cuda.read_bytes()).hexdigest()
    assert zstandard.decompress((dist / "conda/linux-64/repodata.json.zst").read_bytes()) == content
    assert json.loads((dist / "conda/noarch/repodata.json").read_text())["packages"] == {}


def test_index_follows_files_that_were_dropped_in_changed_or_deleted(tmp_path, dist):
    tiny.add_tested(dist, tiny.wheel(tmp_path, "cpu"), tiny.wheel(tmp_path, "cu116"))
    next(dist.glob("whl/cpu/*.whl")).unlink()
    changed = tiny.wheel(dist / "whl/cu116", "cu116", body="changed = True")
    dropped = tiny.wheel(dist / "whl/cu117", "cu117")
    assert index(dist) == 0
    found = {artifact.file: (artifact.sha256, artifact.results) for artifact in tree.artifacts(dist)}
    assert found == {file.name: (tiny.result(file).sha256, ()) for file in (changed, dropped)}
    assert not (dist / "whl/torch1.13/cpu").exists()


def test_a_copied_tree_keeps_its_results(tmp_path, dist):
    tiny.add_tested(dist, tiny.wheel(tmp_path))
    copy = shutil.copytree(dist, tmp_path / "copy")
    next(copy.rglob("*.whl")).touch()
    assert index(copy) == 0
    assert contents(copy) == contents(dist)


@pytest.mark.parametrize("damage", ["", "{", '{"schema": 1, "artifacts": 3}'])
def test_a_damaged_catalogue_is_made_again(tmp_path, dist, damage):
    tiny.add_tested(dist, tiny.wheel(tmp_path))
    before = contents(dist)
    (dist / "torchkiln-index.json").write_text(damage)
    assert index(dist) == 0
    assert contents(dist) == before


def test_a_newer_catalogue_is_left_alone(tmp_path, dist, capsys):
    tiny.add_tested(dist, tiny.wheel(tmp_path))
    (dist / "torchkiln-index.json").write_text('{"schema": 2}')
    assert index(dist) == 2
    assert "upgrade torchkiln" in capsys.readouterr().err
    assert (dist / "torchkiln-index.json").read_text() == '{"schema": 2}'


def without_results(root):
    files = {path: content for path, content in unmarked(root).items() if ".tests/" not in path}
    return files | {
        "torchkiln-index.json": re.sub(rb'"result_files": .*?], ', b"", files["torchkiln-index.json"])
    }


@pytest.mark.parametrize("writes", range(7))
def test_the_next_change_repairs_a_replacement_that_was_cut_short(tmp_path, dist, monkeypatch, writes):
    tiny.add_tested(dist, tiny.wheel(tmp_path))
    rebuilt = tiny.wheel(tmp_path, body="changed = True")
    allowed, write = iter(range(writes)), atomic.write

    def failing(*arguments):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(atomic, "write", failing)
        tiny.add(dist, rebuilt)
    other = tiny.wheel(tmp_path, "cpu")
    tiny.add(dist, other)
    assert index(tmp_path / "clean", rebuilt, other) == 0
    assert tree.artifacts(dist)[1].results == ()
    assert without_results(dist) == without_results(tmp_path / "clean")


def test_other_trees_are_merged_with_their_results(tmp_path, dist):
    files = [tiny.wheel(tmp_path, "cpu"), tiny.wheel(tmp_path, "cu116"), tiny.conda_package(tmp_path)]
    for number, file in enumerate(files):
        tiny.add_tested(tmp_path / f"shards/dist-{number}", file)
    tiny.add_tested(tmp_path / "whole", *files)
    assert index(dist, tmp_path / "shards") == 0
    assert unmarked(dist) == unmarked(tmp_path / "whole")


def test_a_file_without_a_build_record_is_adopted_by_its_version(tmp_path, dist):
    file = tiny.write_wheel(tmp_path, "other", "2.1+pt113cu117", {"other.py": ""})
    assert index(dist, file) == 0
    assert tiny.links(dist / "whl/torch1.13/cu117/other/index.html") == [file.name]


def unlabelled(folder):
    return [tiny.write_wheel(folder, "other", "1.0", {"other.py": ""})]


def renamed(folder):
    return [unlabelled(folder)[0].rename(folder / "other-1.0+cu116.torch1.13-py3-none-any.whl")]


def renamed_conda(folder):
    return [tiny.conda_package(folder, "cpu").rename(folder / "tiny-0.1.0-cu116_torch1.11_py39_0.tar.bz2")]


def truncated(folder):
    file = tiny.wheel(folder)
    file.write_bytes(file.read_bytes()[:300])
    return [file]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (unlabelled, "does not say which variant"),
        (renamed, "label-mismatch"),
        (renamed_conda, "label-mismatch"),
        (truncated, "tiny-0.1.0"),
        (lambda folder: [tiny.wheel(folder / "a"), tiny.wheel(folder / "b", body="1")], "different bytes"),
        (lambda folder: [folder / "missing.whl"], "is not there"),
    ],
)
def test_one_bad_file_refuses_them_all(tmp_path, dist, capsys, make, message):
    assert index(dist, tiny.wheel(tmp_path, "cpu"), *make(tmp_path)) == 2
    assert message in capsys.readouterr().err
    assert not dist.exists()


def test_someone_elses_page_is_not_overwritten(tmp_path, dist, capsys):
    dist.mkdir()
    (dist / "index.html").write_text("my site")
    assert index(dist, tiny.wheel(tmp_path)) == 2
    assert "did not write" in capsys.readouterr().err
    assert contents(dist) == {"index.html": b"my site"}


@pytest.mark.parametrize(
    ("label", "requires", "folder"),
    [
        ("pt20cpu", [], "torch2.0/cpu"),
        ("pt210cpu", [], "torch2.10/cpu"),
        ("cu118torch2.1cxx11abiFALSE", [], "torch2.1/cu118"),
        ("torch210cu121", [], "torch2.1/cu121"),
        ("torch230cu121", [], "torch2.3/cu121"),
        ("torch210cpu", ["torch==2.1.0"], "torch2.1/cpu"),
        ("cu116", ["numpy", "torch (==1.13.1)"], "torch1.13/cu116"),
    ],
)
def test_index_and_audit_read_another_projects_label_alike(kiln, tmp_path, dist, label, requires, folder):
    headers = [f"Requires-Dist: {line}" for line in requires]
    file = tiny.write_wheel(tmp_path, "other", f"1+{label}", {"other.py": ""}, headers)
    assert index(dist, file) == 0
    assert tiny.links(dist / f"whl/{folder}/index.html") == [file.name]
    torch, variant = folder.removeprefix("torch").split("/")
    assert f"({variant}{'' if label == variant else f'; torch {torch}'}" in kiln("audit", file).out


@pytest.mark.parametrize(
    ("label", "requires", "message"),
    [
        ("torch210cpu", "torch", "may mean torch 2.10 or 2.1"),
        ("cu116", "torch>=1.13", "does not say which"),
        ("cu13torch2.4", "torch", "does not say which variant it"),
    ],
)
def test_an_unclear_label_is_refused(kiln, tmp_path, dist, label, requires, message):
    file = tiny.write_wheel(tmp_path, "other", f"1+{label}", {"other.py": ""}, [f"Requires-Dist: {requires}"])
    done = kiln("index", "--dist", dist, "--add", file)
    assert (done.status, message in done.err) == (2, True)
