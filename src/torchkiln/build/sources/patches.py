"""Apply a unified diff with GNU patch, with no fuzz."""

import codecs
import os
import re
import shutil
from pathlib import Path

from torchkiln import process
from torchkiln.errors import BadInput
from torchkiln.toolchain import conda, tools

_REMAKE = "make the patch again with `git diff`, against this version of the source"
_OPTIONS = ("--fuzz=0", "--force", "--forward", "--unified", "--no-backup-if-mismatch", "--reject-file=-")


def apply_patch(patch: Path, root: Path) -> None:
    if not patch.is_file():
        raise BadInput(f"the patch {patch} is not there", "correct source.patches")
    text = patch.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    if re.search(rb"^(GIT binary patch|Binary files )", text, re.MULTILINE):
        raise BadInput(f"the patch {patch.name} changes a binary file", "leave that file out of the patch")
    pairs = re.findall(rb"^--- ([^\t\n\0]+).*\n\+\+\+ ([^\t\n\0]+).*\n@@", text, re.MULTILINE)
    names = {os.fsdecode(name.strip()) for pair in pairs for name in pair} - {"/dev/null"}
    # Paths start with a folder such as `a/`, unless the files are there only as they are named.
    whole, stripped = ({root / name.split("/", parts)[-1] for name in names} for parts in (0, 1))
    as_named = not all("/" in name for name in names) or (
        any(map(Path.is_file, whole)) and not any(map(Path.is_file, stripped))
    )
    files = {Path(os.path.realpath(path)) for path in (whole if as_named else stripped)}
    if not all(path.is_relative_to(root.resolve()) for path in files):
        raise BadInput(f"the patch {patch.name} names a file that leaves the source", _REMAKE)

    # patch matches line ends exactly, and editors change them.
    with_crlf = [path for path in files if path.is_file() and re.match(rb"[^\n]*\r\n", path.read_bytes())]
    _replace(with_crlf, b"\r\n", b"\n")
    command = [_program(), f"--strip={int(not as_named)}", *_OPTIONS]
    done = process.run(
        command, cwd=root, env={"LC_ALL": "C"}, stdin=text.removesuffix(b"\n") + b"\n", check=False
    )
    if done.status or not done.output:
        raise BadInput(f"the patch {patch.name} does not apply:\n{done.tail(8) or 'it is empty'}", _REMAKE)
    _replace([path for path in with_crlf if path.exists()], b"\n", b"\r\n")


def _replace(files: list[Path], old: bytes, new: bytes) -> None:
    for path in files:
        path.write_bytes(path.read_bytes().replace(old, new))


def _program() -> str | Path:
    found = shutil.which("patch")
    if found and "GNU" in process.run([found, "--version"], check=False).stdout:
        return found
    return conda.prefix(tools.PATCH).path / "bin/patch"
