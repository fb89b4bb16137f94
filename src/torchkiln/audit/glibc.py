"""The oldest manylinux that a set of binaries runs on, by the symbol versions that they ask for."""

import re
from collections.abc import Iterable

from torchkiln.audit import names
from torchkiln.binary.elf import Elf
from torchkiln.model import manylinux
from torchkiln.model.versions import numbers

_NAMED = {"CXXABI_TM_1": "2.17", "CXXABI_FLOAT128": "2.24", "GLIBC_ABI_DT_RELR": "2.36"}
_VERSION = re.compile(r"(GLIBC|GLIBCXX|CXXABI|GCC)_(\d{1,4}(?:\.\d{1,4})*)", re.ASCII)


def oldest_policy(elves: Iterable[Elf]) -> str:
    """The glibc of the oldest manylinux tag that they all fit, "2.17" at the oldest."""
    needed = max((numbers(glibc) for elf in elves for glibc in needed_glibcs(elf).values()), default=())
    fitting = (
        policy for policy in manylinux.policies() if numbers(policy) >= max(needed, numbers(manylinux.OLDEST))
    )
    return next(fitting, ".".join(map(str, needed[:2])))


def needed_glibcs(elf: Elf) -> dict[str, str]:
    """For each version asked of the system's libraries, the glibc of the first manylinux that has it."""
    found = {}
    for library, versions in elf.versions.items():
        for version in versions if names.is_system(library) else ():
            if version in _NAMED:
                found[version] = _NAMED[version]
            elif (match := _VERSION.fullmatch(version)) and (match[1] != "GCC" or elf.machine == "x86_64"):
                found[version] = manylinux.first_with(match[1], match[2])
    return found
