"""The compilers that a build sees: scripts that lead to `compiler/`."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from torchkiln import settings
from torchkiln.builders.compiler.toolkits import USUAL_FOLDER
from torchkiln.builders.job import Compile, Job
from torchkiln.host import resources
from torchkiln.model import cpu, platforms
from torchkiln.model.codec import read_json
from torchkiln.store import hashing, standalone

STANDALONE = Path(__file__).with_name("standalone")
_MAIN = "from torchkiln.builders.compiler.main import main\n\nraise SystemExit(main())\n"
_MEMORY_UNIT = 500 << 20
# Peak memory in units, for a source that includes torch/extension.h.
_MEMORY_COSTS = {"gcc": 3, "nvcc": 6}
_COMPILED = (".cu", ".cpp", ".cc", ".cxx")
_TORCH_HEADERS = ("ATen", "c10", "caffe2", "pybind11", "torch")
_ALIASES = {"gcc": ("gcc", "cc"), "g++": ("g++", "c++")}
# For `CUDA_ARCHITECTURES native`, CMake runs a program that lists the GPUs. With this it finds the cell's.
_CMAKE_GPUS = """#include <cuda_runtime.h>
static const int gpus[] = {ARCHS};
#undef cudaGetDeviceProperties
#define cudaGetDeviceCount(count) (*(count) = sizeof gpus / sizeof *gpus, cudaSuccess)
#define cudaGetDeviceProperties(p, i) ((p)->major = gpus[i] / 10, (p)->minor = gpus[i] % 10, cudaSuccess)
#define cudaDeviceGetAttribute(p, a, i) \\
  (*(p) = (a) == cudaDevAttrComputeCapabilityMajor ? gpus[i] / 10 : gpus[i] % 10, cudaSuccess)
"""


@dataclass(frozen=True)
class RealCompilers:
    programs: dict[str, Path]  # the real "gcc", "g++" and, if any, "nvcc"
    identity: str  # tells this gcc from any other
    torch_headers: Path
    cuda_folders: tuple[Path, ...] = ()  # where the cell's CUDA headers and libraries really lie
    cuda_identity: str = ""
    link_flags: tuple[str, ...] = ()
    include_flags: tuple[str, ...] = ()
    folders: tuple[Path, ...] = ()  # parts of the toolchain that may lie outside the cache
    nvcc_flags: tuple[str, ...] = ()
    cross: dict[str, object] | None = None  # what a build script is told of another platform


@dataclass(frozen=True)
class Shims:
    folder: Path

    @property
    def bin(self) -> Path:
        return self.folder / "bin"

    @property
    def linked(self) -> Path:
        return self.folder / "linked"

    @property
    def config(self) -> Path:
        return self.folder / "config.json"

    @property
    def calls(self) -> Path:
        return self.folder / "calls"

    @property
    def progress(self) -> Path:
        return self.folder / "progress"

    @property
    def asked(self) -> Path:
        """A file for each thing that the build script has asked about."""
        return self.folder / "asked"

    def compiles(self) -> tuple[Compile, ...]:
        files = sorted(self.folder.glob("compiles/*.json"))
        return tuple(read_json(Compile, file) for file in files)


def max_jobs() -> int:
    """For build tools that are told one number. The pool holds nvcc to fewer where memory is short."""
    by_memory = resources.free_memory() // (_MEMORY_COSTS["gcc"] * _MEMORY_UNIT)
    return settings.max_jobs() or max(1, min(resources.cores(), by_memory))


def write(
    job: Job,
    compilers: RealCompilers,
    *,
    work: Path,
    source: Path,
    python: Path,
    ccache: Path | None,
    withheld: set[str],
) -> Shims:
    shims = Shims(work / "shims")
    cache = settings.cache_dir()
    reports = {
        name: shims.folder / name for name in ("asked", "calls", "compiles", "linked", "progress", "steps")
    }
    for folder in (shims.bin, cache / "jobs", *reports.values()):
        folder.mkdir(parents=True, exist_ok=True)
    compiler = shims.folder / "code"
    standalone.copy(compiler, "builders/compiler/*.py")
    config = {
        "programs": {name: str(path) for name, path in compilers.programs.items()},
        # The last map that matches wins.
        "flags": [
            *compilers.include_flags,
            f"-ffile-prefix-map={cache}=/torchkiln",
            f"-ffile-prefix-map={work}=/build",
        ],
        "link_flags": compilers.link_flags,
        "archs": job.archs,
        "keep_archs": job.keep_archs,
        "expected": None if job.expected is None else sorted(job.expected),
        **_describe_machine(job, shims.folder),
        "nvcc_flags": compilers.nvcc_flags,
        "cross": compilers.cross,
        "ccache": str(ccache or ""),
        "identity": f"{compilers.identity} {hashing.tree_sha256(compiler)}",
        "cuda_identity": compilers.cuda_identity,
        "recompile": job.recompile,
        "fast": job.fast_compile,
        "torch_headers": [str(compilers.torch_headers / name) for name in _TORCH_HEADERS],
        "cells_cuda": list(map(str, compilers.cuda_folders)),
        "usual_cuda": USUAL_FOLDER,
        "withheld": sorted(withheld),
        "cache": str(cache),
        "copier": str(shims.folder / "copier"),
        "part": job.part,
        "largest_first": _largest_first(source) if job.part else [],
        "pool": {
            "folder": str(cache / "jobs"),
            "cores": settings.max_jobs() or resources.cores(),
            "memory": max(1, resources.free_memory() // _MEMORY_UNIT),
            "costs": _MEMORY_COSTS,
        },
        "torch": job.cell.torch.version,
        "work": str(work),
        "source": str(source.resolve()),
        "weigh_headers": job.weigh_headers,
        "toolchain": [str(folder.resolve()) for folder in (cache, *compilers.folders)],
        **{name: str(folder) for name, folder in reports.items()},
    }
    shims.config.write_text(json.dumps(config))
    (compiler / "__main__.py").write_text(_MAIN)
    machine = shutil.copy(STANDALONE / "describe_machine.py", shims.folder)
    scripts = dict.fromkeys(compilers.programs, str(compiler))
    asked = ["lscpu", *["nvidia-smi"] * bool(job.cell.cuda), *["uname"] * bool(compilers.cross)]
    scripts |= dict.fromkeys(asked, str(machine))
    for program, script in scripts.items():
        command = shlex.join([str(python), "-IS", script, str(shims.config), program])
        for name in _ALIASES.get(program, (program,)):
            _write_script(shims.bin / name, f'exec {command} "$@"')
    _write_script(shims.folder / "copier", 'exec cp "$STEP.zip" "$STEP.o"')
    return shims


def _write_script(path: Path, line: str) -> None:
    path.write_text(f"#!/bin/sh\n{line}\n", encoding="utf-8")
    path.chmod(0o755)


def _largest_first(source: Path) -> list[str]:
    """Dealt out in this order, the parts get about equal work."""
    files = [path for path in source.rglob("*.c*") if path.suffix in _COMPILED and path.is_file()]
    files.sort(key=lambda path: (path.suffix != ".cu", -path.stat().st_size, path))
    return [str(path.relative_to(source)) for path in files]


def _describe_machine(job: Job, folder: Path) -> dict[str, object]:
    """The CPU and the GPU that the build is told of. Writes the files that describe them."""
    baseline, cuda = job.cpu_baseline, job.cell.cuda
    features = cpu.every_feature(baseline)
    vendor, title = (
        ("GenuineIntel", "flags\t") if job.cell.platform == platforms.LINUX_64 else ("ARM", "Features")
    )
    core = f"vendor_id\t: {vendor}\nmodel name\t: {baseline}\n{title}\t: {' '.join(features)}\n\n"
    cpuinfo, cmake_gpus = folder / "cpuinfo", folder / "cmake_gpus.h"
    numbers = sorted({int(re.sub(r"\D", "", arch)) for arch in job.archs})
    cmake_gpus.write_text(_CMAKE_GPUS.replace("ARCHS", ", ".join(map(str, numbers))))
    cpuinfo.write_text("".join(f"processor\t: {number}\n{core}" for number in range(resources.cores())))
    gpu = {"compiler_archs": cuda.compiler_archs, "cuda": cuda.version, "driver": cuda.driver} if cuda else {}
    return {
        "machine": job.cell.platform.machine,
        "vendor": vendor,
        "cpu_baseline": baseline,
        "cpu_features": features,
        "cpu_flags": cpu.compiler_flags(baseline),
        "cpuinfo": str(cpuinfo),
        "cmake_gpus": str(cmake_gpus),
        "gpu": job.gpu,
        **gpu,
    }


def ccache_variables() -> dict[str, str]:
    cache = settings.cache_dir()
    remote = settings.get("TORCHKILN_CCACHE_REMOTE")
    return {
        "CCACHE_DIR": str(cache / "ccache"),
        **({"CCACHE_REMOTE_STORAGE": remote, "CCACHE_RESHARE": "1"} if remote else {}),
    }
