"""Real cross-builds for aarch64, run under qemu."""

import json
import os
import shlex
import subprocess
import tomllib
import zipfile
from pathlib import Path

import pytest

from support.command import REPOSITORY, torchkiln
from support.files import write_files
from support.projects import KERNEL, MODULE, plain_project, tiny_project
from support.wheels import device_code, environment, member, only_wheel, python_in, record_of
from torchkiln.model.platforms import LINUX_AARCH64
from torchkiln.toolchain import emulation

pytestmark = pytest.mark.slow
ARM = ("--platform", "aarch64", "--torch", "2.11", "--python", "3.11")
_AARCH64 = (183).to_bytes(2, "little")
CMAKE = """
cmake_minimum_required(VERSION 3.24)
project(tiny CXX CUDA)
find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
find_package(Torch REQUIRED)
include(CheckCXXSourceRuns)
check_cxx_source_runs("int main() { return !__aarch64__; }" RUNS)
if(NOT RUNS OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  message(FATAL_ERROR "this is not the target")
endif()
Python_add_library(tiny_native MODULE WITH_SOABI module.cpp kernel.cu)
target_link_libraries(tiny_native PRIVATE torch)
install(TARGETS tiny_native DESTINATION .)
"""
PYPROJECT = """
[build-system]
requires = ["scikit-build-core"]
build-backend = "scikit_build_core.build"
[project]
name = "tiny"
version = "1.0"
"""


def test_a_script_sees_the_target_and_pip_installs_the_result(tmp_path):
    prelude = """
import platform, subprocess, sysconfig
from torch.utils.cpp_extension import include_paths, library_paths
assert platform.machine() == subprocess.getoutput("uname -m") == "aarch64"
assert sysconfig.get_config_var("EXT_SUFFIX") == ".cpython-311-aarch64-linux-gnu.so"
assert "ACL_ENABLED() 1" in open(include_paths()[0] + "/ATen/Config.h").read()
for folder in (library_paths()[0], torch.__path__[0] + "/lib"):
    assert open(folder + "/libc10.so", "rb").read(20)[18] == 183
"""
    project = tiny_project(tmp_path / "project", prelude=prelude, nvcc_flags=["-Xcompiler=-march=native"])
    built = torchkiln("build", project, *ARM, "--variant", "cu130", cwd=tmp_path)
    wheel = only_wheel(tmp_path / "dist")
    assert wheel.name.endswith("_aarch64.whl")
    assert member(wheel, ".cpython-311-aarch64-linux-gnu.so")[18:20] == _AARCH64
    assert device_code(wheel) == {"sm_80", "sm_90", "sm_100", "sm_110", "sm_120", "compute_120"}
    assert record_of(wheel)["cpu_baseline"] == "armv8-a"
    assert "under emulation" in built.stdout
    [result] = (json.loads(file.read_text()) for file in tmp_path.glob("dist/whl/*/*.tests/import-*"))
    assert (result["outcome"], result["platform"], result["emulated"]) == ("passed", "linux-aarch64", True)

    env = environment(tmp_path / "env", platform="linux-aarch64")
    page = tmp_path / "dist/whl/torch2.11/cu130/index.html"
    assert (
        python_in(env, "-m", "pip", "install", "--no-index", "--no-deps", "-f", page, "tiny").returncode == 0
    )
    assert python_in(env, "-c", "import tiny; print(tiny.answer())").stdout == "42\n"


def test_a_cmake_project_finds_the_targets_torch_and_runs_its_trials(tmp_path):
    files = {"CMakeLists.txt": CMAKE, "pyproject.toml": PYPROJECT, "module.cpp": MODULE, "kernel.cu": KERNEL}
    project = write_files(tmp_path / "project", {**files, "answer.h": "#define ANSWER 42\n"})
    torchkiln("build", project, *ARM, "--variant", "cu130", "--cuda-arch", "9.0", cwd=tmp_path)
    assert member(only_wheel(tmp_path / "dist"), ".cpython-311-aarch64-linux-gnu.so")[18:20] == _AARCH64


def test_a_library_from_conda_forge_is_the_targets(tmp_path):
    header = "#include <stdio.h>\n#include <jpeglib.h>\n#define ANSWER !jpeg_std_error(new jpeg_error_mgr)\n"
    files = {
        "answer.h": header,
        "pyproject.toml": '[tool.torchkiln.build]\nconda-requires = ["libjpeg-turbo"]',
    }
    project = plain_project(tmp_path / "project", prelude='options.update(libraries=["jpeg"])', files=files)
    torchkiln("build", project, *ARM, "--variant", "cpu", cwd=tmp_path)
    with zipfile.ZipFile(only_wheel(tmp_path / "dist")) as wheel:
        [bundled] = [name for name in wheel.namelist() if ".libs/libjpeg" in name]
        assert wheel.read(bundled)[18:20] == _AARCH64


@pytest.mark.parametrize(
    ("flag", "header", "named"),
    [
        ("-mavx2", "", "-mavx2"),
        ("-march=haswell", "", "haswell"),
        ("-O2", "#include <immintrin.h>", "immintrin.h"),
        ("-O2", "int now() { return __builtin_ia32_rdtsc(); }", "__builtin_ia32_rdtsc"),
    ],
)
def test_what_only_x86_has_is_named(tmp_path, flag, header, named):
    prelude, files = (
        f"options.update(extra_compile_args=[{flag!r}])",
        {"answer.h": f"{header}\n#define ANSWER 1"},
    )
    project = plain_project(tmp_path / "project", prelude=prelude, files=files)
    failed = torchkiln("build", project, *ARM, "--variant", "cpu", status=1, cwd=tmp_path)
    assert f"{named} is for x86 only" in failed.stderr


@pytest.mark.parametrize(
    ("recipe", "variant"), [("diffadam", "cpu"), ("diffadam", "cu130"), ("torchsort", "cpu")]
)
def test_a_real_project_passes_its_smoke_test(tmp_path, recipe, variant):
    built = torchkiln("build", recipe, *ARM, "--variant", variant, "--dist", tmp_path)
    assert "audit:         clean" in built.stdout
    assert "under emulation" in built.stdout


# In a namespace of its own, the kernel hands every aarch64 program to the emulator.
_AS_AN_ARM_HOST = r"""
mount -t binfmt_misc none "$1" && printf '%s' ":arm:M:18:\xb7\x00::$2:P" >"$1/register" &&
  shift 2 && exec "$@"
"""


@pytest.fixture
def on_arm(tmp_path):
    """Runs torchkiln itself under emulation, in an environment with a small torch."""
    emulator = shlex.join(emulation.fetch(LINUX_AARCH64).command)
    script = f'#!/bin/sh\nfile=$1 name=$2; shift 2\nexec {emulator} -0 "$name" "$file" "$@"\n'
    write_files(tmp_path, {"emulate": script, "binfmt/.keep": ""})
    (tmp_path / "emulate").chmod(0o755)
    start = ["unshare", "-Urm", "sh", "-c", _AS_AN_ARM_HOST, "-", tmp_path / "binfmt", tmp_path / "emulate"]
    if subprocess.run([*start, "true"], capture_output=True).returncode:
        pytest.skip("it needs user namespaces and Linux 6.7, which gives each one its own binfmt_misc")
    requires = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    env = environment(tmp_path / "env", "2.10.0", "cpu", platform="linux-aarch64", requires=requires)
    layer = Path(python_in(env, "-c", "import uv; print(uv.find_uv_bin())").stdout).parents[1]
    variables = {
        **os.environ,
        "PYTHONPATH": str(REPOSITORY / "src"),
        "VIRTUAL_ENV": str(tmp_path / "env"),
        "PATH": f"{layer}/bin:{os.environ['PATH']}",
    }

    def run(*arguments):
        command = [*start, env.python, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_torchkiln_on_an_arm_host_builds_and_installs_natively(on_arm, tmp_path):
    project = plain_project(tmp_path / "project")
    on_arm("-m", "torchkiln", "install", project)
    assert on_arm("-c", "import tiny; print(tiny.answer())") == "42\n"
    [record] = tmp_path.glob("env/lib/*/site-packages/tiny-*/torchkiln.json")
    assert json.loads(record.read_text())["cell"]["platform"] == "linux-aarch64"
    assert "2.10.0" in on_arm("-m", "torchkiln", "doctor")
    assert "tiny_native" in on_arm(
        "-m", "torchkiln", "inspect", *tmp_path.glob("env/lib/*/*/tiny_native*.so")
    )

    on_arm("-m", "pip", "uninstall", "--yes", "tiny")
    write_files(project, {"answer.h": "#define ANSWER 7"})
    on_arm("-m", "torchkiln", "develop", project)
    assert on_arm("-I", "-c", "import tiny; print(tiny.answer())") == "7\n"
