"""What the compilers' wrappers and the hooks are told of an activated toolchain.

These are named tuples, since each call of a compiler loads them, and `dataclasses` is slow to import.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple, Sequence

VARIABLE = "TORCHKILN_BUILD_CONFIG"


class Cuda(NamedTuple):
    """The CUDA compiler, and the archs that it compiles for. All is empty for the CPU."""

    identity: str = ""  # changes whenever the compiler does
    version: str = ""
    driver: str = ""
    archs: Sequence[str] = ()
    compiler_archs: Sequence[str] = ()  # all that it has
    folders: Sequence[str] = ()  # where its headers and libraries really lie
    flags: Sequence[str] = ()
    library_folders: Sequence[str] = ()  # where a program that is linked here finds CUDA's libraries
    keep_archs: bool = False  # the project's own arch flags stand


class Cpu(NamedTuple):
    """The processor that stands in for this machine's. With no baseline, the real one shows."""

    baseline: str = ""
    machine: str = ""
    vendor: str = ""
    features: Sequence[str] = ()
    flags: Sequence[str] = ()  # the baseline, as any gcc understands it


class Cross(NamedTuple):
    """The other platform that a build is for. With no machine, it is for this one."""

    machine: str = ""
    sysconfigdata: str = ""
    python_include: str = ""
    host_site: str = ""  # holds the torch that scripts import
    cxx11_abi: bool = True
    pybind_abi: str = ""


class Project(NamedTuple):
    """The project whose build is watched. With no source, none is."""

    source: str = ""
    name: str = ""
    cpu_minutes: int = 0  # for each arch, as its recipe says
    withheld: Sequence[str] = ()  # names of the shell's variables that it does not get
    expected: Sequence[str] | None = None  # the signatures of another build, to which this one must keep
    part: Sequence[int] = ()  # I and N, to compile only share I of N
    largest_first: Sequence[str] = ()  # the files that the parts share out
    weigh_headers: bool = False
    note_commands: bool = False
    recompile: bool = False  # take nothing from the compiler cache


class Pool(NamedTuple):
    """The cores, and the units of memory, that all compiles on this machine share. 0 is measured anew."""

    folder: str
    cores: int
    memory: int


class Layout:
    """Where things lie in the folder of an activated toolchain."""

    def __init__(self, work: str | Path) -> None:
        self.cuda_home = Path(work, "cuda")
        self.tools = Path(work, "tools")
        shims = Path(work, "shims")
        self.wrappers = shims / "bin"
        self.code = shims / "code"
        self.config = shims / "config.json"
        self.copier = shims / "copier"
        self.cpuinfo = shims / "cpuinfo"
        self.cmake_gpus = shims / "cmake_gpus.h"
        self.ports = shims / "ports"
        self.advice = shims / "advice.json"
        self.scratch = shims / "steps"
        self.asked = shims / "asked"  # a file for each thing that the build script has asked about
        self.calls = shims / "calls"
        self.compiles = shims / "compiles"
        self.linked = shims / "linked"  # a copy of everything that the linker made


class Config(NamedTuple):
    work: str
    cache: str
    programs: dict[str, str]  # the real "gcc", "g++" and, if any, "nvcc"
    identity: str  # tells this gcc, and this code, from any other
    toolchain: Sequence[str]  # the folders whose files are not the project's
    torch_headers: Sequence[str]
    pool: Pool
    ccache: str = ""
    flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()
    runtime_folder: str = ""  # has gcc's own libraries, such as OpenMP's and the sanitizers'
    fast: bool = True
    port: bool = True
    gpu: str = ""  # the arch that a build script is told of, if not the real GPU's
    cuda: Cuda = Cuda()
    cpu: Cpu = Cpu()
    cross: Cross = Cross()
    project: Project = Project()

    @property
    def layout(self) -> Layout:
        return Layout(self.work)

    def write(self) -> None:
        self.layout.config.write_text(json.dumps(self._asdict()))


def read(file: str) -> Config:
    fields = json.loads(Path(file).read_bytes())
    parts = {"pool": Pool, "cuda": Cuda, "cpu": Cpu, "cross": Cross, "project": Project}
    fields.update({name: kind(*fields[name]) for name, kind in parts.items()})
    return Config(**fields)
