"""Which of an index's builds fits a machine, and why each other one does not. Plain values only."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag, compatible_tags, cpython_tags, parse_tag
from packaging.utils import canonicalize_name

from torchkiln.host.gpu import Driver, Gpu
from torchkiln.host.torch_install import Torch
from torchkiln.index import instructions
from torchkiln.index.catalogue import Entry, version_order
from torchkiln.variants import archs, table

_LEGACY_GLIBC = {"manylinux1": "2.5", "manylinux2010": "2.12", "manylinux2014": "2.17"}


@dataclass(frozen=True)
class Machine:
    python: str
    glibc: str | None
    processor: str
    torch: Torch
    conda_variant: str | None = (
        None  # if torch came from conda: by the toolkit, which may be newer than torch's
    )
    driver: Driver | None = None
    gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True)
class Verdict:
    entry: Entry
    objections: tuple[str, ...]


def judge(
    entries: Sequence[Entry], machine: Machine, versions: SpecifierSet, variant: str | None = None
) -> list[Verdict]:
    """Best first. `variant` is one that the user insists on."""
    ranked = sorted(entries, key=lambda entry: _preference(entry, machine), reverse=True)
    verdicts = []
    highest: dict[str, int] = {}
    for entry in ranked:
        objections = list(_objections(entry, machine, variant))
        if not versions.contains(version_order(entry.version)[0], prereleases=True):
            objections.append(f"version {versions} was asked for")
        # Under a version pin, installers take the highest build that they can.
        if entry.format == "wheel" and not entry.yanked and not any(_wheel_objections(entry, machine)):
            newest = highest.setdefault(entry.version, entry.build_number)
            if newest > entry.build_number:
                objections.append(f"build {newest} has taken its place")
        verdicts.append(Verdict(entry, tuple(objections)))
    return sorted(verdicts, key=lambda verdict: len(verdict.objections))


def reasons(entry: Entry, machine: Machine) -> list[str]:
    """Why a build that fits does."""
    torch = machine.torch
    if entry.variant == torch.variant:
        found = [
            f"it is built for torch {entry.torch} and {entry.variant}, like the installed {torch.version}"
        ]
    else:
        found = [f"it is built for torch {entry.torch} and {entry.variant}, beside a {torch.variant} torch"]
    if entry.variant == table.CPU:
        return found + (["it will not use the GPU"] if machine.gpus else [])
    if not machine.gpus:
        return [*found, "no GPU is visible here, so its archs were not checked"]
    if not entry.archs:
        return [*found, "the index does not record its archs"]
    return found + [
        _gpu_objection(entry, gpu, machine.driver)
        or f"it has {_code_for(entry, gpu)} for {gpu.name} ({gpu.arch})"
        for gpu in dict.fromkeys(machine.gpus)
    ]


def requirements(entry: Entry) -> list[Requirement]:
    """Those that apply without extras, on any Python."""
    found = []
    for text in entry.requires:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        if "extra" not in str(requirement.marker or ""):
            found.append(requirement)
    return found


def is_torch(requirement: Requirement) -> bool:
    return canonicalize_name(requirement.name) == "torch"


def _preference(entry: Entry, machine: Machine) -> tuple[object, ...]:
    version = version_order(entry.public_version)
    return (
        entry.torch == machine.torch.release,
        entry.format == ("conda" if machine.conda_variant else "wheel"),
        entry.variant == machine.torch.variant,
        not version[0].is_prerelease,
        version,
        _cuda(entry.variant),
        entry.build_number,
    )


def _objections(entry: Entry, machine: Machine, variant: str | None) -> Iterator[str]:
    torch = machine.torch
    if entry.yanked:
        yield "yanked"
    if entry.torch != torch.release:
        yield f"built for torch {entry.torch}, not {torch.release}"
    elif entry.format == "wheel":
        for requirement in filter(is_torch, requirements(entry)):
            if not requirement.specifier.contains(torch.version, prereleases=True):
                yield f"requires {requirement}, which would replace {torch.version}"
        if None not in (entry.cxx11_abi, torch.cxx11_abi) and entry.cxx11_abi != torch.cxx11_abi:
            yield f"built for the {'new' if entry.cxx11_abi else 'old'} C++ ABI, and this torch has the other"
    if variant is not None:
        if entry.variant != variant:
            yield f"--variant {variant} was asked for"
    elif entry.format == "wheel":
        yield from _variant_objections(entry.variant, torch.variant)
    elif machine.conda_variant not in (None, entry.variant):
        yield f"for {entry.variant}, and this conda environment has {machine.conda_variant}"
    if entry.format == "wheel":
        yield from _wheel_objections(entry, machine)
    elif machine.conda_variant is None:
        yield "a conda package, and this torch is not conda's"
    elif (pythons := instructions.pythons_of(entry)) and machine.python not in pythons:
        yield f"for Python {instructions.python_range(pythons)}, not {machine.python}"
    yield from _hardware_objections(entry, machine)


def _variant_objections(built: str, installed: str) -> Iterator[str]:
    """An older CUDA of the same major runs on the libraries that torch brings. A newer one may not."""
    if built == installed:
        return
    if built == table.CPU:
        yield f"has no GPU code, and torch is {installed} (--variant cpu takes it)"
    elif not installed.startswith("cu"):
        yield f"a CUDA build, and torch is {installed}"
    elif _cuda(built)[0] != _cuda(installed)[0]:
        yield f"built with CUDA {table.cuda_version(built)}, and torch with {table.cuda_version(installed)}"
    elif _cuda(built) > _cuda(installed):
        yield f"built with a newer CUDA than torch's {installed} (--variant {built} takes it)"


def _wheel_objections(entry: Entry, machine: Machine) -> Iterator[str]:
    tags = parse_tag("-".join(entry.file.removesuffix(".whl").split("-")[-3:]))
    python = table.numbers(machine.python)
    interpreter = f"cp{python[0]}{python[1]}"
    abis = [interpreter + ("m" if python < (3, 8) else "")]
    usable = {*cpython_tags(python, abis, ["any"]), *compatible_tags(python, interpreter, ["any"])}
    if not any(Tag(tag.interpreter, tag.abi, "any") in usable for tag in tags):
        yield f"for Python {instructions.python_range(instructions.pythons_of(entry))}, not {machine.python}"
    elif f"{machine.python}.99" not in SpecifierSet(entry.requires_python):
        yield f"needs Python {entry.requires_python}, not {machine.python}"
    problems = [_platform_objection(tag.platform, machine) for tag in tags]
    if all(problems):
        yield min(problems)


def _platform_objection(platform: str, machine: Machine) -> str:
    if platform in ("any", f"linux_{machine.processor}"):
        return ""
    match = re.fullmatch(rf"(manylinux\d+|manylinux_(\d+)_(\d+))_{re.escape(machine.processor)}", platform)
    glibc = match and (f"{match[2]}.{match[3]}" if match[2] else _LEGACY_GLIBC.get(match[1]))
    if not glibc or machine.glibc is None:
        return f"for another platform, {platform}"
    too_new = table.numbers(glibc) > table.numbers(machine.glibc)
    return f"needs glibc {glibc}, and this machine has {machine.glibc}" if too_new else ""


def _hardware_objections(entry: Entry, machine: Machine) -> Iterator[str]:
    if entry.variant == table.CPU:
        return
    driver = machine.driver
    if driver and table.numbers(driver.cuda)[0] < _cuda(entry.variant)[0]:
        cuda = table.cuda(entry.variant)
        needed = f"driver {cuda.driver}" if cuda else "a newer driver"
        yield f"needs {needed}, and this one is {driver.version}"
    elif entry.archs and machine.gpus:
        # One GPU that can run it is enough: the other may only drive a screen.
        problems = [_gpu_objection(entry, gpu, driver) for gpu in dict.fromkeys(machine.gpus)]
        if all(problems):
            yield from problems


def _gpu_objection(entry: Entry, gpu: Gpu, driver: Driver | None) -> str:
    code = _code_for(entry, gpu)
    if code is None:
        return f"has no code for {gpu.name} ({gpu.arch}), only for {entry.archs}"
    if code == "PTX" and driver and table.numbers(driver.cuda) < _cuda(entry.variant):
        return f"has only PTX for {gpu.name} ({gpu.arch}), which is too new for driver {driver.version}"
    return ""


def _code_for(entry: Entry, gpu: Gpu) -> str | None:
    major, minor, _ = archs.capability(gpu.arch)
    has_ptx = False
    for arch in entry.archs.split():
        built_major, built_minor, suffix = archs.capability(arch)
        if built_major == major and (built_minor == minor if suffix == "a" else built_minor <= minor):
            return "code"
        has_ptx |= arch.endswith(archs.PTX) and not suffix and built_major < major
    return "PTX" if has_ptx else None


def _cuda(variant: str) -> tuple[int, ...]:
    return table.numbers(table.cuda_version(variant) or "0.0")
