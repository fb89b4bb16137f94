"""What compiles under `run`, on a machine that has no compiler."""

import os
import signal
import subprocess
import time

import pytest

from support import kernels
from support.command import command
from support.files import write_files
from support.jit import jit_project
from support.namespaces import without_compilers
from support.projects import KERNEL, tiny_project

RUN = command("run", "--cuda-arch", "9.0", "--")
INLINE = """
import torch
from torch.utils.cpp_extension import load_inline
kernel = '''__global__ void twice(float* x) { x[threadIdx.x] *= 2; }
int64_t launch(torch::Tensor x) {
  if (x.is_cuda()) twice<<<1, 4>>>(x.data_ptr<float>());
  return x.numel();
}'''
module = load_inline("inline", "int64_t launch(torch::Tensor x);", kernel, functions=["launch"])
print(module.launch(torch.ones(4)))
"""


@pytest.fixture
def bare(user):
    words = without_compilers(user.headers)
    return lambda *more, **options: user.start(*words, *more, **options)


def test_the_machine_of_these_tests_has_no_compiler(user, bare):
    jit_project(user.folder)
    assert bare("sh", "-c", "for p in gcc g++ as ld nvcc ninja; do $p --version && exit 1; done; exit 0")
    bare(user.python, "jit.py", status=1)


def test_load_compiles_once_and_its_module_is_found_by_name(user, bare):
    jit_project(user.folder)
    assert "answer 42 True" in bare(*RUN, "python", "jit.py", "kernel.cu").stdout
    assert "no work to do" in bare(*RUN, "python", "jit.py", "kernel.cu").stdout
    bare(*command("run", "--cuda-arch", "8.0", "--"), "python", "jit.py", "kernel.cu")
    built = [kernels.kernels_in(one.read_bytes()) for one in user.folder.glob("extensions/*/*/*.so")]
    assert sorted(kernel[0] for found in built for kernel in found) == ["80", "90"]
    write_files(user.folder, {"answer.h": "#define ANSWER 43\n"})
    assert "answer 43" in bare(*RUN, "python", "jit.py", "kernel.cu").stdout


def test_ranks_that_start_together_compile_once(user):
    jit_project(user.folder)
    done = user.start(
        *RUN, "sh", "-c", "for n in 1 2 3 4 5 6 7 8; do python jit.py > $n.log & done; wait; cat *.log"
    )
    assert done.stdout.count("answer 42 True") == 8 and done.stdout.count("no work to do") == 7


def test_a_killed_build_does_not_hang_the_next(user):
    jit_project(user.folder)
    write_files(user.folder, {"answer.h": '#include "blocks.h"\n#define ANSWER 42\n'})
    os.mkfifo(user.folder / "blocks.h")
    words = [*RUN, "python", "jit.py"]
    with subprocess.Popen(words, cwd=user.folder, env=user.variables, start_new_session=True) as child:
        with (user.folder / "blocks.h").open("w"):  # opens once the compiler reads it
            child.send_signal(signal.SIGKILL)
            (user.folder / "blocks.h").unlink()
            (user.folder / "blocks.h").touch()
        time.sleep(0.1)
    # As torch itself leaves it.
    next(user.folder.glob("extensions/*/tiny_native")).joinpath("lock").touch()
    assert "answer 42" in user.start("timeout", "120", *words).stdout


@pytest.mark.parametrize(
    "words", ["python setup.py build_ext --inplace", "python -m pip install --no-build-isolation --no-deps ."]
)
def test_what_setuptools_built_loads_without_run(user, bare, words):
    tiny_project(user.folder)
    bare(*RUN, *words.split())
    done = bare(user.python, "-c", "import torch, tiny_native as t; print(t.answer(), t.__file__)")
    answer, file = done.stdout.strip().split(" ", 1)
    assert answer == "42" and b"twice" in (user.folder / file).read_bytes()


def test_make_and_a_bare_nvcc_give_a_program_that_runs_by_itself(user, bare):
    main = "#include <cstdio>\n#include <curand.h>\n"
    main += 'int main() { int version; curandGetVersion(&version); printf("%d", version > 0); }'
    files = {
        "a b.cu": KERNEL + main,
        "Makefile": 'a:\n\tnvcc -arch=sm_60 "a b.cu" -lcurand -o a\n\tnvcc -ptx "a b.cu"\n',
    }
    write_files(user.folder, files)
    done = bare(*command("run", "--cuda-arch", "8.0;9.0", "make"))
    assert "which this nvcc lacks, became 8.0 9.0" in done.stderr
    assert bare("./a").stdout == "1" and "sm_80" in (user.folder / "a b.ptx").read_text()


def test_cmake_finds_torch_cuda_and_python(user, bare):
    lines = [
        "cmake_minimum_required(VERSION 3.18)\nproject(tiny CXX CUDA)\nfind_package(Torch REQUIRED)",
        "find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)",
        "Python_add_library(tiny_native MODULE module.cpp kernel.cu)",
        "target_link_libraries(tiny_native PRIVATE ${TORCH_LIBRARIES})",
    ]
    write_files(jit_project(user.folder), {"CMakeLists.txt": "\n".join(lines)})
    bare(*RUN, "sh", "-c", "cmake -S . -B out && cmake --build out")
    done = bare(user.python, "-c", "import torch, tiny_native as t; print(t.answer())", PYTHONPATH="out")
    assert done.stdout == "42\n"


def test_a_failed_compile_gets_advice_that_needs_no_recipe(user):
    write_files(user.folder, {"a.cpp": "#include <THC/Gone.h>\n"})
    said = user.run("g++", "-c", "a.cpp", "-o", "a.o", status=1).stderr
    assert "a.cpp:1" in said and "cause: torch 1.11 removed" in said and "source.patches" not in said


def test_the_machines_own_cpu_and_headers_are_there(user):
    if not os.path.exists("/usr/include/zlib.h"):  # noqa: PTH110
        pytest.skip("zlib's headers are not installed")
    text = (
        "#include <zlib.h>\n#include <memory>\nint main() { return !std::make_shared<int>(*zlibVersion()); }"
    )
    write_files(user.folder, {"a.cpp": text})
    user.run("sh", "-c", "g++ -march=native -c a.cpp -o a.o && g++ a.o -lz -o a && ./a")
    macros = user.run("gcc", "-march=native", "-dM", "-E", "-x", "c", os.devnull).stdout
    assert "__SSE4_2__" in macros or "__aarch64__" in macros


@pytest.mark.slow
def test_load_inline_builds_a_kernel(bare):
    assert bare(*RUN, "python", "-c", INLINE).stdout == "4\n"


@pytest.mark.slow
def test_torch_compile_runs_a_cpu_function(bare):
    text = "import torch; print(torch.compile(lambda x: (x * x + 1).sum())(torch.arange(100.)).item())"
    assert bare(*RUN, "python", "-c", text).stdout == "328450.0\n"


def test_the_wrapper_treats_odd_calls_as_gcc_does(user):
    write_files(user.folder, {"a.c": "int a;", "z.c": "int main() {}", "flags": "-DA='b"})
    script = """gcc -c z.c -o z.o; gcc -c a.c -o a.o; ln a.o kept.o; cp a.o copy.o; gcc -c z.c -o a.o
    cmp kept.o copy.o; gcc -x c -c <(cat a.c) -o piped.o; gcc -c a.c @flags -o a.o || true
    gcc -fsanitize=undefined z.c -o z; ./z; gcc -c a.c -o nowhere/a.o || true"""
    said = user.run("bash", "-ec", script).stderr
    assert "nowhere/a.o" in said and "Traceback" not in said
