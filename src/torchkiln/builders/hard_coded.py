"""Lead a CUDA folder that a project's files name to the cell's toolkit, in the private copy.

Such a path gets a prefix, below which links lead there. Taking the prefix away gives the text back.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from torchkiln.builders.compiler.toolkits import INCLUDE, PREFIX, USUAL_FOLDER
from torchkiln.recipes.schema import StagedSource

_FOLDER = re.compile(rf"(?:(?<![\w./)}}$-])|(?<=-[IL])|(?<=:-)|(?<=-isystem)){USUAL_FOLDER}".encode())
_BUILD_FILE = re.compile(r"CMakeLists\.txt|(GNU)?[Mm]akefile.*|meson\.build|configure|.*\.(cmake|mk|sh|bash)")
_CODE = re.compile(r".*\.(c|cc|cpp|cxx|cu|h|hh|hpp|hxx|cuh|inl)")
_PATCH = re.compile(r".*\.(patch|diff)")
_PATCHED = re.compile(rb"(?:---|\+\+\+) (?!/dev/null)(?:\S*/)?(\S+)")


def redirect(source: StagedSource, copy: Path, work: Path) -> None:
    """`copy` is the root of a copy of `source`."""
    prefix = os.fsencode(work / PREFIX)

    def prefixed(found: re.Match[bytes]) -> bytes:
        link = Path(os.fsdecode(prefix + found[0]))
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(work / "cuda")
        return prefix + found[0]

    scripts = {Path(name).name for name in source.scripts}

    def redirected(name: str, line: bytes) -> bytes:
        is_script = name in scripts or _BUILD_FILE.fullmatch(name)
        return (
            _FOLDER.sub(prefixed, line)
            if is_script or (_CODE.fullmatch(name) and INCLUDE.match(line))
            else line
        )

    def patch(lines: list[bytes]) -> Iterator[bytes]:
        """Each line changes as that of the patched file does, so that it still applies."""
        name = ""
        for line in lines:
            name = os.fsdecode(header[1]) if (header := _PATCHED.match(line)) else name
            yield line[:1] + redirected(name, line[1:])

    for file in (copy / name for name in source.files):
        is_read = file.name in scripts or any(
            one.fullmatch(file.name) for one in (_BUILD_FILE, _CODE, _PATCH)
        )
        text = file.read_bytes() if is_read and not file.is_symlink() else b""
        if b"/cuda" in text and _FOLDER.search(text):
            status, lines = file.stat(), text.split(b"\n")
            changed = (
                patch(lines) if _PATCH.fullmatch(file.name) else (redirected(file.name, one) for one in lines)
            )
            file.write_bytes(b"\n".join(changed))
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def restore(tree: Path, work: Path) -> None:
    """Give the text files of an unpacked artifact the paths that the project wrote."""
    prefix = os.fsencode(work / PREFIX)
    for file in tree.rglob("*") if (work / PREFIX).exists() else ():
        text = file.read_bytes() if file.is_file() and not file.is_symlink() else b""
        if prefix in text and b"\0" not in text:
            file.write_bytes(text.replace(prefix, b""))
