"""The variants table: the builds of torch and the CUDA releases that torchkiln knows offline."""

import tomllib
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from torchkiln.model.platforms import LINUX_64, Platform
from torchkiln.model.torch import CudaRelease, FormatName, TorchBuild
from torchkiln.model.variant import CPU, Variant
from torchkiln.model.versions import is_free_threaded, numbers, python_order, release_of


@cache
def data() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("variants.toml").read_text(encoding="utf-8"))


def variant_names() -> tuple[str, ...]:
    return (str(CPU), *data()["cuda"])


@cache
def cuda_releases() -> dict[Variant, CudaRelease]:
    """Oldest first."""
    found = {}
    for name, row in data()["cuda"].items():
        variant = Variant.parse(name)
        accepted = [
            archs for since, archs in data()["compiler-archs"].items() if numbers(since) <= variant.version
        ]
        archs = tuple(accepted[-1].split())
        found[variant] = CudaRelease(
            variant, row["driver"], row["ptx-driver"], row["gcc"], archs, row.get("redist"), row.get("debian")
        )
    return found


def cuda_release(variant: Variant) -> CudaRelease | None:
    return cuda_releases().get(variant, CudaRelease(variant)) if variant.is_cuda else None


@cache
def pythons() -> tuple[str, ...]:
    return tuple(sorted({python for build in every_build() for python in build.pythons}, key=numbers))


@cache
def builds(
    torch: str | None = None,
    variant: Variant | None = None,
    format: FormatName = FormatName.WHEEL,
    platform: Platform = LINUX_64,
) -> tuple[TorchBuild, ...]:
    """Those that exist upstream, oldest first. `torch` is a version or a release."""
    return tuple(one for one in every_build(platform) if one.format == format and one.matches(torch, variant))


@cache
def every_build(platform: Platform = LINUX_64) -> tuple[TorchBuild, ...]:
    found = []
    for release, row in _releases(platform).items():
        first, last = (numbers(python)[1] for python in row["pythons"].split())
        pythons = tuple(f"3.{minor}" for minor in range(first, last + 1))
        for patch in row["patches"]:
            for variant in filter(variant_names().__contains__, (str(CPU), *row["variants"].split())):
                found.append(_build(f"{release}.{patch}", variant, pythons, platform, conda_build=None))
    for torch, row in data()["conda"].items() if platform == LINUX_64 else ():
        for variant, words in row.items():
            conda_build, *listed = words.split()
            if release_of(torch) in data()["torch"] and variant in variant_names():
                found.append(_build(torch, variant, tuple(listed), platform, conda_build))
    return tuple(found)


def find(
    torch: str, variant: Variant, format: FormatName = FormatName.WHEEL, platform: Platform = LINUX_64
) -> TorchBuild | None:
    """The build for an exact version, or the newest patch of an `X.Y` release."""
    return next(reversed(builds(torch, variant, format, platform)), None)


def unconfirmed_pythons(torch: str, variant: Variant) -> list[str]:
    """PyTorch may never have built that wheel for these."""
    row = data()["torch"].get(release_of(torch), {})
    return str(row.get("unconfirmed", {}).get(str(variant), "")).split()


def companion_versions(name: str, torch: str, variant: Variant) -> list[str]:
    """Return the versions of torchvision or torchaudio for a release's patches, or the one for a version."""
    rows = [row for since, row in data()["companions"].items() if numbers(since) <= numbers(torch)]
    if not rows:
        return []
    versions: list[str] = (rows[-1] | rows[-1].get("except", {}).get(str(variant), {}))[name].split()
    return versions if torch == release_of(torch) else versions[: numbers(torch)[2] + 1][-1:]


def lists(torch: str) -> bool:
    """Whether the table has that release or version, in any format."""
    return any(builds(torch, None, format) for format in FormatName)


def assumed(
    torch: str,
    variant: Variant,
    python: str,
    format: FormatName = FormatName.WHEEL,
    platform: Platform = LINUX_64,
) -> TorchBuild:
    """A build that is known to exist for that Python. If it is not listed, its facts are its neighbour's."""
    if build := find(torch, variant, format, platform):
        return replace(build, pythons=tuple(sorted({*build.pythons, python}, key=python_order)))
    known = builds(platform=platform)
    older = [build for build in known if numbers(build.release) <= numbers(release_of(torch))] or known[:1]
    twins = builds(variant=variant, platform=platform) or builds(variant=variant)
    like = max(
        builds(older[-1].version, platform=platform),
        key=lambda build: (build.variant <= variant, build.variant),
    )
    is_conda = format is FormatName.CONDA
    return replace(
        like,
        version=torch,
        variant=variant,
        format=format,
        cuda=cuda_release(variant),
        pythons=(python,),
        cxx11_abi=like.cxx11_abi or is_conda,
        archs=(twins or [like])[-1].archs if like.variant != variant else like.archs,
        on_pypi=False,
        conda_build=str(variant).replace("cu", "cuda") if is_conda else None,
    )


def nearest_python(pythons: tuple[str, ...], wanted: str | None = None) -> str:
    """The one of `pythons` that is closest to `wanted`, or to the table's default."""
    wanted = wanted or data()["default-python"]

    def distance(python: str) -> tuple[bool, int]:
        return is_free_threaded(python) != is_free_threaded(wanted), abs(
            numbers(python)[1] - numbers(wanted)[1]
        )

    return min(pythons, key=distance, default=wanted)


def _releases(platform: Platform) -> dict[str, dict[str, Any]]:
    usual: dict[str, dict[str, Any]] = data()["torch"]
    if (own := data().get(platform.subdir)) is None:
        return usual
    rows = ((release, row) for release, row in own["torch"].items() if release in usual)
    return {release: usual[release] | {"gcc": own["gcc"], "except": {}} | row for release, row in rows}


def _build(
    torch: str, name: str, pythons: tuple[str, ...], platform: Platform, conda_build: str | None
) -> TorchBuild:
    release, variant = _releases(platform)[release_of(torch)], Variant.parse(name)
    archs = data().get(platform.subdir, {}).get("archs", {}).get(name)
    row = {
        **data()["cuda"].get(name, {}),
        **({"archs": archs} if archs else {}),
        **release,
        **release.get("except", {}).get(name, {}),
    }
    return TorchBuild(
        version=torch,
        variant=variant,
        format=FormatName.CONDA if conda_build else FormatName.WHEEL,
        cuda=cuda_releases().get(variant),
        pythons=pythons,
        cxx11_abi=bool(conda_build) or row["cxx11-abi"],
        glibc=row["glibc"],
        cxx_standard=row["cxx"],
        gcc=row["gcc"],
        archs=tuple(row.get("archs", "").split()),
        on_pypi=not conda_build and name == row["pypi"],
        download_bytes=int((0.2 if variant == CPU else row["download-gb"]) * 1e9),
        conda_build=conda_build,
        platform=platform,
    )
