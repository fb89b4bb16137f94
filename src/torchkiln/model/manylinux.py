"""The manylinux policies, and their platform tags."""

import json
import re
from collections.abc import Iterable
from functools import cache
from importlib import resources

from torchkiln.model.versions import numbers

OLDEST = "2.17"
_LEGACY_TAGS = {"manylinux1": "2.5", "manylinux2010": "2.12", "manylinux2014": "2.17"}
# The first glibc of the distributions whose libstdc++ is newer than every policy.
_BEYOND = "2.42"


@cache
def policies() -> dict[str, dict[str, list[str]]]:
    """Return the symbol versions that auditwheel allows on x86-64, by glibc, oldest first."""
    rows = json.loads((resources.files("auditwheel") / "policy/manylinux-policy.json").read_bytes())
    found = {tagged_glibc([f"{row['name']}_"]): row["symbol_versions"].get("x86_64") for row in rows}
    return {
        glibc: {
            family: [one for one in listed if one[0].isdigit()] for family, listed in found[glibc].items()
        }
        for glibc in sorted(filter(None, found), key=numbers)
    }


def tagged_glibc(platforms: Iterable[str]) -> str | None:
    """The oldest glibc that these platform tags claim."""
    claimed = []
    for platform in platforms:
        if match := re.match(r"manylinux_(\d{1,2})_(\d{1,3})_", platform):
            claimed.append(f"{match[1]}.{match[2]}")
        elif legacy := _LEGACY_TAGS.get(platform.partition("_")[0]):
            claimed.append(legacy)
    return min(claimed, key=numbers, default=None)


def first_with(family: str, version: str) -> str:
    if family == "GLIBC":
        return ".".join(version.split(".")[:2])
    having = (
        glibc for glibc, row in policies().items() if max(map(numbers, row[family])) >= numbers(version)
    )
    return next(having, _BEYOND)


def allows(glibc: str, family: str, version: str) -> bool:
    """Whether a policy's systems have a symbol version, such as GLIBCXX 3.4.21."""
    return numbers(first_with(family, version)) <= numbers(glibc)
