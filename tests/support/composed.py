"""Programs that are composed from constructs.toml, and compiled through the real shims."""

import os
import tomllib
import uuid
from pathlib import Path

from support import kernels
from support.files import write_files
from support.toolchains import toolchain_for
from torchkiln.inject import reports
from torchkiln.inject.config import Project

_TABLE = tomllib.loads(Path(__file__).with_name("constructs.toml").read_text())
CONSTRUCTS = {f"{row}.{name}": one for row, named in _TABLE.items() for name, one in named.items()}
FOR_THE_HOST = [name for name in CONSTRUCTS if not name.startswith("kernels.")]

_COMMON = """#pragma once
#include <cstdio>
#include <cstring>
#include <omp.h>
#include <set>
#include <utility>
inline long note(long n) { printf("note %ld\\n", n); return n; }
#ifdef __CUDACC__
template <class F> long on_gpu(F launch) {
  long *x, result = 0;
  if (cudaMalloc(&x, sizeof *x)) return 0;
  cudaMemset(x, 0, sizeof *x);
  launch(x);
  cudaMemcpy(&result, x, sizeof *x, cudaMemcpyDeviceToHost);
  return cudaGetLastError() ? -1 : result;
}
#endif
"""
# Its path looks like one of the toolchain's.
_CODEC = "#pragma once\nnamespace codec { struct Png { Png() { note(99); } }; static Png png; }\n"


def compose(folder, source, names, *, unused=(), header_of=lambda name: 0, wrap=lambda text: text):
    """Write a project, and a torch for it. The `unused` constructs are only in torch's headers."""
    headers, own, values = {}, [], []
    for number, name in enumerate([*names, *unused]):
        one = {key: str(text).replace("$", f"_{number}") for key, text in CONSTRUCTS[name].items()}
        headers.setdefault(f"ATen/part{header_of(name)}.h", []).append(wrap(one.get("torch", "")))
        if number < len(names):
            own.append(one.get("own", ""))
            values.append(f'  printf("{name} %ld\\n", long({one.get("value", 0)}));')
    files = {f"torch/include/{name}": "\n".join(texts) + "\n" for name, texts in headers.items()}
    files["torch/include/ATen/Functions.h"] = "".join(f"#include <{name}>\n" for name in headers)
    files["sdk/sysroot/usr/include/codec.h"] = _CODEC
    # An object from the cache has no report of pruning, and pytest may use a folder's name again.
    files["source/common.h"] = f'{_COMMON}static_assert(true, "{uuid.uuid4()}");\n'
    lines = ['#include "common.h"', "#include <ATen/Functions.h>", *own, "int main() {", *values, "}", ""]
    files[f"source/{source}"] = "\n".join(lines)
    return write_files(folder, files)


def outcome(folder, source, *, fast, flags=(), archs=("8.0",)):
    """Compile, link and run it. Returns what can be compared, and the report of the compile."""
    work, project = folder / ("fast" if fast else "plain"), folder / "source"
    environment = toolchain_for(archs).activate(work, folder).inheriting({"PATH": os.environ["PATH"]})
    environment = environment.configured(fast=fast, ccache="", project=Project(str(project)))

    def run(*words):
        done = environment.run(words, cwd=project)
        assert done.status == 0, f"{words}\n{done.stdout}{done.stderr}"
        return done.stdout

    host = ["-fopenmp", "-fPIC", *flags]
    compiler = ["g++", *host]
    if source.endswith(".cu"):
        compiler = ["nvcc", "--extended-lambda", "-Xcompiler", ",".join(host)]
    includes = (f"-I{folder}/torch/include", f"-I{folder}/sdk/sysroot/usr/include")
    run(*compiler, "-std=c++17", *includes, "-c", source, "-o", work / "main.o")
    (report,) = reports.compiles(environment.config.layout.compiles)
    run(*compiler, work / "main.o", "-o", work / "main")
    binary = (work / "main.o").read_bytes()
    found = {"kernels": kernels.kernels_in(binary), "symbols": kernels.symbols_in(binary)}
    return {**found, "printed": run(work / "main").splitlines()}, report
