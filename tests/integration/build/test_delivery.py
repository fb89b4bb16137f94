"""What a real `build` does to the results of earlier tests."""

import time

import pytest

from support.command import FOR_OLD_CPU, torchkiln
from support.files import write_files
from support.projects import tiny_project

RECIPE = """
name = "tiny"
source.path = "project"
[test]
files = ["check.py"]
smoke-command = ["python", "check.py", "smoke"]
command = ["python", "check.py", "import"]
"""
CHECK = """
import os, pathlib, sys
here = pathlib.Path({folder!r})
print(sys.argv[1], file=open(here / "runs", "a"))
if (here / ("break-" + sys.argv[1])).exists():
    sys.exit("broken")
open(os.environ["TORCHKILN_RESULT"], "w").write("<testsuite><testcase/></testsuite>")
"""


@pytest.fixture
def run(tmp_path):
    tiny_project(tmp_path / "project", files={"tiny/unique.py": f"# {time.time_ns()}"})
    write_files(tmp_path, {"recipe.toml": RECIPE, "check.py": CHECK.format(folder=str(tmp_path))})

    def run(command, *words, status=0):
        selectors = {"build": FOR_OLD_CPU, "publish": ["site"]}.get(command, ())
        return torchkiln(command, *selectors, *words, status=status, cwd=tmp_path)

    return run


def test_a_rebuild_neither_clears_a_failed_test_nor_skips_an_edited_one(run, tmp_path):
    run("build")
    (tmp_path / "break-import").touch()
    run("test", status=1)
    with (tmp_path / "check.py").open("a") as check:
        check.write("# edited\n")
    assert "tests FAILED:  it failed its import tests" in run("build").stdout
    run("build")
    assert (tmp_path / "runs").read_text().split() == ["smoke", "import", "smoke"]
    run("publish", status=1)
    (tmp_path / "break-import").unlink()
    run("test")
    run("publish")
    assert "is a published index" in run("build", "--dist", "site", status=2).stderr


def test_a_failed_smoke_test_follows_its_bytes_past_no_test(run, tmp_path):
    (tmp_path / "break-smoke").touch()
    run("build", status=1)
    assert not (tmp_path / "dist").exists()
    run("build", "--no-test")
    assert "failed its smoke test" in run("publish", status=1).stderr
    (tmp_path / "break-smoke").unlink()
    run("build")
    assert "`command` has not run" in run("publish", status=1).stderr
    run("test")
    run("publish")
