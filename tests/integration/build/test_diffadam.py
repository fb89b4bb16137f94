"""The main job, with real compilers and real torch: build, then install as a user would."""

import re
import subprocess
import sys
import uuid
import zipfile

import pytest

from support.command import OLD_TORCH, REPOSITORY, torchkiln
from support.projects import copy_of_repository
from support.servers import served
from support.wheels import device_code, environment, member, only_wheel, python_in, record_of, run_installed
from torchkiln import settings
from torchkiln.store import cache
from torchkiln.toolchain import tools

CELL = ("--variant", "cu116", "--torch", "1.12", "--builder", "native")
TRAIN = """
import diffadam, torch
weight = torch.ones(3, requires_grad=True)
optimizer = diffadam.AdamW([weight], lr=0.5, weight_decay=0)
weight.sum().backward()
optimizer.step()
assert torch.allclose(weight, torch.full((3,), 0.5))
print(diffadam.build_info()["variant"], torch.__version__)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    return dist, torchkiln("build", *CELL, "--dist", dist, TORCHKILN_REGISTRIES_ONLY=1).stdout


def test_the_wheel_is_labelled_pinned_and_compiled_by_its_own_cuda(built):
    wheel = only_wheel(built[0])
    assert wheel.name == "diffadam-0.1.0+cu116.torch1.12-py3-none-manylinux_2_17_x86_64.whl"
    metadata = member(wheel, "diffadam-0.1.0+cu116.torch1.12.dist-info/METADATA").decode()
    assert "\nVersion: 0.1.0+cu116.torch1.12\n" in metadata
    assert re.findall(r"Requires-Dist: torch.*", metadata) == ["Requires-Dist: torch==1.12.*"]
    assert "\nRequires-Python: <3.11,>=3.7\n" in metadata
    assert record_of(wheel)["compilers"]["nvrtc"].startswith("11.6.")
    assert device_code(wheel) == {*(f"sm_{n}" for n in (37, 50, 60, 70, 75, 80, 86)), "compute_86"}


def test_the_summary_tells_what_was_substituted_and_what_was_not_tested(built):
    dist, summary = built
    for substitution in record_of(only_wheel(dist))["substitutions"]:
        assert f"wanted {substitution['wanted']}, used {substitution['used']}" in summary
    assert f"against torch {record_of(only_wheel(dist))['torch']}" in summary
    assert "tests passed:  level import" in summary
    assert "tests not run: the GPU tests" in summary
    assert summary.count('pip install "diffadam==0.1.0+cu116.torch1.12" --only-binary diffadam') == 1
    assert "If you lack" not in summary


def test_nothing_in_the_wheel_names_the_build_machine(built):
    with zipfile.ZipFile(only_wheel(built[0])) as archive:
        for name in archive.namelist():
            for path in (settings.cache_dir(), REPOSITORY):
                assert bytes(path) not in archive.read(name), name


def test_plain_pip_installs_a_working_optimizer_over_http(built, tmp_path):
    env = environment(tmp_path, **OLD_TORCH)
    with served(built[0]) as url:
        done = python_in(env, "-m", "pip", "install", "--no-index", "diffadam", "-f", f"{url}/whl/cu116/")
    assert "Successfully installed diffadam-0.1.0+cu116.torch1.12\n" in done.stdout, done.stderr
    assert python_in(env, "-c", TRAIN).stdout == "cu116 1.12.1+cu102\n"


def test_another_torch_release_gets_the_guards_message(built, tmp_path):
    error = run_installed(only_wheel(built[0]), tmp_path, "import diffadam").stderr
    assert "was built for torch 1.12, but torch 2.11.0+cu130 is installed" in error
    assert 'pip install "diffadam==0.1.0+cu130.torch2.11"' in error
    assert "undefined symbol" not in error


def test_a_repeat_compiles_nothing(built):
    done = torchkiln("build", *CELL, "--dist", built[0], "--timings", TORCHKILN_REGISTRIES_ONLY=1)
    assert " unchanged " in done.stdout
    assert re.search(r"compiles: (\d+), of which \1 came", done.stdout)
    assert "tests passed" in done.stdout


@pytest.mark.parametrize("compiler_cache", ["warm", pytest.param("empty", marks=pytest.mark.slow)])
def test_another_folder_gives_the_same_bytes(built, tmp_path, compiler_cache):
    variables = {"TORCHKILN_REGISTRIES_ONLY": 1}
    if compiler_cache == "empty":
        variables["TORCHKILN_CACHE"] = tmp_path / "another-cache"
    folder = copy_of_repository(tmp_path / "another folder")
    assert " built " in torchkiln("build", *CELL, "--no-test", cwd=folder, **variables).stdout
    assert only_wheel(folder / "dist").read_bytes() == only_wheel(built[0]).read_bytes()
    cache.remove_tree(tmp_path / "another-cache")


def test_develop_compiles_only_what_changed_and_leaves_nothing_for_a_wheel(tmp_path):
    folder = copy_of_repository(tmp_path / "project")
    env = environment(tmp_path / "env", **OLD_TORCH)
    develop = ("develop", "--interpreter", env.python, "--cuda-arch", "7.5+PTX")
    assert "cannot build cu116" in torchkiln(*develop, "--variant", "cu116", cwd=folder, status=2).stderr
    torchkiln(*develop, cwd=folder)
    assert python_in(env, "-c", TRAIN).stdout == "cu102 1.12.1+cu102\n"
    with (folder / "csrc/cpu.cpp").open("a") as source:
        source.write(f'\nextern "C" const char* edited() {{ return "{uuid.uuid4()}"; }}\n')
    assert "compiled: cpu.cpp\n" in torchkiln(*develop, cwd=folder).stdout
    torchkiln("build", "--variant", "cpu", "--torch", "1.12", "--builder", "native", "--no-test", cwd=folder)
    assert device_code(only_wheel(folder / "dist")) == set()


@pytest.mark.slow
def test_the_four_torch_112_wheels_each_hold_their_own_compilers_code(tmp_path):
    torchkiln("build", "--torch", "1.12", "--dist", tmp_path)
    wheels = {wheel.parent.name: wheel for wheel in tmp_path.rglob("*.whl")}
    assert device_code(wheels.pop("cpu")) == set()
    releases = {"cu102": b"release 10.2,", "cu113": b"release 11.3,", "cu116": b"release 11.6,"}
    assert wheels.keys() == releases.keys()
    for variant, wheel in wheels.items():
        newest = max(arch for arch in device_code(wheel) if arch.startswith("compute"))
        assert releases[variant] in member(wheel, f"{newest}.ptx")


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_torchkiln_builds_outside_the_checkout(tmp_path, origin):
    requirement = f"git+{REPOSITORY.as_uri()}"
    if origin == "wheel":
        subprocess.run([tools.uv(), "build", "--system-certs", "--out-dir", tmp_path, REPOSITORY], check=True)
        requirement = only_wheel(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", requirement], check=True)
    folder = copy_of_repository(tmp_path / "project")
    subprocess.run([tmp_path / "env/bin/torchkiln", "build", *CELL], cwd=folder, check=True)
    assert "sm_86" in device_code(only_wheel(folder / "dist"))


@pytest.mark.slow
def test_the_readmes_install_line_works_under_python_311(tmp_path):
    torchkiln("build", "--variant", "cu116", "--dist", tmp_path / "dist")
    env = environment(tmp_path / "env", torch="1.13.1", variant="cu117")
    python_in(env, "-m", "pip", "install", "--no-index", "diffadam", "-f", tmp_path / "dist/whl/cu116")
    assert python_in(env, "-c", TRAIN).stdout == "cu116 1.13.1+cu117\n"
