"""Each port gives old code what it lacks, and `--no-port` shows that it was needed."""

import re
from pathlib import Path

import pytest

import support
from support.files import write_files
from torchkiln.host import gpu
from torchkiln.inject.ports import sections, table

ARCH = ("--cuda-arch", "9.0")
ATEN = "#include <ATen/core/Tensor.h>\n"
# By port: the files, and a shell command in which $T is torch's folder.
COMPILES = {
    "dispatch-on-type": (
        {
            "a.cpp": ATEN + "#include <ATen/Dispatch.h>\nint f(at::Tensor t) {\n"
            '  return AT_DISPATCH_FLOATING_TYPES(t.type(), "f", [] { return sizeof(scalar_t); }); }'
        },
        "g++ -c a.cpp -I$T/include",
    ),
    "old-macros": (
        {"a.cpp": 'void f(int n) { AT_CHECK(n, "no"); CHECK_EQ(n, 1); }'},
        "g++ -c a.cpp -I$T/include",
    ),
    "old-names": (
        {"a.cpp": "#include <c10/util/Exception.h>\nc10::variant<int> v;"},
        "g++ -c a.cpp -I$T/include",
    ),
    "moved-headers": ({"a.cpp": "#include <c10/util/variant.h>"}, "g++ -c a.cpp -I$T/include"),
    "thc": ({"a.cpp": "#include <TH/TH.h>\nint n = THCCeilDiv(7, 2);"}, "g++ -c a.cpp -I$T/include"),
    "thc-blas": (
        {"a.cpp": "float f(float* x) { return THFloatBlas_dot(2, x, 1, x, 1); }"},
        "g++ -c a.cpp -I$T/include",
    ),
    "cxx-standard": ({"a.cpp": "#include <c10/util/C++17.h>"}, "g++ -std=c++11 -c a.cpp -I$T/include"),
    "implicit-includes": (
        {"a.cu": "__global__ void k(float* x) { *x = FLT_MAX; }\nstd::vector<uint32_t> v;"},
        "nvcc -c a.cu",
    ),
    "relative-includes": (
        {"src/a.cpp": '#include "a.h"', "include/a.h": "", "src/include/a.h": "#error", "setup.py": ""},
        'mkdir -p build && (cd build && g++ -c "$0/src/a.cpp" -Iinclude)',
    ),
    "deprecation-errors": (
        {"a.cpp": ATEN + "bool f(at::Tensor t) { return t.type().is_cuda(); }"},
        "g++ -Werror -c a.cpp -I$T/include",
    ),
    "removed-libraries": ({"a.c": "int f(void) { return 1; }"}, "gcc -c a.c && gcc -shared a.o -lTHC"),
    "cccl": (
        {"a.cu": "#include <cub/thread/thread_operators.cuh>\nint n = cub::Max()(1, 2);"},
        "nvcc -c a.cu",
    ),
    "cuda-names": (
        {"a.cu": '#include <nvToolsExt.h>\nvoid f() { nvtxMarkA("a"); cudaThreadSynchronize(); }'},
        "nvcc -c a.cu",
    ),
    "warp-shuffles": ({"a.cu": "__global__ void k(int* x) { *x = __shfl_down(*x, 1); }"}, "nvcc -c a.cu"),
    "own-atomic-add": (
        {
            "a.cu": "__device__ double atomicAdd(double* x, double y) { return *x += y; }\n"
            "__global__ void k(double* x, float* y) { atomicAdd(x, 1.0); atomicAdd(y, 1.f); }"
        },
        "nvcc -c a.cu",
    ),
    "own-lerp": (
        {
            "lerp.h": "#include <math.h>\ninline WHERE float lerp(float a, float b, float t) { return 7; }\n",
            "a.cu": '#define WHERE __host__ __device__\n#include "lerp.h"\n'
            "__global__ void k(float* x) { *x = lerp(x[0], x[1], x[2]); }",
            "b.cpp": '#define WHERE\n#include "lerp.h"\n'
            "int main() { return lerp(0.f, 2.f, .5f) != 7 || std::lerp(0.f, 2.f, .5f) != 1; }"
            + " "
            * 2000,  # or it would count as a build tool's probe
        },
        "nvcc -std=c++20 -c a.cu && g++ -std=c++20 b.cpp -o b && ./b",
    ),
    "template-kernels": (
        {
            "a.cu": "template <class T> __global__ void k(T* x) { *x = 1; }\n"
            "template __global__ void k(int*);",
            "b.cu": "template <class T> __global__ void k(T*);\nvoid f(int* x) { k<<<1, 1>>>(x); }",
        },
        "nvcc -Xcompiler -fPIC -c a.cu && nvcc -Xcompiler -fPIC -c b.cu && g++ -shared a.o b.o",
    ),
}
SETUP = "from setuptools import Extension, setup\n{}\nsetup(name='old', version='1', {})\n"
MODULE = "ext_modules=[Extension('old', ['a.c'])]"
SCRIPTS = {
    "dropped-archs": SETUP.format(
        "import os\nos.environ['TORCH_CUDA_ARCH_LIST'] = '3.0'\n"
        "from torch.utils import cpp_extension\ncpp_extension._get_cuda_arch_flags()",
        MODULE,
    ),
    "old-specifiers": SETUP.format("", f"python_requires='>=3.6.*', {MODULE}"),
    "named-compiler": SETUP.format("import os\nos.environ['CC'] = 'gcc-4.9'", MODULE),
    "object-names": SETUP.format("", "ext_modules=[Extension('old', ['a.c', 'a.cpp'])]"),
}
# These have their tests in test_old_projects.py, since they need another Python or a whole build.
ELSEWHERE = ("removed-modules", "undeclared-requirements", "cmake-minimum")


@pytest.fixture(scope="module")
def shared(new_user, tmp_path_factory):
    return new_user(tmp_path_factory.mktemp("ports"))


def shell(user, folder, text, *options, status=0):
    line = 'cd "$0" && ' + text.replace("$T", '"$T"')
    return user.kiln(
        "run", *ARCH, *options, "--", "sh", "-c", line, folder, status=status, T=f"{user.site}/torch"
    )


def ports_in(said):
    told = re.findall(rf"(?m)^{table.LEAD}(.*)", said)
    return [name for line in told for name, text in table.PORTS.items() if line.startswith(text)]


def test_every_port_has_a_test():
    assert sorted([*COMPILES, *SCRIPTS, *ELSEWHERE]) == sorted(table.PORTS)


@pytest.mark.parametrize("port", [*COMPILES, *SCRIPTS])
def test_a_port_is_needed_told_once_and_touches_no_file(shared, tmp_path, port):
    sources = {"a.c": "int f(void) { return 1; }", "a.cpp": "int g() { return 2; }"}
    files, text = COMPILES.get(port) or ({"setup.py": SCRIPTS[port], **sources}, "python setup.py build_ext")
    write_files(tmp_path, files)
    shell(shared, tmp_path, f"! ( {text} )", "--no-port")
    said = shell(shared, tmp_path, f"{text} && rm -rf build && {text}").stderr
    assert ports_in(said).count(port) == 1 and "error" not in said.replace("-Werror", "")
    assert {name: (tmp_path / name).read_text() for name in files} == files


def test_the_projects_own_definition_of_an_old_name_wins(shared, tmp_path):
    text = """#include <TH/TH.h>
#define AT_CHECK(x) 40
int THCCeilDiv(int, int) { return 2; }
int f() { return AT_CHECK(0) + THCCeilDiv(9, 1) + THMin(0, 1); }"""
    write_files(tmp_path, {"a.cpp": text, "b.cpp": "int f();\nint main() { return f(); }"})
    done = shell(shared, tmp_path, "g++ -c a.cpp && g++ a.o b.cpp && ./a.out", status=42)
    assert "(a.cpp:1, and 1 more)" in done.stderr


OWN_THAT_FAILS = {
    "for a header": "uint32_t\nTHCCeilDiv(uint32_t, uint32_t) { return 42; }\n"
    "int f() { return THCCeilDiv(9, 3); }",
    "for a port": "int THMax(THCState* s, int) { return 42; }\nint f() { return THMax(nullptr, 3); }",
    "for its macros": "/* a\n*/ #ifndef NDEBUG\n#define NDEBUG // b\n#endif\n"
    "int f() { assert(0); return 42; }",
    "for a guard": "#ifndef A\n#define A\n// see main()\nint f() { return INT_MAX ? 42 : 0; }\n#endif",
}


@pytest.mark.parametrize("text", OWN_THAT_FAILS.values(), ids=OWN_THAT_FAILS)
def test_what_a_file_defines_keeps_its_meaning_though_it_needs_a_port(shared, tmp_path, text):
    write_files(tmp_path, {"a.cpp": text, "b.cpp": "int f();\nint main() { return f(); }"})
    shell(shared, tmp_path, "g++ -c a.cpp -I$T/include && g++ a.o b.cpp && ./a.out", status=42)


# c10's header defines the macro by NDEBUG, and the port of AT_CHECK includes that header first.
DEBUG_ONLY = """#include <c10/util/Exception.h>
void check() { AT_CHECK(true); }
int f() { int calls = 0; TORCH_INTERNAL_ASSERT_DEBUG_ONLY(++calls); return 42 + calls; }"""
LATE_MACROS = {
    "after an include": ("g++", "#include <vector>\n#define NDEBUG\n" + DEBUG_ONLY, 42),
    "in a header": ("g++", '#include "own.h"\n' + DEBUG_ONLY, 42),
    "in a kernel's header": pytest.param(
        "nvcc -x cu", '#include <vector>\n#include "own.h"\n' + DEBUG_ONLY, 42, marks=pytest.mark.slow
    ),
    "taken back": ("g++ -DNDEBUG", "#include <vector>\n#undef NDEBUG\n" + DEBUG_ONLY, 43),
    "after the header": ("g++", DEBUG_ONLY + "\n#define NDEBUG\n#include <assert.h>", 43),
    "to no effect": ("g++ -DNDEBUG", "#include <cassert>\n#define NDEBUG\n" + DEBUG_ONLY, 42),
    "for the port alone": ("g++", '#include "own.h"\nint f() { assert(0); return ANSWER; }', 42),
}


@pytest.mark.parametrize(("compiler", "text", "answer"), LATE_MACROS.values(), ids=LATE_MACROS)
def test_a_macro_reaches_the_headers_of_a_port_wherever_it_is_set(shared, tmp_path, compiler, text, answer):
    own = "#ifndef NDEBUG\n#define NDEBUG\n#define ANSWER 42\n#endif\n"
    write_files(tmp_path, {"a.cpp": text, "own.h": own, "b.cpp": "int f();\nint main() { return f(); }"})
    link = f"{compiler.split()[0]} a.o b.cpp -L$T/lib -lc10 && LD_LIBRARY_PATH=$T/lib ./a.out"
    shell(shared, tmp_path, f"{compiler} -c a.cpp -o a.o -I$T/include && {link}", status=answer)


def test_a_port_is_refused_where_no_one_value_of_a_macro_is_right(shared, tmp_path):
    write_files(tmp_path, {"a.cpp": "#include <cassert>\n#define NDEBUG\n" + DEBUG_ONLY})
    said = shell(shared, tmp_path, "g++ -c a.cpp -o a.o -I$T/include || exit 1", status=1).stderr
    assert "a.cpp:2: error: NDEBUG is set between headers that read it" in said
    assert not (tmp_path / "a.o").exists()


def test_an_operation_may_take_its_vectors_by_reference(shared, tmp_path):
    text = """#include <ATen/cpu/vec/functional.h>
using Vec = at::vec::Vectorized<double>;
int f() {
  double a[] = {50, 9}, b[] = {8, 2}, out[2];
  at::vec::map2([](Vec& x, Vec& y) { return x - y; }, out, a, b, 2);
  return out[0];
}"""
    write_files(tmp_path, {"a.cpp": text, "b.cpp": "int f();\nint main() { return f(); }"})
    link = "g++ a.o b.cpp -L$T/lib -Wl,-rpath,$T/lib -lc10"
    shell(shared, tmp_path, f"g++ -c a.cpp -I$T/include && {link} && ./a.out", status=42)


def test_a_probe_gets_the_true_answer(shared, tmp_path):
    write_files(tmp_path, {"probe.cpp": "#include <TH/TH.h>\nint main() {}"})
    assert ports_in(shell(shared, tmp_path, "g++ -c probe.cpp", status=1).stderr) == []


@pytest.mark.parametrize(
    ("text", "cause", "command"),
    [
        ("texture<float> image;", "CUDA 12 removed texture", "--torch 2.7 --variant cu118"),
        ("void f(THCudaTensor* t);", "such as THCudaTensor", "--torch 1.10 --variant cu113"),
        ("auto f = cusparseScsrgemm;", "CUDA 11 removed cusparseScsrgemm", "--torch 1.12 --variant cu102"),
        ("namespace at {} auto f = at::rfft;", "torch 1.8 removed rfft", "--torch 1.7"),
    ],
)
def test_what_has_no_port_gets_its_line_and_the_last_release(shared, tmp_path, text, cause, command):
    write_files(tmp_path, {"a.cu": f"#include <TH/TH.h>\n{text}"})
    said = shell(shared, tmp_path, "nvcc -c a.cu || exit 1", status=1).stderr
    assert re.search(rf"cause: .*{cause}.* \(a\.cu:2\)\n.*: torchkiln build \. {command}\n", said), said


def test_a_compile_stops_at_its_first_errors(shared, tmp_path):
    write_files(tmp_path, {"a.cpp": "".join(f"int a{n} = b{n};\n" for n in range(5000))})
    assert shell(shared, tmp_path, "g++ -c a.cpp || exit 1", status=1).stderr.count("error:") == 100


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_th_and_thc_keep_their_meaning(shared, device):
    if device == "cuda" and not gpu.gpus():
        pytest.skip("there is no GPU")
    script = Path(support.__file__).with_name("old_code") / "check.py"
    arch = ARCH if device == "cpu" else ()
    assert f"all is right on {device}" in shared.kiln("run", *arch, "--", "python", script, device).stdout


@pytest.mark.slow
def test_every_section_compiles_and_each_include_gives_its_names(shared, tmp_path):
    files = {one.file: one for one in sections.by_name().values()}
    lines = ["#include <torch/extension.h>", "#include <cub/cub.cuh>"]
    # This one changes the meaning of a name in the headers after it.
    lines += [f'#include "{file}"' for file in sorted(files, key=lambda file: "own-atomic" in file)]
    for number, (name, section) in enumerate(sections.by_name().items()):
        if section.port == "implicit-includes" and "::" in name:
            is_namespace = name.endswith(("::chrono", "::this_thread"))
            lines.append(f"namespace n{number} {{ using {'namespace ' * is_namespace}{name}; }}")
    sections.write_all(tmp_path)
    write_files(tmp_path, {"all.cu": "\n".join(lines)})
    folders = "-I$T/include -I$T/include/torch/csrc/api/include -Ithc/include -I$CUDA_HOME/include"
    python = "$(python -c 'import sysconfig; print(sysconfig.get_path(\"include\"))')"
    shell(shared, tmp_path, f'nvcc -c all.cu --expt-relaxed-constexpr {folders} -I"{python}"', "--no-port")
    assert (tmp_path / "all.o").stat().st_size
