"""Does the device code keep the promise of a variant and its GPUs?"""

import re
from collections.abc import Iterator, Sequence

from torchkiln.audit import names, reach
from torchkiln.audit.case import Case, some
from torchkiln.binary.contents import File
from torchkiln.binary.device import DeviceCode
from torchkiln.model import Finding
from torchkiln.variants import archs, table

# The one arch that nvcc 10, 11 and 12, and 13 build for when given none.
_NVCC_DEFAULTS = {"30": (10,), "52": (11, 12), "75": (13,)}
# NVRTC emits cubins from CUDA 11.1.
_FIRST_NVRTC_WITH_CUBINS = (11, 1)


def check(case: Case) -> Iterator[Finding]:
    promise = case.promise
    if promise.variant == table.CPU:
        yield from _cuda_in_cpu_build(case)
        return
    if promise.cuda_major:
        yield from _wrong_cuda(case, promise.cuda_major)
    holders = [file for file in case.own if file.kernels]
    if not holders:
        if promise.cuda_major or promise.archs:
            yield _no_device_code(case)
        return
    codes = [code for file in holders for code in file.kernels]
    where = holders[0].path if len(holders) == 1 else case.contents.name
    yield from _coverage(case, where, codes)
    yield from _uneven_libraries(case, holders, codes)
    if not reach.has_future_ptx(codes):
        yield Finding(
            "no-ptx",
            "warning",
            where,
            f"holds no PTX that later GPUs can compile, only {reach.listing(codes)}",
            'end the arch list with +PTX, as in "8.0;9.0+PTX"',
        )


def _cuda_in_cpu_build(case: Case) -> Iterator[Finding]:
    for file in case.contents.binaries:
        needed = [name for name in file.elf.needed if names.is_cuda(name)] if file.elf else []
        faults = [f"holds kernels ({reach.listing(file.kernels)})"] if file.kernels else []
        faults += [f"needs {some(needed)}"] if needed else []
        if faults:
            yield Finding(
                "cuda-in-cpu-build",
                "error",
                file.path,
                f"is labelled cpu, but {' and '.join(faults)}",
                "turn CUDA off in the build (no nvcc, CppExtension), or give it a CUDA variant's label",
            )


def _no_device_code(case: Case) -> Finding:
    # A package can do all its GPU work through NVIDIA's libraries, such as a video decoder with NPP.
    through = sorted(
        {
            names.stem(name)
            for _, elf in case.libraries
            for name in elf.needed
            if names.is_toolkit(name) and names.stem(name) not in ("libcudart", "libnvToolsExt")
            if any(re.match(names.symbol_pattern(name) or "", symbol) for symbol in elf.undefined)
        }
    )
    promised = f"is labelled {case.promise.cuda_name}" if case.promise.cuda_major else "promises GPU archs"
    return Finding(
        "no-device-code",
        "warning" if through and not case.ours else "error",
        case.contents.name,
        f"{promised}, but holds no kernel" + (f" of its own; it calls {some(through)}" if through else ""),
        "a setup.py that asks torch.cuda.is_available() builds for the CPU on a host with no GPU: "
        "set the project's own switch, often FORCE_CUDA=1",
    )


def _wrong_cuda(case: Case, major: int) -> Iterator[Finding]:
    for file in case.own:
        needed = [n for n in file.elf.needed if names.cuda_major(n) not in (None, major)] if file.elf else []
        faults = [f"needs {some(needed)}"] if needed else []
        # A library may also hold older code from a static library, so one fitting compiler is enough.
        compilers = reach.compilers(file.kernels)
        if compilers and all(table.numbers(release)[0] != major for release in compilers):
            faults.append(f"was compiled by CUDA {some(compilers)}")
        if faults:
            yield Finding(
                "wrong-cuda",
                "error",
                file.path,
                f"{' and '.join(faults)}, but {case.promise.cuda_name} means CUDA {major}",
                f"build it with a CUDA {major} toolkit, or label it for the CUDA that built it",
            )


def _coverage(case: Case, where: str, codes: Sequence[DeviceCode]) -> Iterator[Finding]:
    promise = case.promise
    chosen = {archs.bare(arch): reach.best(codes, arch) for arch in promise.archs}
    fix = f'build with TORCH_CUDA_ARCH_LIST="{";".join(promise.archs)}"'
    if _is_nvcc_default(codes):
        fix = (
            "this is nvcc's default arch, so the arch list never reached the compiler "
            f'(torch drops it when any nvcc flag has "arch" in its text): {fix}'
        )
    if missing := [arch for arch, code in chosen.items() if code is None]:
        # Another project's label names a CUDA, not GPUs, and many leave the oldest out on purpose.
        oldest = min(code.capability for code in codes)
        deliberate = (
            not promise.archs_stated
            and len({code.capability for code in codes}) > 1
            and all(archs.capability(arch) < oldest for arch in missing)
        )
        yield Finding(
            "missing-arch",
            "warning" if deliberate else "error",
            where,
            f"has no code for GPUs of arch {', '.join(missing)}; it holds {reach.listing(codes)}",
            fix,
        )
    if compiled_late := [arch for arch, code in chosen.items() if code and code.kind == "ptx"]:
        yield Finding(
            "ptx-only-arch",
            "error" if case.ours and _can_emit_cubins(case) else "warning",
            where,
            f"has PTX but no cubin for arch {', '.join(compiled_late)}, so the driver must compile it",
            fix
            if _can_emit_cubins(case)
            else "this NVRTC emits only PTX: give --cuda-home an nvcc for cubins",
        )


def _uneven_libraries(case: Case, holders: Sequence[File], codes: Sequence[DeviceCode]) -> Iterator[Finding]:
    """One library can lack an arch that another has. Projects do split their kernels that way on purpose."""
    for file in holders:
        missing, compiled_late = [], []
        for arch in map(archs.bare, case.promise.archs) if file.elf else ():
            anywhere, here = reach.best(codes, arch), reach.best(file.kernels, arch)
            if anywhere and here is None:
                missing.append(arch)
            elif anywhere and here and here.kind != anywhere.kind:
                compiled_late.append(arch)
        for code, lack, listed in (
            ("missing-arch", "code", missing),
            ("ptx-only-arch", "cubin", compiled_late),
        ):
            if listed:
                yield Finding(
                    code,
                    "error" if case.ours else "warning",
                    file.path,
                    f"has no {lack} for arch {', '.join(listed)}, unlike the rest of the package; "
                    f"it holds {reach.listing(file.kernels)}",
                    'unless it is meant for those GPUs alone, remove its nvcc flags that have "arch" in them',
                )


def _is_nvcc_default(codes: Sequence[DeviceCode]) -> bool:
    targets = {code.target for code in codes}
    majors = _NVCC_DEFAULTS.get(targets.pop(), ()) if len(targets) == 1 else ()
    return any(table.numbers(release)[0] in majors for release in reach.compilers(codes))


def _can_emit_cubins(case: Case) -> bool:
    compilers = case.record.compilers if case.record else {}
    nvrtc = re.match(r"\d{1,2}\.\d", compilers.get("nvrtc", ""))
    return "nvcc" in compilers or nvrtc is None or table.numbers(nvrtc[0]) >= _FIRST_NVRTC_WITH_CUBINS
