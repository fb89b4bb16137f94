"""Choose and fetch the torch that a cell is built and tested against."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from torchkiln import process, report, settings
from torchkiln.binary.elf import read_elf
from torchkiln.errors import Unavailable
from torchkiln.host import torch_install
from torchkiln.model import platforms, table
from torchkiln.model.cell import Cell
from torchkiln.model.records import Substitution
from torchkiln.model.torch import FormatName, TorchBuild
from torchkiln.model.variant import CPU, Variant
from torchkiln.model.versions import is_public, numbers
from torchkiln.store import atomic, cache, package_pages
from torchkiln.toolchain import layers, tools
from torchkiln.upstream import facts, offers
from torchkiln.upstream.builds import Upstream
from torchkiln.upstream.offers import TorchFile

_HEADER_TIME = 10**9
_INSTALLED_RATIO = 2.2


@dataclass(frozen=True)
class TorchChoice:
    build: TorchBuild
    python: str
    local_version: bool = False  # its wheel is named X.Y.Z+variant
    folder: str | None = None  # on PyTorch's index, when pip's own indexes lack it
    candidate: str = ""  # tells a release candidate from the others, which have the same name

    @property
    def version(self) -> str:
        own = self.build.environment
        return str(replace(self.build, variant=own.variant) if own else self.build)

    @property
    def entry_name(self) -> str:
        inputs = [*compatible_releases(self.build.version), *filter(None, [self.candidate])]
        return layers.layer_name(self.version, self.python, inputs, self.build.platform)

    @property
    def is_released(self) -> bool:
        """Whether PyPI has its version, and what that requires."""
        return is_public(self.build.version) and not self.candidate

    def substitutions(self, wanted: TorchBuild) -> tuple[Substitution, ...]:
        used = f"{self.version} (release candidate)" if self.candidate else self.version
        return (
            ()
            if wanted == self.build and str(wanted) == used
            else (Substitution("torch", str(wanted), used),)
        )


def choose(wanted: TorchBuild, python: str, *, sibling: bool) -> TorchChoice:
    """Take the exact variant, or else, if allowed, another of the same release and C++ ABI."""
    if wanted.environment or wanted.format is FormatName.CONDA:
        return TorchChoice(wanted, python)
    if exact := _locate(wanted, python):
        return exact
    if sibling or wanted.variant == CPU:
        for build in _siblings(wanted):
            if build != wanted and build.cxx11_abi == wanted.cxx11_abi and (found := _locate(build, python)):
                return found
    if "+" in wanted.version:
        raise Unavailable(
            f"no index has torch {wanted}", "name the environment that holds it with --interpreter"
        )
    why = (
        "does not have it or cannot be reached"
        if settings.torch_index()
        else "is off (TORCHKILN_REGISTRIES_ONLY)"
    )
    raise Unavailable(
        f"torch {wanted} for Python {python} is unavailable: "
        f"pip's indexes lack it, and PyTorch's index {why}",
        "set TORCHKILN_TORCH_INDEX to a mirror of PyTorch's index, or, if the extension uses none of "
        "torch's CUDA libraries, set `sibling-torch = true` under [build]",
    )


def scripts_cell(cell: Cell) -> Cell:
    """What a build script imports must run here, so a cross-build takes it from the host's own cell."""
    if not cell.platform.is_foreign:
        return cell
    return replace(cell, torch=Upstream(platform=platforms.host()).require(cell.torch.version, cell.variant))


def for_scripts(target: TorchChoice) -> TorchChoice:
    cell = Cell("", target.build, target.python)
    return choose(scripts_cell(cell).torch, cell.python, sibling=True) if cell.platform.is_foreign else target


def fetch(choice: TorchChoice) -> layers.Layer:
    if environment := choice.build.environment:
        return layers.Layer(environment.python.parents[1], environment.site_packages[0])
    interpreter = layers.python(choice.python)

    def install(folder: Path) -> None:
        size = choice.build.download_bytes
        cache.require_space(int(size * _INSTALLED_RATIO), f"torch {choice.version}")
        # "===" keeps a +cpu file on some other index from passing for PyPI's build.
        torch = f"torch=={choice.version}" if choice.local_version else f"torch==={choice.build.version}"
        if choice.folder and (link := find_wheel(choice, "torch", re.escape(choice.build.version))):
            torch = f"torch @ {link}"
        (folder / "constraints.txt").write_text("\n".join(compatible_releases(choice.build.version)))
        # Only torch.compile loads triton, and it is a fifth of the download.
        (folder / "excludes.txt").write_text("triton\npytorch-triton\n")
        options = [
            "--python",
            folder,
            "-c",
            folder / "constraints.txt",
            "--excludes",
            folder / "excludes.txt",
            *layers.options_for(choice.build.platform),
            # Bytecode serves every platform, and writing it under emulation takes minutes.
            *(["--compile-bytecode"] if choice.build.platform.is_foreign else []),
        ]
        with report.step(
            f"fetch torch {choice.version}{choice.build.platform.suffix} (about {report.size(size)})"
        ):
            layers.run_uv(["pip", "install", *map(str, options), "-r", "-"], stdin=f"{torch}\nnumpy")
        package = interpreter.site_packages(folder) / "torch"
        _check_variant(package, choice)
        for library in package.glob("lib/*.so"):
            clear_executable_stack(library)
        # Under `#pragma once`, gcc takes two equal headers for one only if their times agree as well.
        for header in package.glob("include/**/*"):
            os.utime(header, (_HEADER_TIME, _HEADER_TIME))

    return layers.layer("torch", choice.entry_name, interpreter, install)


def find_wheel(choice: TorchChoice, name: str, version: str, folder: str | None = None) -> str | None:
    """Return the link of a wheel for this torch's variant and Python, from the index that has the torch.

    `version` is a pattern. `folder` names another channel of PyTorch's index.
    """
    if folder := folder or choice.folder:
        links = offers.pytorch_links(f"{folder}{name}/", may_lack=True) or []
    else:
        pages = package_pages.configured(name)
        links = [link for page in pages for link in package_pages.answer(page, may_be_a_bucket=True) or ()]
    variant, abi = choice.build.variant, f"cp{choice.python.replace('.', '')}"
    tags = rf"(py3-none|cp\d+-(abi3|{abi}m?))-\S*linux\S*{choice.build.platform.machine}[\w.]*\.whl"
    # Arm's older wheels tell their variant by their folder alone, and triton serves every variant.
    plain = "" if name == "triton" else f"/{variant}/"
    for pattern in (rf"/{name}-{version}\+{variant}-", rf"{plain}{name}-{version}-"):
        file = re.compile(rf"{pattern}(\d\w*-)?{tags}$")
        if link := next((link for link in links if file.search(unquote(urlsplit(link).path))), None):
            return link
    return None


def compatible_releases(torch: str) -> list[str]:
    """Before 2.3, torch cannot use numpy 2, and its build code imports what setuptools 70 dropped."""
    if numbers(torch) < (2, 3):
        return ["numpy<2", "setuptools<70"]
    # These are built in manylinux2014, whose glibc is too old for later NumPy.
    return ["numpy<2.3"] if numbers(torch) < (2, 7) else []


def clear_executable_stack(library: Path) -> None:
    """glibc 2.41 refuses to load a library that asks for one, as torch 1.12 and older do by accident."""
    if (elf := read_elf(library, symbols=False)) and elf.executable_stack:
        # A new file, since the old one is a hard link into uv's cache.
        with atomic.replacing(library) as copy:
            shutil.copy(library, copy)
            process.run([tools.patchelf(), "--clear-execstack", copy])


def _siblings(wanted: TorchBuild) -> Iterator[TorchBuild]:
    """PyPI's first."""
    upstream = Upstream(platform=wanted.platform)
    listed = upstream.listed(wanted.version)
    yield from (build for build in listed if build.on_pypi)
    if not any(build.on_pypi for build in listed) and (
        found := upstream.look_up(wanted.version, None, wanted.format)
    ):
        yield facts.read(found)
    yield from (build for build in listed if not build.on_pypi)


def _locate(build: TorchBuild, python: str) -> TorchChoice | None:
    plain = TorchChoice(build, python)
    is_cached = cache.holds("torch", plain.entry_name)
    if is_cached and build.on_pypi:
        return plain

    def among(listed: list[TorchFile] | None, variant: Variant | None) -> TorchFile | None:
        fitting = (one for one in listed or () if (one.version, one.python) == (build.version, python))
        return next((one for one in fitting if one.variant == variant), None)

    def choice(found: TorchFile, folder: str | None) -> TorchChoice:
        # The link ends in the file's hash, and may start with a password.
        candidate = found.url.rpartition("/")[2] if found.is_candidate else ""
        return TorchChoice(build, python, found.variant is not None, folder, candidate)

    # PyPI itself takes no local versions.
    if found := among(offers.on_pips_pages(build.platform, 3600, with_pypi=False), build.variant):
        return choice(found, None)
    if build.on_pypi:
        return plain
    channels = [offers.channel_of(build.version)]
    if not table.lists(build.version):
        channels.append("" if channels[0] else "test/")
    for channel in channels:
        folder = offers.pytorch_folder(build.variant, channel)
        if is_cached:
            return TorchChoice(build, python, local_version=True, folder=folder)
        listed = offers.on_pytorchs_page(build.variant, build.platform, 0, channel)
        if found := among(listed, build.variant) or among(listed, None):
            return choice(found, folder)
    return None


def _check_variant(package: Path, choice: TorchChoice) -> None:
    """A wheel's name need not say which CUDA it has; `version.py` does."""
    installed = torch_install.read(package)
    found = installed.variant if installed else "broken"
    if found != choice.build.variant:
        raise Unavailable(
            f"the index's torch {choice.build.version} is a {found} build, not {choice.build.variant}",
            "check pip's index-url and TORCHKILN_TORCH_INDEX",
        )
