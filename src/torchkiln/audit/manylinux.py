"""The oldest manylinux that a set of binaries runs on, by the symbol versions that they ask for."""

import re
from collections.abc import Iterable

from torchkiln.audit import names
from torchkiln.binary.elf import Elf
from torchkiln.variants.table import numbers

OLDEST = "2.17"
_LEGACY_TAGS = {"manylinux1": "2.5", "manylinux2010": "2.12", "manylinux2014": "2.17"}
# The newest version of each family that a policy allows on x86-64, as in auditwheel.
_FAMILIES = ("GLIBCXX", "CXXABI", "GCC")
_POLICIES = {
    "2.5": ("3.4.8", "1.3.1", "4.2.0"),
    "2.12": ("3.4.13", "1.3.3", "4.3.0"),
    "2.17": ("3.4.19", "1.3.7", "4.8.0"),
    "2.24": ("3.4.22", "1.3.10", "4.8.0"),
    "2.26": ("3.4.22", "1.3.10", "4.8.0"),
    "2.27": ("3.4.24", "1.3.11", "7.0.0"),
    "2.28": ("3.4.24", "1.3.11", "7.0.0"),
    "2.31": ("3.4.28", "1.3.12", "7.0.0"),
    "2.34": ("3.4.29", "1.3.13", "7.0.0"),
    "2.35": ("3.4.30", "1.3.13", "12.0.0"),
    "2.36": ("3.4.30", "1.3.13", "12.0.0"),
    "2.38": ("3.4.30", "1.3.13", "12.0.0"),
    "2.39": ("3.4.33", "1.3.15", "14.0.0"),
}
# The first glibc of the distributions whose libstdc++ is newer than every policy above.
_BEYOND = "2.42"
_NAMED = {"CXXABI_TM_1": "2.17", "CXXABI_FLOAT128": "2.24", "GLIBC_ABI_DT_RELR": "2.36"}
_VERSION = re.compile(r"(GLIBC|GLIBCXX|CXXABI|GCC)_(\d{1,4}(?:\.\d{1,4})*)", re.ASCII)


def earned_glibc(elves: Iterable[Elf]) -> str:
    """The glibc of the manylinux tag that they earn together, "2.17" at the oldest."""
    needed = max((numbers(glibc) for elf in elves for glibc in needs(elf).values()), default=())
    fitting = (policy for policy in _POLICIES if numbers(policy) >= max(needed, numbers(OLDEST)))
    return next(fitting, ".".join(map(str, needed[:2])))


def needs(elf: Elf) -> dict[str, str]:
    """For each version asked of the system's libraries, the glibc of the first manylinux that has it."""
    found = {}
    for library, versions in elf.versions.items():
        for version in versions if names.is_system(library) else ():
            if version in _NAMED:
                found[version] = _NAMED[version]
            elif (match := _VERSION.fullmatch(version)) and (match[1] != "GCC" or elf.machine == "x86_64"):
                found[version] = _first_with(match[1], match[2])
    return found


def tagged_glibc(platforms: Iterable[str]) -> str | None:
    """The oldest glibc that these platform tags claim."""
    claimed = []
    for platform in platforms:
        if match := re.match(r"manylinux_(\d{1,2})_(\d{1,3})_", platform):
            claimed.append(f"{match[1]}.{match[2]}")
        elif legacy := _LEGACY_TAGS.get(platform.partition("_")[0]):
            claimed.append(legacy)
    return min(claimed, key=numbers, default=None)


def _first_with(family: str, version: str) -> str:
    if family == "GLIBC":
        return ".".join(version.split(".")[:2])
    column = _FAMILIES.index(family)
    return next(
        (glibc for glibc, row in _POLICIES.items() if numbers(row[column]) >= numbers(version)), _BEYOND
    )
