"""Find an artifact's libraries, and repair them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchkiln import process
from torchkiln.audit.libraries import unused_libraries
from torchkiln.binary.elf import Elf, read_elf, text_sha256
from torchkiln.model.records import Finding
from torchkiln.recipes.schema import StagedSource
from torchkiln.store import hashing
from torchkiln.toolchain import tools


def find(tree: Path) -> dict[Path, Elf]:
    """Find the libraries and programs by their content."""
    files = (path for path in sorted(tree.rglob("*")) if path.is_file() and not path.is_symlink())
    return {path: elf for path in files if (elf := read_elf(path))}


def from_outside(tree: Path) -> set[str]:
    """Return the libraries that the tree links, and does not hold."""
    found = find(tree)
    own = {name for path, elf in found.items() for name in (path.name, elf.soname)}
    return {name for elf in found.values() for name in elf.needed if name not in own}


def without_device_link(tree: Path) -> list[Finding]:
    """Report libraries whose relocatable device code nvcc never linked. They cannot be loaded."""
    found = find(tree)
    defined = {symbol for elf in found.values() for symbol in elf.defined}
    return [
        Finding("unresolved-symbol", "error", path.relative_to(tree).as_posix(), f"needs {min(lacking)}", "")
        for path, elf in found.items()
        if elf.is_shared
        and (
            lacking := {one for one in elf.undefined if one.startswith("__cudaRegisterLinkedBinary")}
            - defined
        )
    ]


def repair(tree: Path, site_packages: Sequence[Path], strip: Path) -> None:
    """Drop symbols and search paths that name the build machine, and links to libraries that go unused."""
    found = {path: elf for path, elf in find(tree).items() if elf.is_shared or elf.is_program}
    folders = {name: path.parent for path, elf in found.items() for name in (path.name, elf.soname)}
    for path, elf in found.items():
        # First, since strip cannot always read what patchelf writes. nvcc leaves a process id in the symbols.
        process.run([strip, "--strip-unneeded", path])
        if unused := unused_libraries(elf, site_packages):
            _patchelf(path, *(word for name in unused for word in ("--remove-needed", name)))
        kept = [entry for entry in elf.rpath if entry.startswith(("$ORIGIN", "${ORIGIN}"))]
        if len(kept) < len(elf.rpath):
            # A dropped path may have led to one of the package's own libraries.
            kept += [_from_origin(folders[name], path) for name in elf.needed if name in folders]
            # Setting a path wipes the old one from the file's strings; removing alone does not.
            _patchelf(path, "--force-rpath", "--set-rpath", ":".join(dict.fromkeys(kept)))
            if not kept:
                _patchelf(path, "--remove-rpath")
        if elf.executable_stack:
            _patchelf(path, "--clear-execstack")


def search_in(tree: Path, folders: Mapping[str, Path]) -> None:
    """Lead whatever links one of these libraries to its folder, which is given from the top of `tree`."""
    for path, elf in find(tree).items():
        added = [_from_origin(tree / folders[name], path) for name in elf.needed if name in folders]
        if not set(added) <= set(elf.rpath):
            _patchelf(path, "--force-rpath", "--set-rpath", ":".join(dict.fromkeys([*elf.rpath, *added])))


def _from_origin(folder: Path, library: Path) -> str:
    return f"$ORIGIN/{os.path.relpath(folder, library.parent)}".removesuffix("/.")


def _patchelf(path: Path, *options: str) -> None:
    process.run([tools.patchelf(), *options, path])


def check_origins(tree: Path, linked: Path, source: StagedSource) -> list[Finding]:
    """Report the binaries that the cell's linker did not make. `linked` holds a copy of each that it did.

    An earlier build's copy of a module that this one made under another suffix is removed.
    """
    ours = {text_sha256(copy) for copy in linked.iterdir()}
    linked_names = {copy.name.partition("-")[2] for copy in linked.iterdir()}
    in_source = {entry.partition(" ")[2] for entry in source.files.values()}
    binaries = [path for path, elf in find(tree).items() if elf.is_shared or elf.is_program]
    fresh = {path for path in binaries if text_sha256(path) in ours}
    found = []
    for path in (path for path in binaries if path not in fresh):
        is_the_projects = hashing.file_sha256(path) in in_source
        if is_the_projects and path.suffix == ".so" and _module(path) in map(_module, fresh):
            path.unlink()
            continue
        is_as_pip_packs = is_the_projects and source.origin and path.name not in linked_names
        found.append(
            Finding(
                "foreign-binary",
                "warning" if is_as_pip_packs else "error",
                path.relative_to(tree).as_posix(),
                "was not made by this cell's compilers: the build downloaded it, or copied a prebuilt one",
                "make the project compile it (pass its switch, such as NAME_FORCE_BUILD, with --env), "
                "or waive foreign-binary under [audit] if shipping it is intended",
            )
        )
    return found


def _module(path: Path) -> Path:
    return path.with_name(path.name.partition(".")[0])
