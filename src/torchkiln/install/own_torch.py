"""Keep the user's torch: set aside whatever asks for another, or choose one where there is none."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from urllib.parse import unquote, urlsplit

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln import report
from torchkiln.formats import torches
from torchkiln.host.torch_install import InstalledTorch
from torchkiln.install import wanted as requirements
from torchkiln.install.wanted import Wanted
from torchkiln.model import label, platforms, table
from torchkiln.packages.installed import Distribution
from torchkiln.store import download

FAMILY = ("torch", *torches.COMPANIONS)
# A package for another CUDA has the same files under another name, and would overwrite torch's.
_RUNTIME = re.compile(
    r"(?:pytorch-)?(triton)|(cuda-(?:toolkit|bindings))"
    r"|(nvidia-(?:cu(?:blas|dnn|fft|file|rand|solver|sparse|sparselt)|cuda-(?:cupti|nvrtc|runtime)"
    r"|nccl|nvjitlink|nvshmem|nvtx))(?:-cu\d+)?"
)


class OwnTorch:
    """An installed torch, and what must stay as it is for that torch to work."""

    def __init__(self, torch: InstalledTorch, python: str, present: Mapping[str, Distribution]) -> None:
        self.torch, self._present = torch, present
        self.version = present["torch"].version if "torch" in present else torch.version
        stated = present["torch"].requirements(python) if "torch" in present else []
        self._required = {one.name: one for one in map(requirements.of, stated) if one.name in present}
        pins = torches.companion_pins(FAMILY, torch.plain_version, torch.variant, platforms.default())
        self._companions = {name: SpecifierSet(pin) for name, pin in pins.items()}

    def constraints(self) -> Iterator[str]:
        yield f"torch=={self.version}"
        yield from (
            f"{name}=={one.version}" for name, one in self._present.items() if self._came_with_it(name)
        )
        for name, wanted in self._required.items():
            if wanted.specifier.contains(self._present[name].version, prereleases=True):
                yield f"{name}{wanted.specifier}"
        for name in torches.COMPANIONS:
            if self.has_companion(name):
                yield f"{name}=={self._present[name].version}"
            elif name in self._companions:
                yield f"{name}{self._companions[name]}"

    def has_companion(self, name: str) -> bool:
        """Tell whether the installed torchvision or torchaudio is of this torch's release and variant."""
        if name not in self._present:
            return False
        version = Version(self._present[name].version)
        fitting = table.companion_versions(name, self.torch.release, self.torch.variant)
        is_its_release = name not in self._companions or not fitting or version.base_version in fitting
        return is_its_release and not self.is_another(version.local or "")

    def companion_pages(self) -> list[str]:
        torch, lacking = self.torch, [name for name in torches.COMPANIONS if not self.has_companion(name)]
        return torches.companion_arguments(lacking, torch.plain_version, torch.variant, platforms.default())[
            1
        ]

    def is_another(self, text: str) -> bool:
        """Tell whether a local version, or the end of a page's URL, speaks of another torch."""
        said, variant = label.parse(text.replace("-", "_")), self.torch.variant
        if said.releases and self.torch.release not in said.releases and not said.stable_abi:
            return True
        if said.variant is None or said.variant == variant:
            return False
        return not (said.releases and said.variant.is_cuda and said.variant.cuda_major == variant.cuda_major)

    def sift(self, asked: Iterable[Wanted], distrusted: dict[str, str]) -> list[Wanted]:
        """Return what can be had beside this torch. A name that loses its label or URL joins `distrusted`."""
        asked, kept, aside = list(asked), [], []
        is_frozen = any(one.name == "torch" and self._conflicts(one) for one in asked)
        for one in asked:
            if self._conflicts(one) or (is_frozen and _RUNTIME.fullmatch(one.name)):
                aside.append(one)
                if one.name in torches.COMPANIONS:
                    kept.append(Wanted(one.name, by=one.by, place=one.place))
            elif one.name in FAMILY:
                kept += [] if one.name == "torch" else [Wanted(one.name, by=one.by, place=one.place)]
            elif (version := pinned_version(one)) and self.is_another(version.local or ""):
                aside.append(one)
                kept.append(without_label(one, distrusted))
            else:
                kept.append(one)
        if aside:
            names = ", ".join(download.file_name(one.url) or one.name + str(one.specifier) for one in aside)
            place = f" ({aside[0].place})" if aside[0].place else ""
            report.info_once(f"torch {self.torch.version} stays, so this is set aside: {names}{place}")
        return kept

    def _came_with_it(self, name: str) -> bool:
        return bool(_RUNTIME.fullmatch(name)) and any(map(_RUNTIME.fullmatch, self._required))

    def _conflicts(self, one: Wanted) -> bool:
        if one.name == "torch":
            spellings = (self.version, self.torch.version, f"{self.torch.plain_version}+{self.torch.variant}")
            return bool(one.url) or not any(
                one.specifier.contains(each, prereleases=True) for each in spellings
            )
        if one.name in torches.COMPANIONS:
            fitting = table.companion_versions(one.name, self.torch.plain_version, self.torch.variant)
            spelled = [f"{version}+{self.torch.variant}" for version in fitting]
            return bool(one.url) or not (
                one.specifier == SpecifierSet() or any(one.specifier.filter(spelled))
            )
        if runtime := _RUNTIME.fullmatch(one.name):
            for name, present in self._present.items():
                if (
                    self._came_with_it(name)
                    and (other := _RUNTIME.fullmatch(name))
                    and other.groups() == runtime.groups()
                ):
                    return name != one.name or not one.specifier.contains(present.version, prereleases=True)
        version, required = pinned_version(one), self._required.get(one.name)
        return bool(version and required and not required.specifier.contains(version, prereleases=True))


def pinned_version(one: Wanted) -> Version | None:
    """Return the one version that a requirement admits, by its pin or by its wheel's name."""
    exact = [pin.version for pin in one.specifier if pin.operator in ("==", "===") and "*" not in pin.version]
    texts = download.file_name(one.url).split("-")[1:2] if one.is_wheel else exact
    try:
        return Version(texts[0]) if texts else None
    except ValueError:
        return None


def without_label(one: Wanted, distrusted: dict[str, str]) -> Wanted:
    version = pinned_version(one)
    assert version
    distrusted[one.name] = f"its build {version} does not come from the package index"
    return replace(one, specifier=SpecifierSet(f"=={version.public}"), url="", hashes=())


def label_of_page(url: str) -> str:
    """Return the end of a page's URL, where sites name the torch and the variant."""
    parts = [part for part in unquote(urlsplit(url).path).split("/") if part not in ("", "index.html")]
    return "/".join(parts[-2:])
