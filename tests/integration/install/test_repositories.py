"""`install` builds every extension that a repository or a file needs, and `rebuild` repairs them."""

import hashlib
import json
import os
import shutil
import subprocess
import time
import zipfile

import pytest

from support import artifacts as tiny
from support.command import command, torchkiln
from support.files import write_files
from support.git import commit_all
from support.repositories import answer, environment, op, says, sdist, upgrade_torch
from support.servers import served
from torchkiln.toolchain import tools

TRAIN = """
import torch, fused
from models.ops.wrapper import answer
from paper import _C, version
print(fused.answer(), answer(), _C.answer(), version.V)
"""
WRITES_VERSION = "open('paper/version.py', 'w').write('V = ' + open('VERSION').read())"
LINKS_TORCH = """
from torch.utils.cpp_extension import CppExtension as Extension
os.environ["LDFLAGS"] = "-Wl,--no-as-needed"
"""
LITERAL_SETUP = "import torch, setuptools\nsetuptools.setup(name='ops', install_requires=['kiln-dep<2'])"
JIT = "from torch.utils.cpp_extension import load\ndef more(): return load('more', ['csrc/more.cu'])\n"


@pytest.fixture
def python(tmp_path):
    return environment(tmp_path / "my env")


def kiln(python, *words, **options):
    variant = ["--variant", "cpu"] if words[0] == "install" else []
    return torchkiln(*words, "--interpreter", python, "--installer", "uv", *variant, **options)


def info(python, name):
    return next(python.parents[1].glob(f"lib/*/site-packages/{name}-*.dist-info"))


def test_a_repository_runs_after_one_command_and_a_second_does_what_is_left(tmp_path, python):
    root = op(
        tmp_path / "a paper",
        "paper",
        "paper._C",
        answer=3,
        prelude=WRITES_VERSION,
        packages=["paper"],
        files={
            "paper/__init__.py": "",
            "train.py": TRAIN,
            "VERSION": "0",
            "requirements.txt": "torch==1.5\n-f wheels\nplain",
        },
    )
    tiny.write_wheel(root / "wheels", "plain", "1", {"plain.py": ""})
    op(
        root / "models/ops",
        "attention",
        "attn_cuda",
        answer=2,
        files={"wrapper.py": "from .attn_cuda import *"},
    )
    op(root / "submodules/fused", "fused", answer="broken")
    op(root / "examples/unused", "unused")
    write_files(root, {".gitmodules": '[submodule "v"]\n\tpath = viewer\n'})
    (root / "viewer").mkdir()
    first = kiln(python, "install", ".", cwd=root, status=1)
    assert first.stderr.index("viewer is an empty git submodule") < first.stderr.index("compile ...")
    assert "error: fused: the build failed at answer.h:1" in first.stderr and "unused has an" in first.stderr
    assert says(python, "import plain, attn_cuda") == ""

    write_files(root, {"submodules/fused/answer.h": "#define ANSWER 1\n", "VERSION": "4"})
    second = kiln(python, "install", ".", "--json", cwd=root)
    assert json.loads(second.stdout)["installed"].keys() == {"attention", "fused", "paper"}
    assert says(python, TRAIN, cwd=root) == "1 2 3 4"
    assert not list(root.glob("submodules/**/*.so"))


def test_a_folder_is_built_again_whatever_its_build_reads(tmp_path, python):
    """No pattern finds this variable or this file in the script, and no compiler opens the file."""
    prelude = f"""
from_outside = open({str(tmp_path / "number")!r}).read()
open('answer.h', 'w').write(f"#define ANSWER ({{from_outside}} + {{os.getenv('with_more'.upper(), 0)}})")
"""
    op(tmp_path / "paper/ops", "ops", prelude=prelude)
    answers = []
    for number, variables in (("1", {}), ("2", {}), ("2", {"WITH_MORE": 10})):
        write_files(tmp_path, {"number": number})
        kiln(python, "install", tmp_path / "paper", "--wheelhouse", tmp_path / "house", **variables)
        answers.append(answer(python, "ops"))
    assert answers == ["1", "2", "12"] and not (tmp_path / "house").exists()


def test_a_listed_release_is_kept_until_its_commit_or_a_switch_changes(tmp_path, python):
    prelude = "open('answer.h', 'a').write('#define MORE ' + os.getenv('WITH_MORE', '0'))"
    first = commit_all(remote := op(tmp_path / "remote", "ops", answer="(1 + MORE)", prelude=prelude))
    second = commit_all(write_files(remote, {"answer.h": "#define ANSWER (2 + MORE)\n"}))
    found = []
    for commit, variables in ((first, {}), (first, {}), (second, {}), (second, {"WITH_MORE": 10})):
        write_files(tmp_path, {"r.txt": f"ops @ git+{remote.as_uri()}@{commit}"})
        said = kiln(python, "install", "-r", "r.txt", "--no-test", cwd=tmp_path, **variables).stdout
        found.append((answer(python, "ops"), "keep ops" in said))
    assert found == [("1", False), ("1", True), ("2", False), ("12", False)]
    assert "10" not in json.loads((info(python, "ops") / "torchkiln-origin.json").read_text())["env"].values()


def test_an_empty_submodule_that_is_listed_and_a_namesake_are_named(tmp_path, python):
    root = write_files(
        tmp_path / "paper", {".gitmodules": "[submodule]\npath = knn", "requirements.txt": "./knn\npip"}
    )
    (root / "knn").mkdir()
    op(root / "one", "ops", answer=1), op(root / "two", "ops", answer=2)
    said = kiln(python, "install", root, "--dry-run", status=2).stderr
    assert "knn (requirements.txt:1) is an empty git submodule\nfix:   git submodule update" in said
    assert "are both named ops" in said and said.count("error: ") == 2


def test_extensions_are_built_wherever_they_turn_up_in_the_order_of_their_needs(tmp_path, python):
    pypi = tmp_path / "pypi"
    sdist(pypi, op(tmp_path / "deep", "kiln-deep", answer=1), "kiln-deep")
    sdist(pypi, op(tmp_path / "listed", "kiln-listed", answer=2), "kiln-listed")
    tiny.write_wheel(
        tmp_path / "wheels", "kiln-plain", "1", {"kiln_plain.py": ""}, ["Requires-Dist: kiln-deep"]
    )
    needs = "import kiln_listed; open('answer.h', 'w').write(f'#define ANSWER {kiln_listed.answer() + 10}')"
    system = '[build-system]\nrequires = ["setuptools", "torch", "kiln-listed"]'
    op(
        tmp_path / "last",
        "last",
        prelude=needs,
        files={"pyproject.toml": system},
        extras_require={"x": ["kiln-plain"]},
    )
    with served(pypi) as url:
        write_files(tmp_path, {"r.txt": f"--extra-index-url {url}\n-f wheels\n./last[x]\nkiln-listed"})
        refused = kiln(python, "install", "-r", "r.txt", "--no-test", cwd=tmp_path, status=2)
        assert "kiln-deep compiles against torch" in refused.stderr and "add --build" in refused.stderr
        assert answer(python, "kiln_listed") == "2" and "No module" in answer(python, "last")
        kiln(python, "install", "-r", "r.txt", "--no-test", "--build", cwd=tmp_path)
    assert (answer(python, "last"), answer(python, "kiln_deep")) == ("12", "1")


def test_rebuild_repairs_from_the_same_code_and_guesses_no_origin(tmp_path, python):
    switch = "open('answer.h', 'w').write('#define ANSWER ' + os.environ['VALUE'])"
    folder, commit = (
        op(tmp_path / "folder", "folder", prelude=switch),
        op(tmp_path / "remote/ops", "remote", answer=2).parent,
    )
    first = commit_all(commit)
    variables = ("--env", "VALUE=17", "--env", "API_TOKEN=sesame")
    kiln(
        python, "install", folder, f"remote @ git+{commit.as_uri()}#subdirectory=ops", *variables, "--no-test"
    )
    origin = json.loads((info(python, "remote") / "direct_url.json").read_text())
    assert origin == {
        "url": commit.as_uri(),
        "vcs_info": {"vcs": "git", "commit_id": first},
        "subdirectory": "ops",
    }
    assert "sesame" not in "".join(file.read_text() for file in info(python, "folder").glob("*.json"))
    assert "every extension fits" in kiln(python, "rebuild").stdout

    commit_all(write_files(commit, {"ops/answer.h": "#define ANSWER 3\n"}))
    shutil.copytree(
        info(python, "remote"), orphan := info(python, "remote").with_name("orphan-2.5.dist-info")
    )
    (orphan / "METADATA").write_text("Name: orphan\nVersion: 2.5\nRequires-Dist: torch==2.11.*\n")
    for name in ("direct_url.json", "torchkiln-origin.json"):
        (orphan / name).unlink()
    upgrade_torch(python)
    assert "fix: torchkiln rebuild" in answer(python, "folder")
    assert "torchkiln rebuild folder" in torchkiln("doctor", "--interpreter", python, status=1).stdout
    said = kiln(python, "rebuild", "--no-test", status=1).stderr
    assert "torchkiln install orphan==2.5 --build" in said
    assert (answer(python, "folder"), answer(python, "remote")) == ("17", "2")

    op(folder, "folder", version="2.0")
    assert "now has version 2.0" in kiln(python, "rebuild", "folder", status=1).stderr


@pytest.mark.slow
def test_rebuild_repairs_what_pip_and_an_editable_install_left(tmp_path, python):
    by_pip = op(tmp_path / "by_pip", "by-pip", answer=1, prelude=LINKS_TORCH)
    pip = [python, "-m", "pip", "install", "-q", "--no-deps"]
    subprocess.run([*pip, "setuptools", "--ignore-installed", "--target", tmp_path / "tools"], check=True)
    built = torchkiln(
        "run",
        "--interpreter",
        python,
        "--variant",
        "cpu",
        "--",
        *pip,
        "--no-build-isolation",
        by_pip,
        PYTHONPATH=tmp_path / "tools",
    )
    assert says(python, "import torch, by_pip") == "", built.stderr
    (installer := info(python, "by_pip") / "INSTALLER").write_text("conda\n")
    assert "every extension fits" in kiln(python, "rebuild").stdout
    installer.write_text("pip\n")
    kiln(python, "install", "-e", edited := op(tmp_path / "edited", "edited", answer=2))
    assert says(python, "import edited; print(edited.__file__)").startswith(str(edited))
    upgrade_torch(python)
    # As after a copy of the environment, the files' times tell nothing.
    os.utime(info(python, "torch"), (0, 0))
    write_files(edited, {"answer.h": "#define ANSWER 3\n"})
    kiln(python, "rebuild", "--variant", "cpu")
    kiln(python, "rebuild", "edited")
    assert info(python, "by_pip").name == "by_pip-1.0+cpu.torch2.12.dist-info"
    assert (answer(python, "by_pip"), answer(python, "edited")) == ("1", "3")


@pytest.mark.slow
def test_a_url_that_gives_another_package_is_refused(tmp_path, python):
    said = kiln(
        python, "install", f"wanted @ {op(tmp_path / 'p', 'other').as_uri()}", "--no-test", status=1
    ).stderr
    assert "gives the package other, and not wanted" in said and "No module" in answer(python, "other")


def test_pins_and_hashes_bind_what_is_built_too(tmp_path, python):
    sha256 = sdist(tmp_path / "pypi", op(tmp_path / "ops", "ops"), "ops")
    archive = tmp_path / "pypi/ops/ops-1.0.tar.gz"
    sha512 = hashlib.sha512(archive.read_bytes()).hexdigest()

    def plan(text, status):
        write_files(tmp_path, {"r.txt": text})
        done = kiln(python, "install", "-r", "r.txt", "--dry-run", cwd=tmp_path, status=status)
        return done.stdout + done.stderr

    assert "ops==2.0 (r.txt:2) is asked for" in plan("./ops\nops==2.0", 1)
    assert "build ops 1.0" in plan(f"{archive} --hash=sha512:{sha512}", 0)
    assert "not a stated hash" in plan(f"{archive.as_uri()}#sha256={sha256[::-1]}", 2)
    with served(tmp_path / "pypi") as url:
        assert "not a stated hash" in plan(f"{url}/ops/{archive.name}#md5={'0' * 32}", 2)
        assert "has no --hash" in plan(f"--require-hashes\n{url}/ops/{archive.name}", 2)


def test_the_downgrade_that_a_projects_requirements_bring_is_in_the_plan(tmp_path, python):
    old, new = (tiny.write_wheel(tmp_path / "wheels", "kiln-dep", one, {"kiln_dep.py": ""}) for one in "12")
    kiln(python, "install", new)
    write_files(project := op(tmp_path / "ops", "ops"), {"setup.py": LITERAL_SETUP})
    assert (
        "then downgrade kiln-dep 2 to 1"
        in kiln(python, "install", project, "-f", old.parent, "--dry-run").stdout
    )


@pytest.mark.slow
def test_a_listed_name_is_built_again_for_other_options(tmp_path, python):
    switch = "open('answer.h', 'w').write('#define ANSWER ' + os.getenv('VALUE', '1'))"
    sdist(tmp_path / "pypi", op(tmp_path / "ops", "kiln-ops", prelude=switch), "kiln-ops")
    write_files(tmp_path, {"r.txt": "-f pypi/kiln-ops\nkiln-ops==1.0"})
    found = []
    for words in ([], ["--env", "VALUE=2"], ["--env", "VALUE=2"]):
        said = kiln(python, "install", "-r", "r.txt", "--no-test", *words, cwd=tmp_path).stdout
        found.append((answer(python, "kiln_ops"), "build kiln-ops" in said))
    assert found == [("1", True), ("2", True), ("2", False)]


@pytest.mark.slow
def test_an_editable_repository_at_another_revision_is_refused(tmp_path, python):
    first = commit_all(remote := op(tmp_path / "remote", "ops", answer=1))
    second = commit_all(write_files(remote, {"answer.h": "#define ANSWER 2\n"}))
    kiln(python, "install", "-e", f"git+{remote.as_uri()}@{first}#egg=ops", "--no-test")
    said = kiln(python, "install", "-e", f"git+{remote.as_uri()}@{second}#egg=ops", status=2).stderr
    assert f"check out {second}" in said and answer(python, "ops") == "1"


def test_an_op_with_no_name_that_is_imported_by_a_string_beside_unreadable_files(tmp_path, python):
    importer = "import importlib\nanswer = importlib.import_module('.nms_cuda', __package__).answer"
    project = op(tmp_path / "paper/lib/nms", "x", "nms_cuda", files={"__init__.py": importer})
    write_files(project, {"setup.py": (project / "setup.py").read_text().replace("name='x', ", "")})
    files = {"template/pyproject.toml": "{{ name }}", "requirements.txt": "numpy=1.19.2=py38_0"}
    root = write_files(tmp_path / "paper", files)
    assert "requirements.txt:1" in kiln(python, "install", root, "--no-test", status=2).stderr
    assert says(python, "from lib.nms import answer; print(answer())", cwd=root) == "42"


@pytest.mark.slow
def test_a_package_that_is_installed_during_a_kill_has_its_origin(tmp_path, python):
    words = ("install", op(tmp_path / "ops", "ops"), "--interpreter", python, "--variant", "cpu", "--no-test")
    with subprocess.Popen(command(*words), stderr=subprocess.PIPE) as child:
        while not list(python.parents[1].glob("lib/*/site-packages/ops*")):
            assert child.poll() is None
            time.sleep(0.002)
        child.kill()
    assert f"build ops 1.0, from {tmp_path}/ops" in kiln(python, "rebuild", "ops", "--dry-run").stdout


def test_a_project_with_its_sources_elsewhere_is_built_here(python):
    assert "build diffadam" in kiln(python, "install", "./pkg", "--dry-run").stdout


def test_a_wheelhouse_serves_only_the_same_release_and_switches_and_only_whole_wheels(tmp_path):
    prelude = "open('answer.h', 'w').write('#define ANSWER ' + os.getenv('VALUE', '1'))"
    house = tmp_path / "house"
    sdist(tmp_path / "pypi", op(tmp_path / "ops", "ops", prelude=prelude), "ops")

    def install(name, **variables):
        python = environment(tmp_path / name / "env")
        archive = shutil.copy(tmp_path / "pypi/ops/ops-1.0.tar.gz", tmp_path / name)
        said = kiln(python, "install", archive, TORCHKILN_WHEELHOUSE=house, **variables).stderr
        return "compile ..." in said, answer(python, "ops")

    assert [install("first"), install("second"), install("third", VALUE=5)] == [
        (True, "1"),
        (False, "1"),
        (True, "5"),
    ]
    for wheel in house.rglob("*.whl"):
        with zipfile.ZipFile(wheel) as shared:
            assert not any(str(tmp_path).encode() in shared.read(name) for name in shared.namelist())
        wheel.write_bytes(wheel.read_bytes()[:-1] + b"!")
    assert install("fourth") == (True, "1")


def test_the_authors_wheel_is_taken_if_it_fits_and_loads(tmp_path, python):
    """Their wheel answers 7, and the source 42."""
    sdist(tmp_path / "pypi", op(tmp_path / "theirs", "ops", answer=7), "ops")
    kiln(python, "install", tmp_path / "pypi/ops/ops-1.0.tar.gz", "--wheelhouse", tmp_path / "house")
    (wheel,) = tmp_path.glob("house/*/*/*.whl")
    write_files(tmp_path, {"site/2.11.html": f'<a href="{wheel.name.replace("+", "%2B")}"></a>'})
    shutil.copy(wheel, tmp_path / "site")
    op(tmp_path / "source", "ops")
    site = python.parents[1] / "lib/python3.11/site-packages"
    write_files(site, {"torch/version.py": (site / "torch/version.py").read_text() + "\ncuda = ''\n"})
    with served(tmp_path / "site") as url:
        recipe = 'name = "ops"\n[source]\npath = "../../source"\nversion = "1.0"\n'
        recipe += f'wheels = ["{url}/{{torch}}.html"]'
        write_files(tmp_path, {"recipes/ops/recipe.toml": recipe})

        def install(*words):
            done = torchkiln(
                "install", "ops", "--interpreter", python, "--installer", "uv", *words, cwd=tmp_path
            )
            return done.stderr, answer(python, "ops")

        said, given = install()
        origin = json.loads((info(python, "ops") / "direct_url.json").read_text())
        assert given == "7" and origin["url"] in said and origin["archive_info"]["hashes"]["sha256"] in said
        assert install("--no-binary", "--no-test")[1] == "42"
        assert "authors" not in "".join(install("--env", "FAST=1", "--dry-run"))
        library = {
            "ops.cpython-311-x86_64-linux-gnu.so": next(site.glob("ops*.so"))
            .read_bytes()
            .replace(b"PyLong_FromLong", b"PyLong_FromLung")
        }
        tiny.write_wheel(tmp_path, "ops", "1.0+cpu.torch2.11", library).rename(tmp_path / "site" / wheel.name)
        said, given = install("--no-test")
        assert given == "42" and "no wheel of its authors fits" in said


def test_a_package_that_compiles_at_first_use_installs_and_outlasts_its_torch(tmp_path, python):
    setup = "from setuptools import setup\nsetup(name='jit', version='1', packages=['jit'])  # for CUDA"
    project = write_files(
        tmp_path / "jit", {"setup.py": setup, "jit/__init__.py": JIT, "jit/csrc/more.cu": ""}
    )
    said = torchkiln("install", project, "--interpreter", python, "--cuda-arch", "9.0", "--no-test").stderr
    assert "`torchkiln run -- COMMAND`" in said and "jit/csrc/more.cu" in said and "install -e" in said
    upgrade_torch(python)
    assert says(python, "import jit") == ""


@pytest.mark.slow
def test_only_a_project_that_skipped_its_own_kernels_is_refused(tmp_path, python):
    words = ("--interpreter", python, "--cuda-arch", "9.0")
    torchkiln("install", op(tmp_path / "host", "host", files={"examples/other.cu": ""}), *words)
    skips = op(tmp_path / "skips", "skips", prelude="kernels = ['k.cu'] if False else []", files={"k.cu": ""})
    assert "has kernels and skipped them" in torchkiln("install", skips, *words, status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["path", "git"])
def test_a_uv_project_keeps_its_extension_through_uv_sync(tmp_path, kind):
    """Its torch is a wheel of a few lines that lead to the real one."""
    real = environment(tmp_path / "real").parents[1] / "lib/python3.11/site-packages"
    tiny.write_wheel(
        tmp_path / "wheels", "torch", "2.11.0", {"real.pth": str(real)}, ["Requires-Dist: setuptools"]
    )
    project = tmp_path / "paper"
    # It stands for torch's headers, whose change setuptools does not notice.
    write_files(tmp_path, {"outside.h": "#define ANSWER 1\n"})
    header = {"answer.h": f'#include "{tmp_path}/outside.h"\n'}
    commit_all(op(project / "ops", "ops", prelude="import torch.utils.cpp_extension", files=header))
    source = '{ path = "ops" }' if kind == "path" else f'{{ git = "{(project / "ops").as_uri()}" }}'
    lines = [
        '[project]\nname = "paper"\nversion = "1"',
        'requires-python = "==3.11.*"\ndependencies = ["torch", "ops"]',
        '[tool.uv]\nno-build-isolation-package = ["ops"]',
        f'[tool.uv.sources]\nops = {source}\ntorch = {{ path = "../wheels/torch-2.11.0-py3-none-any.whl" }}',
    ]
    write_files(project, {"pyproject.toml": "\n".join(lines)})
    variables = {"UV_CACHE_DIR": str(tmp_path / "uv"), "UV_SYSTEM_CERTS": "1", "VIRTUAL_ENV": None}
    python = project / ".venv/bin/python"

    def sync():
        plain = {name: value for name, value in (os.environ | variables).items() if value}
        done = subprocess.run([tools.uv(), "sync"], cwd=project, env=plain, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return answer(python, "ops")

    torchkiln("install", ".", "--variant", "cpu", cwd=project, **variables)
    write_files(tmp_path, {"outside.h": "#define ANSWER 2\n"})
    assert sync() == "1"
    torchkiln("rebuild", "ops", "--variant", "cpu", cwd=project, **variables)
    assert sync() == "2"
    if kind == "path":
        write_files(tmp_path, {"outside.h": "#define ANSWER 3\n"})
        torchkiln("install", ".", "--variant", "cpu", cwd=project, **variables)
    expected = sync()
    assert expected == {"path": "3", "git": "2"}[kind]
    shutil.rmtree(tmp_path / "uv")
    assert sync() == expected
