"""The files of torch that pip's indexes, PyTorch's index and the conda channels list."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from packaging.version import InvalidVersion, Version

from torchkiln import settings
from torchkiln.errors import Forbidden, Unreachable
from torchkiln.model import table
from torchkiln.model.platforms import Platform
from torchkiln.model.variant import CPU, Variant
from torchkiln.store import cache, download, mirrors, package_pages
from torchkiln.store.channels import gateway, run_rattler

# A folder of PyTorch's index. The release candidates in test/ are named as the release will be.
Channel = Literal["", "nightly/", "test/"]
# PyTorch's pages link many of their files here, under the same paths.
PYTORCH_FILES = "https://download-r2.pytorch.org/whl"

_WHEEL = re.compile(r"torch-([^-]+)-(?:\d[^-]*-)?cp3\d+-cp3([7-9]|\d\d)(t?)m?-((?:many)?linux[\w.]*)\.whl")
_OTHER_BACKEND = re.compile(r"rocm|xpu|cpu\.|cu\d+\.")
_CONDA_BUILD = re.compile(r"(cpu|cuda(\d{2,3}))\w*?py3([7-9]|\d\d)(?!\d)")


@dataclass(frozen=True)
class TorchFile:
    version: str  # without a local version that only names the variant
    variant: Variant | None  # None when the file's name does not say, as on PyPI
    python: str
    url: str = ""
    conda_build: str | None = None

    @property
    def is_candidate(self) -> bool:
        return re.search(r"/test/((cpu|cu\d+)/)?torch-[^/]*$", self.url) is not None


def on_pips_pages(platform: Platform, fresh_for: float, *, with_pypi: bool = True) -> list[TorchFile] | None:
    """None when none of them can be reached."""
    pages = [
        page for page in package_pages.configured("torch") if with_pypi or not page.startswith(mirrors.PYPI)
    ]
    answers = [package_pages.answer(page, fresh_for=fresh_for, may_be_a_bucket=True) for page in pages]
    if None in answers and not any(answers):
        return None
    return list(_wheels((link for links in answers for link in links or ()), platform))


def channel_of(torch: str) -> Channel:
    return "nightly/" if ".dev" in torch else ""


def pytorch_folder(variant: Variant | None, channel: Channel) -> str | None:
    """Return the URL that holds a page for each project, or None when that index is off.

    The folder of no variant lists them all.
    """
    index = settings.torch_index()
    return index and f"{index}/{channel}{f'{variant}/' if variant else ''}"


def pytorch_links(page: str, fresh_for: float = 0, *, may_lack: bool = False) -> list[str] | None:
    """Return the links of a page on PyTorch's index. A mirror of the pages serves their files too."""
    links = package_pages.answer(page, fresh_for=fresh_for, may_be_a_bucket=may_lack)
    index = settings.torch_index()
    if not links or index in (None, settings.PYTORCH_INDEX):
        return links
    hosts = re.compile("|".join(re.escape(f"{root}/") for root in (settings.PYTORCH_INDEX, PYTORCH_FILES)))
    return [f"{index}/{link[host.end() :]}" if (host := hosts.match(link)) else link for link in links]


def on_pytorchs_page(
    variant: Variant | None, platform: Platform, fresh_for: float, channel: Channel
) -> list[TorchFile] | None:
    """None when that index is off or out of reach."""
    folder = pytorch_folder(variant, channel)
    try:
        links = pytorch_links(f"{folder}torch/", fresh_for) if folder else None
    except Forbidden:
        # Its bucket says 403 of a page that it lacks. That is believed only while it serves another.
        if not channel and variant and table.builds(variant=variant):
            raise
        return on_pytorchs_page(CPU, platform, 0, "") and []
    return None if links is None else list(_wheels(links, platform))


def in_channels(channels: Sequence[str], platform: Platform, fresh_for: float) -> list[TorchFile]:
    urls = [mirrors.conda_channel(name) for name in channels]
    question = ["pytorch packages", urls, platform.subdir]
    if not cache.noted(question, within=fresh_for):
        try:
            cache.note(question, _conda_packages(urls, platform))
        except Unreachable:
            if cache.recall(question) is None:
                raise
    return [
        TorchFile(
            version,
            Variant.parse(f"cu{match[2]}") if match[2] else CPU,
            f"3.{match[3]}",
            conda_build=match[1],
        )
        for version, build in cache.recall(question)
        if (match := _CONDA_BUILD.match(build)) and re.fullmatch(r"\d+\.\d+\.\d+", version)
    ]


def _conda_packages(urls: list[str], platform: Platform) -> list[tuple[str, str]]:
    answers = run_rattler(
        "cannot list the conda packages of pytorch",
        lambda: gateway().query(urls, [platform.subdir], ["pytorch"], recursive=False),
    )
    return [(str(record.version), str(record.build)) for records in answers for record in records]


def _wheels(links: Iterable[str], platform: Platform) -> Iterator[TorchFile]:
    for link in links:
        if not (match := _WHEEL.fullmatch(download.file_name(link))) or platform.machine not in match[4]:
            continue
        with suppress(InvalidVersion):
            version, python = Version(match[1]), f"3.{match[2]}{match[3]}"
            if re.fullmatch(r"cpu|cu[1-9]\d{1,2}", local := version.local or ""):
                yield TorchFile(version.public, Variant.parse(local), python, link)
            elif not _OTHER_BACKEND.match(local):
                yield TorchFile(str(version), None, python, link)
