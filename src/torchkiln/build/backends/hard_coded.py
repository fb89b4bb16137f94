"""Lead a CUDA folder that a project's files name to the cell's toolkit, in the private copy.

Such a path gets a prefix, below which links lead there. Taking the prefix away gives the text back.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from torchkiln.inject.compiler.toolkits import INCLUDE, PREFIX, USUAL_FOLDER
from torchkiln.recipes.schema import StagedSource

_FOLDER = re.compile(rf"(?:(?<![\w./)}}$-])|(?<=-[IL])|(?<=:-)|(?<=-isystem)){USUAL_FOLDER}".encode())
_BUILD_FILE = re.compile(r"CMakeLists\.txt|(GNU)?[Mm]akefile.*|meson\.build|configure|.*\.(cmake|mk|sh|bash)")
_CODE = re.compile(r".*\.(c|cc|cpp|cxx|cu|h|hh|hpp|hxx|cuh|inl)")
_PATCH = re.compile(r".*\.(patch|diff)")
_PATCHED = re.compile(rb"(?:---|\+\+\+) (?!/dev/null)(?:\S*/)?(\S+)")


def redirect(source: StagedSource, copy: Path, work: Path) -> None:
    """Put the prefix before each CUDA folder that the build files and `#include` lines under `copy` name."""
    prefix = os.fsencode(work / PREFIX)

    def prefixed(found: re.Match[bytes]) -> bytes:
        link = Path(os.fsdecode(prefix + found[0]))
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(work / "cuda")
        return prefix + found[0]

    scripts = {Path(name).name for name in source.scripts}

    def is_script(name: str) -> bool:
        return name in scripts or bool(_BUILD_FILE.fullmatch(name))

    def redirected(name: str, line: bytes) -> bytes:
        if is_script(name) or (_CODE.fullmatch(name) and INCLUDE.match(line)):
            return _FOLDER.sub(prefixed, line)
        return line

    def patch(lines: list[bytes]) -> Iterator[bytes]:
        """Change a patch's lines as those of the patched files are changed, so that it still applies."""
        name = ""
        for line in lines:
            name = os.fsdecode(header[1]) if (header := _PATCHED.match(line)) else name
            yield line[:1] + redirected(name, line[1:])

    for file in (copy / name for name in source.files):
        is_patch = _PATCH.fullmatch(file.name)
        if not (is_patch or is_script(file.name) or _CODE.fullmatch(file.name)) or file.is_symlink():
            continue
        text = file.read_bytes()
        if b"/cuda" in text and _FOLDER.search(text):
            status, lines = file.stat(), text.split(b"\n")
            changed = patch(lines) if is_patch else (redirected(file.name, line) for line in lines)
            file.write_bytes(b"\n".join(changed))
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def restore(tree: Path, work: Path) -> None:
    """Give the text files of an unpacked artifact the paths that the project wrote."""
    prefix = os.fsencode(work / PREFIX)
    for file in tree.rglob("*") if (work / PREFIX).exists() else ():
        text = file.read_bytes() if file.is_file() and not file.is_symlink() else b""
        if prefix in text and b"\0" not in text:
            file.write_bytes(text.replace(prefix, b""))
