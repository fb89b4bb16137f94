"""The variants table as plain values."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torchkiln.errors import BadInput

CPU = "cpu"
FORMATS = ("wheel", "conda")


@dataclass(frozen=True)
class Cuda:
    variant: str
    version: str
    driver: str
    ptx_driver: str
    gcc: int
    compiler_archs: tuple[str, ...]
    redist: str | None
    debian: str | None

    @property
    def major(self) -> int:
        return numbers(self.version)[0]


@dataclass(frozen=True)
class TorchBuild:
    """One build of torch that exists upstream."""

    torch: str
    variant: str
    format: str
    pythons: tuple[str, ...]
    cxx11_abi: bool
    glibc: str
    cxx_standard: int
    gcc: int
    archs: tuple[str, ...]
    on_pypi: bool
    download_bytes: int
    conda_build: str | None = None


def numbers(version: str) -> tuple[int, ...]:
    """`"2.10.0"` as `(2, 10, 0)`, for sorting."""
    return tuple(int(part) for part in version.split("."))


def release_of(torch: str) -> str:
    """`"1.12.1"` or `"1.12.1+cu102"` as `"1.12"`."""
    return ".".join(torch.partition("+")[0].split(".")[:2])


def cuda_version(variant: str) -> str | None:
    """`"cu116"` as `"11.6"`, for any CUDA variant, in the table or not."""
    return None if variant == CPU else f"{variant[2:-1]}.{variant[-1]}"


@cache
def data() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("variants.toml").read_text(encoding="utf-8"))


def variant_names() -> tuple[str, ...]:
    return (CPU, *data()["cuda"])


@cache
def cuda(variant: str) -> Cuda | None:
    """None for `cpu`, and for a variant that the table lacks."""
    row, version = data()["cuda"].get(variant), cuda_version(variant)
    if row is None or version is None:
        return None
    accepted = [
        archs for since, archs in data()["compiler-archs"].items() if numbers(since) <= numbers(version)
    ]
    return Cuda(
        variant=variant,
        version=version,
        driver=row["driver"],
        ptx_driver=row["ptx-driver"],
        gcc=row["gcc"],
        compiler_archs=tuple(accepted[-1].split()),
        redist=row.get("redist"),
        debian=row.get("debian"),
    )


@cache
def builds() -> tuple[TorchBuild, ...]:
    """Every upstream build, oldest torch first within a format."""
    found = []
    for release, row in data()["torch"].items():
        first, last = (numbers(python)[1] for python in row["pythons"].split())
        pythons = tuple(f"3.{minor}" for minor in range(first, last + 1))
        for patch in row["patches"]:
            for variant in (CPU, *row["variants"].split()):
                found.append(_build(f"{release}.{patch}", variant, pythons, conda_build=None))
    for torch, row in data()["conda"].items():
        for variant, words in row.items():
            conda_build, *listed = words.split()
            found.append(_build(torch, variant, tuple(listed), conda_build))
    return tuple(found)


def find(torch: str, variant: str, format: str = "wheel") -> TorchBuild | None:
    """The build for an exact version, or the newest patch of an `X.Y` release."""
    for build in reversed(builds()):
        if (build.variant, build.format) == (variant, format) and torch in (
            build.torch,
            release_of(build.torch),
        ):
            return build
    return None


def require(torch: str, variant: str, format: str = "wheel") -> TorchBuild:
    """As `find`, but a pair that does not exist is an error that names those that do."""
    if build := find(torch, variant, format):
        return build
    same = [build for build in builds() if build.format == format]
    variants = dict.fromkeys(b.variant for b in same if torch in (b.torch, release_of(b.torch)))
    releases = dict.fromkeys(
        b.torch if format == "conda" else release_of(b.torch) for b in same if b.variant == variant
    )
    where = "conda-forge" if format == "conda" else "PyTorch"
    raise BadInput(
        f"{where} has no torch {torch} for {variant}",
        f"torch {torch} comes as: {', '.join(variants) or 'nothing'}; "
        f"{variant} exists for torch: {', '.join(releases) or 'none'}",
    )


def nearest_python(pythons: tuple[str, ...], wanted: str | None = None) -> str:
    """The one of `pythons` that is closest to `wanted`, or to the table's default."""
    minor = numbers(wanted or data()["default-python"])[1]
    return min(pythons, key=lambda python: abs(numbers(python)[1] - minor))


def _build(torch: str, variant: str, pythons: tuple[str, ...], conda_build: str | None) -> TorchBuild:
    release = data()["torch"][release_of(torch)]
    row = {**data()["cuda"].get(variant, {}), **release, **release.get("except", {}).get(variant, {})}
    return TorchBuild(
        torch=torch,
        variant=variant,
        format="conda" if conda_build else "wheel",
        pythons=pythons,
        cxx11_abi=bool(conda_build) or row["cxx11-abi"],
        glibc=row["glibc"],
        cxx_standard=row["cxx"],
        gcc=row["gcc"],
        archs=tuple(row.get("archs", "").split()),
        on_pypi=not conda_build and variant == row["pypi"],
        download_bytes=int((0.2 if variant == CPU else row["download-gb"]) * 1e9),
        conda_build=conda_build,
    )
