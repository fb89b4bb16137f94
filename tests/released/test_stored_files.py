"""What users stored with a release opens whole."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from support import artifacts as tiny, gpu_host
from support.files import contents
from support.users import User
from torchkiln.index import tree

CELLS = json.loads((Path(__file__).parent / "0.1.0/recipes/cells.json").read_text())
CATALOGUE = "torchkiln-index.json"
of_each_release = pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
of_the_second_release = pytest.mark.parametrize("release", ["0.2.0"])


def rows(root):
    stored = json.loads(Path(root, CATALOGUE).read_text())
    return {row["path"]: row for row in stored["artifacts"] + stored.get("more_artifacts", [])}


def links(root):
    return {page: tiny.links(page) for page in Path(root, "whl").rglob("index.html")}


def lasting(root):
    """The files that are not derived from others."""
    derived = (".html", CATALOGUE, "repodata.json", "repodata.json.zst")
    return {path: content for path, content in contents(root).items() if not path.endswith(derived)}


def assert_kept(before, after):
    assert before.keys() <= after.keys()
    for path, row in before.items():
        assert row == {key: after[path].get(key) for key in row}, path


@pytest.mark.parametrize("recipe", CELLS)
def test_a_recipe_gives_the_same_cells(kiln, recipe):
    assert [cell["id"] for cell in kiln("matrix", f"recipes/{recipe}", "--json").json["cells"]] == CELLS[
        recipe
    ]


@of_each_release
@pytest.mark.parametrize("root", ["dist", "published"])
@pytest.mark.parametrize("has_catalogue", [True, False])
def test_a_tree_is_indexed_again_without_loss(kiln, root, has_catalogue):
    before, files, listed = rows(root), lasting(root), links(root)
    if not has_catalogue:
        Path(root, CATALOGUE).unlink()
    assert kiln("index", "--dist", root).status == 0
    assert_kept(before, rows(root))
    assert lasting(root) == files
    assert listed.items() <= links(root).items() and any(listed.values())


@pytest.mark.parametrize(("release", "yanked"), [("0.1.0", "cu102"), ("0.2.0", "cu128")])
def test_a_tree_is_adopted_with_its_results_and_its_yank(kiln, yanked):
    assert kiln("index", "--add", "published", "--dist", "new").status == 0
    # A workspace keeps no upload times.
    assert_kept({path: row | {"uploaded": None} for path, row in rows("published").items()}, rows("new"))
    assert [row["variant"] for row in rows("new").values() if row.get("yanked")] == [yanked]


def test_stored_results_still_decide_what_is_published(kiln):
    refused = kiln("publish", "site")
    assert refused.status == 1
    assert "cu113.torch1.12-py3-none-any.whl failed its kernels tests on Pretend H100" in refused.err
    assert "cu117.torch1.13-py3-none-any.whl failed the speed gate on Pretend H100" in refused.err
    assert "manylinux_2_24_x86_64.whl needs a pass at level kernels, and has import" in refused.err
    # Its kernels ran under another build, and nothing ever imported it.
    assert "cu116.torch1.12-py3-none-any.whl needs a pass at level import" in refused.err
    assert kiln("publish", "site", "--only", "tiny*cu130*").status == 0
    assert kiln("publish", "site", "--only", "*cu116*", "--allow-untested").status == 0
    assert [row["level"] for row in rows("site").values()] == ["kernels", "full"]


def test_publishing_to_a_stored_index_only_adds(kiln):
    before, files = rows("published"), lasting("published")
    done = kiln("publish", "published", "--only", "real*", "--only", "*cu102*", "--allow-untested", "--json")
    assert [one["action"] for one in done.json["artifacts"]] == ["unchanged", "new", "yanked"]
    assert_kept(before, rows("published"))
    assert files.items() <= lasting("published").items()


@of_each_release
def test_what_was_published_needs_no_new_pass_and_moves_with_its_yank(kiln):
    before = rows("published")
    shutil.copytree("published", "same")
    assert kiln("publish", "published", "--dist", "same").status == 0
    assert_kept(before, rows("published"))
    assert kiln("publish", "moved", "--dist", "published", "--allow-untested").status == 0
    assert {path: (row["sha256"], row.get("yanked")) for path, row in before.items()} == {
        path: (row["sha256"], row.get("yanked")) for path, row in rows("moved").items()
    }


def test_a_bundles_results_are_taken_in(kiln):
    assert kiln("index", "--add", *Path().glob("dist/whl/*/*.whl"), "--dist", "new").status == 0
    assert kiln("test", "--results", "results.json", "--dist", "new").status == 1
    assert kiln("bench", "--results", "results.json", "--dist", "new").status == 1
    for path, row in rows("dist").items():
        if row["name"] == "tiny":
            for key in ("level", "tested_on", "failures", "paces"):
                assert rows("new")[path].get(key) == row.get(key), path


def test_a_baseline_is_compared_with(kiln):
    slower = json.loads(Path("results.json").read_text())
    slower["timings"] = [timing for timing in slower["timings"] if "cu117" in timing["artifact"]]
    Path("alone.json").write_text(json.dumps(slower))
    done = kiln("bench", "--results", "alone.json", "--baseline", "baseline.json")
    assert done.status == 1
    assert "takes 20.00x the time of the baseline" in done.out


@pytest.mark.parametrize(
    ("release", "pattern"),
    [("0.1.0", "whl/*/real*.whl"), ("0.1.0", "conda/*/*.conda"), ("0.2.0", "whl/*/real*.whl")],
)
def test_a_build_record_reads_back_whole(kiln, pattern):
    [file] = Path("dist").glob(pattern)
    recorded = json.loads(Path(f"{file}.json").read_text())["record"]
    assert recorded.items() <= kiln("inspect", file, "--json").json["record"].items()
    assert kiln("audit", file).status == 0


def test_install_reads_a_stored_index(kiln, tmp_path):
    user = User(tmp_path / "user", "file:///none", "1.12.1+cu116")
    assert kiln("install", "tiny", "--index", "published", "--interpreter", user.python).status == 0
    assert list(user.site.glob("tiny-0.1.0+cu116.torch1.12.dist-info"))


@of_the_second_release
def test_a_row_under_more_artifacts_is_installed_and_outlives_a_publish(kiln, tmp_path):
    user, before = User(tmp_path / "user", "file:///none", "2.11.0+cu130"), rows("published")
    for _ in range(2):
        chosen = kiln(
            "install", "stable", "--index", "published", "--interpreter", user.python, "--json"
        ).json
        assert chosen["chosen"]["version"] == "0.1.0+cu130.torch2.10.stable"
        assert kiln("publish", "published", "--only", "real*", "--allow-untested").status == 0
    assert_kept(before, rows("published"))
    assert len(rows("published")) == len(before) + 1


@of_the_second_release
def test_stored_fingerprints_and_a_bundles_results_still_count(kiln):
    before = rows("dist")
    assert any(one.current_tests for one in tree.artifacts(Path("dist")))
    assert kiln("test", "--results", "results.json").status == 1
    assert_kept(before, rows("dist"))
    assert "cu126.torch2.11-py3-none-any.whl failed its kernels tests" in kiln("publish", "site").err
    assert kiln("publish", "site", "--only", "tiny*cu130.torch2.11*").status == 0


@of_the_second_release
def test_a_stored_bundle_runs_and_its_results_are_taken_in(kiln, tmp_path):
    with tarfile.open("bundle.tar.xz") as archive:
        archive.extractall(filter="data")
    assert gpu_host.run_bundle(gpu_host.make_host(tmp_path / "host"), "bundle").returncode == 0
    assert kiln("index", "--add", *Path().glob("bundle/index/*/whl/*/*.whl"), "--dist", "new").status == 0
    assert kiln("test", "--results", "bundle/results.json", "--dist", "new").status == 0
    assert rows("new")["whl/cu130/tiny-0.1.0+cu130.torch2.11-py3-none-any.whl"]["level"] == "full"
