"""doctor, with a small compiled torch, and a compiled mock for the NVIDIA driver's libraries."""

import dataclasses
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.binaries import wheel
from torchkiln import doctor
from torchkiln.archives.unpack import unpack
from torchkiln.host import gpu, interpreter, toolkit

DRIVER = """
#include <stdio.h>
extern "C" {
int cuInit(unsigned) { return STATUS; }
int cuDriverGetVersion(int* version) { *version = CUDA; return 0; }
int cuGetErrorName(int, const char** name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char* name, int size, int) { snprintf(name, size, "Test GPU"); return 0; }
int cuDeviceGetAttribute(int* to, int which, int) { *to = which == 75 ? ARCH / 10 : ARCH % 10; return 0; }
int nvmlInit_v2() { return 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { snprintf(text, size, "555.42.02"); return 0; }
}
"""


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path):
    for name in ("CUDA_HOME", "CUDA_PATH", "CPATH", "CXX", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", str(tmp_path / "no-programs"))
    monkeypatch.setattr(toolkit, "DEFAULT_HOME", str(tmp_path / "usr-local-cuda"))


@pytest.fixture
def plug_in(binaries, monkeypatch, tmp_path):
    def plug(arch=90, cuda=13000, status=0):
        library = binaries.library(DRIVER, f"-DARCH={arch}", f"-DCUDA={cuda}", f"-DSTATUS={status}")
        (tmp_path / "driver").mkdir(exist_ok=True)
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            shutil.copy(library, tmp_path / "driver" / name)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "driver"))

    return plug


@pytest.fixture
def diagnose(kiln, env):
    def run():
        done = kiln("doctor", "--interpreter", env.python, "--json")
        assert done.status == (0 if done.json["ok"] else 1)
        return {**done.json, "by_code": {finding["code"]: finding for finding in done.json["findings"]}}

    return run


def test_no_gpu_and_no_torch_are_no_errors(diagnose, kiln, binaries, env):
    found = diagnose()
    assert (found["ok"], found["torch"], found["gpus"], list(found["by_code"])) == (
        True,
        None,
        [],
        ["no-torch"],
    )
    assert found["cuda_home"] == {"path": None, "found_by": None}
    binaries.install_torch(env.site)
    found = diagnose()
    assert (found["findings"], found["torch"]["cuda"], found["torch"]["cxx11_abi"]) == ([], "13.0", True)
    assert kiln("doctor", "--interpreter", env.folder).out.endswith("\nok\n")


@pytest.mark.parametrize(
    ("source", "said"),
    [("raise OSError('libx.so: no such file')", "libx.so"), ("import os; os.abort()", "signal 6")],
)
def test_a_torch_that_does_not_import(diagnose, binaries, env, source, said):
    binaries.install_torch(env.site, fails=source)
    found = diagnose()
    assert (found["ok"], found["torch"]["version"]) == (False, "2.11.0+cu130")
    assert said in found["by_code"]["torch-import-fails"]["message"]


def test_what_is_no_interpreter(kiln, tmp_path):
    for exe in (tmp_path / "absent", "/bin/true", tmp_path):
        assert kiln("doctor", "--interpreter", exe).status == 2


def test_the_toolkit_is_found_in_torchs_order(diagnose, binaries, env, monkeypatch):
    binaries.install_torch(env.site)
    Path(toolkit.DEFAULT_HOME).mkdir()
    assert diagnose()["cuda_home"] == {"path": toolkit.DEFAULT_HOME, "found_by": "default"}
    monkeypatch.setenv("PATH", str(binaries.toolkit / "bin"))
    monkeypatch.setenv("CXX", str(binaries.gxx))
    monkeypatch.setenv("CPATH", str(toolkit.find_header(binaries.toolkit, "cuda_runtime.h").parent))
    found = diagnose()
    assert found["cuda_home"] == {"path": str(binaries.toolkit), "found_by": "PATH"}
    assert (found["nvcc"]["version"], found["compiler"]["version"][:3], found["findings"]) == (
        "13.0",
        "11.",
        [],
    )
    for name in ("CUDA_PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, f"/no/{name}")
        found = diagnose()
        assert found["cuda_home"] == {"path": f"/no/{name}", "found_by": name}
        assert (found["ok"], found["nvcc"], list(found["by_code"])) == (True, None, ["bad-cuda-home"])


def test_another_nvcc_matters_only_for_compiling(diagnose, binaries, env, monkeypatch):
    binaries.install_torch(env.site, "2.11.0+cu128")
    monkeypatch.setenv("CUDA_HOME", str(binaries.toolkit))
    monkeypatch.setenv("CPATH", str(toolkit.find_header(binaries.toolkit, "cuda_runtime.h").parent))
    found = diagnose()
    assert (found["ok"], list(found["by_code"])) == (True, ["nvcc-mismatch", "no-compiler"])
    monkeypatch.setenv("CXX", f"{binaries.gxx} -U__GNUC__ -D__GNUC__=99")
    assert "accepts none after gcc 15" in diagnose()["by_code"]["compiler-too-new"]["message"]


def test_condas_cuda_counts_only_for_condas_torch(diagnose, binaries, env):
    binaries.install_torch(env.site, "1.12.1+cu116", abi=0)
    (env.folder / "conda-meta").mkdir()
    (env.folder / "conda-meta/cudatoolkit-10.2.89-h713d32c_10.json").write_text("{}")
    found = diagnose()
    assert (found["conda_cuda"], found["findings"]) == ({"package": "cudatoolkit", "version": "10.2.89"}, [])
    (env.folder / "conda-meta/pytorch-1.12.1-py3.10_cuda11.6_0.json").write_text("{}")
    assert diagnose()["by_code"]["conda-cuda-mismatch"]["fix"] == "run: conda install cudatoolkit=11.6"


def test_the_driver_is_asked(plug_in):
    plug_in(arch=120, cuda=12080)
    assert (gpu.driver(), gpu.gpus()) == (gpu.Driver("555.42.02", "12.8"), [gpu.Gpu("Test GPU", "12.0")])
    plug_in(status=803)
    assert gpu.gpus() == []
    assert "DRIVER_MISMATCH" in gpu.survey().problem
    plug_in(status=34)
    assert gpu.driver() is None


@pytest.mark.parametrize(
    ("version", "driver", "code", "fix"),
    [
        ("2.11.0+cu130", {}, None, None),
        ("2.11.0+cpu", {}, "cpu-torch", "torch==2.11.0+cu130"),
        ("2.11.0+cu130", {"cuda": 12040}, "driver-too-old", "torch==2.11.0+cu128"),
        ("2.11.0+cu130", {"arch": 61}, "missing-arch", "torch==2.11.0+cu126"),
    ],
)
def test_torch_against_the_gpu(diagnose, plug_in, binaries, env, version, driver, code, fix):
    binaries.install_torch(env.site, version)
    plug_in(**driver)
    found = diagnose()["by_code"]
    assert list(found) == ([code] if code else [])
    assert code is None or fix in found[code]["fix"]


def test_an_extension_with_no_code_for_the_gpu(diagnose, plug_in, binaries, env, tmp_path):
    binaries.install_torch(env.site)
    unpack(wheel(tmp_path, {"ext/_C.so": binaries.extension(binaries.kernels("90 ptx90"))}), env.site)
    plug_in(arch=90)
    assert diagnose()["findings"] == []
    plug_in(arch=86)
    (finding,) = diagnose()["findings"]
    assert (finding["code"], finding["severity"], finding["path"]) == ("missing-arch", "error", "ext")
    assert "Test GPU (arch 8.6, driver 555.42.02)" in finding["message"]
    assert finding["fix"] == f"run: torchkiln rebuild ext --interpreter {env.python}"


def test_a_jetson_cubin_does_not_serve_a_desktop_gpu(diagnose, plug_in, binaries, env, tmp_path):
    binaries.install_torch(env.site)
    unpack(wheel(tmp_path, {"ext/_C.so": binaries.extension(binaries.kernels("87"))}), env.site)
    plug_in(arch=89)
    assert [(row["code"], row["path"]) for row in diagnose()["findings"]] == [("missing-arch", "ext")]
    plug_in(arch=87)
    assert [(row["code"], row["path"]) for row in diagnose()["findings"]] == [("missing-arch", "torch")]


def test_ptx_that_is_newer_than_the_driver(diagnose, plug_in, binaries, env, tmp_path):
    binaries.install_torch(env.site, "2.11.0+cu128")
    files = {"ext/_C.so": binaries.extension(binaries.kernels("ptx80"))}
    unpack(wheel(tmp_path, files, "1.0"), env.site)
    plug_in(cuda=12080)
    (finding,) = diagnose()["findings"]
    assert finding["code"] == "ptx-too-new"
    assert "driver 555.42.02" in finding["message"]
    assert "580.65 or later, or run: torchkiln rebuild ext" in finding["fix"]


def test_each_extension_is_checked_against_torch(diagnose, binaries, env, tmp_path):
    binaries.install_torch(env.site)
    for name, library, requires in (
        ("fits", binaries.extension(), "torch"),
        ("stale", binaries.extension(abi=0), "torch==1.12.1"),
        ("cut", binaries.extension().read_bytes()[:4000], "torch"),
        ("unrelated", binaries.library(""), "numpy"),
    ):
        unpack(wheel(tmp_path, {f"{name}/_C.so": library}, "1.0", name=name, requires=[requires]), env.site)
    found = diagnose()
    assert {row["name"]: row["ok"] for row in found["extensions"]} == {
        "cut": False,
        "fits": True,
        "stale": False,
    }
    assert set(found["by_code"]) == {"damaged-package", "label-mismatch", "abi-mismatch", "unresolved-symbol"}
    assert found["by_code"]["abi-mismatch"]["fix"].endswith("go back to torch 1.12")


def test_a_cuda_build_without_kernels_is_told_how_to_get_them(diagnose, binaries, env, tmp_path):
    binaries.install_torch(env.site)
    unpack(wheel(tmp_path, {"ext/_C.so": binaries.extension()}), env.site)
    assert "FORCE_CUDA=1" in diagnose()["by_code"]["no-device-code"]["fix"]


def test_an_editable_install_is_checked_in_place(diagnose, binaries, env, tmp_path):
    binaries.install_torch(env.site)
    (tmp_path / "project/src/ext").mkdir(parents=True)
    (tmp_path / "project/src/ext/__init__.py").touch()
    shutil.copy(binaries.extension(abi=0), tmp_path / "project/src/ext")
    unpack(wheel(tmp_path, {}, "1.0"), env.site)
    origin = {"url": (tmp_path / "project").as_uri(), "dir_info": {"editable": True}}
    (env.site / "ext-1.0.dist-info/direct_url.json").write_text(json.dumps(origin))
    assert diagnose()["by_code"]["abi-mismatch"]["path"] == str(tmp_path / "project/src/ext/_C.so")


@pytest.mark.parametrize(
    ("name", "command"), [("My_Ext", "rebuild my-ext"), ("torchaudio", "install torchaudio")]
)
def test_the_fix_for_another_torch_is_one_command(
    diagnose, binaries, env, tmp_path, monkeypatch, name, command
):
    binaries.install_torch(env.site)
    unpack(wheel(tmp_path, {"ext/_C.so": binaries.extension(abi=0)}, "1.0", name=name), env.site)
    monkeypatch.setenv("VIRTUAL_ENV", str(env.folder))
    assert {finding["fix"] for finding in diagnose()["findings"]} == {f"run: torchkiln {command}"}


def test_a_toolkit_that_keeps_its_headers_in_targets(diagnose, binaries, env, tmp_path, monkeypatch):
    binaries.install_torch(env.site)
    headers = tmp_path / "conda/targets/x86_64-linux/include"
    headers.parent.mkdir(parents=True)
    headers.symlink_to(toolkit.find_header(binaries.toolkit, "cuda_runtime.h").parent)
    (tmp_path / "conda/bin").symlink_to(binaries.toolkit / "bin")
    monkeypatch.setenv("PATH", str(tmp_path / "conda/bin"))
    assert diagnose()["by_code"]["bad-cuda-home"]["fix"] == f"run: export CPATH={headers}"
    monkeypatch.setenv("CPATH", str(headers))
    assert "bad-cuda-home" not in diagnose()["by_code"]


def test_the_fix_for_an_executable_stack_works(binaries, env):
    binaries.install_torch(
        env.site, "1.12.1+cu102", abi=0, fails="raise ImportError('cannot enable executable stack')"
    )
    shutil.copy(binaries.library("", "-Wl,-z,execstack"), env.site / "torch/lib/libtorch_cpu.so")

    def codes(glibc):
        python = dataclasses.replace(interpreter.examine(env.python), glibc=glibc)
        return {finding.code: finding for finding in doctor.diagnose(python).findings}

    assert list(codes("2.40")) == ["torch-import-fails"]
    (finding,) = codes("2.41").values()
    assert (finding.code, finding.severity) == ("executable-stack", "error")
    program, *arguments = shlex.split(finding.fix.partition("&& ")[2].rpartition(" (")[0])
    subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True)
    assert "executable-stack" not in codes("2.41")


def test_no_compiler_is_started_on_another_system(tmp_path, monkeypatch):
    """Under Wine, starting Linux's nvcc prints a traceback."""
    (tmp_path / "bin").mkdir()
    (program := tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\ntouch {tmp_path}/started\n")
    program.chmod(0o755)
    monkeypatch.setattr(toolkit.platforms, "is_linux", lambda: False)
    assert toolkit.nvcc(toolkit.CudaHome(str(tmp_path), "PATH")) is toolkit.compiler([str(program)]) is None
    assert not (tmp_path / "started").exists()
