"""Write a .conda file, so that the same tree always gives the same bytes."""

import tarfile
import zipfile
from pathlib import Path
from typing import IO


def write(tree: Path, target: Path, *, level: int) -> Path:
    """`level` is zstandard's."""
    members = sorted(path for path in tree.rglob("*") if path.is_symlink() or path.is_file())
    parts: dict[str, list[Path]] = {"pkg": [], "info": []}
    for path in members:
        parts["info" if path.is_relative_to(tree / "info") else "pkg"].append(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(target, "w") as outer:
        outer.writestr(zipfile.ZipInfo("metadata.json"), '{"conda_pkg_format_version": 2}')
        for part, paths in parts.items():
            member = zipfile.ZipInfo(f"{part}-{target.stem}.tar.zst")
            # An upper bound, from which zipfile decides whether the member needs 64-bit sizes.
            member.file_size = sum(path.lstat().st_size for path in paths)
            with outer.open(member, "w") as stream:
                _write_tar(tree, paths, stream, level)
    return target


def _write_tar(tree: Path, paths: list[Path], stream: IO[bytes], level: int) -> None:
    import zstandard

    with (
        zstandard.ZstdCompressor(level).stream_writer(stream, closefd=False) as compressed,
        tarfile.open(fileobj=compressed, mode="w|") as archive,
    ):
        for path in paths:
            member = tarfile.TarInfo(path.relative_to(tree).as_posix())
            if path.is_symlink():
                member.type, member.linkname, member.mode = tarfile.SYMTYPE, str(path.readlink()), 0o777
                archive.addfile(member)
                continue
            status = path.stat()
            member.size, member.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
            with path.open("rb") as content:
                archive.addfile(member, content)
