"""One wheel for many torches (the stable ABI), and for many Pythons (abi3)."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.binaries import real_wheel
from support.command import FOR_CPU, torchkiln
from support.projects import tiny_project
from support.torch_index import environment_with_real_torch
from support.wheels import member, only_wheel
from torchkiln.packages.metadata import read_metadata

STABLE = '[tool.torchkiln]\nbuild.torch-abi = "stable"\n'
STABLE_CALL = (
    'extern "C" int aoti_torch_dtype_float32();\nint dtype() { return aoti_torch_dtype_float32(); }\n'
)
UNSTABLE_CALL = "namespace at { int get_num_threads(); }\nint threads() { return at::get_num_threads(); }\n"


def calling(folder, code, recipe=""):
    project = tiny_project(folder / "tiny", files={"pyproject.toml": recipe} if recipe else None)
    with (project / "module.cpp").open("a") as source:
        source.write(code)
    return project


@pytest.fixture
def scaffolded(tmp_path):
    torchkiln("init", "square", "--stable-abi", cwd=tmp_path)
    return tmp_path / "square"


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_a_stable_wheel_installs_and_imports_under_later_torches_only(scaffolded, tmp_path):
    edit(scaffolded / "pyproject.toml", '">=2.11"', '"2.11"')
    torchkiln("build", "--variant", "cpu", "--builder", "native", cwd=scaffolded)
    wheel = only_wheel(scaffolded / "dist")
    assert wheel.name.startswith("square-0.1.0+cpu.torch2.11.stable-py3-none-")
    metadata = member(wheel, "/METADATA").decode()
    assert "Requires-Dist: torch>=2.11\n" in metadata and "<3." not in metadata
    assert json.loads(torchkiln("audit", wheel, "--json").stdout)["stable_abi"] == {str(wheel): "2.10"}
    code = ["-c", "import square, torch; print(square.squareplus(torch.zeros(1)).item())"]
    later = environment_with_real_torch(tmp_path / "later", "2.19.0+cu130")
    torchkiln("install", "square", "--index", scaffolded / "dist", "--interpreter", later, "--variant", "cpu")
    assert subprocess.run([later, *code], capture_output=True, text=True).stdout == "1.0\n"
    assert '"ok": true' in torchkiln("doctor", "--json", "--interpreter", later).stdout
    older = environment_with_real_torch(tmp_path / "older", "2.10.0+cu130")
    zipfile.ZipFile(wheel).extractall(tmp_path / "older/lib/python3.11/site-packages")
    assert (
        "built for torch 2.11 or later"
        in subprocess.run([older, *code], capture_output=True, text=True).stderr
    )


@pytest.mark.slow
def test_the_cuda_wheel_passes_under_the_oldest_and_the_newest_torch(scaffolded):
    torchkiln("build", "--variant", "cu130", "--builder", "native", cwd=scaffolded)
    newest = json.loads(torchkiln("matrix", "--torch", "latest", "--json", cwd=scaffolded).stdout)["cells"][0]
    results = json.loads(torchkiln("test", "--json", cwd=scaffolded).stdout)["results"]
    passed = [
        one["torch"].partition("+")[0] for one in results if one["outcome"] == "passed" and not one["gpu"]
    ]
    assert passed == ["2.11.0", newest["torch"]]


@pytest.mark.parametrize("line", ["#include <ATen/core/Tensor.h>", "at::Tensor twice(at::Tensor x);"])
def test_the_compiler_finds_an_unstable_use(line, scaffolded):
    (scaffolded / "csrc/ops.cpp").write_text(f"{line}\n")
    done = torchkiln("build", *FOR_CPU, cwd=scaffolded, status=1)
    assert "unstable-symbol" in done.stderr


def test_the_audit_finds_an_unstable_use(tmp_path):
    done = torchkiln("build", calling(tmp_path, UNSTABLE_CALL, STABLE), *FOR_CPU, cwd=tmp_path, status=1)
    assert "unstable-symbol: tiny_native" in done.stderr and "at::get_num_threads()" in done.stderr
    assert not list(tmp_path.glob("dist/**/*.whl"))


def test_a_pinned_build_that_would_qualify_says_so(tmp_path):
    done = torchkiln("build", calling(tmp_path, STABLE_CALL), *FOR_CPU, "--no-test", cwd=tmp_path)
    assert 'with torch-abi = "stable", it would serve' in done.stdout


@pytest.mark.parametrize(
    ("key", "oldest"),
    [("torchaudio", "2.11"), ("xformers", "2.10"), ("torchvision-0.26", None), ("torchvision-0.13", None)],
)
def test_our_verdicts_agree_with_torch_abi_audit(key, oldest, tmp_path, kiln):
    wheel = real_wheel(key)
    zipfile.ZipFile(wheel).extractall(tmp_path)
    command = [Path(sys.executable).with_name("torch-abi-audit"), tmp_path / read_metadata(wheel).name]
    theirs = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert theirs[theirs.index("ABI:") + 1] == ("STABLE" if oldest else "UNSTABLE")
    assert not oldest or theirs[theirs.index("torch:") + 1] == f"{oldest}.0"
    assert kiln("audit", wheel, "--json").json["stable_abi"].get(str(wheel)) == oldest


def test_an_abi3_wheel_is_built_once_for_all_its_pythons(tmp_path):
    project = tiny_project(tmp_path / "tiny", files={"setup.cfg": "[bdist_wheel]\npy_limited_api = cp39\n"})
    edit(project / "setup.py", '["module.cpp"])', '["module.cpp"], py_limited_api=True)')
    first = torchkiln("build", project, *FOR_CPU, "--python", "3.13", "--python", "3.12", cwd=tmp_path)
    wheel = only_wheel(tmp_path / "dist")
    content = wheel.read_bytes()
    assert ("-cp39-abi3-" in wheel.name, first.stdout.count("served by py3.11's wheel")) == (True, 2)
    again = torchkiln("build", project, *FOR_CPU[:4], "--python", "3.10", "--builder", "native", cwd=tmp_path)
    assert ("served by py3.11's wheel" in again.stdout, wheel.read_bytes()) == (True, content)

    pythons = (*FOR_CPU[:4], "--python", "3.10,3.11,3.12", "--json")
    assert len(json.loads(torchkiln("matrix", project, *pythons, "--shards", 9).stdout)["shards"]) == 1
    left = torchkiln("matrix", project, *pythons, "--skip-published", tmp_path / "dist")
    assert json.loads(left.stdout)["cells"] == []


def test_a_recipes_own_label_is_read_through_the_record(tmp_path):
    project = calling(tmp_path, UNSTABLE_CALL, '[tool.torchkiln]\nbuild.label = "t{torch_digits}"\n')
    assert "tiny==1.0+t211" in torchkiln("build", project, *FOR_CPU, "--no-test", cwd=tmp_path).stdout
    wheel = only_wheel(tmp_path / "dist")
    assert "(cpu; torch 2.11): ok" in torchkiln("audit", wheel).stdout
    python = environment_with_real_torch(tmp_path / "env", "2.12.0+cu130")
    flags = ("--index", tmp_path / "dist", "--interpreter", python)
    assert "built for torch 2.11, not 2.12" in torchkiln("install", "tiny", *flags, status=1).stdout
    zipfile.ZipFile(wheel).extractall(tmp_path / "env/lib/python3.11/site-packages")
    refusal = subprocess.run([python, "-c", "import tiny"], capture_output=True, text=True).stderr
    assert "tiny 1.0+t211 was built for torch 2.11" in refusal
    assert '"tiny==1.0" -f <index>/whl/torch2.12/cu130/' in refusal
    other = ("--variant", "cu130", "--torch", "2.11", "--python", "3.11", "--cuda-arch", "8.0")
    edit(project / "setup.py", "if torch.cuda.is_available():", "if True:")
    clash = torchkiln("build", project, *other, "--builder", "native", cwd=tmp_path, status=2)
    assert "would both be tiny-1.0+t211" in clash.stderr
