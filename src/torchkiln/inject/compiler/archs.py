"""Give nvcc our GPU archs, whichever way the project chose its own."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..config import Cuda
from .arguments import GENCODE, attached, values, without

_ARCH = ("-arch", "--gpu-architecture")
_CODE = ("-code", "--gpu-code")
_OPTIONS = (*GENCODE, *_ARCH, *_CODE)
# These outputs hold code for one arch.
_ONE_IMAGE = {"-cubin", "--cubin", "-ptx", "--ptx", "-optix-ir", "--optix-ir"}


class NvccCall(NamedTuple):
    arguments: list[str]
    adjustment: str = ""  # what the user is told
    hard_coded: tuple[str, ...] = ()  # the project's own archs, where they still stand
    is_narrowed: bool = False  # to the GPU generations that are wanted


def with_archs(arguments: list[str], cuda: Cuda, detected: str | None) -> NvccCall:
    """Rewrite nvcc's arch flags. `detected` is the GPU that the build script was told of, if it asked."""
    ours = list(cuda.archs)
    given = values(arguments, _OPTIONS)
    if not given and not _ONE_IMAGE.isdisjoint(arguments):
        return NvccCall([*arguments, f"-arch=sm_{_number(ours[0])}"])
    if not given:  # torch drops its own when any flag has "arch" in it
        return NvccCall(arguments + _gencode_flags(ours))
    rest = without(arguments, _OPTIONS)
    if not _ONE_IMAGE.isdisjoint(arguments):
        if "native" not in given:
            return NvccCall(arguments)
        return NvccCall([*rest, f"-arch=sm_{_number(ours[0])}"], f"-arch=native became arch {_bare(ours[0])}")
    if "native" in given or (not cuda.keep_archs and {"all", "all-major"}.intersection(given)):
        word = next(word for word in given if word in ("native", "all", "all-major"))
        return NvccCall(rest + _gencode_flags(ours), f"-arch={word} became the cell's archs")
    own = sorted({_dotted(number) for value in given for number in _numbers_in(value)}, key=_order)
    lacking = [arch for arch in own if arch not in cuda.compiler_archs]
    # An arch such as 9.0a has instructions that no other has.
    special = [arch for arch in own if arch[-1].isalpha() and arch not in lacking]
    plain = [arch for arch in own if arch[-1].isdigit()]
    # The project's oldest arch may be the oldest that its kernels work on.
    later = [arch for arch in ours if plain and _order(arch) >= _order(plain[0])]
    if any("lto_" in value for value in given):
        return NvccCall(arguments)
    if set(own) == set(map(_bare, ours)):
        return NvccCall(arguments if cuda.keep_archs else rest + _gencode_flags(ours))
    if detected and own == [detected] and plain:
        wanted, reason = ours, f"the arch of the GPU that the build script asked about, {detected},"
    elif lacking and (plain or special):
        wanted = (later or ours) if plain else []
        reason = f"an arch list with {' '.join(lacking)}, which this nvcc lacks,"
    elif later and detected in own:
        wanted, reason = later, "an arch list that depends on the build host's GPU"
    elif later and len(own) == 1 and not cuda.keep_archs and not _is_in_a_macro(own[0], arguments):
        wanted, reason = later, f"the hard-coded arch {own[0]}"
    else:
        kept = arguments if cuda.keep_archs else _useful(arguments, ours)
        return NvccCall(kept, "", tuple(own), is_narrowed=kept != arguments)
    final = [arch for arch in wanted if not any(_order(arch) == _order(one) for one in special)] + special
    final.sort(key=_order)
    return NvccCall(rest + _gencode_flags(final), f"{reason} became {' '.join(final)}")


def _useful(arguments: list[str], ours: list[str]) -> list[str]:
    """Leave out the cubins for other GPU generations."""
    majors = {arch.partition(".")[0] for arch in ours}
    given = values(arguments, GENCODE)
    useful = [
        value
        for value in given
        if "compute_" in value.partition("code=")[2] or majors.intersection(re.findall(r"sm_(\d+)\d", value))
    ]
    # A file with none of our archs is written for other GPUs, and stays as it is.
    if not useful or useful == given:
        return arguments
    return without(arguments, GENCODE) + [f"-gencode={value}" for value in useful]


def _is_in_a_macro(arch: str, arguments: list[str]) -> bool:
    major, _, minor = arch.partition(".")
    spelled = re.compile(rf"(?<![\d.]){major}[._]?{minor}0?$|(?i:major\w*)={major}$")
    return any(map(spelled.search, attached(arguments, "-D")))


def _numbers_in(value: str) -> list[str]:
    return re.findall(r"(?:sm|compute|lto)_(\d+\d[af]?)", value.rpartition("code=")[2])


def _gencode_flags(archs: list[str]) -> list[str]:
    return [
        f"-gencode=arch=compute_{_number(arch)},code={code}_{_number(arch)}"
        for arch in archs
        for code in (["sm", "compute"] if arch.endswith("+PTX") else ["sm"])
    ]


def _bare(arch: str) -> str:
    return arch.partition("+")[0]


def _number(arch: str) -> str:
    return _bare(arch).replace(".", "")


def _dotted(number: str) -> str:
    return re.sub(r"(\d[af]?)$", r".\1", number)


def _order(arch: str) -> int:
    return int(_number(arch).rstrip("af"))
