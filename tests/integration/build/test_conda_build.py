"""Real conda-build against conda-forge's pytorch, then real conda as a user would type it."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from support import artifacts as tiny
from support.cells import cell_of
from support.command import REPOSITORY, command, torchkiln
from support.conda_users import STEP, CondaUser
from support.files import contents, write_files
from support.git import commit_all, git
from support.projects import MODULE, copy_of_repository, plain_project, tiny_project
from support.servers import served
from torchkiln import settings
from torchkiln.archives.unpack import unpack
from torchkiln.index import tree
from torchkiln.toolchain import conda, conda_tools

CPU = ("--format", "conda", "--variant", "cpu", "--torch", "1.12", "--python", "3.10")
SITE = "lib/python3.10/site-packages"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conda")
    torchkiln("build", *CPU, "--dist", folder / "dist")
    (artifact,) = tree.artifacts(folder / "dist")
    unpack(folder / "dist" / artifact.path, folder / "files")
    return folder / "dist", artifact, folder / "files"


def test_the_package_is_labelled_pinned_guarded_and_tested(built):
    dist, artifact, files = built
    assert artifact.path == "conda/linux-64/diffadam-0.1.0-cpu_torch1.12_py310_0.conda"
    entry = json.loads((dist / "conda/linux-64/repodata.json").read_bytes())["packages.conda"][artifact.file]
    assert entry["sha256"] == artifact.sha256
    assert [spec for spec in entry["depends"] if "torch" in spec] == ["pytorch 1.12.* cpu*"]
    assert entry["track_features"] == "diffadam-cpu"
    assert (artifact.record.builder, artifact.record.torch) == ("conda-build", "1.12.1+cpu")
    assert json.loads((files / "info/torchkiln.json").read_bytes())["cxx11_abi"] is True
    assert "_torchkiln_guard" in (files / SITE / "diffadam/__init__.py").read_text()
    assert [(result.level, result.outcome) for result in artifact.results] == [("import", "passed")]


def test_the_list_of_files_is_true_and_nothing_names_this_machine(built):
    files = built[2]
    content = {
        path.relative_to(files).as_posix(): path.read_bytes() for path in files.rglob("*") if path.is_file()
    }
    listed = {entry["_path"]: entry["sha256"] for entry in json.loads(content["info/paths.json"])["paths"]}
    assert listed == {
        name: hashlib.sha256(data).hexdigest()
        for name, data in content.items()
        if not name.startswith("info/")
    }
    assert f"{SITE}/diffadam/__pycache__/__init__.cpython-310.pyc" in listed
    for trace in (str(settings.cache_dir()), f"{REPOSITORY}/", "_h_env", "conda.anaconda.org", "file://"):
        assert not [name for name, data in content.items() if trace.encode() in data], trace


def test_the_printed_line_gives_a_working_optimizer(built, tmp_path):
    user = CondaUser(tmp_path)
    with served(built[0]) as url:
        lines = tiny.install_lines(built[1], url)
        user.type(lines[1])
    if conda_tools.stack_repair(cell_of("diffadam", "1.12.1", "cpu", "3.10", "conda")):
        user.type(f'eval "$(conda shell.posix activate diffadam-cpu)" && {lines[3]}')
    assert user.step(tmp_path / "envs/diffadam-cpu") == "cpu"


@pytest.mark.slow
def test_micromamba_installs_it_by_name(built, tmp_path):
    user = CondaUser(tmp_path)
    with served(built[0]) as url:
        user.run("micromamba", "create", "-n", "mine", "-c", f"{url}/conda", "-c", "conda-forge", "diffadam")
    assert user.step(tmp_path / "envs/mine") == "cpu"


@pytest.mark.slow
def test_a_second_build_gives_the_same_bytes(built, tmp_path):
    recipe = copy_of_repository(tmp_path) / "recipes/diffadam"
    # Part of the cache's key, and of no artifact.
    with (recipe / "conda_build_config.yaml").open("a") as file:
        file.write(f"# {tmp_path}\n")
    assert "conda-build ..." in torchkiln("build", *CPU, "--no-test", cwd=tmp_path).stderr
    assert [artifact.sha256 for artifact in tree.artifacts(tmp_path / "dist")] == [built[1].sha256]


@pytest.mark.slow
def test_a_failing_test_section_keeps_the_package_out(tmp_path):
    meta = copy_of_repository(tmp_path) / "recipes/diffadam/meta.yaml"
    meta.write_text(meta.read_text().replace("  commands:\n", "  commands:\n    - python -m not_installed\n"))
    done = torchkiln("build", *CPU, cwd=tmp_path, status=1)
    assert "No module named not_installed" in done.stdout + done.stderr
    assert not list(tmp_path.glob("dist/**/*.conda"))


@pytest.mark.slow
def test_a_bare_folder_gets_a_recipe_and_its_text_stays_text(tmp_path):
    summary = "{{ 7 * 7 }} {% if %} # [win]"
    project = tiny_project(tmp_path / "tiny", files={"tiny/cli.py": "def main():\n    print('hello')\n"})
    extra = (
        f'"six>=1.10"], description={summary!r}, entry_points={{"console_scripts": ["tiny=tiny.cli:main"]}}'
    )
    setup = project / "setup.py"
    setup.write_text(setup.read_text().replace('"torch>=1.4"]', f'"torch>=1.4", {extra}'))
    torchkiln("build", project, *CPU, "--dist", tmp_path / "dist")
    (artifact,) = tree.artifacts(tmp_path / "dist")
    assert artifact.file == "tiny-1.0-cpu_torch1.12_py310_0.conda"
    assert "six >=1.10" in artifact.repodata["depends"]
    unpack(tmp_path / "dist" / artifact.path, tmp_path / "files")
    assert json.loads((tmp_path / "files/info/about.json").read_bytes())["summary"] == summary
    assert b"_h_env" not in (tmp_path / "files/bin/tiny").read_bytes()
    user = CondaUser(tmp_path / "user")
    user.type(tiny.install_lines(artifact, str(tmp_path / "dist"))[1])
    assert user.run(tmp_path / "user/envs/tiny-cpu/bin/tiny") == "hello\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"answer.h": "#define ANSWER undeclared_name\n"}, "undeclared_name"),
        ({"pyproject.toml": '[build-system]\nrequires = ["setuptools>=9999"]\n'}, "cannot solve"),
    ],
)
def test_a_failed_build_shows_its_cause(tmp_path, files, said):
    done = torchkiln("build", tiny_project(tmp_path / "tiny", files=files), *CPU, cwd=tmp_path, status=1)
    assert said in done.stdout + done.stderr


META = """
package: {name: tiny, version: "2.5"}
build:
  script: $PYTHON -m pip install . --no-deps --no-build-isolation
requirements:
  build:
    - {{ compiler('cxx') }}
    - {{ stdlib('c') }}
  host:
    - python
    - pip
    - setuptools
    - numpy <2
  run:
    - python
extra:
  note: tr0ub4dor
"""


@pytest.mark.slow
@pytest.mark.parametrize("own_recipe", [False, True])
def test_nothing_of_the_host_gets_in_unannounced(tmp_path, own_recipe):
    prelude = """
import numpy, subprocess
print(os.environ)
version = subprocess.check_output(["git", "describe", "--tags"], text=True)[1:].strip()
options.update(include_dirs=[numpy.get_include()], extra_compile_args=["-march=native"])
"""
    module = MODULE.replace("{ return PyModule_Create", "{ import_array(); return PyModule_Create")
    files = {
        "module.cpp": "#include <Python.h>\n#include <numpy/arrayobject.h>\n" + module,
        "pyproject.toml": '[build-system]\nrequires = ["setuptools", "numpy<2"]\n',
        **({"meta.yaml": META} if own_recipe else {}),
    }
    project = plain_project(tmp_path / "top/python", prelude=prelude, files=files)
    commit_all(project.parent)
    git(project, "tag", "v2.5")
    header = write_files(tmp_path, {"h.h": 'const char* text = "first";'}) / "h.h"
    words = (
        "--env",
        "DB_PASS=tr0ub4dor",
        "--env",
        f"CPPFLAGS=-include {header}",
        "--dist",
        tmp_path / "dist",
    )
    assert "-march=native became x86-64" in torchkiln("build", project, *CPU, *words).stdout
    (artifact,) = tree.artifacts(tmp_path / "dist")
    assert artifact.version == "2.5"
    assert "numpy <2" in artifact.repodata["depends"]
    unpack(tmp_path / "dist" / artifact.path, tmp_path / "files")
    log = max(settings.cache_dir().glob("logs/tiny-*-conda-2*.log"), key=lambda log: log.stat().st_mtime)
    assert b"tr0ub4dor" not in b"".join([*contents(tmp_path / "files").values(), log.read_bytes()])

    write_files(project, {"notes.txt": "stray"})
    assert " unchanged " in torchkiln("build", project, *CPU, *words).stdout
    header.write_text('const char* text = "second";')
    torchkiln("build", project, *CPU, *words, "--no-test")
    assert tree.artifacts(tmp_path / "dist")[0].sha256 != artifact.sha256


@pytest.mark.slow
def test_a_cuda_package_holds_its_own_cudas_kernels(tmp_path):
    torchkiln("build", "--format", "conda", "--variant", "cu116", "--dist", tmp_path)
    (artifact,) = tree.artifacts(tmp_path)
    assert artifact.file == "diffadam-0.1.0-cu116_torch1.11_py39_0.conda"
    assert {"pytorch 1.11.* cuda112*", "cudatoolkit 11.6.*"} <= set(artifact.repodata["depends"])
    assert artifact.record.compilers["nvrtc"].startswith("11.6.")
    torchkiln("audit", tmp_path / artifact.path, "--cuda-arch", "3.7;8.6+PTX")


MISFITS = {
    "gone": "del render.execute_download_actions",
    "changed": "package_cache_data.ProgressiveFetchExtract.execute = lambda self, needed: None",
}


@pytest.mark.slow
@pytest.mark.parametrize("misfit", MISFITS)
def test_plain_conda_build_takes_over_where_the_patches_do_not_fit(tmp_path, misfit):
    conda_tools.offer_activation("needed", "1", "", tmp_path / "root", tmp_path / "needed")
    meta = "package: {name: tiny, version: '1'}\nrequirements: {host: [needed]}\n"
    recipe = write_files(tmp_path / "recipe", {"meta.yaml": meta})
    start = (
        "import runpy; from conda_build import render; from conda.core import package_cache_data\n"
        f"{MISFITS[misfit]}\nrunpy.run_path({str(conda_tools._START_CONDA_BUILD)!r}, run_name='__main__')"
    )
    options = ("--croot", tmp_path / "root", "--override-channels", "-c", (tmp_path / "root").as_uri())
    done = subprocess.run(
        [conda.prefix(conda_tools.REQUEST).path / "bin/python", "-c", start, recipe, *options, "--no-test"],
        env={
            "HOME": str(tmp_path),
            "PATH": conda_tools.SYSTEM_PATH,
            "CONDA_PKGS_DIRS": str(tmp_path / "pkgs"),
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "running plain conda-build" in done.stdout
    assert list(tmp_path.glob("root/linux-64/tiny-1-*"))


NEW_GLIBC = "localhost/torchkiln-test-trixie"


@pytest.fixture(scope="module")
def on_new_glibc(tmp_path_factory):
    """Runs a command in Debian 13, which has glibc 2.41, with this Python and this cache."""
    if not shutil.which("podman"):
        pytest.skip("podman is not installed")
    if subprocess.run(["podman", "image", "exists", NEW_GLIBC]).returncode:
        if os.getuid() or not shutil.which("debootstrap"):
            pytest.skip("making an image of Debian 13 needs root and debootstrap")
        root = tmp_path_factory.mktemp("trixie")
        for_python = "--include=ca-certificates,libsqlite3-0,libffi8,libreadline8t64,libexpat1,libgomp1"
        subprocess.run(["debootstrap", "--variant=minbase", for_python, "trixie", root], check=True)
        subprocess.run(f"tar -c . | podman import - {NEW_GLIBC}", shell=True, cwd=root, check=True)
        shutil.rmtree(root)

    def run(variables, *words):
        folders = {
            sys.prefix,
            sys.base_prefix,
            REPOSITORY,
            settings.cache_dir(),
            tmp_path_factory.getbasetemp(),
        }
        options = [f"--volume={folder}:{folder}" for folder in (*folders, "/etc/ssl/certs")]
        options += [f"--env={name}={value}" for name, value in variables.items()]
        command = ["podman", "run", "--rm", "--network=host", f"--workdir={REPOSITORY}", *options, NEW_GLIBC]
        return subprocess.run([*command, *map(str, words)], capture_output=True, text=True)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["cpu", "cu102", "cu116"])
def test_old_pytorch_builds_and_imports_under_glibc_2_41(on_new_glibc, tmp_path, variant):
    torch = {"cpu": "1.12", "cu102": "1.10", "cu116": "1.11"}[variant]
    ours = {"TORCHKILN_CACHE": settings.cache_dir(), "PYTHONPATH": REPOSITORY / "src"}
    cell = ("--format", "conda", "--variant", variant, "--torch", torch, "--dist", tmp_path / "dist")
    done = on_new_glibc(settings.network_environment() | ours, *command("build", *cell, "--rebuild"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "tests passed" in done.stdout

    user, (artifact,) = CondaUser(tmp_path / "user"), tree.artifacts(tmp_path / "dist")
    # A copy, since the printed fix would reach the shared package cache through a hard link.
    variables = {**user.variables, "CONDA_ALWAYS_COPY": "1"}
    create, repair, _ = tiny.install_lines(artifact, str(tmp_path / "dist"))[1::2]
    inside = f'eval "$(conda shell.posix activate diffadam-{variant})"'
    step = f"cd / && python -c {shlex.quote(STEP)}"
    before = on_new_glibc(variables, "bash", "-c", f"{create} && {inside} && {step}")
    assert "cannot enable executable stack" in before.stderr
    after = on_new_glibc(variables, "bash", "-c", f"{inside} && {repair} && {step}")
    assert after.stdout.split()[-1:] == [variant], after.stderr
    shutil.rmtree(tmp_path / "user")
