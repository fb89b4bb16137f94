"""Put an installed extension's compiled files where a checkout's own code looks for them.

A script in a checkout imports the checkout's copy of a package, which hides the installed one. The files
there are links to the installed ones, so they follow a rebuild.
"""

from collections.abc import Iterator
from pathlib import Path

from torchkiln import report
from torchkiln.install.repository import Checkout
from torchkiln.packages import contents
from torchkiln.packages.installed import Distribution
from torchkiln.store import atomic


def place(checkout: Checkout, project: Path, distribution: Distribution) -> None:
    """`project` is the folder in the checkout that the distribution was built from."""
    site, paths = (
        distribution.info.parent,
        [Path(name) for name in distribution.paths if not name.startswith("..")],
    )
    libraries = [path for path in paths if contents.LIBRARY_NAME.search(path.name)]
    tops = {path.parts[0] for path in paths}
    places = {
        folder / library.name: library
        for library in libraries
        for folder in _looked_in(checkout, project, library)
        if _is_reached(checkout, project, folder, tops)
    }
    for place, library in list(places.items()):
        base = place.parents[len(library.parts) - 1] if place.match(str(library)) else None
        # Such as the version.py that a setup.py writes. A link would let the next build write through it.
        for path in paths if base and len(library.parts) > 1 else ():
            is_generated = (
                path.suffix == ".py" and path.parts[0] == library.parts[0] and path.name != "__init__.py"
            )
            if base and is_generated and (base / path).parent.is_dir() and not (base / path).exists():
                places[base / path] = path
    for place, path in places.items():
        if not (place.is_symlink() and place.readlink() == site / path):
            _put(site / path, place, checkout.root)


def _looked_in(checkout: Checkout, project: Path, library: Path) -> Iterator[Path]:
    """Yield the folders of the checkout where an import would look for this file."""
    root, module = checkout.root, library.name.partition(".")[0]
    for base in (project, project / "src", project / "python", root) if library.parent.parts else ():
        if (base / library.parts[0] / "__init__.py").is_file():
            yield base / library.parent
    for one in checkout.imports:
        if module not in one.parts:
            continue
        above, file = one.parts[: one.parts.index(module)], root / one.file
        bases = (
            list(file.parents)[one.level - 1 : one.level]
            if one.level
            else [root, file.parent, *project.parents]
        )
        for folder in (base.joinpath(*above) for base in bases if one.level or above):
            # Another extension of the checkout may have a module of the same name.
            is_its = folder.is_relative_to(project) or (
                folder.match(str(library.parent)) if library.parent.parts else False
            )
            is_named = folder.is_dir() or (
                library.parent.parts
                and folder.match(str(library.parent))
                and folder.parent.is_dir()
                and (one.level or len(above) > len(library.parent.parts))
            )
            if (
                (is_its or (one.level and project.is_relative_to(folder)))
                and is_named
                and folder.is_relative_to(root)
                and not (folder / f"{module}.py").exists()
            ):
                yield folder


def _is_reached(checkout: Checkout, project: Path, folder: Path, installed: set[str]) -> bool:
    """Tell whether the checkout's code gets to this folder, and not to the installed package instead."""
    parts = folder.relative_to(checkout.root).parts
    if not parts:
        return True
    inside = Path(parts[0])
    first = {one.parts[0] for one in checkout.imports if not (one.level or one.file.is_relative_to(inside))}
    if all(map(str.isidentifier, parts)) and (
        parts[0] in first or (parts[0] in installed and Path.cwd() == checkout.root)
    ):
        return True
    # Many a repository puts one of its folders on sys.path.
    first = {one.parts[0] for one in checkout.imports if not one.level}
    changes_path = any("sys.path" in text and project.name in text for text in checkout.code.values())
    return any(
        part in first
        and (changes_path or part not in installed)
        and all(map(str.isidentifier, parts[number:]))
        for number, part in enumerate(parts)
    )


def _put(installed: Path, place: Path, root: Path) -> None:
    shown = place.relative_to(root)
    was_there = ", in place of an earlier build" if place.is_file() and not place.is_symlink() else ""
    try:
        if installed.suffix == ".py":
            atomic.copy(installed, place)
        else:
            with atomic.replacing(place) as link:
                link.symlink_to(installed)
        report.info(f"put {shown} into the checkout, whose code imports it from there{was_there}")
    except OSError as error:
        report.warn(f"the checkout's code imports {shown}, which cannot be written: {error.strerror}")
