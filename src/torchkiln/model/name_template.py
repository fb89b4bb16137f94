"""Templates such as `pt{torch_digits}{variant}`, from which a recipe makes labels and the paths of pages."""

import re

from torchkiln.model.variant import Variant
from torchkiln.model.versions import release_of

LABEL_FIELDS = ("variant", "cuda_major", "torch", "torch_digits", "cxx11_abi")
PAGE_FIELDS = (*LABEL_FIELDS, "torch_full")
WHEEL_FIELDS = (*PAGE_FIELDS, "version", "python_tag", "machine")
_FIELD = re.compile(r"\{([^{}]*)\}")


def fields_of(template: str, allowed: tuple[str, ...] = PAGE_FIELDS) -> set[str]:
    """The fields that a template uses. Raises ValueError, with the cause, if it is malformed."""
    used = _FIELD.findall(template)
    if unknown := [name for name in used if name not in allowed]:
        known = ", ".join(f"{{{name}}}" for name in allowed)
        raise ValueError(f"has the unknown field {{{unknown[0]}}} (the fields are {known})")
    if set(_FIELD.sub("", template)) & set("{}"):
        raise ValueError("has a brace without its partner")
    return set(used)


def expand(template: str, variant: Variant, torch: str, cxx11_abi: bool, **more: str) -> str:
    """`torch` is the whole version, such as 2.11.0. The template has passed `fields_of`."""
    release = release_of(torch)
    values = {
        "variant": str(variant),
        "cuda_major": f"cu{variant.cuda_major}" if variant.is_cuda else variant.backend,
        "torch": release,
        "torch_digits": release.replace(".", ""),
        "torch_full": torch,
        "cxx11_abi": str(cxx11_abi).lower(),
        **more,
    }
    return _FIELD.sub(lambda field: values[field[1]], template)
