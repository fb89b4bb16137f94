"""`install` and `develop` in the environments and layouts that people have."""

import json
import subprocess
import sys

import pytest

from support.command import torchkiln
from support.conda_users import CondaUser
from support.files import write_files
from support.git import commit_all
from support.projects import MODULE, plain_project, tiny_project
from support.torch_index import environment_with_real_torch

CMAKE = {
    "pyproject.toml": """
[build-system]
requires = ["scikit-build-core", "torch"]
build-backend = "scikit_build_core.build"
[project]
name = "tiny"
version = "2.0"
""",
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.24)
project(tiny CXX)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Torch REQUIRED)
find_library(BINDINGS torch_python PATHS ${TORCH_INSTALL_PREFIX}/lib REQUIRED)
file(GLOB sources *.cpp *.cu)
Python_add_library(tiny_native MODULE WITH_SOABI ${sources})
target_link_libraries(tiny_native PRIVATE ${TORCH_LIBRARIES} ${BINDINGS})
install(TARGETS tiny_native DESTINATION .)
""",
    "module.cpp": MODULE,
    "tiny/__init__.py": "import torch\nfrom tiny_native import answer\n",
}


def answer(python):
    return int(subprocess.check_output([python, "-c", "import torch, tiny; print(tiny.answer())"]))


@pytest.fixture
def python(tmp_path):
    return environment_with_real_torch(tmp_path / "own", "2.11.0+cu130")


@pytest.mark.slow
def test_beside_conda_forges_pytorch_with_no_activation(tmp_path):
    wanted = ("python=3.11", "pytorch=*=cpu_generic*", "pip")
    CondaUser(tmp_path / "home").run("micromamba", "create", "-p", tmp_path / "env", *wanted)
    python = tmp_path / "env/bin/python"
    header = '#include <c10/core/Device.h>\n#define ANSWER c10::Device("cuda:{}").index()\n'
    with_setuptools = tiny_project(tmp_path / "a", files={"answer.h": header.format(3)})
    with_cmake = write_files(tmp_path / "b", CMAKE | {"answer.h": header.format(4)})
    for project, expected in ((with_setuptools, 3), (with_cmake, 4)):
        torchkiln("install", project, "--interpreter", python)
        assert answer(python) == expected


@pytest.mark.slow
def test_cmake_gets_the_glibc_that_build_uses_and_no_false_abi_mismatch(tmp_path, python):
    files = {
        "answer.h": "extern PyObject* THPVariableClass;\n#define ANSWER (THPVariableClass != nullptr)\n",
        "kernel.cu": "__global__ void nothing() {}",
    }
    project = write_files(tmp_path / "p", CMAKE | files)
    torchkiln("install", project, "--interpreter", python, TORCH_CUDA_ARCH_LIST="9.0")
    (record,) = (tmp_path / "own").glob("lib/*/site-packages/tiny-*/torchkiln.json")
    assert (answer(python), json.loads(record.read_bytes())["compilers"]["sysroot"]) == (1, "2.28")


@pytest.mark.slow
def test_a_project_whose_sources_lie_above_it(tmp_path, python):
    prelude = 'options["include_dirs"] = [os.path.abspath(__file__ + "/../../../include")]'
    project = plain_project(tmp_path / "top/bindings/torch", prelude=prelude)
    files = {"include/core.h": "int core();", "src/core.cpp": "int core() { return 7; }"}
    script = (project / "setup.py").read_text().replace('"module.cpp"', '"module.cpp", "../../src/core.cpp"')
    write_files(project, {"setup.py": script, "answer.h": "#include <core.h>\n#define ANSWER core()\n"})
    commit_all(write_files(tmp_path / "top", files))
    torchkiln(
        "install", "./bindings/torch", "--interpreter", python, "--variant", "cpu", cwd=tmp_path / "top"
    )
    assert answer(python) == 7


def test_develop_takes_the_active_environment_though_its_own_has_a_torch(
    kiln, tmp_path, python, env, monkeypatch
):
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("VIRTUAL_ENV", str(env.folder))
    assert f"{env.python} has no torch" in kiln("develop", plain_project(tmp_path / "p")).err
