"""How well a package's device code covers each GPU, by the rule in `model.gpu_support`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from torchkiln.binary.device import DeviceCode
from torchkiln.model.archs import GPUS, oldest_driver
from torchkiln.model.gpu_support import READS_ZSTD, capability
from torchkiln.model.versions import numbers
from torchkiln.packages.contents import File


@dataclass(frozen=True)
class Support:
    """How one GPU runs a package."""

    arch: str
    gpus: str
    by: str | None  # the images that it runs, or None
    jit: bool = False  # they are PTX, which the driver compiles at first use
    cuda: str | None = None  # what the driver must support
    driver: str | None = None
    partial: bool = False  # most of the kernels are not built for it


def supports(files: Sequence[File]) -> list[Support]:
    """For each known GPU, and each other arch that the files name."""
    codes = [code for file in files for code in file.kernels]
    named = {code.target.arch for code in codes}
    return [support(files, gpu) for gpu in sorted({*GPUS, *named}, key=capability)] if codes else []


def support(files: Sequence[File], gpu: str, whole: Sequence[File] | None = None) -> Support:
    """`whole` is the package before images were taken out of it."""
    # Each source file gives one image an arch. An arch with far fewer than the others came with
    # a static library or a few special kernels, and does not make the package run there.
    sources = sum(max((code.images for code in group), default=0) for group in _groups(whole or files))
    served = 0
    chosen: list[DeviceCode] = []
    for group in _groups(files):
        fitting = [code for code in group if code.runs_on(gpu)]
        most = max((code.images for code in fitting), default=0)
        served += most
        chosen += filter(None, [best((code for code in fitting if 2 * code.images > most), gpu)])
    if not chosen:
        return Support(gpu, GPUS.get(gpu, ""), None)
    main = max(chosen, key=lambda code: code.bytes)
    strictest = max([main, *chosen], key=lambda code: numbers(cuda_needed(code) or "0"))
    by = (main.arch, main.kind == "ptx", cuda_needed(strictest), driver_needed(strictest))
    return Support(gpu, GPUS.get(gpu, ""), *by, partial=2 * served < sources)


def best(codes: Iterable[DeviceCode], gpu: str) -> DeviceCode | None:
    fitting = (code for code in codes if code.has_code and code.runs_on(gpu))
    return max(fitting, key=lambda code: code.target, default=None)


def has_future_ptx(codes: Iterable[DeviceCode]) -> bool:
    return any(code.kind == "ptx" and code.has_code and not code.target.suffix for code in codes)


def cuda_needed(code: DeviceCode) -> str | None:
    """The CUDA that a driver must support."""
    compiler = code.isa if code.kind == "ptx" else next(reversed(code.compilers), None)
    if not compiler:
        return None
    return "{}.{}".format(*max(code.target.cuda_needed(numbers(compiler)), READS_ZSTD if code.zstd else ()))


def driver_needed(code: DeviceCode) -> str | None:
    """The oldest driver that the variants table knows to run it."""
    cuda = cuda_needed(code)
    return oldest_driver(numbers(cuda), is_ptx=code.kind == "ptx") if cuda else None


def compilers(codes: Sequence[DeviceCode]) -> list[str]:
    """Their CUDA releases. A cubin names its own, while PTX in a fatbin shows only its ISA's first."""
    from_cubins = {release for code in codes if code.kind == "cubin" for release in code.compilers}
    majors = {release.partition(".")[0] for release in from_cubins}
    others = {r for code in codes for r in code.compilers if r.partition(".")[0] not in majors}
    return sorted(from_cubins | others, key=numbers)


def listing(codes: Iterable[DeviceCode]) -> str:
    ordered = sorted((code for code in codes if code.has_code), key=lambda code: (code.kind, code.target))
    return ", ".join(dict.fromkeys(code.arch for code in ordered)) or "none"


def _groups(files: Sequence[File]) -> list[Sequence[DeviceCode]]:
    """Each library's images, and those of all the data files together."""
    loose = _merged(code for file in files if not file.elf for code in file.kernels)
    return [*(file.kernels for file in files if file.elf), loose]


def _merged(codes: Iterable[DeviceCode]) -> list[DeviceCode]:
    merged: dict[str, DeviceCode] = {}
    for code in codes:
        earlier = merged.get(code.arch)
        images, size = (earlier.images, earlier.bytes) if earlier else (0, 0)
        zstd = code.zstd or bool(earlier and earlier.zstd)
        merged[code.arch] = replace(code, images=images + code.images, bytes=size + code.bytes, zstd=zstd)
    return list(merged.values())
