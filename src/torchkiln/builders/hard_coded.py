"""Lead a CUDA folder that a project's files name to the cell's toolkit, in the private copy.

Such a path gets a prefix, below which links lead there. Taking the prefix away gives the text back.
"""

import os
import re
from pathlib import Path

from torchkiln.builders.compiler.toolkits import PREFIX, USUAL_FOLDER
from torchkiln.recipes.schema import StagedSource

_FOLDER = re.compile(rf"(?:(?<![\w./)}}$-])|(?<=-[IL])|(?<=:-)|(?<=-isystem)){USUAL_FOLDER}".encode())
_INCLUDE = re.compile(rb"(?m)^[ \t]*#[ \t]*include\b.*")
_BUILD_FILE = re.compile(r"CMakeLists\.txt|(GNU)?[Mm]akefile.*|meson\.build|configure|.*\.(cmake|mk|sh|bash)")
_CODE = re.compile(r".*\.(c|cc|cpp|cxx|cu|h|hh|hpp|hxx|cuh|inl)")


def redirect(source: StagedSource, copy: Path, work: Path) -> None:
    """`copy` is the root of a copy of `source`."""
    prefix = os.fsencode(work / PREFIX)

    def prefixed(found: re.Match[bytes]) -> bytes:
        link = Path(os.fsdecode(prefix + found[0]))
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(work / "cuda")
        return prefix + found[0]

    for name in source.files:
        file = copy / name
        is_script = name in source.scripts or _BUILD_FILE.fullmatch(file.name)
        if not (is_script or _CODE.fullmatch(file.name)) or file.is_symlink():
            continue
        text = file.read_bytes()
        if b"/cuda" in text and _FOLDER.search(text):
            status = file.stat()
            lines = re.compile(b".+") if is_script else _INCLUDE
            file.write_bytes(lines.sub(lambda line: _FOLDER.sub(prefixed, line[0]), text))
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def restore(tree: Path, work: Path) -> None:
    """Give the text files of an unpacked artifact the paths that the project wrote."""
    prefix = os.fsencode(work / PREFIX)
    for file in tree.rglob("*") if (work / PREFIX).exists() else ():
        text = file.read_bytes() if file.is_file() and not file.is_symlink() else b""
        if prefix in text and b"\0" not in text:
            file.write_bytes(text.replace(prefix, b""))
