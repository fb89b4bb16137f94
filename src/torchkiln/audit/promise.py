"""What a package promises: by the flags, else by its label, else by its record."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from packaging.tags import Tag, parse_tag

from torchkiln.audit import manylinux, pins
from torchkiln.binary.contents import Contents
from torchkiln.errors import BadInput
from torchkiln.model import Label
from torchkiln.variants import archs as arch_lists
from torchkiln.variants import table

_CUDA = re.compile(r"(?<![a-z])cu(?:da)?[._]?(1\d|[89])(?:\.?(\d))?(?!\d)")
_CPU = re.compile(r"(?<![a-z])cpu")
_TORCH = re.compile(
    r"(?:torch|(?<![a-z])pyt|(?<![a-z])pt)[._]?(?:([12]\.\d{1,2})(?!\d)|([12]\d{1,3})(?!\.?\d))"
)
_ABI = re.compile(r"cxx11[._]?abi[._]?(true|false|1|0)")


@dataclass(frozen=True)
class Claims:
    """What a label says, in torchkiln's spelling or another project's."""

    variant: str | None = None
    cuda_major: int | None = None  # also known for a label such as cu12, which names no variant
    torch: str | None = None
    cxx11_abi: bool | None = None


@dataclass(frozen=True)
class Promise:
    label: Claims
    variant: str | None
    cuda_major: int | None
    torch: str | None
    archs: tuple[str, ...]
    archs_stated: bool  # False when they are only what torch supports, under another project's label
    cxx11_abi: bool | None  # of the promised torch
    glibc: str | None
    pin: pins.Pin

    @property
    def cuda_name(self) -> str:
        return self.variant or f"cu{self.cuda_major}"


def of(
    contents: Contents,
    *,
    variant: str | None = None,
    torch: str | None = None,
    archs: Sequence[str] | None = None,
) -> Promise:
    text = label_text(contents)
    label, pin = parse_label(text), pins.of(contents.metadata)
    record = contents.metadata.record if contents.metadata else None
    stated = bool(variant or archs is not None or record or Label.parse(text))
    said = parse_label(variant) if variant else label
    if record and not (said.variant or said.cuda_major):
        said = parse_label(record.cell.variant)
    release = table.release_of(torch) if torch else label.torch or (record and record.cell.label.torch)
    builds = _builds(release or pin.only, said.variant, contents.kind)
    if archs is None and record and record.cell.variant == said.variant:
        archs = _recorded_archs(record.archs, contents.name)
    elif archs is None:
        archs = _common_archs(builds or _builds(None, said.variant, contents.kind)) if said.variant else ()
    abis = {build.cxx11_abi for build in builds or _builds(release or pin.only, None, contents.kind)}
    # Conda channels differ in the ABI of their pytorch, and projects label builds for an unusual torch.
    knows_abi = len(abis) == 1 and (contents.kind != "conda" or stated) and label.cxx11_abi is None
    return Promise(
        label=label,
        variant=said.variant,
        cuda_major=said.cuda_major,
        torch=release or None,
        archs=() if said.variant == table.CPU else tuple(archs),
        archs_stated=stated,
        cxx11_abi=abis.pop() if knows_abi else None,
        glibc=_glibc(contents),
        pin=pin,
    )


def parse_label(text: str) -> Claims:
    """Read `cu116.torch1.13`, `cu118`, `pt112cu116`, `cu12torch2.4cxx11abiFALSE` or a conda build string."""
    text = text.lower()
    cuda, torch, abi = _CUDA.search(text), _TORCH.search(text), _ABI.search(text)
    variant = table.CPU if not cuda and _CPU.search(text) else None
    if cuda and cuda[2]:
        variant = f"cu{cuda[1]}{cuda[2]}"
    return Claims(
        variant=variant,
        cuda_major=int(cuda[1]) if cuda else None,
        torch=(torch[1] or _undotted_release(torch[2], variant)) if torch else None,
        cxx11_abi=abi[1] in ("true", "1") if abi else None,
    )


def label_text(contents: Contents) -> str:
    """An installer goes by the file's name, so that comes first."""
    metadata = contents.metadata
    if metadata is None:
        return ""
    if metadata.conda_index is not None:
        return str(metadata.conda_index.get("build", ""))
    parts = wheel_name(contents)
    return (parts[1].partition("+")[2] if parts else "") or metadata.version.partition("+")[2]


def wheel_name(contents: Contents) -> tuple[str, str, frozenset[Tag]] | None:
    """The project, version and tags in a wheel's file name. None when it is not named as a wheel."""
    parts = contents.name.removesuffix(".whl").replace("%2B", "+").replace("%2b", "+").split("-")
    if contents.kind == "wheel" and contents.name.endswith(".whl") and len(parts) in (5, 6):
        with suppress(ValueError):
            return parts[0], parts[1], parse_tag("-".join(parts[-3:]))
    return None


def _undotted_release(digits: str, variant: str | None) -> str | None:
    """`112` is 1.12, but `211` may be 2.11 or 2.1.1: the variant decides, or nothing is claimed."""
    readings = {f"{digits[0]}.{digits[1:]}", f"{digits[0]}.{digits[1:-1]}"} & table.data()["torch"].keys()
    if len(readings) > 1:
        readings = {release for release in readings if variant and table.find(release, variant)}
    return readings.pop() if len(readings) == 1 else None


def _builds(release: str | None, variant: str | None, kind: str) -> list[table.TorchBuild]:
    return [
        build
        for build in table.builds()
        if build.format == ("conda" if kind == "conda" else "wheel")
        and release in (None, table.release_of(build.torch))
        and variant in (None, build.variant)
    ]


def _common_archs(builds: list[table.TorchBuild]) -> tuple[str, ...]:
    return tuple(arch for arch in builds[0].archs if all(arch in b.archs for b in builds)) if builds else ()


def _recorded_archs(archs: tuple[str, ...], source: str) -> tuple[str, ...]:
    try:
        return arch_lists.parse(" ".join(archs)) if archs else ()
    except BadInput as error:
        raise BadInput(f"the build record in {source} is damaged: {error.message}") from error


def _glibc(contents: Contents) -> str | None:
    metadata = contents.metadata
    if metadata is None or contents.kind == "installed":
        return None
    if metadata.format == "conda":
        floors = (re.match(r"__glibc\s*>=\s*(\d\.\d{1,3})", text) for text in metadata.requires)
        return max((floor[1] for floor in floors if floor), key=table.numbers, default=None)
    if parts := wheel_name(contents):
        return manylinux.tagged_glibc(tag.platform for tag in parts[2])
    return manylinux.tagged_glibc(tag.rpartition("-")[2] for tag in metadata.wheel_tags)
