"""Which GPUs and drivers run which device code. Bundles carry this module, so it needs only Python 3.7."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

# The GPUs of Jetson and DRIVE boards. NVIDIA's binary compatibility holds only among the others.
_TEGRA = {(3, 2), (5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)}
_THOR = {(10, 1), (11, 0)}  # one GPU, which CUDA 13 renumbered
# From this CUDA on, Jetson boards also run the cubins of desktop and server GPUs.
_SHARED_WITH_TEGRA = (13, 2)
# The first CUDA whose driver unpacks Zstandard, which `nvcc --compress-mode` may write.
READS_ZSTD = (12, 4)


class DeviceTarget(NamedTuple):
    """What some device code is compiled for. Of two that run, the driver takes the greater."""

    is_cubin: bool  # else PTX, which the driver compiles at first use
    major: int
    minor: int
    suffix: str = ""  # "a" for one arch alone, "f" for one family

    def __str__(self) -> str:
        return f"{'sm' if self.is_cubin else 'compute'}_{self.major}{self.minor}{self.suffix}"

    @property
    def arch(self) -> str:
        return f"{self.major}.{self.minor}"

    def runs_on(self, gpu: str, compiler: tuple[int, ...] = ()) -> bool:
        """`gpu` is an arch, such as "8.6". `compiler` is the CUDA that made the code, where it is known."""
        built, present = (self.major, self.minor), capability(gpu)[:2]
        if built == present or {built, present} == _THOR:
            return True
        if not self.is_cubin and not self.suffix:
            return present > built
        if self.suffix == "a" or built in _TEGRA or present in _THOR:
            return False
        if present in _TEGRA and compiler < _SHARED_WITH_TEGRA:
            return False
        return present[0] == self.major and present > built

    def cuda_needed(self, compiler: tuple[int, ...]) -> tuple[int, ...]:
        """The CUDA that a driver must support. A cubin needs only its compiler's major; PTX needs it all."""
        return (compiler[0], 0) if self.is_cubin else compiler


def best(targets: Iterable[DeviceTarget], gpu: str, compiler: tuple[int, ...] = ()) -> DeviceTarget | None:
    """What the driver chooses: the newest cubin that runs, else the newest PTX."""
    return max((target for target in targets if target.runs_on(gpu, compiler)), default=None)


def capability(arch: str) -> tuple[int, int, str]:
    """`"9.0a"` or `"9.0a+PTX"` as `(9, 0, "a")`."""
    major, _, rest = arch.partition("+")[0].partition(".")
    return int(major), int(rest[0]), rest[1:]


def from_archs(archs: Iterable[str]) -> list[DeviceTarget]:
    """What an arch list such as `["8.0", "8.6+PTX"]` compiles to."""
    kinds = ((arch, cubin) for arch in archs for cubin in (True, False) if cubin or arch.endswith("+PTX"))
    return [DeviceTarget(is_cubin, *capability(arch)) for arch, is_cubin in kinds]


def from_names(names: Iterable[str]) -> list[DeviceTarget]:
    """Read names such as `sm_86` and `compute_90a`, and pass over any other."""
    matches = (re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name) for name in names)
    return [DeviceTarget(m[1] == "sm", int(m[2]), int(m[3]), m[4]) for m in matches if m]
