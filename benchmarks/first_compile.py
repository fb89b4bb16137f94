"""Time a first `torchkiln install`, and an edit under `torchkiln run`, beside the plain tools.

    python benchmarks/first_compile.py [--only NAME]... [--arch 9.0] [--toolchain host]

Each side gets a new environment that sees the same torch, and the same compilers, arch and MAX_JOBS.
torchkiln starts with an empty compiler cache. With `--toolchain host`, the torch is this Python's and the
compilers are the machine's. Otherwise both come from torchkiln's cache.
"""

import argparse
import os
import shutil
import site
import sys
import tempfile
import time
import uuid
import venv
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import compile_cost

from torchkiln.build.sources import stage
from torchkiln.inject import resources
from torchkiln.model import table
from torchkiln.model.cell import Cell
from torchkiln.model.variant import Variant
from torchkiln.recipes import load
from torchkiln.toolchain.activation import link_all

KERNEL = """#include <torch/extension.h>
template <class T> __global__ void scale(T* x, int64_t n) {
  int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] = x[i] * EDIT;
}
torch::Tensor scaled(torch::Tensor x) {
  auto y = x.clone();
  AT_DISPATCH_FLOATING_TYPES(y.scalar_type(), "scaled", [&] {
    scale<<<(y.numel() + 255) / 256, 256>>>(y.data_ptr<scalar_t>(), y.numel());
  });
  return y;
}
"""
BINDINGS = """#include <torch/extension.h>
torch::Tensor scaled(torch::Tensor x);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("times_EDIT", &scaled); }
"""
LOAD = "from torch.utils.cpp_extension import load; load('ops', ['bindings.cpp', 'kernel.cu']).times_{}"
# What is compared, and the wanted speed-up.
TARGETS = {
    "edit": ("CPU", 3),
    "nerfacc": ("wall", 3),
    "torch-scatter": ("wall", 3),
    "causal-conv1d": ("wall", 1),
    "mmcv": ("CPU", 3),
}


class Side:
    """An environment, and the variables with which torchkiln or the plain tool runs in it."""

    def __init__(self, folder, recipe, options, *, is_plain):
        self.folder, self.recipe, self.is_plain = folder, recipe, is_plain
        cell = Cell(recipe.name, table.find("2.11.0", Variant.parse("cu130")), "3.12")
        self.variables = {**os.environ, "TORCH_CUDA_ARCH_LIST": options.arch}
        if options.toolchain == "host":
            self.python = folder / "env/bin/python"
            venv.create(folder / "env", symlinks=True)
            (own,) = folder.glob("env/lib/*/site-packages")
            link_all(own, (one for outer in site.getsitepackages() for one in Path(outer).glob("*")))
            compile_cost.hold_to_archs(folder / "nvcc", shutil.which("nvcc"), options.arch)
            plain = {"PYTORCH_NVCC": str(folder / "nvcc")}
        else:
            self.python, plain = compile_cost.plain_environment(recipe, cell, options.arch, folder)
        if is_plain:
            # Without a GPU, mmcv would otherwise leave its kernels out.
            self.variables |= plain | {"FORCE_CUDA": "1"} | recipe.build.env_for(cell.variant)
        else:
            # Any variable that may be meant for cicc is part of each key.
            self.variables["CICC_EMPTY_CACHE"] = uuid.uuid4().hex
        self.variables |= {"MAX_JOBS": str(options.jobs), "TORCH_EXTENSIONS_DIR": str(folder / "extensions")}
        self._options = ["--interpreter", self.python, "--toolchain", options.toolchain]

    def time(self, *words):
        started = time.perf_counter()
        seconds = compile_cost.cpu_seconds(*words, cwd=self.folder, env=self.variables)
        return {"CPU": seconds, "wall": time.perf_counter() - started}

    def kiln(self, command):
        return [sys.executable, "-m", "torchkiln", command, *self._options]

    def install(self):
        if not self.is_plain:
            return self.time(*self.kiln("install"), "--no-binary", "--no-deps", self.recipe.name)
        with stage.staged(self.recipe) as source:
            project = stage.copy_for_build(source, self.folder / "source")
        return self.time(self.python, "-m", "pip", "install", "--no-build-isolation", "--no-deps", project)

    def has_kernels(self):
        libraries = [*self.folder.glob("env/**/*.so"), *self.folder.glob("extensions/**/*.so")]
        return any(b".nv_fatbin" in one.read_bytes() for one in libraries if not one.is_symlink())

    def edit(self):
        """Return the cost of `load` after an edit to both files."""
        for number in ("2", "3"):
            (self.folder / "kernel.cu").write_text(KERNEL.replace("EDIT", number))
            (self.folder / "bindings.cpp").write_text(BINDINGS.replace("EDIT", number))
            first = [] if self.is_plain else [*self.kiln("run"), "--"]
            cost = self.time(*first, self.python, "-c", LOAD.format(number))
        return cost


def measure_side(name, options, scratch, is_plain):
    (recipe,) = load.find_recipes(["nerfacc" if name == "edit" else name])
    side = Side(Path(tempfile.mkdtemp(dir=scratch)), recipe, options, is_plain=is_plain)
    cost = side.edit() if name == "edit" else side.install()
    whose = "the plain tool" if is_plain else "torchkiln"
    if not side.has_kernels():
        sys.exit(f"{whose} built {name} without kernels, so the two sides cannot be compared")
    print(f"  {name} by {whose}: CPU {cost['CPU']:.1f} s, wall {cost['wall']:.1f} s", flush=True)
    return cost


def measure(name, options, scratch):
    with ProcessPoolExecutor(2 if options.together else 1) as pool:
        ours, plain = pool.map(partial(measure_side, name, options, scratch), (False, True))
    kind, target = TARGETS[name]
    ratios = {one: plain[one] / ours[one] for one in ours}
    figures = (f"{one} {ours[one]:.1f} s against {plain[one]:.1f} s, {ratios[one]:.2f}x" for one in ours)
    verdict = "met" if ratios[kind] >= target else "MISSED"
    print(f"{name}: {'; '.join(figures)}. {target}x in {kind} time: {verdict}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", action="append", choices=TARGETS)
    parser.add_argument("--arch", default="9.0")
    parser.add_argument("--jobs", type=int, default=resources.cores(), help="MAX_JOBS, for both sides")
    parser.add_argument("--toolchain", choices=("fetched", "host"), default="fetched")
    parser.add_argument("--together", action="store_true", help="run both sides at once, if cores suffice")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only or TARGETS:
            measure(name, options, scratch)


if __name__ == "__main__":
    main()
