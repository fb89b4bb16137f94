"""Write archives, so that the same files always give the same bytes."""

import io
import shutil
import tarfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

import zstandard

# The earliest that a zip file can hold, in any time zone.
OLDEST_TIME = 315619200


def write_zip(root: Path, files: Iterable[Path], target: Path) -> None:
    with zipfile.ZipFile(target, "w") as archive:
        for path in files:
            member = zipfile.ZipInfo(path.relative_to(root).as_posix())
            member.compress_type = zipfile.ZIP_DEFLATED
            member.file_size = path.stat().st_size
            member.external_attr = (0o100000 | _mode(path)) << 16
            with path.open("rb") as content, archive.open(member, "w") as stream:
                shutil.copyfileobj(content, stream, 1 << 20)


def write_conda(tree: Path, target: Path, *, level: int) -> Path:
    """`level` is zstandard's."""
    parts: dict[str, list[Path]] = {"pkg": [], "info": []}
    for path in sorted(path for path in tree.rglob("*") if path.is_symlink() or path.is_file()):
        parts["info" if path.is_relative_to(tree / "info") else "pkg"].append(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(target, "w") as outer:
        outer.writestr(zipfile.ZipInfo("metadata.json"), '{"conda_pkg_format_version": 2}')
        for part, paths in parts.items():
            member = zipfile.ZipInfo(f"{part}-{target.stem}.tar.zst")
            # An upper bound, from which zipfile decides whether the member needs 64-bit sizes.
            member.file_size = sum(path.lstat().st_size for path in paths)
            with (
                outer.open(member, "w") as stream,
                zstandard.ZstdCompressor(level).stream_writer(stream, closefd=False) as compressed,
                tarfile.open(fileobj=compressed, mode="w|") as archive,
            ):
                for path in paths:
                    add_to_tar(archive, path.relative_to(tree).as_posix(), path)
    return target


def add_to_tar(archive: tarfile.TarFile, name: str, path: Path, content: bytes | None = None) -> None:
    """Add a file, link or folder, with no owner or time. `content` replaces a file's."""
    member = tarfile.TarInfo(name)
    if path.is_symlink():
        member.type, member.linkname, member.mode = tarfile.SYMTYPE, str(path.readlink()), 0o777
    elif path.is_dir():
        member.type, member.mode = tarfile.DIRTYPE, 0o1777 if path.stat().st_mode & 0o1000 else 0o755
    else:
        member.size, member.mode = path.stat().st_size if content is None else len(content), _mode(path)
        with path.open("rb") if content is None else io.BytesIO(content) as stream:
            return archive.addfile(member, stream)
    return archive.addfile(member)


def _mode(path: Path) -> int:
    return 0o755 if path.stat().st_mode & 0o100 else 0o644
