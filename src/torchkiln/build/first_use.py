"""What to know of a package that compiles when it is first used."""

import re
from pathlib import Path, PurePosixPath

from torchkiln.packages import contents
from torchkiln.recipes.schema import StagedSource

_LOADS = re.compile(r"cpp_extension\.load(_inline)?\(|cpp_extension import [\w\s,(]*\bload(_inline)?\b")
_SOURCE_NAME = re.compile(r"""([\w.-]+\.(?:c|cc|cpp|cu))["']""")


def brings_its_own_kernels(tree: Path, modules: dict[str, str]) -> bool:
    """Tell whether an unpacked wheel leaves its kernels to be compiled later."""
    names = list(contents.walk(tree))
    has_library = any(map(contents.LIBRARY_NAME.search, names))
    return bool(modules) and (not has_library or any(one.endswith(".cu") for one in names))


def notes(tree: Path, modules: dict[str, str], source: StagedSource) -> tuple[str, ...]:
    """Say how to run the package, and which of the sources that it compiles its wheel lacks."""
    if not modules:
        return ()
    packed = {PurePosixPath(name).name for name in contents.walk(tree)}
    named = {name for text in modules.values() for name in _SOURCE_NAME.findall(text)} - packed
    found = [f"{min(modules)} compiles code at first use: start your program with `torchkiln run -- COMMAND`"]
    if lacking := [file for file in sorted(source.files) if PurePosixPath(file).name in named]:
        found.append(
            f"it compiles {', '.join(lacking[:3])} at first use, which the project does not pack; "
            "to keep it at hand, install a checkout with `torchkiln install -e FOLDER`"
        )
    return tuple(found)


def compiling_modules(tree: Path) -> dict[str, str]:
    """Return the text of each module of an unpacked wheel that compiles code, by its path."""
    texts = (
        (name, (tree / name).read_text(errors="replace"))
        for name in contents.walk(tree)
        if name.endswith(".py")
    )
    return {name: text for name, text in texts if _LOADS.search(text)}
