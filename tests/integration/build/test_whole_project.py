"""A build has all of the project: its text, its files, its errors, and no toolkit but the cell's."""

import ctypes
import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest

from support.command import FOR_CU130, FOR_OLD_CPU, OLD_TORCH, torchkiln
from support.files import write_files
from support.git import commit_all
from support.kernels import kernels_of
from support.projects import KERNEL, MODULE, plain_project, tiny_project
from support.wheels import member, only_wheel, record_of, run_installed

ONE_ARCH = (*FOR_CU130, "--cuda-arch", "9.0", "--no-test")


def build(project, *words, **options):
    return torchkiln("build", project, "--dist", project.parent / "dist", *words, **options)


HOST_TRAPS = """
#include <torch/extension.h>
#include <omp.h>
long registered;
#include <plugin.h>
namespace {
long mine;
#pragma omp threadprivate(mine)
}
long sum_over_threads() {
  long sum = 0;
#pragma omp parallel num_threads(4) reduction(+ : sum)
  {
    mine = omp_get_thread_num() + 1;
#pragma omp barrier
    sum += mine;
  }
  return sum;
}
static PyObject* ask(PyObject*, PyObject*) { return Py_BuildValue("ll", sum_over_threads(), registered); }
static PyMethodDef methods[] = {{"answer", ask, METH_NOARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny_native", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_tiny_native() { return PyModule_Create(&definition); }
"""


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traps")
    plugin = "namespace plugin { struct Entry { Entry() { ++registered; } }; static Entry entry; }\n"
    write_files(folder, {"sdk/sysroot/usr/include/plugin.h": plugin})
    project = tiny_project(folder / "p", files={"module.cpp": HOST_TRAPS})
    flags = (f"--env=CPPFLAGS=-fopenmp -O1 -g0 -I{folder}/sdk/sysroot/usr/include", "--env=LDFLAGS=-fopenmp")
    assert "module.cpp (pruned)" in build(project, *FOR_OLD_CPU, *flags, "--timings", "--rebuild").stdout
    code = "import tiny; print(*tiny.answer())"
    return run_installed(only_wheel(folder / "dist"), folder / "env", code, **OLD_TORCH).stdout.split()


def test_a_pragma_at_the_end_of_a_namespace_holds(answers):
    assert answers[0] == "10"


def test_a_third_partys_header_keeps_its_initializer_wherever_it_lies(answers):
    assert answers[1] == "1"


def test_a_class_of_torchs_that_is_never_named_is_complete(tmp_path):
    detection = """#include <torch/csrc/autograd/function.h>
template <class T> constexpr auto named(int) -> decltype(std::declval<T>().name(), true) { return true; }
template <class T> constexpr bool named(long) { return false; }
const char* verdict = named<decltype(*std::declval<at::Tensor>().grad_fn())>(0) ? "is-whole" : "is-not";
"""
    project = tiny_project(tmp_path / "p", files={"module.cpp": detection + MODULE})
    words = ("--env=CPPFLAGS=-O1 -g0", "--no-test", "--timings", "--rebuild")
    assert "module.cpp (pruned)" in build(project, *FOR_OLD_CPU, *words).stdout
    assert b"is-whole" in member(only_wheel(tmp_path / "dist"), ".so")


@pytest.mark.slow
def test_a_kernel_that_only_a_binding_instantiates_is_there(tmp_path):
    kernel = """#include <torch/extension.h>
template <class T> __global__ void negate(T* x) { *x = -*x; }
__global__ void another() {}
template <class T, int kBlock = 1 << 7> struct Negate {
  static void apply(at::Tensor x) { negate<T><<<1, kBlock>>>(x.data_ptr<T>()); }
};
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("answer", &Negate<double>::apply); }
"""
    project = tiny_project(tmp_path / "p", files={"kernel.cu": kernel, "module.cpp": ""})
    assert "kernel.cu (pruned)" in build(project, *ONE_ARCH, "--timings", "--rebuild").stdout
    assert any("negateId" in name for _, name, _ in kernels_of(only_wheel(tmp_path / "dist")))


def test_committed_files_are_packed_and_the_others_are_named(tmp_path):
    committed = ("tiny/tuned.cubin", "tiny/libextra.a", "tiny/table.orig", "tiny/viewer/build/lib/app.js")
    files = {**dict.fromkeys([*committed, "tiny/weights.pt"], "data"), ".gitignore": "*.pt\n"}
    project = plain_project(tmp_path / "p", files=files, package_data={"tiny": ["**/*"]})
    commit_all(project)
    write_files(project, {"tiny/new.cubin": "data"})
    said = build(project, *FOR_OLD_CPU, "--no-test").stdout
    packed = {
        name for name in zipfile.ZipFile(only_wheel(tmp_path / "dist")).namelist() if name[:5] == "tiny/"
    }
    assert packed == {*committed, "tiny/__init__.py"}
    assert "left out: tiny/new.cubin, tiny/weights.pt" in said


@pytest.mark.parametrize("suffix", [".cpython-310-x86_64-linux-gnu.so", ".abi3.so"])
def test_a_committed_module_and_build_folder_are_compiled_afresh(tmp_path, suffix):
    project = plain_project(tmp_path / "p", package_data={"tiny": ["*.so"]}, files={"tiny/__init__.py": ""})
    setup = (project / "setup.py").read_text().replace('"tiny_native"', '"tiny.tiny_native"')
    write_files(project, {"setup.py": setup, "module.cpp": f'const char* word = "fresh";\n{MODULE}'})
    for folder in ("tiny", "build/lib.linux-x86_64-cpython-310/tiny"):
        (project / folder).mkdir(parents=True, exist_ok=True)
        old = ["cc", "-shared", "-xc", "/dev/null", "-o", f"{folder}/tiny_native{suffix}"]
        subprocess.run(old, cwd=project, check=True)
    commit_all(project)
    build(project, *FOR_OLD_CPU, "--no-test")
    assert b"fresh" in member(only_wheel(tmp_path / "dist"), ".so")


def test_make_remakes_an_old_object_and_what_is_older_than_a_prebuilt_file(tmp_path):
    rules = "all: word.h part.o\nword.h: word.cubin\n\tcp $< $@\npart.o: part.cpp\n"
    files = {
        "Makefile": rules,
        "word.h": 'const char* word = "stale";',
        "word.cubin": 'const char* word = "fresh";',
        "part.cpp": 'const char* part() { return "compiled"; }',
        "part.o": "",
        "module.cpp": f'#include "word.h"\n{MODULE}',
    }
    prelude = "assert not os.system('make CXXFLAGS=-fPIC'); options['extra_objects'] = ['part.o']"
    project = plain_project(tmp_path / "p", prelude=prelude, files=files)
    for second, name in enumerate(files):
        os.utime(project / name, (10**9 + second,) * 2)
    commit_all(project)
    build(project, *FOR_OLD_CPU, "--no-test")
    assert all(word in member(only_wheel(tmp_path / "dist"), ".so") for word in (b"fresh", b"compiled"))


def test_an_unpacked_sdist_keeps_the_data_that_only_its_file_list_names(tmp_path):
    files = {"PKG-INFO": "", "tiny.egg-info/SOURCES.txt": "tiny/table.json\n", "tiny/table.json": "[1]"}
    build(plain_project(tmp_path / "p", files=files, include_package_data=True), *FOR_OLD_CPU, "--no-test")
    assert member(only_wheel(tmp_path / "dist"), "table.json") == b"[1]"


@pytest.mark.parametrize("language", ["", "-x c++-header"])
def test_a_header_can_be_precompiled(tmp_path, language):
    prelude = f"assert not os.system('$CXX {language} all.hpp -o all.hpp.gch')"
    project = plain_project(tmp_path / "p", prelude=prelude, files={"all.hpp": "int f();"})
    assert " built " in build(project, *FOR_OLD_CPU, "--no-test").stdout


def test_a_withheld_variable_that_the_project_reads_is_named_without_its_value(tmp_path):
    prelude = "assert os.getenv('WITH_X') or 'WITH_Y' in os.environ or os.path.exists('enough')"
    prelude += "\ndict(os.environ).get('COPIED'); os.system('echo $IN_A_SHELL')"
    project = plain_project(tmp_path / "p", prelude=prelude, files={"Makefile": "WITH_Z ?= 0\n"})
    variables = dict.fromkeys(
        ("WITH_X", "WITH_Y", "WITH_Z", "COPIED", "IN_A_SHELL", "CXXFLAGS", "UNREAD"), "sesame"
    )
    for status in (1, 0):
        said = build(project, *FOR_OLD_CPU, "--no-test", status=status, **variables).stderr
        assert set(re.findall(r"reads (\w+), which is set", said)) >= variables.keys() - {"UNREAD"}
        assert "UNREAD" not in said and "sesame" not in said
        write_files(project, {"enough": ""})


LENIENT = """
import setuptools
real = setuptools.setup
def setup(ext_modules, **others):
    real(ext_modules=[*ext_modules, Extension("extra", ["extra.cpp"], optional=True, **{options})], **others)
"""


@pytest.mark.parametrize(
    ("prelude", "code", "error"),
    [
        (LENIENT.format(options={}), "int f() { return typo; }", "extra.cpp:1:18: error"),
        (LENIENT.format(options={"libraries": ["absent"]}), "", "cannot find -labsent"),
        ("os.system('$CXX -c extra.cpp -o extra.o')", "int f() { return typo; }", "extra.cpp:1:18: error"),
        ("os.system('$CXX -c tmpl/extra.cpp')", "int f() { return typo; }", "extra.cpp:1:18: error"),
    ],
    ids=["compile", "link", "script", "folder"],
)
def test_an_error_that_the_script_swallows_fails_the_build_unless_it_is_waived(
    tmp_path, prelude, code, error
):
    project = plain_project(
        tmp_path / "p", prelude=prelude, files={"extra.cpp": code, "tmpl/extra.cpp": code}
    )
    assert error in build(project, *FOR_OLD_CPU, "--no-test", status=1).stderr
    assert not list(tmp_path.glob("dist/**/*.whl"))
    write_files(
        project, {"recipe.toml": 'name = "tiny"\n[audit]\nwaive = { compile-error = "it is optional" }\n'}
    )
    assert "audit waived: compile-error" in build(project, *FOR_OLD_CPU, "--no-test").stdout


def test_a_builds_own_probes_and_second_tries_may_fail(tmp_path):
    prelude = """
import subprocess, tempfile
def fails(line):
    assert subprocess.call(line, shell=True)
with tempfile.NamedTemporaryFile("w", suffix=".c") as file:
    print("#include <absent.h>", file=file, flush=True)
    fails(f"$CC -c {file.name} -o {file.name}.o")
fails("echo '#error' > made.c && $CC -c made.c -o made.o")
fails("$CC -c kept.c -o kept.o")
fails("$CC -xc /dev/null -labsent")
fails("$CC -qversion")
fails("$CC -mno-such-flag -x c -c /dev/null -o flag.o")
fails("echo '#error' | $CXX -x c++ -fsyntax-only -")
fails("$CXX -c twice.cpp -o twice.o -fno-such-flag")
subprocess.check_call("$CXX -c twice.cpp -o twice.o", shell=True)
"""
    files = {"kept.c": "#include <absent.h>\nint main() {}\n", "twice.cpp": ""}
    assert (
        " built " in build(plain_project(tmp_path / "p", prelude=prelude, files=files), *FOR_OLD_CPU).stdout
    )


USUAL = "/usr/local/cuda-9.2"
CUDA_FOLDERS = {
    "include_dirs": ("options['include_dirs'] = ['/'.join(['', 'usr', 'local', 'cuda-9.2', 'include'])]", ""),
    "another toolkit": ("options['include_dirs'] = ['OTHER/include']", ""),
    "variable": ("os.environ['CPATH'] = 'OTHER/include'", ""),
    "#include": ("", f"{USUAL}/include/"),
}


@pytest.mark.parametrize("way", CUDA_FOLDERS)
def test_a_hard_coded_cuda_folder_means_the_cells_toolkit(tmp_path, way):
    prelude, before = CUDA_FOLDERS[way]
    write_files(tmp_path / "other", {"include/cuda_runtime_api.h": "#define CUDART_VERSION 9020\n"})
    prelude = prelude.replace("OTHER", str(tmp_path / "other"))
    prelude += f"""
import subprocess
assert os.path.isdir("{USUAL}")
subprocess.call("patch -N -p1 -i fix.patch", shell=True)
subprocess.check_call(["make"])
subprocess.check_call([os.path.join(os.sep, "opt", "cuda", "bin", "nvcc"), "--version"])
options.update(extra_objects=["kernel.o"], libraries=["cudart_static"], library_dirs=["{USUAL}/lib64"])
options.update(define_macros=[("HOME", '"{USUAL}"')])
open("tiny/home.py", "w").write("{USUAL}")
open("answer.h", "a").write('extern "C" {{ char generated[] = "{USUAL}"; }}')
"""
    compiles = f"\t{USUAL}/bin/nvcc -I{USUAL}/include -Xcompiler -fPIC -c kernel.cu -o kernel.o\n"
    module = f"#include <{before}cuda_runtime_api.h>\n"
    module += 'extern "C" { int version = CUDART_VERSION; char home[] = HOME; }\n'
    files = {
        "module.cpp": module + MODULE,
        "Makefile": f"all: absent\n{compiles}",
        "fix.patch": f"--- a/Makefile\n+++ b/Makefile\n@@ -1,2 +1,2 @@\n-all: absent\n+all:\n {compiles}",
    }
    build(plain_project(tmp_path / "p", prelude=prelude, files=files), *ONE_ARCH)
    wheel = only_wheel(tmp_path / "dist")
    (tmp_path / "module.so").write_bytes(member(wheel, ".so"))
    library = ctypes.CDLL(str(tmp_path / "module.so"))
    assert ctypes.c_int.in_dll(library, "version").value == 13000
    assert (ctypes.c_char * 20).in_dll(library, "home").value == member(wheel, "home.py") == USUAL.encode()
    assert (ctypes.c_char * 20).in_dll(library, "generated").value == USUAL.encode()
    assert any("names a CUDA folder" in line for line in record_of(wheel)["adjustments"])


def test_cmake_gets_the_cells_nvcc_for_a_hard_coded_one(tmp_path):
    cmake = f"""cmake_minimum_required(VERSION 3.24)
set(CMAKE_CUDA_COMPILER {USUAL}/bin/nvcc)
project(fixed LANGUAGES CUDA)
add_library(fixed SHARED kernel.cu)
target_link_libraries(fixed {USUAL}/lib64/libcudart_static.a)
install(TARGETS fixed DESTINATION fixed)
"""
    pyproject = '[build-system]\nrequires = ["scikit-build-core", "cmake"]\n'
    pyproject += 'build-backend = "scikit_build_core.build"\n[project]\nname = "fixed"\nversion = "1"\n'
    files = {"CMakeLists.txt": cmake, "pyproject.toml": pyproject, "kernel.cu": KERNEL}
    build(write_files(tmp_path / "p", files), *ONE_ARCH)
    assert kernels_of(only_wheel(tmp_path / "dist"))


def test_a_header_of_another_toolkit_that_cannot_be_redirected_is_refused(tmp_path):
    other = write_files(tmp_path / "other", {"include/cuda_runtime_api.h": ""})
    files = {"answer.h": f'#include "{Path(other, "include/cuda_runtime_api.h")}"\n#define ANSWER 1\n'}
    said = build(tiny_project(tmp_path / "p", files=files), *ONE_ARCH, status=1).stderr
    assert "of another CUDA toolkit" in said and "CUDA_HOME" in said
