"""Solve every toolchain of the variants table afresh."""

from collections.abc import Iterator
from pathlib import Path

from torchkiln import report
from torchkiln.errors import Unavailable
from torchkiln.model import platforms, table
from torchkiln.model.platforms import LINUX_AARCH64
from torchkiln.toolchain import compilers, conda, conda_tools, emulation, layers, lockfile, providers, tools
from torchkiln.toolchain.container import local_image
from torchkiln.toolchain.cuda import debian, sources

# The oldest host that the locked programs must run on.
_HOST_GLIBC = "2.28"


def refresh(path: Path) -> dict[str, list[lockfile.LockedPackage]]:
    solved = {}
    for request in dict.fromkeys(_requests()):
        with report.step(f"solve {request.label}"):
            solved[request.lock_key] = conda.solve(request, glibc=_HOST_GLIBC)
    for suite in sorted({row.debian for row in table.cuda_releases().values() if row.debian}):
        with report.step(f"read Debian {suite}"):
            solved[debian.lock_key(suite)] = debian.current_packages(suite)
        if not solved[debian.lock_key(suite)]:
            raise Unavailable(f"Debian {suite} has no nvcc on this mirror", "set TORCHKILN_DEBIAN_MIRROR")
    lockfile.write(solved, path)
    return solved


def _requests() -> Iterator[conda.Request]:
    yield providers.BUILD_TOOLS
    yield conda_tools.REQUEST
    yield local_image.request()
    yield tools.PATCH
    for build in table.every_build():
        yield from map(layers.python_request, build.pythons)
        yield compilers.gcc_request(build.gcc, build.glibc, platforms.host())
        if row := build.cuda:
            yield compilers.gcc_request(min(build.gcc, row.gcc), build.glibc, platforms.host())
    yield from emulation.requests(LINUX_AARCH64)
    for build in table.every_build(LINUX_AARCH64):
        yield compilers.gcc_request(build.gcc, build.glibc, build.platform)
    for row in table.cuda_releases().values():
        yield sources.nvrtc_request(row.version)
        if row.major >= 12 and table.builds(variant=row.variant):
            yield sources.nvcc_request(row.version)
