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

_COPIED = b"\n# torchkiln install copies this file from its build, and replaces it each time.\n"


def place(checkout: Checkout, project: Path, distribution: Distribution) -> None:
    """`project` is the folder in the checkout that the distribution was built from."""
    site = distribution.info.parent
    paths = [Path(name) for name in distribution.paths if not name.startswith("..")]
    tops = {path.parts[0] for path in paths}
    places: dict[Path, Path] = {}
    for library in (path for path in paths if contents.LIBRARY_NAME.search(path.name)):
        package = library.parts[0]
        bases = (project, project / "src", project / "python", checkout.root)
        for base in (one for one in bases if (one / package / "__init__.py").is_file()):
            if _is_reached(checkout, project, base / package, tops):
                own = (path for path in paths if path.parts[0] == package)
                places |= {base / path: path for path in own if path == library or _is_generated(base / path)}
        for folder in _imported_from(checkout, project, library):
            if _is_reached(checkout, project, folder, tops):
                places[folder / library.name] = library
    for place, path in places.items():
        if not (place.is_symlink() and place.readlink() == site / path):
            _put(site / path, place, checkout.root)


def _is_generated(file: Path) -> bool:
    """Tell whether this is the place for a module that only the build writes, such as version.py."""
    is_module = file.suffix == ".py" and file.name != "__init__.py" and file.parent.is_dir()
    return is_module and (not file.exists() or file.read_bytes().endswith(_COPIED))


def _imported_from(checkout: Checkout, project: Path, library: Path) -> Iterator[Path]:
    """Yield the folders of the checkout from which an import takes a module of this library's name."""
    root, module, package = checkout.root, library.name.partition(".")[0], library.parent.parts
    for one in (one for one in checkout.imports if module in one.parts):
        above, file = one.parts[: one.parts.index(module)], root / one.file
        if not one.level and not above:
            continue
        bases = (
            list(file.parents)[one.level - 1 : one.level] if one.level else [file.parent, *project.parents]
        )
        for folder in (base.joinpath(*above) for base in bases if base.is_relative_to(root)):
            is_its_package = bool(package) and folder.parts[-len(package) :] == package
            # Another extension of the checkout may have a module of the same name.
            is_its = (
                is_its_package or folder.is_relative_to(project) or (one.level and folder in project.parents)
            )
            # `build_ext --inplace` would make the package's folder.
            may_be_made = is_its_package and folder.parent.is_dir() and (one.level or above != package)
            is_taken = (folder / f"{module}.py").exists() or (folder / module).is_dir()
            if is_its and (folder.is_dir() or may_be_made) and not is_taken:
                yield folder


def _is_reached(checkout: Checkout, project: Path, folder: Path, installed: set[str]) -> bool:
    """Tell whether the checkout's code gets to this folder, and not to the installed package instead."""
    parts = folder.relative_to(checkout.root).parts
    if not parts:
        return True
    inside = Path(parts[0])
    first = {one.parts[0] for one in checkout.imports if not (one.level or one.file.is_relative_to(inside))}
    if all(map(str.isidentifier, parts)) and (
        parts[0] in first
        or installed.isdisjoint(parts)
        or (parts[0] in installed and Path.cwd() == checkout.root)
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
    earlier = place.readlink() if place.is_symlink() else "an earlier build"
    was_there = f", in place of {earlier}" if place.is_file() else ""
    try:
        # A link would let the next build's setup.py write through it.
        if installed.suffix == ".py":
            atomic.write(place, installed.read_bytes().removesuffix(_COPIED) + _COPIED)
        else:
            with atomic.replacing(place) as link:
                link.symlink_to(installed)
        report.info(f"put {shown} into the checkout, whose code imports it from there{was_there}")
    except OSError as error:
        report.warn(f"the checkout's code imports {shown}, which cannot be written: {error.strerror}")
