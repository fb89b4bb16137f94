"""Check where an artifact's binaries came from."""

from pathlib import Path

from torchkiln.binary.elf import text_sha256
from torchkiln.model.records import Finding
from torchkiln.recipes.schema import StagedSource
from torchkiln.stamp import libraries
from torchkiln.store import hashing


def settle(tree: Path, linked: Path, source: StagedSource) -> list[Finding]:
    """Report the binaries that the cell's linker did not make. `linked` holds a copy of each that it did.

    An earlier build's copy of a module that this one made under another suffix is removed.
    """
    ours = {text_sha256(copy) for copy in linked.iterdir()}
    linked_names = {copy.name.partition("-")[2] for copy in linked.iterdir()}
    in_source = {entry.partition(" ")[2] for entry in source.files.values()}
    binaries = [path for path, elf in libraries.find(tree).items() if elf.is_shared or elf.is_program]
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
