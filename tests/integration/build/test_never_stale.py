"""After any edit, a build gives what a clean build would."""

import os
import random
import shutil
import subprocess
import sys

import pytest

from support.command import FOR_CU130, FOR_OLD_CPU, torchkiln
from support.files import write_files
from support.kernels import kernels_in, kernels_of, libraries_of
from support.projects import MODULE, plain_project, tiny_project
from support.seeds import seeds
from support.wheels import member, only_wheel

TWO_ARCHS = (*FOR_CU130, "--cuda-arch", "8.0;9.0")


def build(project, *words, dist="dist"):
    torchkiln("build", project, "--no-test", "--dist", project.parent / dist, *words)
    return only_wheel(project.parent / dist)


def archs_that_differ(before, after):
    return {arch for arch, _, _ in set(before) ^ set(after)}


def test_a_value_that_cmake_writes_into_a_header_for_one_arch(tmp_path):
    cmake = """cmake_minimum_required(VERSION 3.24)
project(tiles LANGUAGES CUDA)
set(WIDTH %d)
configure_file(width.h.in width.h)
add_library(tiles SHARED tiles.cu)
target_include_directories(tiles PRIVATE ${CMAKE_BINARY_DIR})
install(TARGETS tiles DESTINATION tiles)
"""
    files = {
        "pyproject.toml": '[build-system]\nrequires = ["scikit-build-core", "cmake"]\n'
        'build-backend = "scikit_build_core.build"\n[project]\nname = "tiles"\nversion = "1"\n',
        "width.h.in": "#define WIDTH @WIDTH@\n",
        "tiles.cu": '#include "width.h"\n__global__ void width(int* x) {\n#if __CUDA_ARCH__ == 900\n'
        "*x = WIDTH;\n#endif\n}\n",
    }
    found = [
        kernels_of(build(write_files(tmp_path / "p", {**files, "CMakeLists.txt": cmake % width}), *TWO_ARCHS))
        for width in (111, 222)
    ]
    assert archs_that_differ(*found) == {"90"}


@pytest.mark.parametrize("words", [(), ("--no-fast-compile",)])
def test_a_header_whose_name_is_made_from_the_arch(tmp_path, words):
    kernel = """#define TEXT(name) #name
#define FOR(arch) TEXT(for_##arch.h)
#define HEADER(arch) FOR(arch)
__global__ void width(int* x) {
#ifdef __CUDA_ARCH__
#include HEADER(__CUDA_ARCH__)
#endif
}
"""
    project = tiny_project(tmp_path / "p", files={"kernel.cu": kernel, "for_800.h": "*x = 1;"})
    found = [
        kernels_of(build(write_files(project, {"for_900.h": f"*x = {width};"}), *TWO_ARCHS, *words))
        for width in (111, 222)
    ]
    assert archs_that_differ(*found) == {"90"}


@pytest.mark.slow
def test_a_macro_that_torch_derives_from_the_pythons_version(tmp_path):
    kernel = """#include <torch/extension.h>
#include <torch/csrc/utils/python_compat.h>
__global__ void which(int* x) {
#if IS_PYTHON_3_11_PLUS
  *x = 11;
#endif
}
"""
    project = tiny_project(tmp_path / "p", files={"kernel.cu": kernel})
    cells = {python: [word.replace("3.11", python) for word in FOR_CU130] for python in ("3.11", "3.10")}
    found = [
        kernels_of(build(project, *cell, "--cuda-arch", "9.0", dist=name)) for name, cell in cells.items()
    ]
    assert archs_that_differ(*found) == {"90"}


@pytest.mark.parametrize("directive", ['R"(.include "word.s")"', r'".INCLUDE " "\"word.s\""'])
def test_a_file_that_the_assembler_includes(tmp_path, directive):
    project = plain_project(tmp_path / "p", files={"module.cpp": f"asm({directive});\n{MODULE}"})
    for word in ("is-first", "is-second"):
        write_files(project, {"word.s": f'.section .rodata\n.string "{word}"\n.text\n'})
        assert word.encode() in member(build(project, *FOR_OLD_CPU), ".so")


READS_OUTSIDE = {
    "sh": 'word = subprocess.check_output("cat OUTSIDE/word || echo first", shell=True, text=True)',
    "make": 'word = subprocess.check_output(["make", "-s"], text=True)',
    "cmake": 'word = subprocess.check_output(["cmake", "-P", "CMakeLists.txt"], stderr=-2, text=True)',
    "exists": 'word = "second" if os.path.exists("OUTSIDE") else "first"',
}


@pytest.mark.parametrize("reader", READS_OUTSIDE)
def test_what_the_build_finds_outside_its_source(tmp_path, reader):
    outside = tmp_path / "outside"
    prelude = f"import subprocess\n{READS_OUTSIDE[reader]}\n".replace("OUTSIDE", str(outside))
    prelude += """options["define_macros"] = [("WORD", '"is-%s"' % word.strip())]"""
    files = {
        "module.cpp": f"const char* word = WORD;\n{MODULE}",
        "Makefile": f"all:\n\techo $(or $(file <{outside}/word),first)\n",
        "CMakeLists.txt": f"set(W first)\nif(EXISTS {outside})\n"
        f"file(READ {outside}/word W)\nendif()\nmessage(${{W}})",
    }
    project = plain_project(tmp_path / "p", prelude=prelude, files=files)
    assert b"is-first" in member(build(project, *FOR_OLD_CPU), ".so")
    write_files(outside, {"word": "second"})
    assert b"is-second" in member(build(project, *FOR_OLD_CPU), ".so")


# Each of these reaches the code in its own way. `{n}` is a small number, so that old states come back.
EDITS = {
    "host.cpp": '{blank}#include "all.h"\n'
    'extern "C" long result() {{ return {n} + __LINE__ * 4 + ALL * 64L + blob[0]; }}\n',
    "kernel.cu": '{blank}#include "all.h"\n'
    "__global__ void k(long* x) {{ *x = {n} + __LINE__ * 4 + ALL * 64L; }}\n",
    "plain.h": "#define PLAIN {n}\n",
    "arch_800.h": "#define OF_ARCH {n}\n",
    "arch_900.h": "#define OF_ARCH {n}\n",
    "for_the_generator": "{n}",
    "flags": "-DFLAG={n} -O{n}",
    "response": "-DRESPONSE={n}",
    "forced.h": "#define FORCED {n}\n",
    "blob": "{n}",
    "../outside/late/shadowed.h": "#define SHADOWED {n}\n",
    "../outside/early/shadowed.h": "#define SHADOWED 1{n}\n",
    "../outside/early/optional.h": "",
}
OPTIONAL = ("../outside/early/shadowed.h", "../outside/early/optional.h")
VARIABLES = {
    "NVCC_APPEND_FLAGS": (
        "",
        "-DVARIABLE=1",
        "-DVARIABLE=2",
        "-Xptxas -O0",
        "--use_fast_math -maxrregcount=24",
    ),
    "CPATH": ("{outside}/late", "{outside}/early:{outside}/late"),
    "HOST_FLAGS": ("", "-DVARIABLE=1", "-funsigned-char", "-fshort-enums"),
}
FIXED = {
    "all.h": """#include "plain.h"
#include "generated.h"
#include <shadowed.h>
#define TEXT(name) #name
#define FOR(arch) TEXT(arch_##arch.h)
#define HEADER(arch) FOR(arch)
#ifdef __CUDA_ARCH__
#include HEADER(__CUDA_ARCH__)
#else
#define OF_ARCH 0
#endif
#if __has_include(<optional.h>)
#define OPTIONAL 1
#else
#define OPTIONAL 0
#endif
#ifndef VARIABLE
#define VARIABLE 0
#endif
enum Small { small };
extern "C" const char blob[];
#define ALL (PLAIN + 3 * GENERATED + 9 * OF_ARCH + 27 * FLAG + 81 * RESPONSE + 243 * FORCED \\
  + 729 * VARIABLE + 2187 * OPTIONAL + 4374 * (char(-1) < 0) + 8748 * sizeof(Small) + 50000 * SHADOWED)
""",
    "blob.cpp": 'asm(".section .rodata; .globl blob; .hidden blob; blob: .incbin \\"blob\\"; .text");\n',
    "Makefile": """COMMON = $(file <flags) -include forced.h -Imade
tiny/libparts.so: host.o kernel.o blob.o
\tnvcc -shared $^ -o $@
made/generated.h: for_the_generator
\tmkdir -p made && echo "#define GENERATED $(file <$<)" > $@
%.o: %.cpp made/generated.h
\t$(CXX) -fPIC $(COMMON) $(HOST_FLAGS) @response -c $< -o $@
%.o: %.cu made/generated.h
\tnvcc -Xcompiler -fPIC $(COMMON) -optf response -c $< -o $@
""",
}


class Edited:
    """A project that make builds, and its variables."""

    def __init__(self, folder, chance):
        self.chance, self.outside = chance, folder / "outside"
        prelude = "import subprocess; subprocess.check_call('make')"
        self.root = plain_project(folder / "p", prelude=prelude, files=FIXED, package_data={"tiny": ["*.so"]})
        self.variables = {name: choices[0] for name, choices in VARIABLES.items()}
        for name in EDITS:
            self.write(name)

    def write(self, name):
        text = EDITS[name].format(n=self.chance.randrange(3), blank="\n" * self.chance.randrange(2))
        write_files(self.root, {name: text})
        os.utime(self.root / name, (10**9, 10**9))  # as `cp -p` or `rsync` leaves it

    def edit(self):
        name = self.chance.choice([*EDITS, *VARIABLES, *VARIABLES, "swap"])
        if name in VARIABLES:
            self.variables[name] = self.chance.choice(
                [one for one in VARIABLES[name] if one != self.variables[name]]
            )
        elif name == "swap":
            first, second = ((self.root / f"arch_{arch}.h").read_text() for arch in (800, 900))
            write_files(self.root, {"arch_800.h": second, "arch_900.h": first})
        elif name in OPTIONAL and (self.root / name).exists():
            (self.root / name).unlink()
        else:
            self.write(name)
        return name

    def outcome(self, dist, *words):
        pairs = (
            f"--env={name}={value.format(outside=self.outside)}" for name, value in self.variables.items()
        )
        library = libraries_of(build(self.root, *TWO_ARCHS, *pairs, *words, dist=dist))["tiny/libparts.so"]
        (file := self.root.parent / "library.so").write_bytes(library)
        code = f"import ctypes; f = ctypes.CDLL({str(file)!r}).result; f.restype = ctypes.c_long; print(f())"
        return kernels_in(library), int(subprocess.check_output([sys.executable, "-c", code]))


@pytest.mark.differential
def test_random_edits_against_clean_builds(tmp_path):
    for seed in seeds(1):
        project, seen = Edited(tmp_path / str(seed), random.Random(seed)), []
        project.outcome("dist")
        for number in range(5):
            edit = project.edit()
            empty_cache = f"--env=CCACHE_DIR={project.root.parent}/ccache{number}"
            seen.append(project.outcome("dist"))
            assert seen[-1] == project.outcome("clean", "--no-fast-compile", empty_cache), edit
        assert seen[0][0]
        shutil.rmtree(project.root.parent)
