"""What `publish` lets through, against a folder."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from support import artifacts as tiny
from support.files import contents, published_contents, write_files
from torchkiln.cli import main
from torchkiln.index import tree
from torchkiln.index.describe import describe


class Release:
    def __init__(self, folder, capsys):
        self.folder, self.dist, self.site, self._capsys = folder, folder / "dist", folder / "site", capsys

    def add(self, *runs, imports=True, **wheel):
        """Unless a run says otherwise, it passes its import."""
        file = tiny.wheel(self.folder, **wheel)
        if imports and all(level != "import" for level, _ in runs):
            runs += (("import", "passed"),)
        tiny.add(self.dist, file, results=[tiny.result(file, level, outcome) for level, outcome in runs])
        return file

    def publish(self, *flags):
        status = main(["publish", str(self.site), "--dist", str(self.dist), *flags])
        self.output = self._capsys.readouterr()
        return status

    def table(self):
        return (self.site / "artifacts.html").read_text()


@pytest.fixture
def release(tmp_path, capsys):
    return Release(tmp_path, capsys)


PASS = ("kernels", "passed")


@pytest.mark.parametrize(
    ("require", "runs", "status"),
    [
        ("kernels", [], 1),
        ("kernels", [("import", "passed")], 1),
        ("kernels", [("import", "passed"), ("kernels", "skipped"), ("full", "skipped")], 1),
        ("kernels", [PASS], 0),
        ("kernels", [("full", "passed")], 0),
        ("full", [PASS], 1),
        ("full", [("full", "passed")], 0),
        ("import", [("import", "passed")], 0),
        ("import", [("import", "skipped")], 1),
    ],
)
def test_a_cuda_build_needs_its_recipes_level(release, require, runs, status):
    release.add(variant="cpu")
    release.add(*runs, publish_require=require)
    assert release.publish() == status
    assert release.site.exists() == (status == 0)
    assert (f"needs a pass at level {require}" in release.output.err) == (status == 1)


@pytest.mark.parametrize(("level", "status"), [("kernels", 1), ("full", 0)])
def test_kernels_that_ran_under_another_build_do_not_show_the_import(release, level, status):
    release.add((level, "passed"), imports=False)
    assert release.publish() == status
    assert release.publish("--allow-untested") == 0
    assert ("its own import has not been tested" in release.table()) == bool(status)


def test_untested_builds_show_on_the_pages_until_a_pass_is_published(release):
    file = release.add(("import", "passed"))
    assert release.publish("--allow-untested") == 0
    assert "not run on a GPU" in release.table()
    assert "not run on a GPU" in (release.site / "index.html").read_text()
    assert release.publish() == 0
    tree.add_results(release.dist, [tiny.result(file)])
    assert release.publish() == 0
    assert "not run on" not in release.table() and "tests passed on Test GPU" in release.table()


def test_a_failed_test_stops_even_a_cpu_build_and_no_flag_helps(release):
    release.add(("import", "failed"), variant="cpu")
    assert release.publish("--allow-untested") == 1
    assert "failed its import tests" in release.output.err


def test_a_failed_speed_gate_is_named_and_only_publishes_the_rest(release):
    slow, fast = release.add(PASS), release.add(PASS, variant="cu117")
    tree.add_results(release.dist, [tiny.speed(slow, 20, detail="adam_kernel"), tiny.speed(fast, 1)])
    assert release.publish("--allow-untested") == 1
    assert f"{slow.name} failed the speed gate on Test GPU: adam_kernel" in release.output.err
    assert release.publish("--only", "*cu117*") == 0
    assert [artifact.file for artifact in tree.artifacts(release.site)] == [fast.name]
    assert release.publish("--only", "*cu999*") == 2


def test_a_failure_found_after_publishing_asks_for_a_yank(release):
    file = release.add(PASS)
    assert release.publish() == 0
    tree.add_results(release.dist, [tiny.result(file, outcome="failed", gpu="Older GPU")])
    assert release.publish() == 1
    assert "torchkiln yank" in release.output.err
    assert main(["yank", str(release.site), file.name]) == 0
    assert release.publish() == 0


@pytest.mark.parametrize(
    ("other", "status"),
    [
        ({}, 0),
        ({"variant": "cu117"}, 1),
        ({"torch": "1.12.1"}, 1),
        ({"version": "0.2.0"}, 1),
        ({"number": 1}, 1),
        ({"source_sha256": "1" * 64}, 1),
        ({"archs": ("9.0",)}, 1),
        ({"flags": {"NVCC_APPEND_FLAGS": "--use_fast_math"}}, 1),
        ({"compilers": {"gcc": "9.5.0", "nvcc": "11.8.89"}}, 1),
        ({"recipe": {"name": "tiny", "build": {"requires": ["einops"]}}}, 1),
        ({"requires": {"numpy": "1.21"}, "builder": "cibuildwheel"}, 0),
    ],
)
def test_one_python_of_a_cell_stands_for_the_others_and_for_nothing_else(release, other, status):
    release.add(PASS, python="3.10")
    release.add(python="3.9", **other)
    assert release.publish() == status
    if status == 0:
        assert "on Test GPU, in the same build for Python 3.10" in release.table()


def test_a_published_python_stands_for_a_later_one(release):
    release.add(PASS, python="3.10")
    assert release.publish() == 0
    release.dist = release.folder / "later"
    release.add(python="3.9")
    assert release.publish() == 0


def test_a_file_without_a_build_record_needs_a_pass_too(release):
    tiny.add(release.dist, tiny.write_wheel(release.folder, "other", "1+pt113cu117", {"other.py": ""}))
    assert release.publish() == 1


def test_a_file_that_changed_after_its_test_does_not_leave(release):
    release.add(PASS)
    tiny.wheel(release.dist / "whl/cu116", body="changed = True")
    assert release.publish() == 1
    assert "has changed since it was indexed and tested" in release.output.err
    assert not release.site.exists()


def test_a_dry_run_reports_as_one_object_and_still_refuses(release):
    file = release.add(PASS)
    assert release.publish("--dry-run", "--json") == 0
    [item] = json.loads(release.output.out)["artifacts"]
    assert (item["path"], item["action"], item["level"]) == (f"whl/cu116/{file.name}", "new", "kernels")
    release.add(variant="cu117")
    assert release.publish("--dry-run", "--json") == 1
    assert json.loads(release.output.out)["ok"] is False
    assert not release.site.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["https://example.org/wheels"], "cannot publish to"),
        (["s3:/bucket"], "cannot publish to"),
        (["s3://"], "names no bucket"),
        ([""], "cannot publish to"),
        (["dist"], "the workspace itself"),
        (["dist/index.html"], "is a file"),
        (["site", "--dist", "nowhere"], "holds no artifact"),
        (["site", "--max-file-size", "big"], "write it like 100MiB"),
    ],
)
def test_bad_arguments(release, monkeypatch, capsys, words, message):
    release.add(PASS)
    monkeypatch.chdir(release.folder)
    assert main(["publish", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("ids", "status"), [(("a", "a"), 0), (("a", "b"), 1), (("", ""), 1)])
def test_masked_flags_count_as_equal_only_when_they_were(release, ids, status):
    for python, flags_id in zip(("3.10", "3.9"), ids, strict=True):
        file = tiny.wheel(release.folder, python=python, flags={"CFLAGS": "****"})
        results = [tiny.result(file, "full" if python == "3.10" else "import")]
        tree.add(release.dist, replace(describe(file), masked_flags_id=flags_id), results)
    assert release.publish() == status


def test_no_python_stands_for_another_beside_a_failure_even_one_that_is_left_out(release):
    release.add(PASS, python="3.10")
    release.add(("kernels", "failed"), python="3.8")
    release.add(python="3.9")
    assert release.publish("--only", "*cp310*", "--only", "*cp39*") == 1
    assert "cp39-manylinux_2_17_x86_64.whl needs a pass" in release.output.err


def test_a_failure_stands_until_the_file_that_the_refusal_names_is_deleted(release):
    release.add(("import", "failed"), variant="cpu")
    assert release.publish() == 1
    Path(release.output.err.rpartition(" or delete ")[2].strip()).unlink()
    assert release.publish("--allow-untested") == 0


@pytest.mark.parametrize(
    "source", ["whl/cpu", "whl/cpu/tiny-0.1.0+cpu.torch1.13-py3-none-manylinux_2_17_x86_64.whl", "."]
)
def test_adopted_files_bring_the_results_beside_them(release, source):
    release.add(("import", "failed"), variant="cpu")
    source, release.dist = release.dist / source, release.folder / "other"
    assert main(["index", "--add", str(source), "--dist", str(release.dist)]) == 0
    assert release.publish() == 1


def test_a_failure_follows_its_bytes_under_another_name(release):
    file = release.add(("import", "failed"), variant="cpu")
    tiny.add(release.dist, file.rename(file.with_name(file.name.replace("2_17", "2_28"))))
    assert release.publish("--only", "*2_28*") == 1


@pytest.mark.parametrize("deleted", ["*.whl", "*.whl*"])
@pytest.mark.parametrize("published_between", [False, True])
def test_a_name_stays_taken_when_its_file_is_deleted_at_the_destination(release, deleted, published_between):
    original = release.add(variant="cpu").read_bytes()
    assert release.publish() == 0
    for path in release.site.glob(f"whl/cpu/{deleted}"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    release.add(variant="cpu", body="changed = True")
    if published_between:
        release.add(PASS)
        assert release.publish("--only", "*cu116*") == 0
    assert release.publish() == 1
    assert "already published with other bytes" in release.output.err
    release.add(variant="cpu")
    assert release.publish() == 0
    assert next(release.site.glob("whl/cpu/*.whl")).read_bytes() == original


def test_a_published_folder_takes_no_other_bytes_and_no_failure(release, capsys):
    file = release.add(variant="cpu")
    assert release.publish() == main(["yank", str(release.site), file.name]) == 0
    before = contents(release.site)
    changed = tiny.wheel(release.folder, "cpu", body="changed = True")
    assert main(["index", "--add", str(changed), "--dist", str(release.site)]) == 1
    release.add(("kernels", "failed"))
    assert main(["index", "--add", str(release.dist / "whl/cu116"), "--dist", str(release.site)]) == 1
    assert "failed its kernels tests" in (said := capsys.readouterr().err) and "or delete" not in said
    assert contents(release.site) == before
    # Release 0.1.0 left no mark, but a yank shows that the name was published.
    for mark in (release.site / ".torchkiln-published", *release.site.rglob("*.uploaded")):
        mark.unlink()
    write_files(
        release.site,
        {"torchkiln-index.json": published_contents(release.site)["torchkiln-index.json"].decode()},
    )
    assert main(["index", "--add", str(changed), "--dist", str(release.site)]) == 2


@pytest.mark.parametrize(("mask", "warns"), [(0o077, True), (0o022, False)])
def test_a_folder_that_no_web_server_can_read_gets_a_warning(release, mask, warns):
    release.add(PASS)
    before = os.umask(mask)
    try:
        assert release.publish() == 0
    finally:
        os.umask(before)
    assert ("a web server cannot serve it" in release.output.err) == warns
