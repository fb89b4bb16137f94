"""SHA-256 of files, trees and plain values."""

import hashlib
import json
from pathlib import Path


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def tree_sha256(root: Path) -> str:
    """Covers names, contents, link targets and the executable bit; not times, owners or bytecode."""
    entries = []
    for path in sorted(root.rglob("*")):
        relative = path.relative_to(root)
        if path.is_symlink():
            entries.append([relative.as_posix(), "link", str(path.readlink())])
        elif path.is_file() and "__pycache__" not in relative.parts:
            kind = "program" if path.stat().st_mode & 0o100 else "file"
            entries.append([relative.as_posix(), kind, file_sha256(path)])
    return value_sha256(entries)
