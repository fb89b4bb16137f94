"""Read a wheel or conda package once, for all that a tree needs to know about it."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchkiln import formats
from torchkiln.errors import BadInput
from torchkiln.formats import pins
from torchkiln.formats.base import RELABEL, Metadata, header_values, renamed
from torchkiln.index import sidecars
from torchkiln.model import label as labels, layout, table
from torchkiln.model.artifact import PLAIN_URL, Artifact
from torchkiln.model.label import Label
from torchkiln.model.variant import Variant
from torchkiln.packages.metadata import read_metadata
from torchkiln.store.hashing import file_sha256

# The labels of `Project-URL`, the one that is likeliest to lead to the source first.
_URL_LABELS = ("source", "sourcecode", "repository", "code", "github", "homepage")


@dataclass(frozen=True)
class Stated:
    """What a person says that a file is for."""

    variant: Variant | None = None
    torch: str | None = None  # the release, X.Y


def describe(file: Path, repodata: dict[str, Any] | None = None, stated: Stated | None = None) -> Artifact:
    """`repodata` is conda-index's entry for it."""
    metadata, sha256 = read_metadata(file), file_sha256(file)
    if repodata:
        metadata = replace(metadata, conda_index=repodata)
    format = formats.of(metadata.format)
    text = format.label_text(file.name, metadata)
    fields = format.artifact_fields(file, metadata, sha256)
    own, said = _own_label(file.name, text, metadata)
    stated = stated or _stated_by_folder(file)
    try:
        label = _settle(file.name, said, stated, any_minor=format.PIP_INSTALLS)
    except BadInput:
        if stated != Stated() or not (described := _described_beside(file, sha256)):
            raise
        label = described
    if own and (own.variant, own.torch) == (label.variant, label.torch):
        label = own
    if format.PIP_INSTALLS:
        # A name that does not tell the build may be another build's too.
        folder = layout.release_folder(label.variant, label.torch)
        fields["path"] = (
            f"{layout.variant_folder(label.variant) if text and label == own else folder}/{file.name}"
        )
    if not layout.is_artifact(fields["path"]):
        raise BadInput(f"{file.name} cannot lie at {fields['path']!r} in an index", RELABEL)
    return Artifact(
        **fields,
        sha256=sha256,
        size=file.stat().st_size,
        format=metadata.format,
        variant=label.variant,
        torch=label.torch,
        exact_torch=label.exact_torch,
        stable_abi=label.stable_abi,
        cxx11_abi=said.cxx11_abi,
        requires=metadata.requires,
        project_url=_project_url(metadata),
        local_file=file,
    ).with_record(metadata.record)


def _project_url(metadata: Metadata) -> str:
    """Return the address that leads to the source. One with a password or a query is passed over."""
    lines = [
        *(f"homepage,{url}" for url in header_values(metadata.core_metadata, "Home-page")),
        *header_values(metadata.core_metadata, "Project-URL"),
    ]
    urls = {
        re.sub(r"[\W_]", "", label.lower()): url.strip()
        for label, _, url in (line.partition(",") for line in lines)
        if url.strip() and PLAIN_URL.fullmatch(url.strip())
    }
    return next((urls[label] for label in _URL_LABELS if label in urls), "")


def _own_label(file: str, text: str, metadata: Metadata) -> tuple[Label | None, labels.ParsedLabel]:
    """What the file says of itself: by its build record, else by its label and its requirement on torch."""
    said = labels.parse(text)
    if metadata.record:
        built = metadata.record.cell.label
        is_other = (said.variant, said.torch, said.stable_abi) != (
            built.variant,
            built.torch,
            built.stable_abi,
        )
        if said.is_ours and is_other:
            raise renamed(file, f"its build record says {built.local}")
        return built, labels.ParsedLabel(built.variant, (built.torch,))
    if not said.torch and (pinned := pins.of(metadata).only):
        said = replace(said, releases=labels.parse(text, pinned).releases or (pinned,))
    return Label(said.variant, said.torch) if said.variant and said.torch else None, said


def _settle(file: str, said: labels.ParsedLabel, stated: Stated, *, any_minor: bool) -> Label:
    """A statement may add to what the file says, and never contradict it."""
    variant, releases = stated.variant or said.variant, (stated.torch,) if stated.torch else said.releases
    leave_out = "add it by itself, without that option"
    if variant and said.variant not in (None, variant, Variant(variant.backend, variant.version[:1])):
        raise BadInput(f"{file} says that it is for {said.variant}, not --variant {variant}", leave_out)
    if stated.torch and said.releases and stated.torch not in said.releases:
        raise BadInput(
            f"{file} says that it is for torch {' or '.join(said.releases)}, not --torch {stated.torch}",
            leave_out,
        )
    if len(releases) > 1:
        raise BadInput(
            f"the label of {file} may mean torch {' or '.join(releases)}, and its requirements do not tell",
            f"say which: torchkiln index --add FILE --torch {releases[-1]}",
        )
    if variant and releases and len(variant.version) == 1:
        majors = {build.variant.cuda_major for build in table.builds(releases[0])}
        variant = variant if any_minor and variant.cuda_major in majors else None
    if variant is None or not releases:
        lacking = {
            "variant": "--variant cu121" * (not variant),
            "torch release": "--torch 2.1" * (not releases),
        }
        raise BadInput(
            f"{file} does not say which {' and '.join(name for name in lacking if lacking[name])} it is for",
            f"say so, like this: torchkiln index --add FILE {' '.join(filter(None, lacking.values()))}",
        )
    return Label(variant, releases[0])


def _stated_by_folder(file: Path) -> Stated:
    return Stated(*layout.stated_by("/".join(file.absolute().parts[-4:])) or ())


def _described_beside(file: Path, sha256: str) -> Label | None:
    """What somebody stated when the file first came into a tree."""
    with suppress(BadInput, OSError):
        known = sidecars.read_description(Path(f"{file}{layout.DESCRIPTION}").read_bytes(), file.name)
        return known.label if known.sha256 == sha256 else None
    return None
