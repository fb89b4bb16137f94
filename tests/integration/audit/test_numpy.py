"""`numpy-abi`, against what really happens under NumPy 1 and NumPy 2."""

import subprocess

import pytest

from support.binaries import conda_package, real_wheel, wheel
from support.command import OLD_TORCH
from support.wheels import check_file, environment
from torchkiln.archives.unpack import unpack
from torchkiln.toolchain import layers

USES_THE_C_API = """
#include <numpy/arrayobject.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C() { import_array(); return PyModule_Create(&definition); }
"""


@pytest.fixture(scope="module")
def numpy_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numpy")
    unpack(real_wheel("numpy-2-cp310"), folder)
    return folder


@pytest.fixture
def old_torch(tmp_path):
    """torch 1.12 with NumPy 1, and the folder of the environment's own packages."""
    folder = tmp_path / "old"
    return environment(folder, **OLD_TORCH).python, layers.python("3.10").site_packages(folder)


@pytest.fixture
def only_numpy_2(tmp_path, numpy_2):
    python = layers.python("3.10")
    return layers.new_environment(python, tmp_path / "new", [numpy_2]), python.site_packages(tmp_path / "new")


def works(python, code):
    return subprocess.run([python, "-Bc", code], capture_output=True).returncode == 0


def compiled_against(binaries, python):
    ask = "import numpy, sysconfig; print(numpy.get_include(), sysconfig.get_path('include'), sep='\\n')"
    folders = subprocess.run([python, "-Bc", ask], capture_output=True, text=True, check=True).stdout
    library = binaries.library(USES_THE_C_API, *(f"-I{folder}" for folder in folders.splitlines()))
    return {"ext/__init__.py": b"import torch\nfrom . import _C\n", "ext/_C.so": library}


def severities(findings):
    return [finding.severity for finding in findings if finding.code == "numpy-abi"]


def diagnosed(kiln, python):
    findings = kiln("doctor", "--interpreter", python, "--json").json["findings"]
    return {finding["path"]: finding for finding in findings if finding["severity"] == "error"}


def test_code_for_numpy_1_must_exclude_numpy_2(binaries, old_torch, only_numpy_2, tmp_path):
    old, new = (compiled_against(binaries, python) for python, _ in (old_torch, only_numpy_2))
    for files, requires, expected in (
        (old, [], ["error"]),
        (old, ["numpy >=1.21"], ["error"]),
        (old, ["numpy <2"], []),
        (new, ["numpy"], []),
    ):
        packages = (
            wheel(tmp_path, files, "1.0", requires=requires),
            conda_package(tmp_path, files, depends=requires),
        )
        for path in packages:
            assert severities(check_file(path)) == severities(check_file(path, ours=True)) == expected


def test_doctor_goes_by_the_numpy_that_is_installed(kiln, binaries, old_torch, only_numpy_2, tmp_path):
    python, site = only_numpy_2
    binaries.install_torch(site)
    for built_with, fails in ((python, False), (old_torch[0], True)):
        files = compiled_against(binaries, built_with)
        unpack(wheel(tmp_path, files, "1.0", requires=["numpy<2"]), site)
        found = diagnosed(kiln, python)
        assert (list(found), works(python, "import ext")) == (["ext/_C.so"] * fails, not fails)
    assert "NumPy 2.2.6 is installed" in found["ext/_C.so"]["message"]
    assert '-m pip install "numpy<2"' in found["ext/_C.so"]["fix"]


def test_an_old_torch_beside_numpy_2(kiln, old_torch, numpy_2, monkeypatch):
    python, code = old_torch[0], "import torch; torch.ones(1).numpy()"
    assert (diagnosed(kiln, python), works(python, code)) == ({}, True)
    monkeypatch.setenv("PYTHONPATH", str(numpy_2))
    (finding,) = diagnosed(kiln, python).values()
    assert (finding["code"], finding["path"], works(python, code)) == ("numpy-abi", "torch", False)
    assert finding["fix"].startswith(f'run: {python} -m pip install "numpy<2"')


@pytest.mark.parametrize(("version", "fails"), [("2.2.2+cpu", True), ("2.3.0+cpu", False)])
def test_a_torch_whose_files_do_not_tell_goes_by_its_release(kiln, binaries, only_numpy_2, version, fails):
    binaries.install_torch(only_numpy_2[1], version)
    assert list(diagnosed(kiln, only_numpy_2[0])) == ["torch"] * fails


@pytest.mark.parametrize(("key", "fails"), [("cython-numpy-1", True), ("cython-numpy-2", False)])
def test_another_projects_cython_module(kiln, only_numpy_2, key, fails):
    python, site = only_numpy_2
    assert severities(check_file(real_wheel(key))) == ["error"] * fails
    assert kiln("audit", real_wheel(key), "--interpreter", python).status == fails
    unpack(real_wheel(key), site)
    assert works(python, "import cftime") != fails


def test_an_old_pybind11_is_told_from_a_new_one():
    old, new = real_wheel("old-pybind11"), real_wheel("new-pybind11")
    assert (severities(check_file(old)), severities(check_file(old, ours=True))) == (["warning"], ["error"])
    assert severities(check_file(new, ours=True)) == []


@pytest.mark.slow
def test_an_old_pybind11_imports_under_numpy_2_and_gives_wrong_arrays(
    kiln, binaries, old_torch, only_numpy_2, tmp_path
):
    ask = (
        "import sysconfig, torch; print(sysconfig.get_path('include')); print(torch.__path__[0] + '/include')"
    )
    folders = subprocess.run([old_torch[0], "-Bc", ask], capture_output=True, text=True, check=True).stdout
    source = """#include <pybind11/numpy.h>
    PYBIND11_MODULE(_C, module) { module.def("make", [] { return pybind11::array_t<double>(3); }); }"""
    library = binaries.library(source, *(f"-I{folder}" for folder in folders.splitlines()))
    path = wheel(tmp_path, {"ext/_C.so": library}, "1.0", requires=["numpy", "torch"])
    for (python, site), is_right in ((old_torch, True), (only_numpy_2, False)):
        unpack(path, site)
        assert works(python, "import ext._C")
        assert works(python, "import ext._C; assert ext._C.make().strides == (8,)") == is_right
    binaries.install_torch(site)
    assert "warning [numpy-abi] ext/_C.so" in kiln("doctor", "--interpreter", python).out
