"""The device images: a cubin for each architecture, and PTX where it is asked for."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Union

from . import nvrtc
from .archs import Arch
from .errors import BuildError
from .host import cxx_command
from .jobs import Job, output_of

_SOURCE = "csrc/kernels.cu"
_HEADERS = ["csrc/adam.h", "csrc/dual.h", "csrc/launch.h", "csrc/storage.h"]


def _options(layout: str) -> list[str]:
    # No fused multiply-adds: every image, and the CPU, must round alike.
    return ["--std=c++14", "--fmad=false", "-Icsrc", f"-DDIFFADAM_LAYOUT={layout}"]


def _cubin(arch: Arch) -> str:
    return f"sm_{arch.number}.cubin"


def _ptx(arch: Arch) -> str:
    return f"compute_{arch.number}.ptx"


@dataclass(frozen=True)
class Nvcc:
    path: Path
    cuda: tuple[int, int]
    name: str

    @classmethod
    def at(cls, path: Path) -> Nvcc:
        match = re.search(r"V((\d+)\.(\d+)\.\d+)", output_of([str(path), "--version"]))
        if not match:
            raise BuildError(f"{path} does not report a version as nvcc does.")
        return cls(path, (int(match[2]), int(match[3])), f"nvcc {match[1]}")

    def images(self, archs: list[Arch]) -> list[str]:
        return [*map(_cubin, archs), *(_ptx(arch) for arch in archs if arch.ptx)]

    def jobs(self, archs: list[Arch], layout: str) -> list[Job]:
        # The source is the same for every chip, so the front end, which is the slow half, runs once.
        base = archs[0]._replace(suffix="")
        cxx = [word for word in cxx_command() if not word.startswith("-")][-1]
        nvcc = [str(self.path), "-ccbin", cxx, "-Wno-deprecated-gpu-targets"]
        fronts = {_ptx(arch): arch for arch in archs if arch.ptx}
        jobs = [
            Job(
                name,
                [*nvcc, *_options(layout), f"-arch=compute_{arch.number}", "-ptx", _SOURCE, "-o", name],
                [_SOURCE, *_HEADERS],
                self.name,
            )
            for name, arch in {_ptx(base): base, **fronts}.items()
        ]
        for arch in archs:
            command = [*nvcc, f"-arch=sm_{arch.number}", "-cubin", _ptx(base), "-o", _cubin(arch)]
            jobs.append(Job(_cubin(arch), command, [_ptx(base)], self.name))
        return jobs


@dataclass(frozen=True)
class Nvrtc:
    path: Path
    cuda: tuple[int, int]
    name: str

    @classmethod
    def at(cls, path: Path) -> Nvrtc:
        try:
            cuda = nvrtc.version(path)
        except OSError as error:
            raise BuildError(f"cannot load NVRTC: {error}") from None
        return cls(path, cuda, f"nvrtc {cuda[0]}.{cuda[1]}")

    def images(self, archs: list[Arch]) -> list[str]:
        if self.cuda < (11, 1):  # it emits PTX only, and the oldest one's runs on all the others
            return [_ptx(arch) for arch in archs if arch.ptx or arch == archs[0]]
        return [*map(_cubin, archs), *(_ptx(arch) for arch in archs if arch.ptx)]

    def jobs(self, archs: list[Arch], layout: str) -> list[Job]:
        # NVRTC opens its builtins by name, and would not look beside itself.
        folders = filter(None, [str(self.path.parent), os.environ.get("LD_LIBRARY_PATH")])
        program = ["env", f"LD_LIBRARY_PATH={':'.join(folders)}"]
        program += [sys.executable, "-S", nvrtc.__file__, str(self.path), _SOURCE]
        return [
            Job(
                name,
                [*program, name, f"--gpu-architecture={Path(name).stem}", *_options(layout)],
                [_SOURCE, *_HEADERS],
                self.name,
            )
            for name in self.images(archs)
        ]


DeviceCompiler = Union[Nvcc, Nvrtc]
