"""Read a wheel or conda package once, for all that a tree needs to know about it."""

import hashlib
import re
from collections.abc import Iterable
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from torchkiln.binary.package import Metadata, read_metadata
from torchkiln.errors import BadInput
from torchkiln.index import layout
from torchkiln.index.artifact import Description
from torchkiln.model import PLATFORM, Label

_RELABEL = "build it with `torchkiln build`, which labels a package inside and out"


def describe(file: Path, sha256: str, repodata: dict[str, Any] | None = None) -> tuple[Description, bytes]:
    """The description, and for a wheel the METADATA that is served beside it."""
    metadata = read_metadata(file)
    if metadata.format == "wheel":
        description, served = _wheel(file, sha256, metadata), metadata.core_metadata
    else:
        description, served = _conda(file, sha256, metadata, repodata), b""
    if not layout.is_artifact(description.path):
        raise BadInput(f"{file.name} cannot lie at {description.path!r} in an index", _RELABEL)
    if metadata.record and (built := metadata.record.cell.label) != description.label:
        raise _mismatch(file, f"its build record says {built.local}")
    return description, served


def read_label(text: str, requires: Iterable[str] = ()) -> Label | None:
    """Our label or a well-known one (`pt113cu116`, `cu118torch2.1`, or `cu116` with a torch pin)."""
    variant = re.search(r"cpu|cu(?:da)?(\d{3})(?!\d)", text.lower())
    torch = re.search(r"(?:torch|pt)(\d)\.?(\d{1,2})(?!\d)", text.lower())
    release = f"{torch[1]}.{torch[2]}" if torch else _pinned_release(requires)
    if not variant or not release:
        return None
    return Label(f"cu{variant[1]}" if variant[1] else "cpu", release)


def _wheel(file: Path, sha256: str, metadata: Metadata) -> Description:
    try:
        name, version, build, _ = parse_wheel_filename(file.name)
        agrees = (name, version) == (canonicalize_name(metadata.name), Version(metadata.version))
    except (InvalidWheelFilename, InvalidVersion) as error:
        raise BadInput(f"{file.name} is not named like a wheel: {error}", "restore its name") from error
    if not agrees:
        raise _mismatch(file, f"its METADATA says {metadata.name} {metadata.version}")
    headers = HeaderParser().parsestr(metadata.core_metadata.decode("utf-8-sig", errors="replace"))
    label = read_label(version.local or "", metadata.requires)
    if label is None:
        raise BadInput(
            f"{file.name} does not say which variant and torch release it is for",
            f"it needs a version like {version.public}+cu116.torch1.13: {_RELABEL}",
        )
    requires_python = str(headers.get("Requires-Python", "")).strip()
    try:
        SpecifierSet(requires_python)
    except InvalidSpecifier as error:
        raise BadInput(f"{file.name} has a broken Requires-Python: {error}", _RELABEL) from error
    return Description(
        path=f"{layout.variant_folder(label.variant)}/{file.name}",
        sha256=sha256,
        size=file.stat().st_size,
        format="wheel",
        name=name,
        version=str(version),
        label=label,
        build_number=build[0] if build else 0,
        summary=str(headers.get("Summary", "")),
        requires_python=requires_python,
        requires=metadata.requires,
        metadata_sha256=hashlib.sha256(metadata.core_metadata).hexdigest(),
        record=metadata.record,
    )


def _conda(file: Path, sha256: str, metadata: Metadata, repodata: dict[str, Any] | None) -> Description:
    entry = dict(repodata or metadata.conda_index or {})
    stem = "-".join(str(entry.get(key)) for key in ("name", "version", "build"))
    if file.name not in (f"{stem}.conda", f"{stem}.tar.bz2"):
        raise _mismatch(file, f"its info/index.json says {stem}")
    depends, number = entry.get("depends", []), entry.get("build_number", 0)
    if not isinstance(depends, list) or not all(isinstance(spec, str) for spec in depends):
        raise BadInput(f"{file.name} has broken `depends` in its info/index.json", _RELABEL)
    label = read_label(str(entry["build"]))
    if label is None or type(number) is not int:
        raise BadInput(
            f"{file.name} does not say which variant, torch release and build it is",
            f"it needs a build string like cu116_torch1.11_py39_0: {_RELABEL}",
        )
    with file.open("rb") as stream:
        md5 = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    size = file.stat().st_size
    entry |= {"md5": md5, "sha256": sha256, "size": size, "subdir": entry.get("subdir") or PLATFORM}
    return Description(
        path=f"{layout.CHANNEL}/{entry['subdir']}/{file.name}",
        sha256=sha256,
        size=size,
        format="conda",
        name=str(entry["name"]),
        version=str(entry["version"]),
        label=label,
        build_number=number,
        requires=tuple(depends),
        repodata=entry,
        record=metadata.record,
    )


def _pinned_release(requires: Iterable[str]) -> str | None:
    for text in requires:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            continue
        if canonicalize_name(requirement.name) == "torch":
            for clause in requirement.specifier:
                if clause.operator == "==" and (pin := re.match(r"\d+\.\d+", clause.version)):
                    return pin[0]
    return None


def _mismatch(file: Path, cause: str) -> BadInput:
    return BadInput(f"label-mismatch: {file.name} was renamed, for {cause}", _RELABEL)
