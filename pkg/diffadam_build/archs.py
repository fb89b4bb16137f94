"""GPU architectures, as TORCH_CUDA_ARCH_LIST spells them."""

from __future__ import annotations

import re
from typing import NamedTuple

from .errors import BuildError


class Arch(NamedTuple):
    major: int
    minor: int
    suffix: str  # "a" or "f", for code that is tied to one chip or family
    ptx: bool

    @property
    def number(self) -> str:
        return f"{self.major}{self.minor}{self.suffix}"

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}{'+PTX' if self.ptx else ''}"


# For a build with no list. A cubin also runs on the later chips of its major version.
_DEFAULTS = [
    ((12, 8), "7.5 8.0 9.0 10.0 12.0+PTX"),
    ((11, 8), "5.0 6.0 7.0 8.0 9.0+PTX"),
    ((11, 0), "3.7 5.0 6.0 7.0 8.0+PTX"),
    ((0, 0), "3.7 5.0 6.0 7.0+PTX"),
]


def default_archs(cuda: tuple[int, int]) -> list[Arch]:
    text = next(text for since, text in _DEFAULTS if cuda >= since)
    return parse_archs(f"5.0 6.0 7.0 {text}" if (12, 8) <= cuda < (13, 0) else text)


def parse_archs(text: str) -> list[Arch]:
    """Returns each architecture once, oldest first."""
    wants_ptx: dict[tuple[int, int, str], bool] = {}
    for word in re.findall(r"[^\s;,]+", text):
        match = re.fullmatch(r"(?:sm_)?(\d{1,2})\.?(\d)([af]?)(\+ptx)?", word.lower())
        if not match:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST holds {word!r}. Write compute capabilities, such as '7.5;8.6+PTX'."
            )
        key = (int(match[1]), int(match[2]), match[3])
        wants_ptx[key] = wants_ptx.get(key, False) or bool(match[4])
    return [Arch(*key, ptx) for key, ptx in sorted(wants_ptx.items())]
