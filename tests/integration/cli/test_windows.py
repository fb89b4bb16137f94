"""torchkiln in a Windows Python, under Wine."""

import gzip
import json
from urllib.parse import quote

import pytest

from support import artifacts as tiny, s3_servers, wine
from support.files import contents, published_contents, write_files
from support.projects import tiny_project
from support.servers import served
from support.sites import offered
from support.users import plain_index
from support.wine import on_windows

pytestmark = pytest.mark.slow
TORCH, WINDOWS = "2.14.1", "cp311-cp311-win_amd64"
FITS = f"tiny-1.0+cpu.torch2.14-{WINDOWS}.whl"


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    with wine.started(tmp_path_factory.mktemp("windows")) as machine:
        yield machine


@pytest.fixture(scope="module")
def user(windows):
    return windows.environment("my env", f"torch=={TORCH}", "pip")


@pytest.fixture(scope="module")
def wheels(windows):
    """One that fits, among others that are newer and do not."""
    folder = windows.folder / "wheels"
    for version, tag in [
        ("1.0+cpu.torch2.14", WINDOWS),
        ("2.0+cpu.torch2.14", "cp311-cp311-manylinux_2_28_x86_64"),
        ("2.0+cpu.torch2.14", "cp311-cp311-macosx_14_0_arm64"),
        ("2.0+cpu.torch2.14", "cp311-cp311-win_arm64"),
        ("2.0+cpu.torch2.14", "cp312-cp312-win_amd64"),
        ("2.0+cpu.torch2.13", WINDOWS),
        ("2.0+cu130.torch2.14", WINDOWS),
    ]:
        files = {
            "tiny/__init__.py": f"import torch\nfrom . import _queue\nBUILD = '{version}-{tag}'",
            # No MSVC is at hand, so one of Python's own modules stands for the compiled one.
            "tiny/_queue.pyd": (windows.base / "DLLs/_queue.pyd").read_bytes(),
            "tiny/table.gz": gzip.compress(b"1 2 3", mtime=0),
        }
        requires = [
            f"torch=={version.rpartition('torch')[2]}.*",
            "helper; os_name == 'nt'",
            "no; os_name != 'nt'",
        ]
        tiny.write_wheel(
            folder, "tiny", version, files, [f"Requires-Dist: {one}" for one in requires], tag=tag
        )
    return folder


@pytest.fixture(scope="module")
def site(windows, wheels):
    windows.torchkiln("index", "--add", "wheels")
    windows.torchkiln("publish", on_windows(windows.folder / "my site"), "--allow-untested")
    return windows.folder / "my site"


@pytest.mark.parametrize(("installer", "place"), [("pip", "server"), ("uv", "folder"), ("pip", "file URL")])
def test_install_takes_the_wheel_that_fits_and_doctor_reports_it(
    windows, user, site, tmp_path, installer, place
):
    python, torch = user / "Scripts/python.exe", user / "Lib/site-packages/torch/version.py"
    before = torch.stat().st_mtime_ns
    plain_index(tmp_path / "pypi", tiny.write_wheel(tmp_path, "helper", "1", {"helper.py": ""}))
    with served(site) as url, served(tmp_path / "pypi") as pypi:
        root = {"server": url, "folder": on_windows(site), "file URL": f"file:///Z:{quote(str(site))}"}[place]
        variables = {"VIRTUAL_ENV": on_windows(user), "PIP_INDEX_URL": pypi, "UV_DEFAULT_INDEX": pypi}
        done = windows.torchkiln(
            "install", "tiny", "--index", root, "--installer", installer, "--json", **variables
        )
    assert done["chosen"]["path"].endswith(FITS) and torch.stat().st_mtime_ns == before
    imported = windows.run(python, "-c", "import tiny, helper; print(tiny.BUILD)")
    assert imported.stdout.strip() == f"1.0+cpu.torch2.14-{WINDOWS}", imported.stderr
    found = windows.torchkiln("doctor", "--interpreter", on_windows(python), "--json")
    assert (found["torch"]["version"], found["torch"]["import_error"]) == (f"{TORCH}+cpu", None)
    assert [(one["name"], one["ok"]) for one in found["extensions"]] == [("tiny", True)]
    if place == "folder":
        assert "installed tiny 1.0" in windows.torchkiln("rebuild", "tiny", "--interpreter", "my env")
    assert windows.run(python, "-m", "pip", "uninstall", "-y", "tiny", "helper").returncode == 0


@pytest.mark.parametrize(
    ("label", "said"), [("cpu.torch2.13", "torch==2.13.*"), ("cu130.torch2.14", "cu130")]
)
def test_doctor_finds_a_wheel_for_another_torch(windows, user, wheels, label, said):
    pip = (user / "Scripts/python.exe", "-m", "pip")
    windows.run(*pip, "install", "--no-index", "--no-deps", f"wheels/tiny-2.0+{label}-{WINDOWS}.whl")
    shown = windows.torchkiln("doctor", "--interpreter", "my env", status=1)
    windows.run(*pip, "uninstall", "-y", "tiny")
    assert f"was built for {said}, but torch {TORCH}+cpu is installed" in shown
    assert "win_amd64" in shown and "WSL" in shown and "torchkiln run" not in shown


def test_an_install_that_would_compile_says_that_it_needs_linux(windows, user, site):
    tiny_project(windows.folder / "project")
    for words in ([".\\project"], ["torchsort"], ["tiny>1", "--index", "my site"]):
        status = 1 if "--index" in words else 3
        assert "WSL" in windows.torchkiln("install", *words, "--interpreter", "my env", status=status)


def test_index_and_publish_write_the_same_bytes_as_on_linux(windows, wheels, site, kiln, tmp_path):
    assert kiln("index", "--add", wheels, "--dist", tmp_path / "dist").status == 0
    written = published_contents(site)
    del written[".torchkiln-lock"]
    assert written == contents(tmp_path / "dist") and len(offered(written)) == 7
    assert "7 already there" in windows.torchkiln("publish", "my site", "--allow-untested")


def test_the_gate_holds_and_a_file_can_be_added_and_yanked(windows, tmp_path):
    tiny.add_tested(tmp_path / "dist", tested := tiny.wheel(tmp_path, "cpu"))
    recipe = '[tool.torchkiln.test]\nfiles = ["tests"]\n[project]\nname = "tiny"\n'
    write_files(tmp_path, {"pyproject.toml": recipe, "tests/test_a.py": ""})
    assert "1 new" in windows.torchkiln("publish", "site", cwd=tmp_path)
    untested = tiny.wheel(tmp_path, "cu116")
    windows.torchkiln("index", "--dist", "site", "--add", untested.name, cwd=tmp_path, status=1)
    secret = {"a/keys.gz": gzip.compress(b"https://me:k9Xw2LqP7@example.org/simple")}
    leaky = tiny.write_wheel(tmp_path, "a", "1+cpu.torch2.14", secret)
    add = ("index", "--dist", "site", "--allow-untested", "--add")
    assert "a/keys.gz" in windows.torchkiln(*add, leaky.name, cwd=tmp_path, status=1)
    windows.torchkiln(*add, untested.name, cwd=tmp_path)
    windows.torchkiln("yank", "site", tested.name, cwd=tmp_path)
    assert offered(contents(tmp_path / "site")) == {f"whl/cu116/{untested.name}"}


def test_publishing_to_a_bucket(windows, site):
    with s3_servers.mock_server() as (url, objects):
        destination, variables = f"s3://{s3_servers.BUCKET}", s3_servers.variables(url, windows.folder)
        windows.torchkiln("publish", destination, "--allow-untested", **variables)
        assert objects[f"whl/cpu/{FITS}"][0] == (site / "whl/cpu" / FITS).read_bytes()


def test_index_notices_a_file_that_was_written_over(windows, tmp_path):
    windows.torchkiln("index", "--add", tiny.wheel(tmp_path, body="A = 1").name, cwd=tmp_path)
    other = tiny.wheel(tmp_path, body="A = 2")
    (tmp_path / "dist/whl/cu116" / other.name).write_bytes(other.read_bytes())
    windows.torchkiln("index", cwd=tmp_path)
    assert len(offered(contents(tmp_path / "dist"))) == 1


LOCKS = """
import subprocess, sys, threading
from pathlib import Path
from torchkiln.store import cache, locks, pruning

ask = "import sys, pathlib; from torchkiln.store import locks; "
ask += "sys.exit(locks.acquire(pathlib.Path(sys.argv[1]), shared=sys.argv[2] == 'True', wait=False) is None)"
for path in (Path(), Path("file")):
    for held in (True, False):
        with locks.locked(path, shared=held):
            taken = [subprocess.call([sys.executable, "-c", ask, path, str(one)]) for one in (True, False)]
        assert taken == [not held, True] and locks.is_free(path)
with locks.locked(Path()):
    waiter = threading.Thread(target=locks.acquire, args=[Path()])
    waiter.start()
    waiter.join(0.3)
    assert waiter.is_alive()
waiter.join()
with cache.workspace() as first, cache.workspace() as second:
    (first / "object").touch(0o444)
    assert first.is_dir()
assert not first.exists() and not second.exists()
"""


def test_locks_exclude_other_processes_and_a_workspace_goes_away(windows, tmp_path):
    done = windows.python("-c", LOCKS, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_each_command_runs_or_says_that_it_needs_linux(windows, wheels, tmp_path):
    for words in (
        ["recipes"],
        ["init", "ops"],
        ["matrix", "ops"],
        ["cache"],
        ["cache", "prune", "--max-size=0"],
    ):
        windows.torchkiln(*words, cwd=tmp_path)
    assert (
        json.loads(windows.python("-m", "torchkiln", "inspect", f"wheels/{FITS}", "--json").stdout)["files"]
        == 6
    )
    for line in (
        "build ops",
        "test",
        "bench",
        "pypi out",
        "run -- cl",
        "env",
        "develop ops",
        "image",
        "lock",
    ):
        said = windows.torchkiln(*line.split(), cwd=tmp_path, status=3)
        assert "needs Linux, and this is Windows" in said and "WSL" in said
