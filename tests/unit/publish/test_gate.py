"""Nothing stale, untested or secret is published, and nothing that was published is lost."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from support import artifacts as tiny
from support.files import contents, write_files
from support.maintainer import Project
from support.sites import git, offered

KEY = "-----BEGIN " + "PRIVATE KEY-----\n" + "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7\n" * 3
WAIVER = 'publish.waive-secrets = { "tiny/test.key" = "made for the tests" }'


@pytest.fixture
def project(kiln, mock_compiler, tmp_path, scratch):
    (tmp_path / "project").mkdir()
    return Project(kiln, mock_compiler, tmp_path / "project")


@pytest.fixture
def published(project):
    assert project.build().status == project.publish().status == 0
    return project.wheel()


def refused(done, words):
    return done.status == 1 and words in done.err


def other_wheel(project, files, headers=()):
    file = tiny.write_wheel(project.folder / "made", "tiny", "1+cpu.torch2.11", files, headers)
    tiny.add_tested(project.dist, file)
    return file


@pytest.mark.parametrize("how", [{"compiles": False}, {"smoke": "failed"}])
def test_a_wheel_from_before_a_failed_rebuild_is_refused_on_every_way(project, kiln, how):
    project.build("cpu", "3.12")
    project.publish()
    project.build()
    project.write_source(1)
    assert project.build(**how).status == 1
    assert refused(project.publish("--allow-untested"), "cp311-manylinux_2_17_x86_64.whl is stale")
    assert refused(kiln("index", "--add", project.wheel(), "--dist", project.site), "is stale")
    assert kiln("index", "--add", project.dist, "--dist", "copy").status == 0
    assert refused(project.publish(source="copy"), "is stale")
    assert not project.there(project.wheel()).exists()
    project.write_source(0)
    assert project.build().status == project.publish().status == 0


def test_a_source_that_cannot_even_be_staged_leaves_its_wheel_stale(project):
    project.build()
    project.write_recipe('source.patches = ["missing.patch"]')
    assert project.build().status == 2
    project.write_recipe()
    assert refused(project.publish(), "is stale")


def test_a_newer_file_makes_an_older_one_stale_unless_that_was_published_or_adopted(project, published, kiln):
    old = tiny.wheel(project.folder, "cpu", "2.11.0", python="3.11", version="0.0.1")
    assert kiln("index", "--add", old, "--dist", project.dist).status == 0
    for number in (1, 2):
        project.write_recipe(f"build.number = {number}")
        project.build()
    done = project.publish("--allow-untested")
    assert refused(done, "-1-cp311-cp311-manylinux_2_17_x86_64.whl is stale")
    assert done.err.count("is stale") == 1
    next(project.dist.glob("whl/cpu/*-1-cp311*.whl")).unlink()
    assert project.publish("--allow-untested").status == 0
    assert len(offered(contents(project.site))) == 3


def test_a_cpu_wheel_needs_its_own_import(project):
    project.build(smoke=None)
    assert refused(project.publish(), "needs a pass at level import")
    assert project.test(project.wheel(), "passed").status == project.publish().status == 0


def test_another_pythons_gpu_pass_never_stands_for_an_import(project):
    project.build("cu130")
    project.build("cu130", "3.12", smoke=None)
    project.test(project.wheel("cu130"), "passed", gpu="H100")
    assert refused(project.publish(), "cp312-manylinux_2_17_x86_64.whl needs a pass")
    assert project.publish("--allow-untested").status == 0
    assert "in the same build for Python" not in (project.site / "artifacts.html").read_text()
    project.build("cu130", "3.12")
    assert project.publish(to="other").status == 0
    assert "in the same build for Python 3.11" in Path("other/artifacts.html").read_text()


@pytest.mark.parametrize("variant", ["cpu", "cu130"])
def test_a_smoke_command_does_not_stand_for_the_command(project, variant):
    project.write_recipe(test='smoke-command = ["quick"]\ncommand = ["long"]')
    project.build(variant)
    if variant != "cpu":
        project.test(project.wheel(variant), "passed", gpu="H100")
    assert refused(project.publish(), "`command` has not run")
    assert project.test(project.wheel(variant), "passed").status == project.publish().status == 0


def test_only_a_pass_that_is_known_to_be_later_clears_a_failure(project):
    project.build()
    earlier = project.run_tests(project.wheel(), "passed", time="2999-01-01T00:00:00Z")
    project.test(project.wheel(), "failed")
    taken = project.take_in(earlier)
    assert refused(project.publish(), "failed its import tests")
    assert refused(taken, "not known to be later")
    assert project.test(project.wheel(), "passed", time="1999").status == project.publish().status == 0


@pytest.mark.parametrize("spoiled_by", ["a rebuild", "a false pass"])
def test_a_failure_is_kept_whatever_else_its_file_holds(project, spoiled_by):
    for python in ("3.11", "3.12"):
        project.build("cpu", python)
    results = project.run_tests(project.wheel(), "failed", project.wheel("cpu", "3.12"), "passed")
    if spoiled_by == "a rebuild":
        project.write_source(1)
        project.build("cpu", "3.12")
    else:
        results.write_text(results.read_text().replace('"passed": 1', '"passed": 0'))
    assert project.take_in(results).status != 0
    assert refused(project.publish(), "cp311-manylinux_2_17_x86_64.whl failed its import tests")


def test_a_failure_and_its_clearing_follow_the_bytes_past_a_deleted_tree(project):
    project.build()
    project.build(dist="elsewhere")
    for outcome, status in (("failed", 1), ("passed", 0)):
        project.test(project.wheel(), outcome)
        shutil.rmtree(project.dist)
        project.build()
        assert project.publish().status == project.publish(source="elsewhere").status == status


def test_a_failure_goes_when_the_files_that_the_refusal_names_are_deleted(project):
    project.build()
    project.test(project.wheel(), "failed")
    for file in project.publish().err.rpartition(" or delete ")[2].strip().split(" and "):
        Path(file).unlink()
    assert project.publish().status == 0


@pytest.mark.parametrize("found", ["where it was", "in this folder"])
@pytest.mark.parametrize(
    ("edit", "words"),
    [({"test": 'command = ["new"]'}, "level import"), ({"top": 'publish.require = "full"'}, "level full")],
)
def test_todays_recipe_counts(project, monkeypatch, edit, words, found):
    project.build("cu130")
    file = project.wheel("cu130")
    tiny.add(project.dist, file, results=[tiny.result(file, "kernels")])
    assert project.publish("--dry-run").status == 0
    project.write_recipe(**edit)
    if found == "in this folder":
        shutil.rmtree("cache")
        monkeypatch.chdir(project.folder)
    assert refused(project.publish(), f"needs a pass at {words}")


def test_an_edited_test_file_counts_and_a_recipe_that_is_gone_stops_nothing(project):
    project.write_recipe(test='files = ["check.py"]')
    write_files(project.folder, {"check.py": "1"})
    project.build()
    write_files(project.folder, {"check.py": "2"})
    assert refused(project.publish(), "its tests were edited")
    project.recipe.unlink()
    assert project.publish().status == 0


@pytest.mark.parametrize("has_mark", [True, False])
def test_adding_to_a_published_folder_goes_through_the_gate(project, published, kiln, has_mark):
    if not has_mark:
        (project.site / ".torchkiln-published").unlink()
    before, add = contents(project.site), ("index", "--dist", project.site, "--add")
    untested = tiny.wheel(Path("new"), "cu130", "2.11.0")
    assert refused(kiln(*add, untested), "needs a pass")
    changed = tiny.wheel(Path("new"), "cpu", "2.11.0", python="3.11", body="changed = True")
    assert refused(kiln(*add, changed, "--allow-untested"), "already published with other bytes")
    assert project.build(dist=project.site).status == 2
    assert contents(project.site) == before
    assert kiln(*add, untested, "--allow-untested", "--json").json["artifacts"] == 2


def test_a_file_that_is_copied_into_a_published_folder_stays_off_its_pages(project, published, kiln):
    tiny.wheel(project.site / "whl/cpu", "cpu", "2.11.0", version="2")
    done = kiln("index", "--dist", project.site)
    assert done.status == 2 and "by hand" in done.err
    assert len(offered(contents(project.site))) == 1


def test_a_file_that_is_copied_with_its_description_still_has_to_pass_the_gate(project, published, kiln):
    project.build("cpu", "3.12", smoke=None)
    file = project.wheel("cpu", "3.12")
    for suffix in ("", ".metadata", ".json"):
        shutil.copy(f"{file}{suffix}", project.there(file).parent)
    assert "by hand" in kiln("index", "--dist", project.site).err
    assert "by hand" in project.publish("--only", published.name).err
    assert refused(project.publish(), "needs a pass") and not project.listed(file)
    assert project.publish(to="mirror", source=project.site).status == 0
    assert len(offered(contents(Path("mirror")))) == 1
    assert project.test(file, "passed").status == project.publish().status == 0 and project.listed(file)


def test_a_password_in_a_requirement_is_refused_and_not_repeated(project):
    other_wheel(project, {}, ["Requires-Dist: helper @ https://me:hunter2@example.org/helper.whl"])
    done = project.publish("--allow-untested")
    assert refused(done, "METADATA holds credentials in a URL") and "hunter2" not in done.err
    assert not project.site.exists()


@pytest.mark.parametrize(("name", "text"), [("tiny/.env", "TOKEN=1"), ("tiny/test.key", KEY)])
def test_a_packed_secret_is_named_and_only_the_recipe_waives_it(project, monkeypatch, name, text):
    other_wheel(project, {name: text})
    assert refused(project.publish("--allow-untested"), f".whl/{name} holds")
    project.write_recipe(WAIVER)
    monkeypatch.chdir(project.folder)
    assert project.publish().status == (name != "tiny/test.key")


def test_a_secret_in_the_sdist_stops_pypi(project, kiln, monkeypatch):
    def make_sdist(job, name, version, folder):
        with tarfile.open(folder / "tiny-0.1.0.tar.gz", "w:gz") as archive:
            archive.add(job.source.root / "test.key", "tiny-0.1.0/tiny/test.key")
        return folder / "tiny-0.1.0.tar.gz"

    monkeypatch.setattr("torchkiln.cli.pypi.sdist.build", make_sdist)
    monkeypatch.setenv("PIP_INDEX_URL", Path("no-index").absolute().as_uri())  # PyPI has somebody's `tiny`
    write_files(project.folder, {"tiny/test.key": KEY})
    project.build("cu130")
    pypi = ("pypi", "upload", project.recipe, "--dist", project.dist, "--allow-untested")
    assert refused(kiln(*pypi), "tiny/test.key holds a private key") and not Path("upload").exists()
    project.write_recipe(WAIVER)
    assert kiln(*pypi).status == 0


def test_a_bundle_leaves_ignored_files_out_and_refuses_other_secrets(project):
    project.write_recipe('source.include = ["setup.py"]', 'files = ["tests"]')
    write_files(project.folder, {".gitignore": ".env\n", "tests/.env": "TOKEN=1", "tests/test_a.py": ""})
    git("init", "--quiet", project.folder)
    project.build()
    assert project.bundle().status == 0
    before = contents(project.folder / "bundle")
    assert [path for path in before if path.startswith("tests/")] == ["tests/tiny/tests/test_a.py"]
    write_files(project.folder, {"tests/id_rsa": KEY})
    assert refused(project.bundle(), "tests/id_rsa holds a private key")
    assert contents(project.folder / "bundle") == before


@pytest.mark.parametrize("deleted", [False, True])
def test_a_yank_reaches_a_mirror_and_a_new_host(project, published, kiln, deleted):
    mirror, moved = Path("mirror"), Path("moved")
    project.build("cpu", "3.12")
    assert project.publish().status == project.publish(to=mirror, source=project.site).status == 0
    assert kiln("yank", project.site, published.name, "--reason", "wrong").status == 0
    if deleted:
        project.there(published).unlink()
    for copy in (mirror, moved):
        assert project.publish(to=copy, source=project.site).status == 0
        assert not project.listed(published, copy) and len(offered(contents(copy))) == 1
        assert "wrong" in Path(f"{project.there(published, copy)}.yanked").read_text()
    assert project.there(published, moved).exists() != deleted
    project.write_source(1)
    project.build()
    assert refused(project.publish(to=moved), "already published with other bytes")


@pytest.mark.parametrize("yanks_first", [True, False])
@pytest.mark.parametrize("rewritten_by", ["", "index"])
def test_a_yank_outlives_every_file_of_the_only_wheel(project, published, kiln, yanks_first, rewritten_by):
    mirror, there = Path("mirror"), project.there(published)
    project.publish(to=mirror, source=project.site)
    assert not yanks_first or kiln("yank", project.site, published.name).status == 0
    shutil.rmtree(there.parent)
    assert not rewritten_by or kiln("index", "--dist", project.site).status == 0
    assert yanks_first or kiln("yank", project.site, published.name).status == 0
    assert project.publish(to=mirror, source=project.site).status == 0
    assert not project.listed(published, mirror)
    for _ in range(2):
        assert [one["action"] for one in project.publish("--json").json["artifacts"]] == ["yanked"]
    assert not there.exists()


def test_a_yank_in_the_output_tree_leaves_it_one_and_travels(project, published, kiln):
    assert "only when you publish it" in kiln("yank", project.dist, published.name).err
    assert project.build("cpu", "3.12").status == project.publish().status == 0
    assert not project.listed(published)


def test_a_yanked_file_is_not_reported_as_added(project, published, kiln):
    kiln("yank", project.site, published.name)
    done = kiln("index", "--add", published, "--dist", project.site, "--json")
    assert done.json["added"] == [] and "is yanked" in done.err


def test_a_file_that_failed_after_its_release_moves_once_it_is_yanked(project, published, kiln):
    project.test(published, "failed")
    assert refused(project.publish(to="moved", source=project.site), "withdraw it with `torchkiln yank`")
    kiln("yank", project.site, published.name)
    assert project.publish(to="moved", source=project.site).status == 0


def test_a_yanked_secret_stays_behind_and_its_name_travels(project):
    file = other_wheel(project, {"tiny/.env": "TOKEN=1"})
    write_files(project.dist, {f"whl/cpu/{file.name}.yanked": '{"schema": 1}'})
    assert project.publish().status == 0
    assert not list(project.site.rglob("*.whl"))
    assert list(json.loads((project.site / "torchkiln-index.json").read_text())["removed"]) == [
        f"whl/cpu/{file.name}"
    ]


DAMAGE = [(".json", None), (".json", 0), ("", 0), ("", 100), (".metadata", None), (".metadata", 0)]


def damage(file, suffix, size):
    Path(f"{file}{suffix}").unlink() if size is None else os.truncate(f"{file}{suffix}", size)


@pytest.mark.parametrize(("suffix", "size"), [*DAMAGE, (".uploaded", None), (".json", 20), (".metadata", 20)])
def test_damage_at_the_destination_is_repaired(project, published, suffix, size):
    dated = Path(f"{project.there(published)}.uploaded")
    time = json.loads(dated.read_text())["time"]
    for file in (dated, project.site / "torchkiln-index.json"):
        file.write_text(file.read_text().replace(time, "2020-01-01T00:00:00Z"))
    project.publish()
    before = contents(project.site)
    damage(project.there(published), suffix, size)
    assert project.publish("--dry-run").status == 0 and contents(project.site) != before
    assert project.publish().status == 0 and contents(project.site) == before


@pytest.mark.parametrize(("suffix", "size"), DAMAGE)
def test_damage_with_no_copy_at_hand_is_an_error_until_a_yank(project, published, kiln, suffix, size):
    damage(project.there(published), suffix, size)
    shutil.rmtree(project.dist)
    project.build("cpu", "3.12")
    assert refused(project.publish(), f"{published.name}{suffix} ") and project.listed(published)
    assert refused(project.publish(to="mirror", source=project.site), "differs from its catalogue")
    assert kiln("yank", project.site, published.name).status == project.publish().status == 0
    assert project.publish(to="mirror", source=project.site).status == 0


def test_a_lost_marker_does_not_undo_a_yank(project, published, kiln):
    kiln("yank", project.site, published.name)
    damage(project.there(published), ".yanked", None)
    assert project.publish().status == 0 and not project.listed(published)
    assert Path(f"{project.there(published)}.yanked").exists()


def test_a_folder_is_synced_and_its_files_before_its_pages(project, monkeypatch):
    project.build()
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    assert project.publish().status == 0
    assert {path.stat().st_ino for path in (project.site, *project.site.rglob("*"))} <= set(synced)
    wheel = project.there(project.wheel())
    assert synced.index(wheel.stat().st_ino) < synced.index(wheel.with_name("index.html").stat().st_ino)


@pytest.mark.parametrize("damaged", [lambda _: "{", lambda text: text.replace('"sha256": "', '"sha256": "0')])
def test_index_writes_a_damaged_description_again_and_forgets_no_failure(project, kiln, damaged):
    project.build()
    project.test(project.wheel(), "failed")
    shutil.rmtree("cache")
    before, description = contents(project.dist), Path(f"{project.wheel()}.json")
    description.write_text(damaged(description.read_text()))
    assert "`torchkiln index`" in project.publish("--allow-untested").err
    assert kiln("index", "--dist", project.dist).status == 0 and contents(project.dist) == before
    assert refused(project.publish(), "failed its import tests")


@settings(
    derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(st.sampled_from(["a.", '"a.\\"" . ', "'a'\t.", '"".']), min_size=1, max_size=5), st.booleans()
)
def test_a_key_of_too_many_parts_is_refused_however_it_is_spelled(project, kiln, parts, is_long):
    project.recipe.write_text(f"\n{''.join(parts) * (400 if is_long else 9)}a = 1\n")
    done = kiln("matrix", project.recipe)
    assert done.status == 2 and ("key of too many parts (line 2)" in done.err) == is_long


@pytest.mark.parametrize("words", [("test", "--results"), ("bench", "--results"), ("bench", "--baseline")])
def test_a_huge_results_file_is_refused(kiln, scratch, words):
    Path("huge.json").touch()
    os.truncate("huge.json", 65 * 10**6)
    done = kiln(*words, "huge.json")
    assert done.status == 2 and "larger than 64 MB" in done.err
