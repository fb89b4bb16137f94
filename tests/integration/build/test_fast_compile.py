"""A fast compile against a plain one, with real compilers."""

import json
import re
import zipfile

import pytest

from support.command import FOR_CU130, FOR_OLD_CPU, torchkiln
from support.files import write_files
from support.kernels import kernels_of
from support.projects import KERNEL, MODULE, tiny_project


def with_torchs_header(folder, code):
    answer = f"#include <ATen/Functions.h>\n{code}\n"
    return tiny_project(folder / "tiny", files={"answer.h": answer})


def build(project, *words, cell=FOR_OLD_CPU, dist="dist", **options):
    return torchkiln("build", project, *cell, "--dist", project.parent / dist, *words, **options)


def wheel_in(folder):
    (wheel,) = folder.glob("whl/*/*.whl")
    return wheel


def record_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return json.loads(archive.read(next(n for n in archive.namelist() if n.endswith("torchkiln.json"))))


def test_the_record_says_which_way_was_used(tmp_path):
    project = with_torchs_header(tmp_path, "#define ANSWER sizeof(at::Scalar)")
    assert "module.cpp (pruned)" in build(project, "--timings", "--rebuild").stdout
    assert record_of(wheel_in(tmp_path / "dist"))["fast_compile"] is True
    said = build(project, "--timings", "--no-fast-compile", "--rebuild").stdout
    assert "fast compile:  off" in said and "(pruned)" not in said
    assert record_of(wheel_in(tmp_path / "dist"))["fast_compile"] is False


def test_an_error_is_that_of_the_plain_compile(tmp_path):
    project = with_torchs_header(tmp_path, "#define ANSWER at::zeros_liek()")
    errors = [
        re.findall(r".*error: .zeros_liek.*", build(project, *flags, status=1).stderr)
        for flags in ((), ["--no-fast-compile"])
    ]
    assert errors[0] == errors[1]
    assert "did you mean 'zeros_like'" in errors[0][0]


@pytest.mark.parametrize("part", ["0/3", "4/3", "1", "a/b", ""])
def test_a_part_that_is_none_is_refused(part):
    assert "write 1/3" in torchkiln("build", "diffadam", "--part", part, status=2).stderr


def test_a_workflows_parts_need_a_remote_cache_and_fit_githubs_limit(tmp_path):
    words = ("matrix", "diffadam", "--parts", "128", "--github-output", tmp_path / "outputs")
    assert "ccache-remote" in torchkiln(*words, status=2, TORCHKILN_CCACHE_REMOTE=None).stderr
    torchkiln(*words, TORCHKILN_CCACHE_REMOTE=f"file:{tmp_path}")
    outputs = dict(line.split("=", 1) for line in (tmp_path / "outputs").read_text().splitlines())
    assert json.loads(outputs["parts"]) == list(range(1, 129))
    assert len(json.loads(outputs["shards"])) == 2


@pytest.mark.slow
def test_a_cell_built_in_three_parts_is_the_wheel_of_one_built_whole(tmp_path):
    kernels = {
        f"k{n}.cu": KERNEL.replace("__global__", "namespace { __global__").replace(
            "}\nvoid launch", f"}} }}\nvoid l{n}"
        )
        for n in range(3)
    }
    project = tiny_project(tmp_path / "tiny", files=kernels)
    setup = project / "setup.py"
    setup.write_text(setup.read_text().replace('"kernel.cu"', f'"kernel.cu", *{list(kernels)}'))

    def job(name, *words, **variables):
        options = ("--cuda-arch", "8.0;9.0", "--no-test", "--env", f"CCACHE_DIR={tmp_path / name}-ccache")
        return build(project, *options, *words, cell=FOR_CU130, dist=name, **variables).stdout

    shared = {"TORCHKILN_CCACHE_REMOTE": f"file:{tmp_path}/shared"}
    counts = [
        re.search(r"(\d+) compiled", job(f"part{n}", "--part", f"{n}/3", **shared))[1] for n in (1, 2, 3)
    ]
    assert counts == ["2", "2", "1"]
    assert not list(tmp_path.glob("part*/**/*.whl"))
    assert "compiles: 5, of which 5 came from ccache" in job("joined", "--timings", **shared)
    assert "of which 0 came" in job("whole", "--timings")
    assert wheel_in(tmp_path / "joined").read_bytes() == wheel_in(tmp_path / "whole").read_bytes()


TRAPS = {
    # It has no bindings, and would compile without torch's casters and macros.
    "module.cpp": """
#include <pybind11/pybind11.h>
#include <torch/extension.h>
pybind11::object ones() { return pybind11::cast(torch::ones({2})); }
bool has_cuda() { return torch::cuda::device_count() > 0; }
int version() {
#if TORCH_VERSION_MAJOR >= 1 && defined(PYBIND11_VERSION_MAJOR) && PY_MAJOR_VERSION == 3
  return TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR;
#endif
  return 0;
}
""",
    "kernel.cu": """
#include <torch/extension.h>
pybind11::object ones();
int version();
template <class T> __global__ void shift(T* x) {
#if __CUDA_ARCH__ >= 800 && TORCH_VERSION_MAJOR >= 1
  *x += TORCH_VERSION_MINOR;
#endif
  *x = abs(*x) + c10::Half(*x);
}
template <class T> void launch(torch::Tensor x) { shift<<<1, 1>>>(x.data_ptr<T>()); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("only_instantiated_here", &launch<float>);
  m.def("ones", &ones);
  m.def("version", &version);
}
""",
    "tiny/__init__.py": """
import torch, tiny_native
assert tiny_native.ones().tolist() == [1, 1]
major, minor = map(int, torch.__version__.split(".")[:2])
assert tiny_native.version() == major * 100 + minor
""",
}
OLD_CUDA = ("--variant", "cu117", "--torch", "1.13", "--python", "3.11", "--builder", "native")


@pytest.mark.slow
@pytest.mark.parametrize("cell", [FOR_CU130, OLD_CUDA], ids=["cu130", "cu117"])
def test_what_depends_on_the_whole_header_behaves_as_when_built_plainly(cell, tmp_path):
    project = tiny_project(tmp_path / "tiny", files=TRAPS)
    options = ("--cuda-arch", "8.0", "--env", f"CCACHE_DIR={tmp_path}/ccache")
    said = build(project, *options, "--timings", cell=cell, dist="fast").stdout
    assert "kernel.cu (pruned)" in said and "module.cpp (pruned)" in said and "tests passed" in said
    build(project, *options, "--no-fast-compile", "--no-test", cell=cell, dist="plain")
    fast, plain = (kernels_of(wheel_in(tmp_path / way)) for way in ("fast", "plain"))
    assert fast == plain
    assert any("shiftIf" in name for _, name, _ in fast)


@pytest.mark.slow
def test_a_file_without_pythons_headers_is_compiled_once_for_every_python(tmp_path):
    kernel = f"#include <torch/types.h>\n{KERNEL}auto like(at::Tensor x) {{ return torch::empty_like(x); }}"
    project = tiny_project(tmp_path / "tiny", files={"kernel.cu": kernel, "module.cpp": MODULE})
    options = ("--cuda-arch", "9.0", "--timings", "--no-test", "--env", f"CCACHE_DIR={tmp_path}/ccache")
    assert "kernel.cu (pruned)" in build(project, *options, cell=FOR_CU130).stdout
    for python in ("3.10", "3.13"):
        assert "kernel.cu (ccache)" in build(project, *options, cell=for_python(python)).stdout


def for_python(version):
    return [word.replace("3.11", version) for word in FOR_CU130]


@pytest.mark.slow
@pytest.mark.parametrize("factor", ["PY_MINOR_VERSION", "FROM_HEADER"])
def test_what_only_a_device_pass_sees_is_never_taken_from_another_build(tmp_path, factor):
    kernel = f"""
#include <Python.h>
#ifdef __CUDA_ARCH__
#include "device.h"
#define FACTOR {factor}
#else
#define FACTOR 0
#endif
{KERNEL.replace("*= 2", "*= FACTOR")}"""
    project = tiny_project(tmp_path / "tiny", files={"kernel.cu": kernel})
    options = ("--cuda-arch", "9.0", "--timings", "--no-test", "--env", f"CCACHE_DIR={tmp_path}/ccache")
    found = []
    for number, (version, value) in enumerate([("3.11", 3), ("3.10", 3), ("3.10", 5)]):
        write_files(project, {"device.h": f"#define FROM_HEADER {value}\n"})
        build(project, *options, cell=for_python(version), dist=f"dist{number}")
        found.append(kernels_of(wheel_in(tmp_path / f"dist{number}")))
    first, other_python, other_header = found
    assert (first != other_python, other_python != other_header) == (
        factor != "FROM_HEADER",
        factor == "FROM_HEADER",
    )
