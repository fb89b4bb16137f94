"""The pages that pip and uv read: PEP 503, with PEP 658 metadata."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from torchkiln import formats, report
from torchkiln.model import layout, placement
from torchkiln.model.artifact import Artifact


def render(artifacts: Sequence[Artifact]) -> dict[str, bytes]:
    """Project pages come before the pages that link to them."""
    folders: dict[str, dict[str, list[Artifact]]] = {}
    for wheel in _wheels(artifacts):
        for folder in placement.of(wheel).folders:
            folders.setdefault(folder, {}).setdefault(wheel.name, []).append(wheel)
    pages = {}
    for folder, projects in folders.items():
        for name, wheels in projects.items():
            pages[f"{folder}/{name}/{layout.PAGE}"] = _page(
                f"Links for {name}", _anchors(wheels, f"{folder}/{name}")
            )
        # `--extra-index-url` follows the project links, and `-f` reads the file links.
        anchors = [f'<a href="{name}/">{name}</a>' for name in sorted(projects)]
        anchors += [anchor for wheels in projects.values() for anchor in _anchors(wheels, folder)]
        pages[f"{folder}/{layout.PAGE}"] = _page(f"Wheels in {folder}", anchors)
    for path, wheels in extra_pages(artifacts).items():
        if path not in pages:
            anchors = _anchors(_of_one_variant(path, wheels), path.rpartition("/")[0])
            pages[path] = _page(f"Wheels in {path}", anchors)
    return pages


def extra_pages(artifacts: Sequence[Artifact]) -> dict[str, list[Artifact]]:
    """By path. The pages that one build asks for list every wheel of its package, adopted ones too."""
    templates: dict[str, set[str]] = {}
    for artifact in artifacts:
        if artifact.extra_pages:
            valid = (one for one in artifact.extra_pages if not placement.template_problem(one))
            templates.setdefault(artifact.name, set()).update(valid)
    pages: dict[str, list[Artifact]] = {}
    for wheel in _wheels(one for one in artifacts if one.name in templates):
        for path in placement.of(wheel, frozenset(templates[wheel.name])).extra_pages:
            pages.setdefault(path, []).append(wheel)
    return pages


def _wheels(artifacts: Iterable[Artifact]) -> Iterator[Artifact]:
    return (artifact for artifact in artifacts if formats.of(artifact.format).PIP_INSTALLS)


def _of_one_variant(path: str, wheels: list[Artifact]) -> list[Artifact]:
    """`{cuda_major}` may lead several variants to one page. The first keeps it, so no link is ever lost."""
    exact = [wheel for wheel in wheels if len(wheel.variant.version) != 1]
    first = min(exact, key=lambda wheel: (not wheel.uploaded, wheel.uploaded, wheel.variant), default=None)
    others = {wheel.variant for wheel in exact if first and wheel.variant != first.variant}
    if others:
        report.warn(
            f"{path} leaves out {', '.join(sorted(map(str, others)))}, since no page may mix variants"
        )
    return [wheel for wheel in wheels if wheel.variant not in others]


def _anchors(wheels: Iterable[Artifact], folder: str) -> list[str]:
    # Installers take a `data-yanked` file under an exact pin, so it must leave the page.
    listed = [wheel for wheel in wheels if not wheel.yanked]
    # ".stable" would sort above the exact build for the same torch.
    exact = {
        _but_for_stable(wheel)
        for wheel in listed
        if not wheel.stable_abi and f"torch{wheel.torch}/" in folder
    }
    return [_anchor(one, folder) for one in listed if not (one.stable_abi and _but_for_stable(one) in exact)]


def _but_for_stable(wheel: Artifact) -> str:
    return wheel.file.replace(".stable-", "-")


def _anchor(wheel: Artifact, folder: str) -> str:
    # PyTorch's index began this attribute, and uv's --exclude-newer reads it.
    attributes = f' data-upload-time="{wheel.uploaded}"' if wheel.uploaded else ""
    if wheel.requires_python:
        attributes += f' data-requires-python="{escape(wheel.requires_python)}"'
    # Installers look for the metadata beside the file, and it does not follow a file to another host.
    if not wheel.url:
        digest = f"sha256={escape(wheel.metadata_sha256)}"
        # Not as data-dist-info-metadata too: with that, pip 22.3 to 23.1 refuse a Name such as `my_ops`.
        attributes += f' data-core-metadata="{digest}"'
    return f'<a href="{wheel.link(folder)}#sha256={escape(wheel.sha256)}"{attributes}>{wheel.file}</a>'


def _page(title: str, anchors: list[str]) -> bytes:
    body = "".join(f"{anchor}<br>\n" for anchor in anchors)
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta name="pypi:repository-version" content="1.0">\n'
        f'<meta name="generator" content="{layout.GENERATOR}">\n'
        f"<title>{title}</title>\n</head>\n<body>\n<h1>{title}</h1>\n{body}</body>\n</html>\n"
    ).encode()
