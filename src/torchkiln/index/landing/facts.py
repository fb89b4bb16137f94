"""What the pages say of one file, in words for somebody who has never used torchkiln."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property

from torchkiln import formats
from torchkiln.formats import torches
from torchkiln.index import shared_results
from torchkiln.model import evidence, gpu_support, placement, platforms, table
from torchkiln.model.archs import ARM_GPUS, GPUS, oldest_driver
from torchkiln.model.artifact import Artifact, version_order
from torchkiln.model.platforms import Platform
from torchkiln.model.variant import Variant
from torchkiln.model.versions import numbers, python_range

# Stands for any torch release after those that are known.
LATER = "99.99"
_SUBSTITUTION = re.compile(r"(\S+): wanted (.*?), used (.*)", re.DOTALL)
_CUDA_COMPILERS = ("nvcc", "nvrtc")


@dataclass(frozen=True, eq=False)
class GpuGroup:
    """GPUs that get the same answer. Files with the same code share these objects."""

    archs: tuple[str, ...]
    runs: bool
    jit: bool  # from PTX
    driver: str

    @cached_property
    def names(self) -> str:
        return gpu_names(self.archs)

    @property
    def needs(self) -> str:
        return f"with {self.driver}" + (", which compiles it at first use" if self.jit else "")


@dataclass(frozen=True)
class GpuAnswer:
    """Where a file runs beside its torch. Both pages draw it with `gpus.html`."""

    archs: str  # that it was compiled for
    running: tuple[GpuGroup, ...]
    beyond_torch: str  # the GPUs that have code in this file, but none in PyTorch's wheel of torch
    lacking: str  # those that have no code in this file


@dataclass(frozen=True)
class FileFacts:
    artifact: Artifact
    served: tuple[Artifact, ...]  # once for each torch release and variant
    torches: tuple[str, ...]  # oldest first
    pythons: tuple[str, ...]
    platform: Platform | None  # None for one that torchkiln does not build for
    gpus: tuple[GpuGroup, ...]
    tests: str
    state: str  # tested, untested or failed
    level: int  # how far its tests went
    notes: tuple[str, ...]

    @property
    def variants(self) -> tuple[Variant, ...]:
        """Its own comes first."""
        own = self.artifact.variant
        return (own, *(one.variant for one in self.served if one.variant is not own))

    def gpus_beside(self, torches: tuple[str, ...], variant: Variant) -> GpuAnswer:
        """Count a GPU if any of these releases of torch runs on it."""
        is_known = formats.of(self.artifact.format).PIP_INSTALLS and self.platform
        releases = torches if is_known else ()
        return _gpu_answer(self.artifact.archs, self.gpus, releases, variant, self.platform)


def of(artifact: Artifact, tested: Artifact) -> FileFacts:
    """`tested` is the artifact whose tests count for it."""
    level = evidence.rank(tested.level)
    enough = level >= evidence.rank("kernels" if artifact.variant.is_cuda else "import")
    passed = enough and not shared_results.lacks_tests(artifact, tested)
    served = tuple(sorted(placement.served(artifact), key=lambda one: version_order(one.torch)))
    return FileFacts(
        artifact=artifact,
        served=served,
        torches=_torches(served),
        pythons=_pythons(served),
        platform=artifact.platform,
        gpus=_gpu_groups(
            artifact.archs, artifact.variant, artifact.substitutions, artifact.platform, artifact.oldest_cuda
        ),
        tests="; ".join(artifact.failures) or _tests(artifact, tested),
        state="failed" if artifact.failures else "tested" if passed else "untested",
        level=level,
        notes=tuple(map(_note, artifact.substitutions)),
    )


@cache
def variant_name(variant: Variant) -> str:
    name = {"cuda": "CUDA", "rocm": "ROCm"}.get(variant.backend)
    return f"{name} {variant.dotted}" if name else str(variant).upper()


def gpu_names(archs: Iterable[str]) -> str:
    return ", ".join((GPUS | ARM_GPUS).get(arch, f"arch {arch}") for arch in archs)


@cache
def _gpu_answer(
    archs: str, groups: tuple[GpuGroup, ...], torches: tuple[str, ...], variant: Variant, platform: Platform
) -> GpuAnswer:
    builds = filter(None, (table.find(torch, variant, platform=platform) for torch in torches))
    code = gpu_support.from_archs(arch for build in builds for arch in build.archs)
    fitting = sorted((arch for group in groups if group.runs for arch in group.archs), key=numbers)
    beyond = [arch for arch in fitting if code and not gpu_support.best(code, arch, variant.version)]
    running = (
        replace(group, archs=kept)
        for group in groups
        if group.runs and (kept := tuple(arch for arch in group.archs if arch not in beyond))
    )
    lacking = (arch for group in groups if not group.runs for arch in group.archs)
    return GpuAnswer(archs if groups else "", tuple(running), gpu_names(beyond), gpu_names(lacking))


def _torches(served: tuple[Artifact, ...]) -> tuple[str, ...]:
    """Only the stable ABI serves several releases, and that holds for those to come."""
    known = tuple(dict.fromkeys(map(torches.required, served)))
    return (*known, LATER) if known[1:] else known


def _pythons(served: tuple[Artifact, ...]) -> tuple[str, ...]:
    listed = (formats.of(one.format).pythons(one) for one in served)
    return tuple(dict.fromkeys(python for pythons in listed for python in pythons))


def _tests(artifact: Artifact, tested: Artifact) -> str:
    if tested.level in (None, "import"):
        done = "it installs and passes a quick check" if tested.level else "no test is recorded"
        return f"not run on a GPU: {done}" if artifact.variant.is_cuda else done
    what = "its whole test suite" if tested.level == "full" else "its kernels' tests"
    words = f"{what} passed" + (f" on {tested.tested_on}" if tested.tested_on else "")
    if tested is not artifact:
        words += f", in the same build for Python {python_range(formats.of(tested.format).pythons(tested))}"
    if artifact.lacks_import:
        return f"{words}; its own import has not been tested"
    lacking = shared_results.lacks_tests(artifact, tested)
    return words + ("; the whole suite, which its maintainers require, has not run" if lacking else "")


@cache
def _note(substitution: str) -> str:
    match = _SUBSTITUTION.fullmatch(substitution)
    if match is None:
        return substitution
    component, wanted, used = match.groups()
    if component in _CUDA_COMPILERS:
        return f"compiled by CUDA {used} in place of CUDA {wanted}"
    return f"compiled against {component} {used} in place of {wanted}"


@cache
def _gpu_groups(
    archs: str,
    variant: Variant,
    substitutions: tuple[str, ...],
    platform: Platform | None,
    oldest: tuple[int, ...],
) -> tuple[GpuGroup, ...]:
    """Those that run it come first."""
    targets, compiler = gpu_support.from_archs(archs.split()), _compiler(variant, substitutions)
    if not (targets and variant.is_cuda):
        return ()
    groups: dict[tuple[bool, bool, str], list[str]] = {}
    known = GPUS | (ARM_GPUS if platform == platforms.LINUX_AARCH64 else {})
    for arch in sorted({*known, *(target.arch for target in targets)}, key=numbers):
        answer = (False, False, "")
        if code := gpu_support.best(targets, arch, compiler):
            cuda = max(code.cuda_needed(compiler), oldest)
            driver = oldest_driver(cuda, is_ptx=not code.is_cubin)
            unknown = f"a driver for CUDA {'.'.join(map(str, cuda))}"
            answer = (True, not code.is_cubin, f"driver {driver} or later" if driver else unknown)
        groups.setdefault(answer, []).append(arch)
    found = (GpuGroup(tuple(archs), *answer) for answer, archs in groups.items())
    return tuple(sorted(found, key=lambda group: (not group.runs, group.jit)))


def _compiler(variant: Variant, substitutions: tuple[str, ...]) -> tuple[int, ...]:
    """The CUDA that really made the code, which is what a driver must support."""
    for match in filter(None, map(_SUBSTITUTION.fullmatch, substitutions)):
        if match[1] in _CUDA_COMPILERS and (release := re.match(r"\d+\.\d+", match[3])):
            return numbers(release[0])
    return variant.version
