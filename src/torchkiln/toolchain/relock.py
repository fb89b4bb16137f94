"""Solve every toolchain of the variants table afresh."""

from collections.abc import Iterator
from pathlib import Path

from torchkiln import report
from torchkiln.errors import Unavailable
from torchkiln.toolchain import compilers, conda, conda_tools, cuda, debian, layers, lockfile
from torchkiln.toolchain.container import local_image
from torchkiln.variants import table

# The oldest host that the locked programs must run on.
_HOST_GLIBC = "2.28"


def refresh(path: Path) -> dict[str, list[lockfile.Package]]:
    solved = {}
    for request in dict.fromkeys(_requests()):
        with report.step(f"solve {request.label}"):
            solved[request.lock_key] = conda.solve(request, glibc=_HOST_GLIBC)
    for suite in sorted({row.debian for row in _cuda_rows() if row.debian}):
        with report.step(f"read Debian {suite}"):
            solved[debian.lock_key(suite)] = debian.current_packages(suite)
        if not solved[debian.lock_key(suite)]:
            raise Unavailable(f"Debian {suite} has no nvcc on this mirror", "set TORCHKILN_DEBIAN_MIRROR")
    lockfile.write(solved, path)
    return solved


def _requests() -> Iterator[conda.Request]:
    yield compilers.BUILD_TOOLS
    yield conda_tools.REQUEST
    yield local_image.request()
    for build in table.builds():
        yield from map(layers.python_request, build.pythons)
        yield compilers.gcc_request(build.gcc, build.glibc)
        if row := table.cuda(build.variant):
            yield compilers.gcc_request(min(build.gcc, row.gcc), build.glibc)
    for row in _cuda_rows():
        yield cuda.nvrtc_request(row.version)
        if row.major >= 12 and any(
            build.variant == row.variant and build.format == "wheel" for build in table.builds()
        ):
            yield cuda.nvcc_request(row.version)


def _cuda_rows() -> list[table.Cuda]:
    return [row for variant in table.variant_names() if (row := table.cuda(variant))]
