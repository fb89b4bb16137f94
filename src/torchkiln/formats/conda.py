"""The conda side of `Format`."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from torchkiln.errors import BadInput
from torchkiln.formats.base import RELABEL, Metadata, renamed
from torchkiln.model import label, layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.platforms import LINUX_64, subdir_of
from torchkiln.model.records import BuildRecord
from torchkiln.model.versions import numbers, python_range

PIP_INSTALLS = False
_SITE_PACKAGES = r"(?:lib/python[^/]+/)?site-packages/"
METADATA_FILES = re.compile(
    rf"info/index\.json|{_SITE_PACKAGES}[^/]+\.(?:dist|egg)-info/(METADATA|PKG-INFO|WHEEL|torchkiln\.json)"
)
_CONDA_SPEC = re.compile(r"(?:[\w./-]+::)?(?:pytorch(?:-[cg]pu)?|libtorch)(?:\s+|(?=[<>=!~])|$)(\S*)")


def label_text(file: str, metadata: Metadata) -> str:
    return str((metadata.conda_index or {}).get("build", ""))


def name_conflict(file: str, metadata: Metadata) -> str | None:
    stem = re.sub(r"\.(conda|tar\.bz2)$", "", file)
    if stem != file and stem.count("-") >= 2 and stem != _stem(metadata):
        return f"its file name says {stem}, but info/index.json says {_stem(metadata)}"
    return None


def torch_clauses(metadata: Metadata) -> dict[str, list[SpecifierSet]]:
    clauses = {}
    for text in metadata.requires:
        if match := _CONDA_SPEC.match(text):
            with suppress(InvalidSpecifier):
                clauses[text] = [
                    SpecifierSet(",".join(map(_from_conda, choice.split(","))))
                    for choice in match[1].split("|")
                ]
    return clauses


def claimed_glibc(file: str, metadata: Metadata) -> str | None:
    floors = (re.match(r"__glibc\s*>=\s*(\d\.\d{1,3})", text) for text in metadata.requires)
    return max((floor[1] for floor in floors if floor), key=numbers, default=None)


def site_path(member: str) -> str | None:
    prefix = re.match(_SITE_PACKAGES, member)
    return member[prefix.end() :] if prefix else None


def artifact_fields(source: Path, metadata: Metadata, sha256: str) -> dict[str, Any]:
    entry = metadata.conda_index or {}
    if source.name not in (f"{_stem(metadata)}.conda", f"{_stem(metadata)}.tar.bz2"):
        raise renamed(source.name, f"its info/index.json says {_stem(metadata)}")
    number = entry.get("build_number", 0)
    if entry.get("depends", []) != list(metadata.requires) or type(number) is not int:
        raise BadInput(
            f"{source.name} has broken `depends` or `build_number` in its info/index.json", RELABEL
        )
    with source.open("rb") as stream:
        md5 = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    subdir = entry.get("subdir") or LINUX_64.subdir
    return {
        "path": f"{layout.CHANNEL}/{subdir}/{source.name}",
        "name": metadata.name,
        "version": metadata.version,
        "build_number": number,
        "repodata": entry | {"md5": md5, "sha256": sha256, "size": source.stat().st_size, "subdir": subdir},
    }


def pythons(artifact: Artifact) -> tuple[str, ...]:
    tag = re.search(r"py3(\d{1,2})(?!\d)", str((artifact.repodata or {}).get("build", "")))
    return (f"3.{tag[1]}",) if tag else ()


def objections(artifact: Artifact, python: str, glibc: str | None, machine: str) -> Iterator[str]:
    if (admitted := pythons(artifact)) and python not in admitted:
        yield f"for Python {python_range(admitted)}, not {python}"
    if (subdir := artifact.path.split("/")[1]) not in ("noarch", subdir_of(machine)):
        yield f"for another platform, {subdir}"


def guard_texts(record: BuildRecord, index: str) -> dict[str, str]:
    cell, wanted = record.cell, label.build_string_start("{variant}", "{release}")
    build = cell.label.build_string(cell.python, record.build_number)
    operator = ">=" if cell.stable_abi else "="
    return {
        "title": f"{record.name} {record.version} ({build})",
        "fix": f'conda install -c {index}/{layout.CHANNEL} -c conda-forge "{record.name}=*={wanted}*"',
        "torch_fix": f'conda install -c conda-forge "pytorch{operator}{cell.label.torch}"',
    }


def _stem(metadata: Metadata) -> str:
    return f"{metadata.name}-{metadata.version}-{label_text('', metadata)}"


def _from_conda(term: str) -> str:
    rest = term.lstrip("<>=!~")
    operator = term.removesuffix(rest)
    version = rest.partition("=")[0].rstrip("*").rstrip(".")
    if not version:
        return ""
    if operator in ("", "=") or (operator == "==" and term.endswith("*")):
        return f"=={version}.*"
    return f"{operator}{version}" + ".*" * (operator == "!=" and term.endswith("*"))
