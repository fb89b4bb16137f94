"""Python requirements, as projects and recipes write them."""

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from torchkiln.errors import BadInput
from torchkiln.model.platforms import Platform
from torchkiln.model.versions import newest_patch


def parse(line: str) -> Requirement:
    try:
        return Requirement(line)
    except InvalidRequirement as error:
        raise BadInput(f"{line!r} is not a requirement", 'write it like "numpy>=1.21"') from error


def is_valid(line: str) -> bool:
    try:
        Requirement(line)
    except InvalidRequirement:
        return False
    return True


def name_of(line: str) -> str:
    return canonicalize_name(parse(line).name)


def applies(requirement: Requirement, python: str, platform: Platform | None = None, extra: str = "") -> bool:
    """Tell whether it holds under that Python, on that platform or else this one, and with that extra."""
    place = {
        "python_version": python.removesuffix("t"),
        "python_full_version": newest_patch(python),
        "extra": extra,
        **({"platform_machine": platform.machine} if platform else {}),
    }
    return not requirement.marker or requirement.marker.evaluate(place)


def is_torch(requirement: Requirement) -> bool:
    return canonicalize_name(requirement.name) == "torch"
