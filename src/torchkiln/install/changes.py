"""Say what an install will do to the packages that are there, and what it leaves to conda."""

import re
from collections.abc import Iterator, Mapping, Sequence

from packaging.utils import canonicalize_name

from torchkiln import process, report
from torchkiln.formats import torches
from torchkiln.host import conda_prefix
from torchkiln.install import own_torch
from torchkiln.install.installers import Installer
from torchkiln.install.own_torch import pinned_version
from torchkiln.install.repository import Checkout
from torchkiln.install.wanted import Request, Wanted
from torchkiln.model.artifact import version_order
from torchkiln.packages.installed import Distribution

# An environment.yml's entries that the Python, the torch or the toolchain at hand stand for.
_NOT_NEEDED = re.compile(
    r"_.*|python(_abi)?|pip|setuptools|wheel|pytorch(-cuda|-mutex|-gpu|-cpu)?|cpuonly|"
    r"cudatoolkit.*|cuda(-.*)?|cudnn|nccl"
    r"|lib(?!rosa|igl).*|(gcc|gxx|ld_impl|binutils|sysroot).*|c(xx)?-compiler|ninja|cmake|mkl.*|intel-openmp|blas"
    r"|ca-certificates|openssl|ncurses|readline|sqlite|tk|tzdata|xz|zlib|zstd|bzip2"
)


def of_packages(packages: Sequence[Wanted], present: Mapping[str, Distribution], python: str) -> list[str]:
    versions = {one.name: str(pinned_version(one) or "") for one in packages}
    new = [
        " ".join(filter(None, (one.name, versions[one.name] or f"from {one.path or one.url}")))
        for one in packages
        if one.name not in present
    ]
    return [*([f"install {', '.join(new)}"] if new else []), *of_versions(versions, present, python)]


def of_versions(
    versions: Mapping[str, str],
    present: Mapping[str, Distribution],
    python: str,
    *,
    only_doubts: bool = False,
) -> Iterator[str]:
    """Yield each replacement, and each requirement that it breaks. An empty version is not known yet."""
    replaced = {name: version for name, version in versions.items() if name in present}
    for name, version in replaced.items():
        old = present[name].version
        if version and version_order(version.partition("+")[0]) < version_order(old.partition("+")[0]):
            yield f"downgrade {name} {old} to {version}"
        elif not only_doubts:
            yield f"replace {name} {old}" + (
                f" with {version}" if version not in ("", old.partition("+")[0]) else ""
            )
    for other in (one for one in present.values() if versions and one.name not in versions):
        for required in other.requirements(python):
            version = versions.get(canonicalize_name(required.name), "")
            if version and not required.specifier.contains(version, prereleases=True):
                yield f"leave a conflict: the installed {other.name} {other.version} requires {required}"


def name_unlisted_companions(checkouts: Sequence[Checkout], request: Request, installer: Installer) -> None:
    """Warn of torch's companions that the code imports and that are neither listed nor installed.

    A README often has torchvision installed along with torch, so that no file lists it.
    """
    known = {*installer.distributions(), *(one.name for one in (*request.wanted, *request.from_conda))}
    lacking = [name for name in torches.COMPANIONS if name not in known]
    imported = {one.parts[0] for each in checkouts if lacking for one in each.imports if not one.level}
    if names := " ".join(name for name in lacking if name in imported):
        report.warn(
            f"the code imports {names}, which no file lists; to add it, run: torchkiln install {names}"
        )


def name_conda_entries(entries: Sequence[Wanted], installer: Installer) -> None:
    python = installer.python
    there = {*installer.distributions(), *map(canonicalize_name, conda_prefix.packages(python.prefix))}
    missing = [
        one.name
        for one in entries
        if not _NOT_NEEDED.fullmatch(one.name) and canonicalize_name(one.name) not in there
    ]
    if not missing:
        return
    beside_torch = [] if "pytorch" in there else [name for name in missing if name in own_torch.FAMILY]
    others = [name for name in missing if name not in beside_torch]
    installs = (
        ["conda", "install", "--freeze-installed", "-p", str(python.prefix), "-c", "conda-forge"]
        if python.is_conda
        else installer.command
    )
    groups = ((["torchkiln", "install"], beside_torch), (installs, others))
    commands = [[*command, *names] for command, names in groups if names]
    caution = "" if python.is_conda else " (a few have other names on PyPI)"
    lines = "".join(f"\n  {process.shell_line(command)}" for command in commands)
    report.warn(
        f"{entries[0].place} also lists conda packages that are missing{caution}. To add them, run:{lines}"
    )
