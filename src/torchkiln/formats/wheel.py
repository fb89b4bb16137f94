"""The wheel side of `Format`."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag, compatible_tags, cpython_tags, mac_platforms, parse_tag
from packaging.utils import (
    InvalidWheelFilename,
    canonicalize_name,
    canonicalize_version,
    parse_wheel_filename,
)
from packaging.version import InvalidVersion, Version

from torchkiln.errors import BadInput
from torchkiln.formats import torches
from torchkiln.formats.base import RELABEL, Metadata, header_values, renamed
from torchkiln.model import label, layout, manylinux, table
from torchkiln.model.artifact import Artifact
from torchkiln.model.platforms import LINUX_64
from torchkiln.model.records import BuildRecord
from torchkiln.model.variant import CPU
from torchkiln.model.versions import newest_patch, numbers, python_range

PIP_INSTALLS = True
METADATA_FILES = re.compile(r"[^/]+\.dist-info/(METADATA|WHEEL|torchkiln\.json)")
# By the start of a wheel's platform tag: its os_name, platform_system and sys_platform.
_SYSTEMS = {"win": ("nt", "Windows", "win32"), "mac": ("posix", "Darwin", "darwin")}
_LINUX = ("posix", "Linux", "linux")


def name_parts(file: str) -> tuple[str, str, frozenset[Tag]] | None:
    """The project, version and tags in a file's name. None when it is not named as a wheel."""
    parts = file.removesuffix(".whl").replace("%2B", "+").replace("%2b", "+").split("-")
    with suppress(ValueError):
        if file.endswith(".whl") and len(parts) in (5, 6):
            return parts[0], parts[1], parse_tag("-".join(parts[-3:]))
    return None


def label_text(file: str, metadata: Metadata) -> str:
    """An installer goes by the file's name, so that comes first."""
    parts = name_parts(file)
    return (parts[1].partition("+")[2] if parts else "") or metadata.version.partition("+")[2]


def name_conflict(file: str, metadata: Metadata) -> str | None:
    def canonical(project: str, version: str) -> tuple[str, str]:
        return canonicalize_name(project), canonicalize_version(version)

    project, _, version = metadata.dist_info.removesuffix(".dist-info").rpartition("-")
    places = {"its file name": (name_parts(file) or ())[:2], "its dist-info folder": (project, version)}
    for place, said in places.items():
        if said and canonical(*said) != canonical(metadata.name, metadata.version):
            return f"{place} says {' '.join(said)}, but METADATA says {metadata.name} {metadata.version}"
    return None


def torch_clauses(metadata: Metadata) -> dict[str, list[SpecifierSet]]:
    environment = _markers("".join(metadata.wheel_tags[:1]).rpartition("-")[2])
    if python := re.match(r"cp3(\d+)-cp", "".join(metadata.wheel_tags)):
        environment |= {"python_version": f"3.{python[1]}", "python_full_version": f"3.{python[1]}.0"}
    clauses = {}
    for text in metadata.requires:
        with suppress(ValueError, RecursionError, UndefinedComparison, UndefinedEnvironmentName):
            needed = Requirement(text) if text.lower().startswith("torch") else None
            if needed and needed.name.lower() == "torch":
                applies = needed.marker is None or needed.marker.evaluate(environment)
                clauses.update({f"torch{needed.specifier}": [needed.specifier]} if applies else {})
    return clauses


def claimed_glibc(file: str, metadata: Metadata) -> str | None:
    if parts := name_parts(file):
        return manylinux.tagged_glibc(tag.platform for tag in parts[2])
    return manylinux.tagged_glibc(tag.rpartition("-")[2] for tag in metadata.wheel_tags)


def site_path(member: str) -> str | None:
    return re.sub(r"^[^/]+\.data/(?:purelib|platlib)/", "", member)


def artifact_fields(source: Path, metadata: Metadata, sha256: str) -> dict[str, Any]:
    try:
        name, version, build, _ = parse_wheel_filename(source.name)
        agrees = (name, version) == (canonicalize_name(metadata.name), Version(metadata.version))
    except (InvalidWheelFilename, InvalidVersion) as error:
        raise BadInput(f"{source.name} is not named like a wheel: {error}", "restore its name") from error
    if not agrees:
        true_name = "-".join([metadata.name.replace("-", "_"), metadata.version, *source.name.split("-")[2:]])
        raise renamed(
            source.name,
            f"its METADATA says {metadata.name} {metadata.version} (pip refuses that from any index)",
            f"name it {true_name} again, and add it with --variant and --torch; or {RELABEL}",
        )
    requires_python, summary = (
        "".join(header_values(metadata.core_metadata, key)[:1]) for key in ("Requires-Python", "Summary")
    )
    try:
        SpecifierSet(requires_python)
    except InvalidSpecifier as error:
        raise BadInput(f"{source.name} has a broken Requires-Python: {error}", RELABEL) from error
    return {
        "name": name,
        "version": str(version),
        "build_number": build[0] if build else 0,
        "summary": summary,
        "requires_python": requires_python,
        "core_metadata": metadata.core_metadata,
        "metadata_sha256": hashlib.sha256(metadata.core_metadata).hexdigest(),
    }


def pythons(artifact: Artifact) -> tuple[str, ...]:
    """A wheel for many Pythons counts those that its torch has."""
    interpreter, abi = artifact.file.split("-")[-3:-1]
    return _pythons(interpreter, abi, artifact.requires_python, "" if artifact.stable_abi else artifact.torch)


def runs_on(file: str, python: str, glibc: str | None, machine: str) -> bool:
    """Tell by its tags whether a wheel installs there."""
    tags = _tags(file)
    return _is_for_python(tags, python) and not all(
        _platform_objection(tag.platform, glibc, machine) for tag in tags
    )


def _tags(file: str) -> frozenset[Tag]:
    return parse_tag("-".join(file.removesuffix(".whl").split("-")[-3:]))


def _is_for_python(tags: frozenset[Tag], python: str) -> bool:
    version, interpreter = numbers(python), f"cp3{numbers(python)[1]}"
    abis = [f"cp{python.replace('.', '')}" + ("m" if version < (3, 8) else "")]
    usable = {*cpython_tags(version, abis, ["any"]), *compatible_tags(version, interpreter, ["any"])}
    return any(Tag(tag.interpreter, tag.abi, "any") in usable for tag in tags)


def objections(artifact: Artifact, python: str, glibc: str | None, machine: str) -> Iterator[str]:
    tags = _tags(artifact.file)
    if not _is_for_python(tags, python):
        yield f"for Python {python_range(pythons(artifact))}, not {python}"
    elif newest_patch(python) not in SpecifierSet(artifact.requires_python):
        yield f"needs Python {artifact.requires_python}, not {python}"
    problems = [_platform_objection(tag.platform, glibc, machine) for tag in tags]
    if all(problems):
        yield min(problems)


def guard_texts(record: BuildRecord, index: str) -> dict[str, str]:
    name, built, wanted = record.name, record.cell.label, ("{variant}", "{release}")
    request = f'"{name}=={record.version}+{label.local_version(*wanted)}" --only-binary {name}'
    if record.local_version != label.local_version(built.variant, built.torch):
        # The right build's label is not known, so its page must choose.
        request = f'--force-reinstall --no-deps --no-index "{name}=={record.version}"'
    origin = " ".join(torches.index_options(built.exact_torch, built.variant))
    if host := layout.untrusted_host(index):
        request += f" --trusted-host {host}"
    return {
        "title": f"{name} {record.version}+{record.local_version}",
        "fix": f"pip install {request} -f {index}/{layout.release_folder(*wanted)}/",
        "torch_fix": f'pip install "torch{built.specifier}" {origin}',
    }


@cache
def _pythons(interpreter: str, abi: str, requires_python: str, torch: str) -> tuple[str, ...]:
    minors = [int(minor) for minor in re.findall(r"cp3(\d+)", interpreter)]
    if minors and abi != "abi3":
        return tuple(f"3.{minor}" + "t" * abi.endswith("t") for minor in minors)
    upstream, admitted = table.find(torch, CPU), SpecifierSet(requires_python)
    # Beyond the table, only an upper bound says which later Pythons its torch has.
    later = (f"3.{minor}" for minor in range(7, 40) if "<" in requires_python and "3.99" not in admitted)
    return tuple(
        python
        for python in (upstream.pythons if upstream else dict.fromkeys([*table.pythons(), *later]))
        if numbers(python)[1] >= min(minors, default=0) and newest_patch(python) in admitted
    )


def _markers(platform: str) -> dict[str, str]:
    """Return what a requirement's marker would see where a wheel with this platform tag is installed."""
    system = _SYSTEMS.get(platform[:3], _LINUX)
    machine = re.search(r"(aarch64|arm64|amd64)$", platform)
    processor = machine[0] if machine else LINUX_64.machine
    return {
        **dict(zip(("os_name", "platform_system", "sys_platform"), system, strict=True)),
        "platform_machine": processor.upper() if platform.startswith("win") else processor,
        "extra": "",
    }


def _platform_objection(platform: str, glibc: str | None, machine: str) -> str:
    if platform in ("any", machine, f"linux_{machine}"):
        return ""
    if mac := re.fullmatch(r"macosx_(\d+)_(\d+)_(\w+)", machine):
        if platform in mac_platforms((int(mac[1]), int(mac[2])), mac[3]):
            return ""
        if newer := re.fullmatch(rf"macosx_(\d+)_(\d+)_({mac[3]}|universal2)", platform):
            return f"needs macOS {newer[1]}.{newer[2]}, and this machine has {mac[1]}.{mac[2]}"
    needed = manylinux.tagged_glibc([platform])
    if not (needed and glibc and platform.endswith(f"_{machine}")):
        return f"for another platform, {platform}"
    return f"needs glibc {needed}, and this machine has {glibc}" if numbers(needed) > numbers(glibc) else ""
