"""The members of a wheel or a conda package, as streams, within the limits on archives."""

import bz2
import io
import lzma
import os
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Literal, cast

import zstandard

from torchkiln.errors import BadInput
from torchkiln.store.unpack import MAX_MEMBERS, Budget

Container = Literal["zip", "conda", "tar.bz2"]
REMAKE = "get a sound copy of the file"
_MAX_TAR_HEADER = 1 << 20
# The record at the end of a zip that counts its members, once they outgrow 16 bits.
_ZIP64_END = re.compile(rb"PK\x06\x06.{28}(.{8}).{16}PK\x06\x07.{16}PK\x05\x06.{18}\Z", re.DOTALL)
_DAMAGE = (
    EOFError,
    NotImplementedError,
    OverflowError,
    RuntimeError,  # an encrypted zip member
    UnicodeError,
    lzma.LZMAError,
    struct.error,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstandard.ZstdError,
)


@dataclass(frozen=True)
class Member:
    """One file. In a tar, `open` works only until the next member is taken."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]
    packed: int | None = None  # its bytes in the archive, where members are compressed one by one
    link: str | None = None
    on_disk: Path | None = None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn each way in which a damaged archive fails into one message."""
    try:
        yield
    except (*_DAMAGE, OSError, ValueError) as error:
        # bz2 reports damage as an OSError with no number, and a wild offset fails a seek.
        if isinstance(error, OSError) and error.errno not in (None, 22):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise BadInput(f"{path.name} is truncated or damaged ({cause}): {REMAKE}") from error


def container(path: Path) -> Container | None:
    """Told apart by content, so a file's name cannot mislead."""
    if not stat.S_ISREG(path.stat().st_mode):
        return None
    with path.open("rb") as file:
        magic = file.read(3)
        file.seek(max(path.stat().st_size - 128, 0))
        end = _ZIP64_END.search(file.read())
    if magic == b"BZh":
        return "tar.bz2"
    if magic[:2] != b"PK":
        return None
    if end and int.from_bytes(end[1], "little") > MAX_MEMBERS:
        raise BadInput(f"{path.name} has more than {MAX_MEMBERS:,} members", "split it")
    with reading(path), zipfile.ZipFile(path) as archive:
        return "conda" if _conda_parts(archive, "info") else "zip"


def members(path: Path, kind: Container) -> Iterator[Member]:
    """Every file and link. Call it, and read what it yields, inside `reading(path)`."""
    budget = Budget(path.name)
    if kind == "zip":
        yield from _zip_members(path, budget)
    else:
        for stream in tar_streams(path, kind):
            yield from tar_members(stream, budget)


def tar_streams(path: Path, kind: Container, parts: tuple[str, ...] = ("info", "pkg")) -> Iterator[IO[bytes]]:
    """The tars in a conda package: one in the old format, and the named `parts` in the new."""
    if kind == "tar.bz2":
        # tarfile's own bzip2 reader unpacks without a bound, and stops after the first stream.
        with bz2.open(path) as file:
            yield cast(IO[bytes], file)
        return
    with zipfile.ZipFile(path) as archive:
        for part in parts:
            names = _conda_parts(archive, part)
            if len(names) != 1:
                raise zipfile.BadZipFile(f"it needs one {part}-*.tar.zst")
            with archive.open(names[0]) as packed:
                reader = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
                yield cast(IO[bytes], reader)


def tar_members(stream: IO[bytes], budget: Budget) -> Iterator[Member]:
    rationed = _Rationed(stream)
    with tarfile.open(fileobj=rationed, mode="r|", bufsize=1 << 16) as tar:
        for entry in tar:
            budget.admit(entry.name, entry.size)
            rationed.left = entry.size + _MAX_TAR_HEADER
            name = entry.name.removeprefix("./")
            content = cast(Callable[[], IO[bytes]], partial(tar.extractfile, entry))
            if entry.issym():
                yield _link(name, entry.linkname, content, budget)
            elif entry.islnk():
                budget.admit(entry.linkname, 0)
                yield Member(name, 0, content, link=entry.linkname)
            elif entry.isfile():
                yield Member(name, entry.size, content)
        # tarfile takes a missing or damaged header for the end, which is really two empty blocks.
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("its tar has no end")
    # Checksums come last.
    stream.read(_MAX_TAR_HEADER)


class _Rationed(io.RawIOBase):
    """tarfile reads an extended header whole, however large it claims to be."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.left = _MAX_TAR_HEADER

    def read(self, size: int = -1) -> bytes:
        content = self._stream.read(size)
        self.left -= len(content)
        if self.left < 0:
            raise tarfile.ReadError("a tar header is too large")
        return content


def _zip_members(path: Path, budget: Budget) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            budget.admit(entry.filename, entry.file_size)
        for entry in archive.infolist():
            content = partial(archive.open, entry)
            if stat.S_ISLNK(entry.external_attr >> 16):
                with content() as target:
                    yield _link(entry.filename, os.fsdecode(target.read(4096)), content, budget)
            elif entry.filename and not entry.is_dir():
                yield Member(entry.filename, entry.file_size, content, packed=entry.compress_size)


def _link(name: str, target: str, content: Callable[[], IO[bytes]], budget: Budget) -> Member:
    destination = os.path.normpath(PurePosixPath(name).parent / target)
    if destination.startswith("/") or destination.split("/")[0] == "..":
        raise budget.escape(name)
    return Member(name, 0, content, link=destination)


def _conda_parts(archive: zipfile.ZipFile, part: str) -> list[str]:
    return [name for name in archive.namelist() if name.startswith(f"{part}-") and name.endswith(".tar.zst")]
