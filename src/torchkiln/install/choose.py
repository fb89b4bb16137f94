"""Which of an index's builds fits a machine, and why each other one does not. Plain values only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from torchkiln import formats
from torchkiln.host.gpu import Driver, Gpu
from torchkiln.host.torch_install import InstalledTorch
from torchkiln.model import archs, gpu_support, placement
from torchkiln.model.artifact import Artifact, version_order
from torchkiln.model.gpu_support import DeviceTarget
from torchkiln.model.requirements import is_torch
from torchkiln.model.variant import CPU, Variant
from torchkiln.model.versions import is_public, numbers


@dataclass(frozen=True)
class InstallTarget:
    python: str
    glibc: str | None
    processor: str  # as `Interpreter.machine` gives it
    torch: InstalledTorch
    # If torch came from conda: by the toolkit, which may be newer than torch's.
    conda_variant: Variant | None = None
    driver: Driver | None = None
    gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True)
class Verdict:
    artifact: Artifact
    objections: tuple[str, ...]


def judge(
    artifacts: Sequence[Artifact],
    target: InstallTarget,
    versions: SpecifierSet,
    variant: Variant | None = None,
) -> list[Verdict]:
    """Best first. `variant` is one that the user insists on."""
    ranked = sorted(artifacts, key=lambda artifact: _preference(artifact, target), reverse=True)
    verdicts = []
    highest: dict[object, int] = {}
    for artifact in ranked:
        objections = list(_objections(artifact, target, variant))
        if not versions.contains(version_order(artifact.version)[0], prereleases=True):
            objections.append(f"version {versions} was asked for")
        # Under a version pin, installers take the highest build that they can.
        if (
            _pip_installs(artifact)
            and not artifact.yanked
            and not any(_installer_objections(artifact, target))
        ):
            newest = highest.setdefault((artifact.version, artifact.label), artifact.build_number)
            if newest > artifact.build_number:
                objections.append(f"build {newest} has taken its place")
        verdicts.append(Verdict(artifact, tuple(objections)))
    return sorted(verdicts, key=lambda verdict: len(verdict.objections))


def reasons(artifact: Artifact, target: InstallTarget) -> list[str]:
    """Why a build that fits does."""
    torch = target.torch
    if artifact.variant == torch.variant:
        found = [
            f"it is built for {artifact.label.torches} and {artifact.variant}, "
            f"like the installed {torch.version}"
        ]
    else:
        found = [
            f"it is built for {artifact.label.torches} and {artifact.variant}, beside a {torch.variant} torch"
        ]
    if artifact.variant == CPU:
        return found + (["it will not use the GPU"] if target.gpus else [])
    if not artifact.variant.is_cuda:
        return found
    if not target.gpus:
        return [*found, "no GPU is visible here, so its archs were not checked"]
    if not artifact.archs:
        return [*found, "the index does not record its archs"]
    return found + [
        _gpu_objection(artifact, gpu, target.driver) or _gpu_reason(artifact, gpu)
        for gpu in dict.fromkeys(target.gpus)
    ]


def warning(artifact: Artifact, target: InstallTarget) -> str | None:
    """About a build that fits as far as versions can tell."""
    if is_public(target.torch.plain_version) or artifact.exact_torch or artifact.stable_abi:
        return None
    return (
        f"{artifact.file} {target.torch.mismatch_with_release}; if it does not import, "
        "build it with `torchkiln build SOURCE --interpreter EXE`"
    )


def requirements(artifact: Artifact) -> list[Requirement]:
    """Those that apply without extras, on any Python."""
    found = []
    for text in artifact.requires:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        if "extra" not in str(requirement.marker or ""):
            found.append(requirement)
    return found


def _preference(artifact: Artifact, target: InstallTarget) -> tuple[object, ...]:
    version = version_order(artifact.public_version)
    return (
        artifact.label.serves(target.torch.plain_version),
        _pip_installs(artifact) == (target.conda_variant is None),
        _is_for(artifact, target.torch.variant),
        not version[0].is_prerelease,
        version,
        # Of one version, the build that is closest to this torch.
        bool(artifact.exact_torch),
        not artifact.stable_abi,
        artifact.variant.version,
        numbers(artifact.torch),
        not placement.has_unusual_abi(replace(artifact, variant=target.torch.variant)),
        artifact.build_number,
    )


def _objections(artifact: Artifact, target: InstallTarget, variant: Variant | None) -> Iterator[str]:
    torch = target.torch
    if artifact.yanked:
        yield "yanked"
    if not artifact.label.serves(torch.plain_version):
        installed = torch.version if artifact.exact_torch else torch.release
        yield f"built for {artifact.label.torches}, not {installed}"
    elif _pip_installs(artifact):
        for requirement in filter(is_torch, requirements(artifact)):
            if not requirement.specifier.contains(torch.version, prereleases=True):
                yield f"requires {requirement}, which would replace {torch.version}"
        if None not in (artifact.cxx11_abi, torch.cxx11_abi) and artifact.cxx11_abi != torch.cxx11_abi:
            abi = "new" if artifact.cxx11_abi else "old"
            yield f"built for the {abi} C++ ABI, and this torch has the other"
    if variant is not None:
        if not _is_for(artifact, variant):
            yield f"--variant {variant} was asked for"
    elif _pip_installs(artifact):
        yield from _variant_objections(artifact.variant, torch.variant)
    elif target.conda_variant not in (None, artifact.variant):
        yield f"for {artifact.variant}, and this conda environment has {target.conda_variant}"
    if _pip_installs(artifact) or target.conda_variant:
        yield from _installer_objections(artifact, target)
    else:
        yield "a conda package, and this torch is not conda's"
    yield from _hardware_objections(artifact, target)


def _is_for(artifact: Artifact, variant: Variant) -> bool:
    return any(one.variant == variant for one in (artifact, *placement.served(artifact)))


def _pip_installs(artifact: Artifact) -> bool:
    return formats.of(artifact.format).PIP_INSTALLS


def _installer_objections(artifact: Artifact, target: InstallTarget) -> Iterator[str]:
    return formats.of(artifact.format).objections(artifact, target.python, target.glibc, target.processor)


def _variant_objections(built: Variant, installed: Variant) -> Iterator[str]:
    """An older CUDA of the same major runs on the libraries that torch brings. A newer one may not."""
    if built == installed:
        return
    if built == CPU:
        yield f"has no GPU code, and torch is {installed} (--variant cpu takes it)"
    elif not built.is_cuda:
        yield f"built for {built}, and torch is {installed}"
    elif not installed.is_cuda:
        yield f"a CUDA build, and torch is {installed}"
    elif built.cuda_major != installed.cuda_major:
        yield f"built with CUDA {built.dotted}, and torch with {installed.dotted}"
    elif built > installed:
        yield f"built with a newer CUDA than torch's {installed} (--variant {built} takes it)"


def _hardware_objections(artifact: Artifact, target: InstallTarget) -> Iterator[str]:
    if not artifact.variant.is_cuda:
        return
    driver = target.driver
    if driver and numbers(driver.cuda) < artifact.oldest_cuda:
        oldest = archs.oldest_driver(artifact.oldest_cuda, is_ptx=False)
        needed = f"driver {oldest}" if oldest else "a newer driver"
        yield f"needs {needed}, and this one is {driver.version}"
    elif artifact.archs and target.gpus:
        # One GPU that can run it is enough: the other may only drive a screen.
        problems = [_gpu_objection(artifact, gpu, driver) for gpu in dict.fromkeys(target.gpus)]
        if all(problems):
            yield from problems


def _gpu_objection(artifact: Artifact, gpu: Gpu, driver: Driver | None) -> str:
    code = _code_for(artifact, gpu)
    if code is None:
        return f"has no code for {gpu.name} ({gpu.arch}), only for {artifact.archs}"
    if not code.is_cubin and driver and numbers(driver.cuda) < code.cuda_needed(artifact.variant.version):
        return f"has only PTX for {gpu.name} ({gpu.arch}), which is too new for driver {driver.version}"
    return ""


def _code_for(artifact: Artifact, gpu: Gpu) -> DeviceTarget | None:
    return gpu_support.best(gpu_support.from_archs(artifact.archs.split()), gpu.arch)


def _gpu_reason(artifact: Artifact, gpu: Gpu) -> str:
    code = _code_for(artifact, gpu)
    return f"it has {'code' if code and code.is_cubin else 'PTX'} for {gpu.name} ({gpu.arch})"
