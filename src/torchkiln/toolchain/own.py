"""The machine's own gcc, nvcc and Python as a provider, if they fit the torch."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchkiln import process, settings
from torchkiln.errors import Unavailable
from torchkiln.host import toolkit
from torchkiln.host.interpreter import Interpreter
from torchkiln.model.torch import CudaRelease, TorchBuild
from torchkiln.model.versions import numbers
from torchkiln.store import cache
from torchkiln.toolchain import compilers, layers
from torchkiln.toolchain.providers import BuildTools

# By the C++ standard of torch's headers. Before gcc 8, paths cannot be mapped.
_OLDEST_GCC = {14: 8, 17: 9, 20: 11}
_USUAL_TOOLKITS = ("usr/local/cuda", "usr/local/cuda-*", "opt/cuda")


@dataclass(frozen=True)
class Host:
    interpreter: Interpreter
    compiler: toolkit.Compiler
    cuda_home: Path | None
    is_local = True

    def python(self, version: str) -> layers.Python:
        return layers.Python(version, self.interpreter.prefix, (), self.interpreter.program)

    def gcc(self, major: int, torch: TorchBuild) -> compilers.Gcc:
        cxx = Path(self.compiler.path)
        programs = {"g++": cxx, "gcc": _c_compiler(cxx)}
        for name in compilers.BINUTILS:
            # gcc knows its own, which may have a prefix and lie off PATH.
            named = process.run([cxx, f"-print-prog-name={name}"]).stdout.strip()
            beside = cxx.with_name(re.sub(r"[gc]\+\+.*", name, cxx.name))
            programs[name] = Path(shutil.which(named) or shutil.which(beside) or name)
        # A compiler can be patched in place, and changes with the system's libraries.
        back_end = Path(process.run([cxx, "-print-prog-name=cc1plus"]).stdout.strip())
        files = [file.stat() for file in (*programs.values(), back_end) if file.is_file()]
        return compilers.Gcc(
            programs=programs,
            version=self.compiler.version,
            glibc=self.interpreter.glibc or "",
            identity=cache.keyed("host", [(file.st_size, file.st_mtime_ns) for file in files]),
            folders=tuple(one for one in compilers.include_folders(cxx) if {"c++", "gcc"} & {*one.parts}),
        )

    def build_tools(self, python: str) -> BuildTools:
        path = f"{self.interpreter.executable.parent}:{settings.get('PATH') or os.defpath}"
        found = filter(None, (shutil.which(name, path=path) for name in ("ninja", "make")))
        return BuildTools(None, tuple(map(Path, found)), ())


def examine(torch: TorchBuild, interpreter: Interpreter, cuda_home: Path | None) -> Host:
    """Find the first toolkit and gcc that fit, or raise with what is wrong with each."""
    faults: list[str] = []
    nvcc = _fitting_nvcc(torch.cuda, cuda_home, faults) if torch.cuda else None
    gcc = _fitting_gcc(torch, nvcc, faults)
    if not (interpreter.include / "Python.h").is_file():
        faults.append(f"{interpreter.executable} has no headers in {interpreter.include}")
    elif gcc and (nvcc or not torch.cuda):
        return Host(interpreter, gcc, Path(nvcc.toolkit or Path(nvcc.path).parents[1]) if nvcc else None)
    wanted = f"a CUDA {torch.cuda.major} toolkit with CUDA_HOME, and " if torch.cuda else ""
    raise Unavailable(
        "\n  ".join([f"this machine's own compilers do not fit torch {torch}:", *faults]),
        f"name {wanted}a g++ with CXX; or, where conda-forge can be reached, pass --toolchain fetched",
    )


def _fitting_nvcc(cuda: CudaRelease, named: Path | None, faults: list[str]) -> toolkit.Nvcc | None:
    found = []
    for home in [named] if named else dict.fromkeys(_toolkits()):
        nvcc = toolkit.nvcc(toolkit.CudaHome(str(home), None))
        if nvcc is None:
            found.append(f"{home} has no bin/nvcc that runs")
        elif numbers(nvcc.version)[0] != cuda.major:
            found.append(f"{nvcc.path} is CUDA {nvcc.version}, and torch needs CUDA {cuda.major}")
        elif toolkit.find_header(Path(nvcc.toolkit or home), "cuda_runtime.h"):
            return nvcc
        elif toolkit.find_header(home, "cuda_runtime.h"):  # Debian keeps them apart from the real nvcc
            return toolkit.Nvcc(nvcc.path, nvcc.version, str(home), nvcc.newest_gcc)
        else:
            found.append(f"{home} has an nvcc, but no CUDA headers")
    faults += found or ["there is no nvcc: not in CUDA_HOME, on PATH or in /usr/local/cuda"]
    return None


def _toolkits() -> Iterator[Path]:
    yield from map(Path, filter(None, map(settings.get, ("CUDA_HOME", "CUDA_PATH"))))
    if on_path := shutil.which("nvcc"):
        yield Path(on_path).parents[1]
    for pattern in _USUAL_TOOLKITS:
        yield from sorted(Path("/").glob(pattern), reverse=True)


def _fitting_gcc(torch: TorchBuild, nvcc: toolkit.Nvcc | None, faults: list[str]) -> toolkit.Compiler | None:
    oldest, newest, found = _OLDEST_GCC.get(torch.cxx_standard, 11), nvcc and nvcc.newest_gcc, []
    for program in dict.fromkeys(_cxx_compilers()):
        compiler = toolkit.compiler([str(program)])
        if compiler is None or compiler.name != "gcc" or not _c_compiler(program).is_file():
            found.append(f"{program} is not gcc's C++ compiler, with its C compiler beside it")
        elif numbers(compiler.version)[0] < oldest:
            found.append(
                f"{program} is gcc {compiler.version}, and torch's headers need gcc {oldest} or later"
            )
        elif newest and numbers(compiler.version)[0] > newest:
            found.append(f"{program} is gcc {compiler.version}, and nvcc accepts none after gcc {newest}")
        else:
            return compiler
    faults += found or ["there is no g++: not in CXX or on PATH"]
    return None


def _cxx_compilers() -> Iterator[Path]:
    folders = [Path(one) for one in (settings.get("PATH") or os.defpath).split(":") if one.startswith("/")]
    named = shutil.which((settings.get("CXX") or "g++").split()[-1])
    versioned = [
        file for folder in folders for file in folder.glob("g++-[0-9]*") if file.name[4:].isdecimal()
    ]
    versioned.sort(key=lambda file: -int(file.name[4:]))
    for file in [*map(Path, filter(None, [named])), *(folder / "g++" for folder in folders), *versioned]:
        # A link to ccache would run the next g++ on PATH, which is our wrapper.
        if os.access(file, os.X_OK) and file.resolve().name not in ("ccache", "sccache", "distcc", "icecc"):
            yield file.absolute()


def _c_compiler(cxx: Path) -> Path:
    return cxx.with_name(cxx.name.replace("g++", "gcc").replace("c++", "cc"))
