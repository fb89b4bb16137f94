"""Small real extensions, and the torchkiln command as a user runs it."""

import functools
import http.server
import json
import os
import subprocess
import sys
import threading
import zipfile
from contextlib import contextmanager
from pathlib import Path

from torchkiln.model import Cell
from torchkiln.toolchain import environments

REPOSITORY = Path(__file__).parent.parent
CU130 = ("--variant", "cu130", "--torch", "2.11", "--python", "3.11", "--builder", "native")
CPU = ("--variant", "cpu", "--torch", "2.11", "--python", "3.11", "--builder", "native")

# No torch header, so that a build takes seconds. The links to torch's libraries are real.
MODULE = """
#include <Python.h>
#include "answer.h"
static PyObject* answer(PyObject*, PyObject*) { return PyLong_FromLong(ANSWER); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS, nullptr}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "tiny_native", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_tiny_native() { return PyModule_Create(&module); }
"""
KERNEL = """
__global__ void twice(float* x) { x[threadIdx.x] *= 2; }
void launch(float* x) { twice<<<1, 32>>>(x); }
"""
SETUP = """
import os, shutil, torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension
{prelude}
if {with_cuda}:
    extension = CUDAExtension(
        "tiny_native", ["module.cpp", "kernel.cu"], extra_compile_args={{"cxx": [], "nvcc": {nvcc_flags!r}}}
    )
else:
    extension = CppExtension("tiny_native", ["module.cpp"])
setup(
    name="tiny", version="1.0+theirs", packages=["tiny"], install_requires=["torch>=1.4"],
    ext_modules=[extension], cmdclass={{"build_ext": BuildExtension}},
)
"""


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def tiny_project(folder, *, with_cuda="torch.cuda.is_available()", nvcc_flags=(), prelude="", files=None):
    setup = SETUP.format(with_cuda=with_cuda, nvcc_flags=list(nvcc_flags), prelude=prelude)
    standard = {
        "setup.py": setup,
        "module.cpp": MODULE,
        "answer.h": "#ifndef ANSWER\n#define ANSWER 42\n#endif\n",
        "kernel.cu": KERNEL,
        "tiny/__init__.py": '"""Tiny."""\nfrom tiny_native import answer\n',
    }
    return write_files(folder, {**standard, **(files or {})})


def command(*arguments):
    return [sys.executable, "-m", "torchkiln", *map(str, arguments)]


def torchkiln(*arguments, status=0, cwd=REPOSITORY, **variables):
    """Run it, and check its exit code. A variable of None is unset."""
    env = {**os.environ, "TORCH_CUDA_ARCH_LIST": None, **variables}
    env = {name: str(value) for name, value in env.items() if value is not None}
    done = subprocess.run(command(*arguments), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def only_wheel(dist):
    (wheel,) = dist.rglob("*.whl")
    return wheel


def member(wheel, ending):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith(ending)]
        return archive.read(name)


def record_of(wheel):
    return json.loads(member(wheel, "/torchkiln.json"))


def device_code(wheel):
    binaries = json.loads(torchkiln("inspect", wheel, "--json").stdout)["binaries"]
    return {image["arch"] for binary in binaries for image in binary["device_code"]}


def environment(folder, torch="2.11.0", variant="cu130", python="3.11"):
    return environments.test_environment(Cell("tests", torch, variant, python), [], folder)


def python_in(env, *arguments):
    words = [env.python, *map(str, arguments)]
    return subprocess.run(words, env=env.variables, cwd=env.python.parent, capture_output=True, text=True)


def run_installed(wheel, folder, code, **cell):
    """Force a wheel into a new environment with that torch, and run `code` there."""
    env = environment(folder, **cell)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(next(folder.glob("lib/*/site-packages")))
    return python_in(env, "-c", code)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def served(folder):
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(_Quiet, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
