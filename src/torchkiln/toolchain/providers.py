"""Where a toolchain's parts come from. Each origin, and each kind of GPU, is one class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from torchkiln.errors import Unavailable
from torchkiln.model.records import Substitution
from torchkiln.model.torch import TorchBuild
from torchkiln.toolchain import compilers, conda, layers, lockfile
from torchkiln.toolchain.activation import Environment

Kind = Literal["nvcc", "nvrtc"]
BUILD_TOOLS = conda.Request("ccache-and-ninja", ("ccache=4.11", "ninja", "make"))
NO_CCACHE = Substitution("ccache", "4.11", "nothing")


@dataclass(frozen=True)
class BuildTools:
    ccache: Path | None
    programs: tuple[Path, ...]  # ninja and make
    substitutions: tuple[Substitution, ...]


class Provider(Protocol):
    """Supplies all that host code needs."""

    @property
    def is_local(self) -> bool:
        """Whether what it builds is tied to this machine, and so must not be published."""

    def python(self, version: str) -> layers.Python:
        """Return a Python that has its headers."""

    def gcc(self, major: int, torch: TorchBuild) -> compilers.Gcc: ...

    def build_tools(self, python: str) -> BuildTools: ...


@dataclass(frozen=True)
class Fetched:
    """The pinned packages of conda-forge, in the cache."""

    is_local = False

    def python(self, version: str) -> layers.Python:
        return layers.python(version)

    def gcc(self, major: int, torch: TorchBuild) -> compilers.Gcc:
        return compilers.gcc(major, torch.glibc, torch.platform)

    def build_tools(self, python: str) -> BuildTools:
        try:
            prefix = conda.prefix(BUILD_TOOLS)
        except Unavailable as error:
            # A mirror that answers may hold little for a platform that the lock does not cover.
            if type(error) is not Unavailable or lockfile.locked(BUILD_TOOLS.lock_key):
                raise
            ninja = layers.of_wheels(["ninja"], python).folder / "bin/ninja"
            return BuildTools(
                None, (ninja, conda.environment("make", ["make"]).path / "bin/make"), (NO_CCACHE,)
            )
        folder = prefix.path / "bin"
        return BuildTools(folder / "ccache", (folder / "ninja", folder / "make"), prefix.substitutions)


@dataclass(frozen=True)
class DeviceCompiler:
    kind: Kind
    version: str
    path: Path  # nvcc: the toolkit's folder.  nvrtc: the library.
    substitutions: tuple[Substitution, ...] = ()
    identity: str = ""  # its source's


@dataclass(frozen=True)
class DeviceSource:
    """A compiler for kernels, as it is known before anything is fetched."""

    kind: Kind
    version: str  # X.Y
    identity: str  # changes whenever the compiler does, and names no path
    fetch: Callable[[], DeviceCompiler]


class Accelerator(Protocol):
    """All that a toolchain must know of one kind of GPU, for one build of torch."""

    def archs(self, wanted: Sequence[str]) -> tuple[str, ...]:
        """Check these archs against the compiler. With none, return those of the torch."""

    def archs_for_gpus(self, gpus: Sequence[str]) -> tuple[str, ...]:
        """Return the fewest archs whose code runs on these GPUs."""

    def source(self, accepted: Sequence[str], home: Path | None) -> DeviceSource:
        """Choose among the kinds of compiler that a project accepts. `home` is the user's own toolkit."""

    def newest_gcc(self, source: DeviceSource) -> int | None: ...

    def activate(
        self, environment: Environment, compiler: DeviceCompiler, archs: Sequence[str], torch_site: Path
    ) -> Environment:
        """Add the compiler and its variables."""
