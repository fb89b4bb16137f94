"""What a package links and bundles, judged without any torch at hand."""

from collections.abc import Iterator
from typing import Literal

from torchkiln.audit import advice, libraries, names
from torchkiln.audit.context import AuditContext, LoadFailure, some
from torchkiln.formats import pins
from torchkiln.model.records import Finding
from torchkiln.model.variant import CPU

_NUMPY_USES = {
    "C API": ("is compiled for NumPy 1's C API, so it fails under NumPy 2", "against NumPy 2"),
    "pybind11": (
        "uses NumPy through a pybind11 older than 2.12, which gets item sizes wrong under NumPy 2",
        "with pybind11 2.12 or later",
    ),
}


def check(audit: AuditContext) -> Iterator[Finding]:
    yield from _bundled(audit)
    yield from _path_leaks(audit)
    if audit.is_torch or not audit.uses_torch:
        return
    if audit.expected.variant != CPU:
        yield from _needs_cuda_torch(audit)
    yield from _unused(audit)


def _bundled(audit: AuditContext) -> Iterator[Finding]:
    for file in audit.contents.binaries if audit.contents.kind != "file" else ():
        if file.elf is None or not file.elf.is_shared or "stubs" in file.path.split("/"):
            continue
        name = next((n for n in (file.name, file.elf.soname or "") if _is_shared_with_torch(n)), "")
        exclude = f"leave it out, as `auditwheel repair --exclude '{names.stem(name)}.so*'` does"
        if names.is_driver(name):
            fault = (
                "is a copy of the NVIDIA driver's library, which works only with the driver that it came with"
            )
            yield Finding("bundled-library", "error", file.path, fault, exclude)
        elif not name or audit.is_torch or not audit.uses_torch:
            continue
        elif names.is_torch(name):
            fault = "is a second copy of a library of torch's, with its own operators and allocator"
            yield Finding("bundled-library", "error", file.path, fault, exclude)
        else:
            harm = "two thread pools compete" if names.is_openmp(name) else "both get loaded"
            fault = f"is a second {names.stem(name)} beside the one that torch brings, so {harm}"
            yield Finding("bundled-library", "warning", file.path, fault, exclude)


def _is_shared_with_torch(name: str) -> bool:
    if names.is_toolkit(name):
        return not names.stem(name).startswith(("libnpp", "libnvjpeg"))
    return names.is_torch(name) or names.is_driver(name) or names.is_openmp(name)


def _path_leaks(audit: AuditContext) -> Iterator[Finding]:
    for file, elf in audit.libraries:
        if absolute := [entry for entry in elf.rpath if entry.startswith("/")]:
            yield Finding(
                "build-path-leak",
                "warning",
                file.path,
                f"looks for libraries in {some(absolute, 3)}, on whichever machine it is loaded",
                "keep only entries that start with $ORIGIN (patchelf --set-rpath, or --remove-rpath)",
            )


def _needs_cuda_torch(audit: AuditContext) -> Iterator[Finding]:
    for file, elf in audit.libraries:
        needed = [
            name
            for name in elf.needed
            if names.is_torch_cuda(name) or (names.is_toolkit(name) and name not in audit.inside)
        ]
        if needed:
            yield Finding(
                "needs-cuda-torch",
                "warning",
                file.path,
                f"cannot load beside a CPU-only torch: it needs {some(needed)}",
                "install it beside a CUDA build of torch, and offer a cpu build for the others",
            )


def _unused(audit: AuditContext) -> Iterator[Finding]:
    for file, elf in audit.libraries:
        # libtorch.so defines nothing, and torch's own build helper links it into every extension.
        if idle := [name for name in libraries.unused(elf, audit.environment) if name != "libtorch.so"]:
            yield Finding(
                "unused-library",
                "warning",
                file.path,
                f"links {some(idle)}, but uses no symbol from there",
                "link with -Wl,--as-needed, or run patchelf --remove-needed",
            )


def check_numpy(audit: AuditContext) -> Iterator[Finding]:
    metadata, environment = audit.contents.metadata, audit.environment
    if metadata and metadata.name.lower() in ("numpy", "numpy-base"):
        return
    for use, (fault, how) in _NUMPY_USES.items():
        paths = [file.path for file, _ in audit.libraries if file.numpy_1_use == use]
        if not paths:
            continue
        lead = f"{fault} (like {some(paths[1:], 2)})" if paths[1:] else fault
        # Only some of pybind11's calls need an item's size, and torch does without a NumPy it cannot use.
        may_work = not audit.ours and (use == "pybind11" or audit.is_torch)
        severity: Literal["error", "warning"] = "warning" if may_work else "error"
        admits = pins.admit_numpy_2(metadata) if metadata else True
        # Installing an archive that excludes NumPy 2 replaces it.
        if environment.python and environment.has_numpy_2 and (admits or not audit.contents.archive):
            fix = f"{advice.older_numpy(environment)}; or install a build that was compiled {how}"
            yield LoadFailure(
                "numpy-abi", severity, paths[0], f"{lead}, and NumPy {environment.numpy} is installed", fix
            )
        elif metadata and admits and audit.contents.archive:
            yield Finding(
                "numpy-abi",
                severity,
                paths[0],
                f"{lead}, yet its requirements admit NumPy 2",
                f"compile it {how}, which serves NumPy 1 too; or require numpy<2",
            )
