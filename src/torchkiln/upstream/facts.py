"""What a torch says about itself, in a wheel or in an environment. It is never imported."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchkiln import report
from torchkiln.binary.elf import read_elf
from torchkiln.errors import BadInput, Unavailable
from torchkiln.host import torch_install
from torchkiln.host.interpreter import Interpreter
from torchkiln.model import manylinux, platforms, spelling, table
from torchkiln.model.torch import FormatName, TorchBuild, TorchEnvironment
from torchkiln.model.variant import CPU, Variant
from torchkiln.model.versions import numbers
from torchkiln.store import cache, download, remote_zip

_VERSION, _BUILD_CODE, _C10, _BINDINGS = (
    "version.py",
    "utils/cpp_extension.py",
    "libc10.so",
    "libtorch_python.so",
)
# What torch.cuda.get_arch_list() returns.
_ARCH_FLAGS = re.compile(rb"\0((?:(?:sm|compute)_\d+[af]? ?)+)\0")
# The toolchains that torchkiln has. A library for an older glibc also serves a torch for a newer one.
_SYSROOTS, _OLDEST_GCC = (manylinux.OLDEST, "2.28"), 9


def variant_of(wheel: str) -> Variant:
    """For a file whose name does not say."""

    def examine(folder: Path) -> list[object]:
        if not (torch := torch_install.read(folder)):
            raise Unavailable(f"{wheel} holds no torch/{_VERSION}", "check the index")
        return [torch.variant.backend, torch.variant.version]

    backend, version = _examined(wheel, [_VERSION], examine)
    return Variant(backend, tuple(version))


def read(build: TorchBuild) -> TorchBuild:
    """The build with its own facts, if it has had a neighbour's so far."""
    if not (wheel := build.unread_wheel):
        return build
    members = [_VERSION, _BUILD_CODE, f"lib/{_C10}", f"lib/{_BINDINGS}"]
    facts = _examined(wheel, members, _facts)
    if tagged := manylinux.tagged_glibc(download.file_name(wheel).split("-")[-1].split(".")):
        facts["glibc"] = _sysroot(tagged)
    if build.format is FormatName.CONDA:
        facts["cxx11_abi"] = True
    if variant_of(wheel) != build.variant:
        facts.pop("archs", None)  # a sibling's
    return _with(build, facts)


def read_installed(build: TorchBuild, folder: Path) -> TorchBuild:
    return _with(build, _facts(folder))


def _with(build: TorchBuild, facts: dict[str, Any]) -> TorchBuild:
    archs = tuple(facts.get("archs", build.archs)) if build.cuda else ()
    changes: dict[str, Any] = facts | {"archs": archs, "unread_wheel": ""}
    return replace(build, **changes)


def _examined(wheel: str, members: list[str], examine: Callable[[Path], Any]) -> Any:
    question = ["torch wheel", wheel, members]
    if (known := cache.recall(question)) is None:
        with report.step(f"read {download.file_name(wheel)}"), cache.workspace() as work:
            with remote_zip.opened(wheel) as archive:
                for name in {f"torch/{member}" for member in members} & set(archive.namelist()):
                    archive.extract(name, work)
            cache.note(question, known := examine(work / "torch"))
    return known


def _facts(folder: Path) -> dict[str, Any]:
    """Those fields of `TorchFacts` that its files give away."""
    torch, facts = torch_install.read(folder), dict[str, Any]()
    libraries = {
        name: file
        for name in (_C10, _BINDINGS)
        for place in reversed(torch_install.library_folders(folder))
        if (file := place / name).is_file()
    }
    if torch and torch.cxx11_abi is not None:
        facts["cxx11_abi"] = torch.cxx11_abi
    code = (folder / _BUILD_CODE).read_text(errors="replace") if (folder / _BUILD_CODE).is_file() else ""
    if standards := re.findall(r"-std=c\+\+(\d\d)", code):
        # The usual one. SYCL's flags may name another.
        facts["cxx_standard"] = int(max(standards, key=standards.count))
    if _C10 in libraries and (elf := read_elf(libraries[_C10], symbols=False)):
        facts["glibc"] = _sysroot(elf.glibc or manylinux.OLDEST)
        if majors := [numbers(name.split()[1])[0] for name in elf.compilers if name.startswith("gcc ")]:
            facts["gcc"] = max(*majors, _OLDEST_GCC)
    if _BINDINGS in libraries and (lists := _ARCH_FLAGS.findall(libraries[_BINDINGS].read_bytes())):
        found = re.findall(r"sm_(\d+)(\d[af]?)", max(lists, key=len).decode())
        facts["archs"] = [f"{major}.{minor}" for major, minor in found]
    return facts


def _sysroot(glibc: str) -> str:
    return next((one for one in _SYSROOTS if numbers(glibc) <= numbers(one)), _SYSROOTS[-1])


def build_in(target: Interpreter, variant: Variant | None) -> TorchBuild:
    """Describe the environment's torch. `variant` is the extension's, if it is not the torch's own."""
    torch = target.torch
    if torch is None:
        raise Unavailable(
            f"{target.executable} has no torch", "install torch there, or name another with --interpreter"
        )
    variant = variant or torch.variant
    if variant != CPU and not (variant.is_cuda and variant.cuda_major == torch.variant.cuda_major):
        raise BadInput(
            f"torch {torch.version} is for {torch.variant}, so torchkiln cannot build {variant} against it",
            "pass --variant cpu" + (", or leave --variant out" if torch.variant.is_cuda else ""),
        )
    listed = table.assumed(
        spelling.torch(torch.plain_version), variant, target.python, platform=platforms.default()
    )
    found = read_installed(listed, torch.folder)
    if table.find(listed.version, variant, platform=listed.platform):
        # The same compiler and archs as any other build against this release.
        found = replace(found, gcc=listed.gcc, archs=listed.archs)
        if numbers(found.glibc) < numbers(listed.glibc) <= numbers(target.glibc or "0"):
            found = replace(found, glibc=listed.glibc)
    folders = tuple(dict.fromkeys([torch.folder.parent, *target.site_packages]))
    return replace(
        found, environment=TorchEnvironment(target.executable, folders, target.library_path, torch.variant)
    )
