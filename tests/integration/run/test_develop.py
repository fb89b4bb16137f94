"""What `develop` gives an author's editor and debugger."""

import json
import subprocess

import pytest

from support.projects import tiny_project
from torchkiln.toolchain import layers

KERNEL = """#include <vector>
#include <c10/util/Half.h>
__global__ void twice(c10::Half* x) { x[threadIdx.x] = x[threadIdx.x] * FACTOR; }
void launch(std::vector<c10::Half> x) { twice<<<1, 32>>>(x.data()); }
"""


@pytest.fixture(scope="module")
def developed(new_user, tmp_path_factory):
    user = new_user(tmp_path_factory.mktemp("author"))
    tiny_project(user.folder / "project", nvcc_flags=["-DFACTOR=2"], files={"kernel.cu": KERNEL})
    user.kiln("develop", "project", "--debug", "--cuda-arch", "9.0")
    return user.folder / "project"


@pytest.mark.parametrize("source", ["module.cpp", "kernel.cu"])
def test_clangd_accepts_the_compile_commands(developed, source):
    listed = json.loads((developed / "compile_commands.json").read_bytes())
    assert sorted(entry["file"] for entry in listed) == [
        str(developed / "kernel.cu"),
        str(developed / "module.cpp"),
    ]
    clangd = next(layers.of_wheels(["clangd>=21"], "3.11").site_packages.glob("clangd/data/bin/clangd"))
    done = subprocess.run(
        [clangd, f"--check={developed / source}", "--tweaks="], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Compile command from CDB" in done.stderr, done.stderr


def test_debug_gives_symbols_and_lines_for_host_and_device(developed):
    library = next(developed.glob("tiny_native*.so")).read_bytes()
    assert b".debug_info" in library and b".nv_debug_line_sass" in library
