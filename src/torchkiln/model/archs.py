"""GPU architectures. An arch list is a sorted tuple such as `("7.5", "9.0a", "12.0+PTX")`."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

from torchkiln.errors import BadInput
from torchkiln.model import table
from torchkiln.model.gpu_support import capability
from torchkiln.model.torch import CudaRelease

PTX = "+PTX"
_VARIABLE = "TORCH_CUDA_ARCH_LIST"
_ARCH = re.compile(r"(?:(sm|compute)_?)?([1-9]\d?)\.?(\d)([af]?)(\+ptx)?", re.ASCII)
# The archs of desktop and server GPUs.
GPUS = {
    "3.5": "Tesla K40",
    "3.7": "Tesla K80",
    "5.0": "GTX 750",
    "5.2": "GTX 900, M60",
    "6.0": "P100",
    "6.1": "GTX 10, P40",
    "7.0": "V100",
    "7.5": "RTX 20, T4",
    "8.0": "A100",
    "8.6": "RTX 30, A10",
    "8.9": "RTX 40, L4",
    "9.0": "H100, H200",
    "10.0": "B200",
    "10.3": "B300",
    "12.0": "RTX 50",
}
# Those that come only with an Arm CPU.
ARM_GPUS = {"8.7": "Jetson Orin", "11.0": "Jetson Thor", "12.1": "DGX Spark"}


def parse(text: str) -> tuple[str, ...]:
    """Read a list in any of the spellings that torch, nvcc and people use."""
    cleaned = re.sub(r"\s*\+\s*", "+", unicodedata.normalize("NFKC", text).lower())
    with_ptx: dict[str, bool] = {}
    for word in re.findall(r"[^\s;,\"'\[\]\u3001]+", cleaned):
        for spelled in _expand_name(word):
            match = _ARCH.fullmatch(spelled)
            if not match:
                raise BadInput(
                    f"{word!r} in the arch list {text!r} is not a GPU architecture",
                    'write a list like "7.5;8.0;8.6+PTX", or names like Ampere',
                )
            arch = f"{match[2]}.{match[3]}{match[4]}"
            with_ptx[arch] = with_ptx.get(arch, False) or bool(match[5]) or match[1] == "compute"
    if not with_ptx:
        raise BadInput("the arch list is empty", 'write a list like "7.5;8.0;8.6+PTX"')
    return tuple(arch + PTX * with_ptx[arch] for arch in sorted(with_ptx, key=capability))


def only_list(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the one of these variables that lists archs, and so takes part in choosing a toolchain."""
    return {name: value for name, value in variables.items() if name == _VARIABLE}


def without_list(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name != _VARIABLE}


def bare(arch: str) -> str:
    """`"8.6+PTX"` as `"8.6"`."""
    return arch.removesuffix(PTX)


def with_ptx(archs: Iterable[str]) -> tuple[str, ...]:
    """Add PTX for the newest arch, so that later GPUs can run the code too."""
    *older, newest = archs
    return (*older, bare(newest) + PTX)


def for_compiler(archs: tuple[str, ...], cuda: CudaRelease) -> tuple[str, ...]:
    """CUDA 12.8 knows two of Blackwell's four archs, whose code runs on the other two."""
    later = ("10.3", "12.1+PTX")
    if set(parse("blackwell")) <= set(archs) and "10.3" not in cuda.compiler_archs:
        return parse(" ".join([*(arch for arch in archs if arch not in later), "12.0+PTX"]))
    return archs


def check_compiles(archs: Iterable[str], cuda: CudaRelease) -> None:
    """Refuse an arch that this CUDA's compiler lacks, and name the variants that have it."""
    for arch in map(bare, archs):
        if arch not in cuda.compiler_archs:
            able = [str(one.variant) for one in table.cuda_releases().values() if arch in one.compiler_archs]
            others = f"build it with {', '.join(able)}" if able else "check its spelling: no variant has it"
            raise BadInput(
                f"CUDA {cuda.version} ({cuda.variant}) cannot compile for arch {arch}",
                f"drop {arch} from the arch list, or {others}",
            )


def _expand_name(word: str) -> list[str]:
    archs = table.data()["arch-names"].get(word.removesuffix("+ptx"))
    if archs is None:
        return [word]
    listed = with_ptx(archs.split()) if word.endswith("+ptx") else archs.split()
    return [arch.lower() for arch in listed]


def oldest_driver(cuda: tuple[int, ...], *, is_ptx: bool) -> str | None:
    """For code that needs this CUDA of its driver. None where the variants table does not know."""
    rows = table.cuda_releases().values()
    row = next((row for row in rows if row.major == cuda[0] and row.variant.version >= cuda), None)
    if row is None:
        return None
    # A cubin asks for more than a major only if it is compressed, and that takes the release's own driver.
    return row.ptx_driver if is_ptx or cuda[1] else row.driver
