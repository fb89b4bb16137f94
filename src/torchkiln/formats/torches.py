"""Which torch to install beside an artifact, and where a user gets it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchkiln import settings
from torchkiln.model import platforms, table
from torchkiln.model.artifact import Artifact
from torchkiln.model.platforms import Platform
from torchkiln.model.variant import CPU, Variant
from torchkiln.model.versions import numbers, release_of

# PyTorch builds these for each variant of torch, and they work with no other.
COMPANIONS = ("torchaudio", "torchvision")
_EXACT_PIN = re.compile(r"torch ?\(?===? ?([\w.+]+)\)?")
_PUBLIC = re.compile(r"\d+\.\d+(?:\.\d+(?:\.dev\d{8})?)?")


@dataclass(frozen=True)
class TorchDownload:
    versions: str  # such as 2.11.*
    newest: str  # the newest of them that the table has
    index: str | None  # None for PyPI
    variant: Variant

    @property
    def pin(self) -> str:
        """A specifier that admits no other variant. PyPI's has no local version, and `==` would admit any."""
        return f"=={self.newest}+{self.variant}" if self.index else f"==={self.newest}"

    @property
    def options(self) -> list[str]:
        return index_options(self.newest, self.variant) if self.index else []


def index_options(torch: str, variant: Variant) -> list[str]:
    """Return the options that lead pip or uv to a torch on PyTorch's index, and to nothing else there.

    That index also holds old copies of certifi and requests, which uv would prefer to PyPI's.
    """
    if variant.backend in ("rocm", "xpu"):  # these require many packages that PyPI lacks
        return [f"--extra-index-url {_index(torch, variant)}"]
    return [f"-f {page}" for page in (f"{_index(torch, variant)}/torch/", *triton_pages(torch, variant))]


def triton_pages(torch: str, variant: Variant) -> list[str]:
    """A nightly requires a build of triton that only the nightlies' index has."""
    return [f"{_index(torch, variant)}/triton/"] if ".dev" in torch and variant.is_cuda else []


def companion_index(variant: Variant) -> str:
    """The released ones serve a nightly too."""
    return f"{settings.PYTORCH_INDEX}/{variant}"


def _index(torch: str, variant: Variant) -> str:
    return f"{settings.PYTORCH_INDEX}{'/nightly' if '.dev' in torch else ''}/{variant}"


def companion_arguments(
    names: Iterable[str], torch_version: str, variant: Variant, platform: Platform
) -> tuple[list[str], list[str]]:
    """Return the requirements and `-f` pages that bring the torchvision and torchaudio built for a torch.

    Other names are ignored. A private build of torch has no such packages on any index.
    """
    origin, index = download(torch_version, variant, platform), settings.torch_index()
    if origin is None:
        return [], []
    # For Windows and macOS, PyPI has the cpu builds.
    on_pypi = not origin.index if platforms.is_linux() else variant == CPU
    pins = _companion_pins(names, torch_version, variant, platform, on_pypi=on_pypi)
    pages = [f"{index}/{variant}/{name}/" for name in pins] if index and not on_pypi else []
    return [name + pin for name, pin in pins.items()], pages


def companion_pins(names: Iterable[str], torch: str, variant: Variant, platform: Platform) -> dict[str, str]:
    """Return a specifier for each companion among `names`, for Linux. A release means its newest patch."""
    origin = download(torch, variant, platform)
    return _companion_pins(names, torch, variant, platform, on_pypi=not origin.index) if origin else {}


def _companion_pins(
    names: Iterable[str], torch: str, variant: Variant, platform: Platform, *, on_pypi: bool
) -> dict[str, str]:
    # PyTorch's older builds for Arm have no local version.
    local = "" if platform == platforms.LINUX_AARCH64 and numbers(torch) < (2, 10) else f"+{variant}"

    def pin(name: str) -> str:
        versions = table.companion_versions(name, torch, variant)
        if not versions:
            return ""
        # Only an exact pin can name a variant.
        return f"==={versions[-1]}" if on_pypi else f"=={versions[-1]}{local}"

    return {name: pin(name) for name in sorted(set(map(canonicalize_name, names)) & set(COMPANIONS))}


def asks_for_executable_stack(torch: str) -> bool:
    """By accident. glibc 2.41 refuses to load such a library."""
    return numbers(release_of(torch)) < (1, 13)


def required(artifact: Artifact) -> str:
    """Its release (`2.11`), or the one version that it admits (`2.11.0`, or a nightly's)."""
    return _required(artifact.requires, artifact.torch, artifact.variant)


@cache
def _required(requires: tuple[str, ...], release: str, variant: Variant) -> str:
    for match in filter(None, map(_EXACT_PIN.fullmatch, requires)):
        with suppress(InvalidVersion):
            version = Version(match[1])
            padding = ".0" * (str(version) == release)
            return str(version).removesuffix(f"+{variant}") + padding
    return release


@cache
def download(torch: str, variant: Variant, platform: Platform) -> TorchDownload | None:
    """`torch` is as `required` gives it. None for a private build, such as a container's."""
    if not _PUBLIC.fullmatch(torch):
        return None
    known, is_release = table.find(torch, variant, platform=platform), torch == release_of(torch)
    versions = f"{torch}.*" if is_release else torch
    exact = known.version if known else versions.replace("*", "0")
    return TorchDownload(
        versions, exact, None if known and known.on_pypi else _index(torch, variant), variant
    )
