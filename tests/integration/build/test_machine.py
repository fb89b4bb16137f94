"""Neither the build host's CPU nor an invented GPU reaches a wheel unannounced."""

import re
import subprocess
import tarfile

import pytest

from support.command import FOR_CU130, FOR_OLD_CPU, torchkiln
from support.files import write_files
from support.projects import KERNEL, MODULE, plain_project, tiny_project
from support.wheels import device_code, member, only_wheel, record_of
from torchkiln.model import platforms
from torchkiln.toolchain import compilers

TWO_GPUS = (*FOR_CU130, "--cuda-arch", "8.0;9.0", "--no-test")
LOOP = "void axpy(float* __restrict a, float* b, int n) { while (n--) a[n] += b[n] * a[n]; }\n"
# nvcc by hand, and no import of torch, which would triple the time.
WITH_NVCC = """
import subprocess
{}
subprocess.check_call(["nvcc", "-Xcompiler=-fPIC", "-c", "kernel.cu", *flags])
options.update(extra_objects=["kernel.o"], libraries=["cudart"])
"""
ASK = """
cap = subprocess.getoutput("nvidia-smi --query-gpu=compute_cap --format=csv,noheader").replace(".", "")
flags = ["-arch=sm_" + cap]
"""


def nvcc_project(folder, script, files=None):
    return plain_project(folder / "project", prelude=WITH_NVCC.format(script), files=files)


def uses_avx(folder):
    (folder / "library").write_bytes(member(only_wheel(folder / "dist"), ".so"))
    objdump = compilers.gcc(9, "2.17", platforms.host()).programs["objdump"]
    return bool(
        re.search(r"\tv(fm)?add", subprocess.check_output([objdump, "-d", folder / "library"], text=True))
    )


def test_the_gpu_that_torch_reports_becomes_the_cells_archs(tmp_path):
    prelude = """
import functools
arch = "-arch=sm_%d%d" % torch.cuda.get_device_capability()
CUDAExtension = lambda *a, make=CUDAExtension, **_: make(*a, extra_compile_args={"cxx": [], "nvcc": [arch]})
"""
    # A .cpp file with Thrust too, which CUDA 13 moved.
    files = {"module.cpp": "#include <thrust/complex.h>\n" + MODULE}
    project = tiny_project(tmp_path / "project", prelude=prelude, files=files)
    done = torchkiln("build", project, *TWO_GPUS, cwd=tmp_path)
    assert device_code(only_wheel(tmp_path / "dist")) == {"sm_80", "sm_90"}
    assert "archs:         sm_80, sm_90" in done.stdout
    assert "asked about, 9.0, became 8.0 9.0" in record_of(only_wheel(tmp_path / "dist"))["adjustments"][0]


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ('flags += ["-DGPU=" + cap]', "kernel.cu is compiled with other macros"),
        ('open("answer.h", "w").write("#define ANSWER " + cap)', "module.cpp is compiled with other macros"),
        ('open("tiny/gpu.py", "w").write("GPU = " + cap)', "tiny/gpu.py is different"),
    ],
)
def test_a_gpu_that_reaches_more_than_the_arch_flags_is_refused(tmp_path, script, said):
    done = torchkiln("build", nvcc_project(tmp_path, ASK + script), *TWO_GPUS, status=1, cwd=tmp_path)
    assert "gpu-dependent-build" in done.stderr
    assert said in done.stderr
    assert "upstream" not in done.stderr
    assert not (tmp_path / "dist").exists()


def test_with_a_waiver_the_script_is_told_of_the_oldest_gpu(tmp_path):
    files = {
        "recipe.toml": 'name = "tiny"\n[audit.waive]\ngpu-dependent-build = "a minimum"',
        "kernel.cu": "static_assert(GPU == 80);" + KERNEL,
    }
    torchkiln(
        "build", nvcc_project(tmp_path, ASK + 'flags += ["-DGPU=" + cap]', files), *TWO_GPUS, cwd=tmp_path
    )
    assert device_code(only_wheel(tmp_path / "dist")) == {"sm_80", "sm_90"}


@pytest.mark.parametrize("flag", ["-arch=native", "-gencode=arch=compute_60,code=sm_60"])
def test_archs_that_this_nvcc_cannot_use_become_the_cells(tmp_path, flag):
    project = nvcc_project(
        tmp_path, f'flags = ["{flag}", "-Xcompiler", "-O3,-march=native"]', {"kernel.cu": KERNEL + LOOP}
    )
    done = torchkiln("build", project, *TWO_GPUS, cwd=tmp_path)
    assert device_code(only_wheel(tmp_path / "dist")) == {"sm_80", "sm_90"}
    assert "-march=native became x86-64" in done.stdout
    assert not uses_avx(tmp_path)


def test_no_advice_leads_to_a_wheel_for_one_gpu(tmp_path):
    project = nvcc_project(tmp_path, 'flags = ["-arch=sm_90a"]')
    fix = torchkiln("build", project, *TWO_GPUS, status=1, cwd=tmp_path).stderr.partition("fix:")[2]
    assert "source.patches" in fix
    assert "--cuda-arch" not in fix


HALF = "#include <cuda_fp16.h>\n__global__ void k(__half* p, __half2* q) {{ {}; }}"


@pytest.mark.parametrize(
    ("flag", "kernel", "said"),
    [
        ("-rdc=true", KERNEL, "dlink=True"),
        ("-O3", "__device__ int f(); __global__ void k(int* p) { *p = f(); }", "-rdc=true"),
        ("-D__CUDA_NO_HALF_OPERATORS__", HALF.format("*p = *p + *p"), "-U__CUDA_NO_HALF_OPERATORS__"),
        ("-D__CUDA_NO_HALF2_OPERATORS__", HALF.format("*q = *q + *q"), "-U__CUDA_NO_HALF2_OPERATORS__"),
        ("-D__CUDA_NO_HALF_CONVERSIONS__", HALF.format("float x = *p"), "-U__CUDA_NO_HALF_CONVERSIONS__"),
        ("-O3", "#include <nvToolsExt.h>", "<nvtx3/nvToolsExt.h>"),
        ("-O3", "texture<float, 2> image;", "texture objects"),
        ("-O3", "int rate(cudaDeviceProp p) { return p.clockRate; }", "removed clockRate"),
        ("-O3", "#include <THC/THC.h>", "torch 1.11 removed"),
        ("-O3", '__global__ void k() { asm("fence.proxy.async;"); }', "GPUs before sm_90 lack"),
    ],
)
def test_advice_follows_what_the_real_tools_say(tmp_path, flag, kernel, said):
    project = nvcc_project(tmp_path, f'flags = ["{flag}"]', {"kernel.cu": kernel})
    error = torchkiln("build", project, *TWO_GPUS, "--no-port", status=1, cwd=tmp_path).stderr
    assert said in error.partition("\ncause: ")[2]


def test_an_sdist_that_lacks_a_source_file_shows_ninjas_line(tmp_path):
    project = tiny_project(tmp_path / "tiny-1.0")
    (project / "module.cpp").unlink()
    with tarfile.open(tmp_path / "tiny-1.0.tar.gz", "w:gz") as archive:
        archive.add(project, "tiny-1.0")
    error = torchkiln("build", "tiny-1.0.tar.gz", *FOR_OLD_CPU, status=1, cwd=tmp_path).stderr
    assert "ninja: error: 'module.cpp', needed by" in error
    assert "the source lacks module.cpp" in error
    assert "Error compiling objects" not in error


CPU_FLAGS = {
    "native": '["-march=native", "-mtune=native"]',
    "cpuinfo": '["-mavx2"] * ("avx2" in open("/proc/cpuinfo").read())',
    "programs": '["-mavx2"] * ("avx2" in __import__("subprocess").getoutput("lscpu; cat /proc/cpuinfo"))',
}


@pytest.mark.parametrize("baseline", ["x86-64", "x86-64-v3"])
@pytest.mark.parametrize("flags", CPU_FLAGS.values(), ids=CPU_FLAGS)
def test_the_baseline_decides_the_cpu_and_the_host_does_not(tmp_path, flags, baseline):
    recipe = 'name = "tiny"\n' + '[build]\ncpu-baseline = "X86_64-v3"' * (baseline != "x86-64")
    files = {"module.cpp": MODULE + LOOP, "recipe.toml": recipe}
    project = plain_project(
        tmp_path / "project", prelude=f"options['extra_compile_args'] = {flags}", files=files
    )
    done = torchkiln("build", project, *FOR_OLD_CPU, "--no-test", cwd=tmp_path)
    record = record_of(only_wheel(tmp_path / "dist"))
    assert f"{baseline} (build.cpu-baseline)" in done.stdout
    assert record["cpu_baseline"] == baseline
    guard = member(only_wheel(tmp_path / "dist"), "tiny/__init__.py")
    assert uses_avx(tmp_path) == (b"'avx2'" in guard) == (baseline == "x86-64-v3")


def test_instructions_that_the_project_names_itself_are_announced_and_guarded(tmp_path):
    project = plain_project(tmp_path / "project", prelude="options['extra_compile_args'] = ['-mavx512f']")
    done = torchkiln("build", project, *FOR_OLD_CPU, "--no-test", cwd=tmp_path)
    assert re.search(r"needs a CPU: .*avx512f", done.stdout)
    assert b"'avx512f'" in member(only_wheel(tmp_path / "dist"), "tiny/__init__.py")


def test_intrinsics_above_the_baseline_name_the_key(tmp_path):
    module = "#include <immintrin.h>\nvoid add(__m256* x) { *x = _mm256_add_ps(*x, *x); }\n" + MODULE
    prelude = "options['extra_compile_args'] = ['-march=native']"
    project = plain_project(tmp_path / "project", prelude=prelude, files={"module.cpp": module})
    assert "cpu-baseline =" in torchkiln("build", project, *FOR_OLD_CPU, status=1, cwd=tmp_path).stderr


def test_undeclared_cmake_builds_with_native_settings_for_the_cell(tmp_path):
    prelude = """
import subprocess
subprocess.check_call(["cmake", "-S.", "-Bout", "-GNinja", "-DCMAKE_BUILD_TYPE=Release"])
subprocess.check_call(["cmake", "--build", "out"])
options.update(extra_link_args=["-Wl,--whole-archive", "out/libops.a", "-Wl,--no-whole-archive", "-lcudart"])
"""
    lists = """
cmake_minimum_required(VERSION 3.24)
set(CMAKE_CUDA_ARCHITECTURES native)
project(tiny CXX CUDA)
add_library(ops STATIC kernel.cu loop.cpp)
set_target_properties(ops PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_options(ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-march=native>)
"""
    project = plain_project(tmp_path / "project", prelude=prelude)
    write_files(project, {"CMakeLists.txt": lists, "loop.cpp": LOOP})
    assert "runs cmake without requiring it" in torchkiln("build", project, *TWO_GPUS, cwd=tmp_path).stdout
    assert device_code(only_wheel(tmp_path / "dist")) == {"sm_80", "sm_90"}
    assert not uses_avx(tmp_path)
