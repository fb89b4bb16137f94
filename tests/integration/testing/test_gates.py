"""The test gate and the speed gate, through bundles and on this machine."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import artifacts as tiny, gpu_host
from support.cells import cell_of
from support.gpu_host import GPU, fill, project, run_bundle, wheel
from torchkiln.build.sources import stage
from torchkiln.cli import main
from torchkiln.host.gpu import Driver, Gpu, Survey
from torchkiln.index import tree
from torchkiln.index.describe import describe
from torchkiln.recipes import load
from torchkiln.testing import local, requirements
from torchkiln.testing.job import TestJob
from torchkiln.testing.local import error_of, smoke_test
from torchkiln.toolchain.environments import TestEnvironment

DIST, FILES = Path("dist"), Path("../files")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if sys.version_info >= (3, 15):
        pytest.skip("the mock is torch 2.11, which has no build for this Python")
    return gpu_host.make_host(tmp_path_factory.mktemp("host"))


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a project").mkdir()
    monkeypatch.chdir(tmp_path / "a project")


@pytest.fixture
def here(host, monkeypatch):
    """Local runs get an environment over the mock torch, on a machine with no GPU.

    A variant that is added to the returned set has a torch that can use the pretend GPU.
    """
    with_gpu = set()

    def make(job, folder):
        folder.mkdir()
        shutil.copytree(host.parent, folder / "bin", symlinks=True)
        shutil.copy(host.parents[1] / "pyvenv.cfg", folder)
        theirs = next(host.parents[1].glob("lib/python*/site-packages"))
        ours = folder / theirs.relative_to(host.parents[1])
        ours.mkdir(parents=True)
        (ours / "host.pth").write_text(f"import site; site.addsitedir({str(theirs)!r})")
        visible = "0" if str(job.cell.variant) in with_gpu else ""
        return TestEnvironment(folder / "bin/python", {"PATH": os.defpath, "CUDA_VISIBLE_DEVICES": visible})

    monkeypatch.setitem(local.MAKERS, "wheel", make)
    monkeypatch.setattr("torchkiln.host.gpu.survey", Survey)
    return with_gpu


def since_the_build(artifact):
    return tuple(test for test in artifact.tests if not test.smoke)


def results():
    return {str(one.variant): since_the_build(one) for one in tree.artifacts(DIST)}


def test_a_bundle_passes_full_and_kernels_and_stops_a_wrong_kernel(host, capsys):
    project(Path())
    fill(
        DIST,
        wheel(FILES, "cu130", "2.11.0", arch=90),
        wheel(FILES, "cu102", "1.12.1"),
        wheel(FILES, "cu113", "1.12.1", factor=3),
        wheel(FILES, "cu116", "1.12.1", skip=True),
        wheel(FILES, "cu132", "2.16.0", arch=100),
        wheel(FILES, "cpu", "2.11.0"),
    )
    assert main(["test", "--bundle", "bundle"]) == 0
    assert not any(path.is_symlink() for path in Path("bundle").rglob("*"))
    shutil.move("bundle", "../moved #1")
    ran = run_bundle(host, "../moved #1", "--jobs", "2")
    assert ran.returncode == 1, ran.stderr
    assert main(["test", "--results", "../moved #1/results.json"]) == 1

    found = results()
    assert found.pop("cpu") == ()
    assert {variant: (one.level, one.outcome) for variant, [one] in found.items()} == {
        "cu130": ("full", "passed"),
        "cu102": ("kernels", "passed"),
        "cu113": ("kernels", "failed"),
        "cu116": ("kernels", "skipped"),
        "cu132": ("kernels", "skipped"),
    }
    [old] = found["cu102"]
    assert (old.gpu, old.torch, old.image) == (GPU, "2.11.0+cu130", "PTX compute_70 through the JIT")
    assert "holds no code for the Pretend H100" in found["cu132"][0].detail
    assert "test_on_gpu: assert 6 == 4" in capsys.readouterr().out
    assert not list(host.parents[1].rglob("tiny*"))


def test_an_arm_wheels_kernels_run_on_this_platform_and_do_not_pass_its_gate(host, capsys):
    project(Path())
    fill(
        DIST,
        wheel(FILES, "cu130", "2.11.0", arch=90),
        wheel(FILES, "cu130", "2.11.0", arch=90, machine="aarch64"),
    )
    assert main(["test", "--bundle", "bundle"]) == 0
    assert run_bundle(host, "bundle").returncode == 0
    assert main(["test", "--results", "bundle/results.json"]) == 0
    found = {
        str(one.platform): (one.level, since_the_build(one)[0].level, since_the_build(one)[0].platform)
        for one in tree.artifacts(DIST)
    }
    assert found == {
        "linux-64": ("full", "full", "linux-64"),
        "linux-aarch64": ("import", "kernels", "linux-64"),
    }
    assert main(["publish", "site"]) == 1
    assert "a pass on linux-64 does not count for linux-aarch64" in capsys.readouterr().err

    arm = next(DIST.rglob("*aarch64.whl"))
    tree.add_results(DIST, [tiny.result(arm, "full", platform="linux-aarch64")])
    assert main(["publish", "site"]) == 0


@pytest.mark.parametrize(("body", "status"), [("", 0), ("raise ImportError", 1)])
def test_a_wheel_that_was_not_imported_here_gets_its_import_from_a_bundle(kiln, host, body, status):
    project(Path())
    fill(DIST, wheel(FILES, "cu130", "2.11.0", body=body), imported=False)
    assert round_trip(kiln, host).status == kiln("publish", "../site").status == status
    assert {one.level for one in results()["cu130"]} == ({"import"} if status else {"import", "full"})


def test_a_host_build_is_carried_though_not_selected_and_a_conda_package_is_readable():
    project(Path())
    fill(DIST, wheel(FILES, "cu130", "2.11.0"), tiny.conda_package(FILES))
    assert main(["test", "--format", "conda", "--bundle", "bundle"]) == 0
    subjects = json.loads(Path("bundle/torchkiln-bundle.json").read_text())["subjects"]
    assert [(one["variant"], one["under_test"], one["is_host"]) for one in subjects] == [
        ("cu130", False, True),
        ("cu116", True, False),
    ]
    with zipfile.ZipFile(Path("bundle", subjects[1]["carried"])) as archive:
        assert archive.read("share/tiny/label") == b"cu116_torch1.11_py39_0"


@pytest.mark.parametrize(
    ("artifact", "options", "gpu", "reason"),
    [
        (("cu130", "2.11.0"), {}, False, "sees no GPU"),
        (("cu130", "2.11.0"), {"skip": True}, True, "the tests that passed never used the GPU"),
        (("cu116", "1.12.1"), {}, True, "build one with --variant cu130 --torch 2.11"),
        (("cu126", "2.11.0"), {}, True, "the bundle has no build of tiny for this host"),
    ],
)
def test_what_did_not_run_on_a_gpu_is_no_pass(host, artifact, options, gpu, reason):
    project(Path())
    fill(DIST, wheel(FILES, *artifact, **options))
    main(["test", "--bundle", "bundle"])
    assert run_bundle(host, "bundle", gpu=gpu).returncode == 1
    assert main(["test", "--results", "bundle/results.json"]) == 1
    [result] = results()[artifact[0]]
    assert result.outcome == "skipped"
    assert reason in result.detail


def test_a_bundle_that_was_damaged_on_its_way_tests_nothing(host):
    project(Path())
    fill(DIST, wheel(FILES, "cu130", "2.11.0"))
    main(["test", "--bundle", "bundle"])
    next(Path("bundle/index").rglob("*.whl")).write_bytes(b"cut short")
    ran = run_bundle(host, "bundle")
    assert ran.returncode == 1
    assert "has changed since the bundle was made" in ran.stdout


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({}, 0, ""),
        ({"sha256": "0" * 64}, 2, "has no such bytes"),
        ({"passed": 0}, 2, "no passed test"),
        ({"gpu": None}, 2, "no GPU"),
        ({"level": "best"}, 2, "cannot be read"),
    ],
)
def test_results_are_bound_to_the_bytes_and_must_agree_with_themselves(capsys, change, status, message):
    file = wheel(FILES, "cu130", "2.11.0")
    fill(DIST, file)
    entry = {"schema": 1, **vars(tiny.result(file, "full")), **change}
    Path("r.json").write_text(json.dumps({"schema": 1, "time": "", "results": [entry], "timings": []}))
    assert main(["test", "--results", "r.json"]) == status
    assert message in capsys.readouterr().err
    assert len(results()["cu130"]) == (status == 0)


def test_a_bundle_replaces_only_a_bundle_and_keeps_its_results(capsys):
    project(Path())
    fill(DIST, wheel(FILES, "cu130", "2.11.0"))
    assert main(["test", "--bundle", "tests"]) == 2
    assert Path("tests/bench.py").exists()
    main(["test", "--bundle", "bundle"])
    Path("bundle/results.json").write_text("precious")
    assert main(["test", "--bundle", "bundle"]) == 0
    assert Path("bundle/results.json").read_text() == "precious"
    assert main(["test", "--variant", "cu116", "--bundle", "bundle"]) == 1
    assert "it holds: tiny cu130.torch2.11" in capsys.readouterr().err


def test_the_carried_requirements_install_with_no_index(host):
    assert requirements.carry(["pluggy==1.5.0", "markupsafe"], "3.10", Path("wheels")) == ["markupsafe"]
    install = [
        host,
        "-m",
        "pip",
        "--isolated",
        "install",
        "--no-index",
        "-f",
        "wheels",
        "-t",
        "site",
        "pluggy==1.5.0",
    ]
    subprocess.run(install, check=True, capture_output=True)
    assert Path("site/pluggy/__init__.py").exists()


_LACKING = "this host lacks all or part of numpy, patsy"


@pytest.mark.parametrize(
    ("options", "outcome", "detail"),
    [
        ({}, "passed", _LACKING),
        ({"body": "import numpy"}, "skipped", "this host's Python lacks numpy, patsy: the import fails"),
        ({"factor": 3}, "skipped", "this host's Python lacks numpy, patsy: "),
        ({"body": "import markupsafe._speedups"}, "passed", _LACKING),
        # patsy is carried, but it requires numpy.
        ({"body": "import importlib.metadata as m; m.version('patsy')"}, "passed", _LACKING),
    ],
)
def test_a_small_compiled_requirement_is_carried_and_a_missing_large_one_is_named(
    host, monkeypatch, options, outcome, detail
):
    monkeypatch.setattr(TestJob, "pythons", [f"3.{sys.version_info.minor}"])
    project(Path())
    fill(DIST, wheel(FILES, "cu130", "2.11.0", requires=["numpy", "markupsafe", "patsy"], **options))
    assert main(["test", "--bundle", "bundle"]) == 0
    run_bundle(host, "bundle")
    main(["test", "--results", "bundle/results.json"])
    [result] = results()["cu130"]
    assert result.outcome == outcome
    assert result.detail.startswith(detail)


def test_a_slow_kernel_is_named_and_stopped_and_turns_alternate(host, capsys):
    project(Path())
    fill(DIST, wheel(FILES, "cu130", "2.11.0"), wheel(FILES, "cu116", "1.12.1", cost=0.02, name="sluggish"))
    assert main(["bench", "--bundle", "bundle"]) == 0
    ran = run_bundle(host, "bundle", "--rounds", "2")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert Path("bundle/order").read_text().split() == ["quick", "sluggish", "sluggish", "quick"]
    capsys.readouterr()

    assert main(["bench", "--results", "bundle/results.json"]) == 1
    printed = capsys.readouterr()
    assert "the speed gate stops tiny-0.1.0+cu116.torch1.12" in printed.err
    assert ["sluggish", "20.000", "ms", "quick", "1.000", "ms"] in map(str.split, printed.out.splitlines())
    speeds = {one.variant: one.results[-1] for one in tree.artifacts(DIST)}
    assert [(one.device, one.passed, one.cases[0].ratio) for one in speeds.values()] == [
        (GPU, False, 20.0),
        (GPU, True, 1.0),
    ]


@pytest.mark.usefixtures("here")
def test_without_a_gpu_a_cuda_wheel_passes_import_and_says_what_did_not_run(capsys):
    project(Path())
    fill(DIST, wheel(FILES, "cu130", "2.11.0"))
    assert main(["test", "--require-gpu"]) == 3
    assert main(["test"]) == 0
    printed = capsys.readouterr()
    assert "NOT RUN" in printed.out
    assert "no kernel was tested" in printed.err
    assert [one.level for one in results()["cu130"] if one.outcome == "passed"] == ["import"]


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("body", "command", "cause"),
    [
        (
            "raise ImportError('undefined symbol: x')",
            [],
            "the import fails: ImportError: undefined symbol: x",
        ),
        ("", ["python", "-c", "pass"], "wrote no JUnit XML"),
        ("", ["pytest", "tests", "-k", "nothing"], "exit status 5"),
    ],
)
def test_a_failed_smoke_test_gives_the_first_error_and_the_log(tmp_path, body, command, cause):
    [recipe] = load.find_recipes([str(project(Path(), command=command))])
    file, log = wheel(FILES, "cpu", "2.11.0", body=body), tmp_path / "smoke.log"
    with stage.staged(recipe) as source:
        results = smoke_test(
            TestJob(describe(file), recipe, cell_of("tiny", "2.11.0", "cpu", "3.11")), source, log
        )
    failure = error_of(results, log)
    assert (results[0].torch, results[0].smoke) == ("2.11.0+cu130", True)
    assert cause in failure.message
    assert str(log) in failure.message
    assert "Successfully installed tiny" in log.read_text()


def test_on_a_gpu_too_new_for_its_torch_a_wheels_kernels_run_under_a_newer_build(here, monkeypatch):
    here.add("cu130")
    monkeypatch.setattr(
        "torchkiln.host.gpu.survey", lambda: Survey(Driver("580.65", "13.0"), (Gpu(GPU, "9.0"),))
    )
    monkeypatch.setattr(
        "torchkiln.toolchain.torch.choose", lambda build, *_, **__: SimpleNamespace(build=build)
    )
    project(Path())
    fill(DIST, wheel(FILES, "cu116", "1.12.1", factor=3), wheel(FILES, "cu130", "2.11.0"))
    assert main(["test", "--variant", "cu116"]) == 1
    assert {(one.level, one.outcome) for one in results()["cu116"]} == {
        ("import", "passed"),
        ("kernels", "failed"),
    }
    assert results()["cu130"] == ()


@pytest.mark.usefixtures("here")
def test_on_a_small_disk_the_cache_is_pruned_between_torches(kiln):
    project(Path())
    fill(DIST, wheel(FILES, "cpu", "2.11.0"), wheel(FILES, "cpu", "1.12.1"))
    done = kiln("test", "--prune-to", "0", "--json")
    assert [one["outcome"] for one in done.json["results"]] == ["passed"] * 2
    assert done.err.count("pruned the cache") == 1


def test_tests_may_not_bring_the_source_that_would_hide_the_artifact(capsys):
    project(Path())
    Path("tiny.py").touch()
    Path("pyproject.toml").write_text(Path("pyproject.toml").read_text().replace('["tests"]', '["*.py"]'))
    fill(DIST, wheel(FILES, "cu130", "2.11.0"))
    assert main(["test", "--bundle", "bundle"]) == 2
    assert "in place of the artifact" in capsys.readouterr().err
    assert not list(Path().glob("*bundle*"))


def round_trip(kiln, host, *words):
    """Test through a new bundle. Returns what taking its results in gave."""
    assert kiln("test", "--bundle", "../bundle").status == 0
    run_bundle(host, "../bundle", *words)
    return kiln("test", "--results", "../bundle/results.json")


@pytest.mark.parametrize("edited", ["tests/test_tiny.py", "pyproject.toml"])
def test_editing_the_tests_invalidates_a_pass_and_an_old_bundle_cannot_restore_it(kiln, host, edited):
    project(Path())
    fill(DIST, wheel(FILES, "cu130", "2.11.0"))
    assert round_trip(kiln, host).status == kiln("publish", "../site", "--dry-run").status == 0
    before = Path(edited).read_text()
    Path(edited).write_text(
        before.replace("== 4", "== 2 + 2").replace('"-m", "pytest"', '"-m", "pytest", "-x"')
    )
    assert kiln("test", "--bundle", "../newer").status == 0
    assert "its tests were edited after they passed" in kiln("publish", "../site").err

    run_bundle(host, "../bundle")
    stale = kiln("test", "--results", "../bundle/results.json")
    assert (stale.status, "were edited after its bundle was made" in stale.err) == (1, True)
    assert kiln("publish", "../site").status == 1
    assert round_trip(kiln, host).status == kiln("publish", "../site").status == 0
    assert len(list(Path("../site").glob("whl/*/*.tests/full-*"))) == 1


def test_the_same_bundle_clears_its_own_failure_when_it_is_run_again(kiln, host, monkeypatch):
    project(Path())
    fill(DIST, wheel(FILES, "cu130", "2.11.0", body="import os; assert not os.getenv('BROKEN_HOST')"))
    monkeypatch.setenv("BROKEN_HOST", "1")
    assert round_trip(kiln, host).status == 1
    refusal = kiln("publish", "../site", "--allow-untested").err
    assert f"`torchkiln test` with {GPU}, torch 2.11.0+cu130, Python 3." in refusal
    monkeypatch.delenv("BROKEN_HOST")
    run_bundle(host, "../bundle")
    assert (
        kiln("test", "--results", "../bundle/results.json").status == kiln("publish", "../site").status == 0
    )


def test_slow_builds_that_are_timed_among_themselves_do_not_pass(kiln, host):
    project(Path())
    slow = [wheel(FILES, variant, "1.12.1", cost=0.02) for variant in ("cu113", "cu116")]
    fill(DIST, wheel(FILES, "cu130", "2.11.0"), *slow)
    kiln("bench", "--bundle", "bundle")
    for only, said in (
        ([], "the speed gate stops"),
        (["--only", "torch1.12"], "no rival in this run was as fast"),
    ):
        run_bundle(host, "bundle", "--rounds", "1", *only)
        done = kiln("bench", "--results", "bundle/results.json")
        assert (done.status, said in done.err) == (1, True)
    assert kiln("publish", "../site", "--allow-untested").err.count("failed the speed gate") == 2


@pytest.mark.usefixtures("here")
def test_without_a_gpu_command_each_step_says_what_to_add(kiln):
    project(Path(), command=["pytest", "tests", "-k", "cpu"])
    fill(DIST, wheel(FILES, "cu130", "2.11.0"))
    steps = [["publish", "../site"], ["test", "--bundle", "bundle"], ["test"], ["publish", "../site"]]
    for words, status in zip(steps, (1, 2, 0, 1), strict=True):
        done = kiln(*words)
        assert (done.status, 'gpu-command = ["pytest", "tests"]' in done.err) == (status, True), words
        assert "take `torchkiln test --bundle DIR`" not in done.err
    assert not Path("bundle").exists()


def test_adopted_builds_with_one_name_are_each_tested_as_themselves(host, kiln):
    passed = "open(os.environ['TORCHKILN_RESULT'], 'w').write('<testsuite><testcase/></testsuite>')"
    project(
        Path(),
        gpu_command=["python", "-c", f"import os, tiny, torch; torch.ones(1, device='cuda'); {passed}"],
    )
    with Path("pyproject.toml").open("a") as recipe:
        recipe.write("\n[tool.torchkiln.build]\nsibling-torch = true\n")
    for variant, body in (("cu128", ""), ("cu130", "raise ImportError")):
        file = tiny.write_wheel(FILES / variant, "tiny", "0.1.0", {"tiny/__init__.py": body})
        assert kiln("index", "--add", file, "--variant", variant, "--torch", "2.11").status == 0
    assert kiln("test", "--bundle", "bundle").status == 0
    run_bundle(host, "bundle", "--out", "results.json")
    assert kiln("test", "--results", "results.json").status == 1
    found = {str(one.variant): (bool(one.level), bool(one.failures)) for one in tree.artifacts(DIST)}
    assert found == {"cu128": (True, False), "cu130": (False, True)}
