"""From a torch as it was asked for to builds that exist. The table answers first, and needs no network."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln import report
from torchkiln.errors import BadInput, KilnError, Unavailable
from torchkiln.model import table
from torchkiln.model.platforms import LINUX_64, Platform
from torchkiln.model.torch import FormatName, TorchBuild
from torchkiln.model.variant import CPU, Variant
from torchkiln.model.versions import (
    LATEST,
    NIGHTLY,
    is_public,
    is_range,
    numbers,
    python_order,
    release_of,
    series_of,
)
from torchkiln.upstream import facts, offers
from torchkiln.upstream.offers import Channel, TorchFile

# A version that a page listed this recently is not asked for again. A miss always is.
_RECENT, _NOW = 3600.0, 0.0


class Upstream:
    """Reads each page at most once."""

    def __init__(self, channels: Sequence[str] = ("conda-forge",), platform: Platform = LINUX_64) -> None:
        self._channels, self.platform = channels, platform
        self._unnamed: dict[str, Variant] = {}  # by version, the variant of the wheels that name none
        self._in_channels = cache(lambda age: offers.in_channels(channels, platform, age))
        self._on_pips = cache(lambda age: offers.on_pips_pages(platform, age))
        self._on_pytorchs = cache(
            lambda variant, channel, age: offers.on_pytorchs_page(variant, platform, age, channel)
        )

    def listed(
        self, torch: str | None = None, variant: Variant | None = None, format: FormatName = FormatName.WHEEL
    ) -> tuple[TorchBuild, ...]:
        """What the table has for this platform."""
        return table.builds(torch, variant, format, self.platform)

    def versions(self, torch: str, variant: Variant | None, format: FormatName) -> list[str]:
        """The versions that a range, `latest` or `nightly` means today. Any other `torch` means itself."""
        if torch == NIGHTLY:
            nightlies = (one.version for one in self._offers(variant, format, "nightly/", _NOW))
            return sorted({one for one in nightlies if Version(one).is_devrelease}, key=Version)[-1:]
        if torch != LATEST and not is_range(torch):
            return [torch]
        variant = None if torch == LATEST else variant
        listed = [one.version for one in self.listed(None, variant, format)]
        offered = [one for one in self._offers(variant, format, "", _NOW) if is_public(one.version)]
        admits = SpecifierSet("" if torch == LATEST else torch).contains
        known = {*filter(admits, listed)} | {
            one.version for one in offered if admits(one.version) and self._serves(one, variant, _NOW)
        }
        newest = list({release_of(one): one for one in sorted(known, key=numbers)}.values())
        return newest[-1:] if torch == LATEST else newest

    def look_up(self, torch: str | None, variant: Variant | None, format: FormatName) -> TorchBuild | None:
        """The newest that matches, whatever the table says. With no `variant`, PyPI's or else the newest."""
        for age in (_RECENT, _NOW):
            if found := self._newest(torch, variant, format, offers.channel_of(torch or ""), age):
                return found
        # Only a torch that is named, and not yet released, may be a candidate.
        named = re.fullmatch(r"([\d.]+)(rc\d+)?", torch or "")
        if not named or format is FormatName.CONDA or table.lists(named[1]):
            return None
        return self._newest(named[1], variant, format, "test/", _NOW)

    def _newest(
        self, torch: str | None, variant: Variant | None, format: FormatName, channel: Channel, age: float
    ) -> TorchBuild | None:
        offered = [one for one in self._offers(variant, format, channel, age) if _is_meant(one, torch)]
        for version in sorted({one.version for one in offered}, key=Version, reverse=True):
            alike = [one for one in offered if one.version == version]
            if serving := [one for one in alike if self._serves(one, variant, age)]:
                return self._build(serving, variant or self._usual(serving), format, age)
        return None

    def with_pythons(self, build: TorchBuild, wanted: Iterable[str]) -> TorchBuild:
        """With those of `wanted` that the table does not list, and an index does."""
        missing = {*wanted} - {*build.pythons}
        for age in (_RECENT, _NOW):
            if missing - {*build.pythons}:
                found = self._offers(build.variant, build.format, offers.channel_of(build.version), age)
                pythons = {one.python for one in found if one.version == build.version} & missing
                build = replace(build, pythons=tuple(sorted({*build.pythons, *pythons}, key=python_order)))
        return build

    def require(self, torch: str, variant: Variant, format: FormatName = FormatName.WHEEL) -> TorchBuild:
        if build := table.find(torch, variant, format, self.platform) or self.look_up(torch, variant, format):
            return build
        raise self.lacks(torch, variant, format)

    def lacks(self, torch: str | None, variant: Variant | None, format: FormatName) -> KilnError:
        """Why nothing was found. It says that a build does not exist only if its publisher was asked."""
        wish = " for ".join(str(word) for word in (f"torch {torch}" if torch else "torch", variant) if word)
        if self.platform != LINUX_64:
            wish += f" on {self.platform}"
            if format is FormatName.CONDA:
                return BadInput(
                    f"torchkiln builds no conda packages for {self.platform}", "build wheels for it"
                )
            if torch and torch.startswith("1."):
                return BadInput(f"builds for {self.platform} need torch 2.0 or later", "choose another torch")
        concrete = torch if torch and torch[0].isdigit() else None
        listed = self.listed(concrete, None, format) if concrete else ()
        variants = ", ".join(dict.fromkeys(str(build.variant) for build in listed))
        releases = ", ".join(dict.fromkeys(build.release for build in self.listed(None, variant, format)))
        known = [f"torch {torch} comes as: {variants}"] if variants else []
        known += [
            f"{variant} exists for torch: {releases}" if variant else f"the table has torch: {releases}"
        ] * bool(releases)
        hint = "; ".join(known) or "check its spelling"
        if format is FormatName.CONDA:
            return BadInput(f"{' or '.join(map(report.redact, self._channels))} has no {wish}", hint)
        nightly = torch == NIGHTLY or (concrete is not None and Version(concrete).is_devrelease)
        if self._on_pytorchs(variant or CPU, "nightly/" if nightly else "", _NOW) is not None:
            return BadInput(f"PyTorch's index has no {wish}, and nor have pip's", hint)
        majors = [build.cuda.major for build in listed if build.cuda]
        is_likely = (
            nightly
            or self._on_pips(_NOW) is None
            or (
                variant is not None
                and (
                    variant.cuda_major in majors
                    if listed
                    else not concrete or bool(self.look_up(concrete, None, format))
                )
            )
        )
        return (Unavailable if is_likely else BadInput)(
            f"found no {wish} in the table or pip's indexes, and PyTorch's index is off or out of reach",
            f"set TORCHKILN_TORCH_INDEX to a mirror of that index; {hint}" if is_likely else hint,
        )

    def _offers(
        self, variant: Variant | None, format: FormatName, channel: Channel, age: float
    ) -> list[TorchFile]:
        """All that may be of `variant`."""
        if format is FormatName.CONDA:
            packages = self._in_channels(age) if self.platform == LINUX_64 else ()
            return [one for one in packages if variant in (None, one.variant)]
        found = list(self._on_pips(age) or ())
        for each_channel in dict.fromkeys(("", channel)):
            listed = self._on_pytorchs(variant, each_channel, age)
            if variant is None and listed == []:
                # A mirror may have only the variants' own pages.
                recent = {build.variant for build in self.listed()[-20:]}
                listed = [
                    one for each in sorted(recent) for one in self._on_pytorchs(each, each_channel, age) or ()
                ]
            found += listed or ()
        stands_in = variant == CPU and self._on_pytorchs(CPU, channel, age) is None
        if self.platform != LINUX_64:
            found = [one for one in found if not one.version.startswith("1.")]
        return [one for one in found if variant is None or stands_in or one.variant in (None, variant)]

    def _serves(self, offer: TorchFile, variant: Variant | None, age: float) -> bool:
        """Every torch has a cpu build. Where its index cannot be asked, any other stands in for that."""
        if variant is None or offer.variant == variant:
            return True
        channel = offers.channel_of(offer.version)
        if variant == CPU and "+" not in offer.version and self._on_pytorchs(CPU, channel, age) is None:
            return True
        return self._variant(offer) == variant

    def _variant(self, offer: TorchFile) -> Variant:
        if offer.variant:
            return offer.variant
        if offer.version not in self._unnamed:
            listed = (build.variant for build in self.listed(offer.version) if build.on_pypi)
            self._unnamed[offer.version] = next(listed, None) or facts.variant_of(offer.url)
        return self._unnamed[offer.version]

    def _usual(self, alike: list[TorchFile]) -> Variant:
        if alike[0].conda_build:
            return min(map(self._variant, alike))
        plain = [one for one in alike if one.variant is None]
        return self._variant(plain[0]) if plain else max(map(self._variant, alike))

    def _build(
        self, serving: list[TorchFile], variant: Variant, format: FormatName, age: float
    ) -> TorchBuild:
        named = [one for one in serving if one.variant == variant]
        plain = [one for one in serving if one.variant is None][:1]
        on_pypi = bool(plain) and self._variant(plain[0]) == variant
        own = [
            one for one in serving if one.variant == variant or (on_pypi and one.variant is None)
        ] or serving
        first = (named or own)[0]
        wheel = first.url
        if first.conda_build and not table.builds(release_of(first.version)):
            wheel = twin.unread_wheel if (twin := self.look_up(first.version, None, FormatName.WHEEL)) else ""
        return replace(
            table.assumed(first.version, variant, first.python, format, self.platform),
            pythons=tuple(sorted({one.python for one in own}, key=python_order)),
            on_pypi=on_pypi and plain[0] in (self._on_pips(age) or ()),
            unread_wheel=wheel,
        )


def _is_meant(offer: TorchFile, torch: str | None) -> bool:
    if torch:
        return torch in (offer.version, series_of(offer.version))
    return is_public(offer.version) and numbers(offer.version) >= numbers(table.builds()[0].version)
