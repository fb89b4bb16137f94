"""Whole projects of earlier years, under `install` and `build`."""

import json
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from support.command import FOR_CPU, FOR_CU130, torchkiln
from support.files import contents, write_files
from support.projects import MODULE, plain_project, tiny_project
from support.torch_index import environment_with_real_torch
from torchkiln.index import tree

OLD_HEADER = "#include <TH/TH.h>\n#define ANSWER THMax(1, 42)\n"


@pytest.fixture
def python(tmp_path):
    return environment_with_real_torch(tmp_path / "env", "2.11.0+cu130")


def install(project, python, *more, **options):
    return torchkiln("install", project, "--interpreter", python, "--variant", "cpu", *more, **options)


def answer(python):
    return int(subprocess.check_output([python, "-c", "import tiny_native; print(tiny_native.answer())"]))


def built(project, dist, *more):
    said = torchkiln("build", project, "--dist", dist, "--no-test", *more).stderr
    (artifact,) = tree.artifacts(dist)
    return artifact, said


def test_a_port_is_told_and_recorded_also_when_the_cache_serves_the_compile(tmp_path):
    project = plain_project(tmp_path / "p", files={"answer.h": OLD_HEADER})
    before = contents(project)
    first, again = (built(project, tmp_path / name, *FOR_CPU) for name in ("first", "again"))
    for artifact, said in (first, again):
        assert artifact.record.ports == ("thc",) and said.count("ported: ") == 1 and "(answer.h:1" in said
    assert first[0].sha256 == again[0].sha256 and contents(project) == before
    said = torchkiln("build", project, *FOR_CPU, "--no-port", "--dist", tmp_path / "none", status=1).stderr
    assert "the build failed at answer.h:1" in said and "--torch 1.10 --variant cu113" in said


def test_a_modern_projects_wheel_is_the_same_with_no_port(tmp_path):
    project, arch = tiny_project(tmp_path / "p"), ("--cuda-arch", "9.0")
    ported, _ = built(project, tmp_path / "a", *FOR_CU130, *arch)
    plain, _ = built(project, tmp_path / "b", *FOR_CU130, *arch, "--no-port", "--rebuild")
    assert ported.sha256 == plain.sha256


def test_a_script_gets_removed_modules_and_what_it_forgot_to_require(tmp_path):
    prelude = """
import distutils.core, imp, pkg_resources
import numpy.distutils.extension, numpy.distutils.misc_util
from Cython.Build import cythonize
try:
    import numpy.distutils.system_info
    raise SystemExit("a script that can do without a module gets none")
except ImportError:
    pass
assert numpy.distutils.misc_util.get_numpy_include_dirs() == [numpy.get_include()]
assert pkg_resources.get_distribution("torch").parsed_version > pkg_resources.parse_version("2")
version = imp.load_source("about", "about.py").VERSION
"""
    system = '[build-system]\nrequires = ["setuptools>=82"]\nbuild-backend = "setuptools.build_meta"'
    files = {
        "about.py": "VERSION = '3.1'",
        "pyproject.toml": system,
        "setup.cfg": "[options]\npython_requires = >=3.6.*",
    }
    project = plain_project(tmp_path / "p", prelude=prelude, files=files)
    artifact, _ = built(project, tmp_path / "dist", "--variant", "cpu", "--torch", "2.11", "--python", "3.12")
    assert artifact.version.startswith("3.1+")
    assert artifact.record.ports == ("old-specifiers", "removed-modules", "undeclared-requirements")


def test_an_error_of_cythons_keeps_its_line(tmp_path, python):
    prelude = "from Cython.Build import cythonize\ncythonize('old.pyx')"
    project = plain_project(tmp_path / "p", prelude=prelude, files={"old.pyx": "\ncdef gone_t x\n"})
    assert "the build failed at old.pyx:2" in install(project, python, status=1).stderr


def test_cmake_4_takes_an_old_minimum(tmp_path, python):
    files = {
        "pyproject.toml": '[build-system]\nrequires = ["scikit-build-core", "cmake>=4"]\n'
        'build-backend = "scikit_build_core.build"\n[project]\nname = "tiny"\nversion = "1"',
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(tiny CXX)\nadd_subdirectory(old)\n"
        "find_package(Python COMPONENTS Interpreter Development.Module)\n"
        "Python_add_library(tiny_native MODULE WITH_SOABI module.cpp)\n"
        "install(TARGETS tiny_native DESTINATION .)",
        "old/CMakeLists.txt": "cmake_minimum_required(VERSION 2.8)",
        "module.cpp": MODULE,
        "answer.h": "#define ANSWER 42",
    }
    assert (
        "CMake 4 refuses (old/CMakeLists.txt:1)" in install(write_files(tmp_path / "p", files), python).stderr
    )
    assert answer(python) == 42


def test_config_settings_reach_the_script_and_no_deps_fetches_nothing(tmp_path, python):
    prelude = """
import sys
flags = [word for word in sys.argv if word.startswith("--with-")]
sys.argv[:] = [word for word in sys.argv if word not in flags]
options["define_macros"] = [("ANSWER", str(len(flags)))]
"""
    project = plain_project(tmp_path / "p", prelude=prelude, install_requires=["torchkiln-no-such-package"])
    settings = ("--config-settings", "--build-option=--with-a", "-C--build-option=--with-b")
    install(project, python, *settings, "--no-deps")
    assert answer(python) == 2
    assert "NAME=VALUE" in install(project, python, "-C", "--with-a", status=2).stderr


def test_python_code_that_fails_is_installed_and_its_line_is_named(tmp_path, python):
    project = plain_project(
        tmp_path / "p", files={"tiny/__init__.py": "import os\nfrom torch._six import inf\n"}
    )
    done = install(project, python, "--json")
    assert json.loads(done.stdout)["ok"] and answer(python) == 42
    file, line = re.search(
        r"does not import, at (\S+):(\d+) \(from torch._six import inf\): Module", done.stderr
    ).groups()
    assert "torch._six" in Path(file).read_text().splitlines()[int(line) - 1] and "was removed" in done.stderr


@pytest.mark.parametrize(
    "fault", ['PyErr_SetString(PyExc_RuntimeError, "an unknown type"); return nullptr;', "abort();"]
)
def test_a_module_that_does_not_load_is_not_installed(tmp_path, python, fault):
    files = {"module.cpp": MODULE.replace("return PyModule_Create", f"{fault} return PyModule_Create")}
    project = plain_project(tmp_path / "p", files={**files, "tiny/__init__.py": ""})
    assert "does not load" in install(project, python, status=1).stderr
    assert not list(python.parents[1].glob("lib/*/site-packages/tiny*"))


@pytest.mark.parametrize(
    ("lost", "prelude"), [("answer.h", ""), ("module.cpp", ""), ("NOTES.md", "open('NOTES.md')")]
)
def test_an_sdist_that_lacks_a_file_is_called_that(tmp_path, python, lost, prelude):
    project = plain_project(tmp_path / "p", prelude=prelude, files={"PKG-INFO": "Name: tiny\nVersion: 1.0\n"})
    (project / lost).unlink(missing_ok=True)
    with tarfile.open(tmp_path / "tiny-1.0.tar.gz", "w:gz") as sdist:
        sdist.add(project, "tiny-1.0")
    assert f"the sdist lacks {lost}" in install(tmp_path / "tiny-1.0.tar.gz", python, status=1).stderr
