"""The members of anybody's archive, as streams, within limits. Kinds are told apart by content."""

import bz2
import errno
import gzip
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
from typing import IO, Any, Literal, Self, cast

import zstandard

from torchkiln import report
from torchkiln.errors import BadInput

MAX_BYTES = 32 * 10**9
MAX_MEMBERS = 500_000
REMAKE = "get a sound copy of the file"
_MAX_TAR_HEADER = 1 << 20
_MAX_PADDING = 16 << 20
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
# The record at the end of a zip that counts its members, once they outgrow 16 bits.
_ZIP64_END = re.compile(rb"PK\x06\x06.{28}(.{8}).{16}PK\x06\x07.{16}PK\x05\x06.{18}\Z", re.DOTALL)
_DAMAGE = (
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,  # an encrypted zip member
    ValueError,
    lzma.LZMAError,
    struct.error,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstandard.ZstdError,
)


@dataclass(frozen=True)
class Member:
    """A file, link or folder. In a tar, `open` works only until the next member is taken."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]
    packed: int | None = None  # its bytes in the archive, where members are compressed one by one
    link: str | None = None  # the member that a hard or symbolic link leads to
    symlink: str | None = None  # a symbolic link's own text
    mode: int = 0
    is_folder: bool = False
    on_disk: Path | None = None


class Budget:
    """Checks each member of one archive: its name, and the running totals against the limits."""

    def __init__(self, archive: str) -> None:
        self.archive = archive
        self._members = 0
        self._bytes = 0

    def admit(self, name: str, size: int) -> None:
        self._members += 1
        self._bytes += size
        if self._members > MAX_MEMBERS:
            raise BadInput(f"{self.archive} has more than {MAX_MEMBERS:,} members", "split it")
        if self._bytes > MAX_BYTES:
            raise BadInput(f"{self.archive} unpacks to more than {report.size(MAX_BYTES)}", "split it")
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise self.escape(name)

    def escape(self, name: str) -> BadInput:
        return BadInput(f"{self.archive} has a member or link that leaves its folder: {name}", REMAKE)


def kind_of(path: Path) -> Literal["zip", "conda", "tar.bz2"] | None:
    """None for anything else, which may still be another kind of tar."""
    if not stat.S_ISREG(path.stat().st_mode):
        return None
    with path.open("rb") as file:
        magic = file.read(3)
        file.seek(max(path.stat().st_size - 128, 0))
        end = _ZIP64_END.search(file.read())
    if magic[:2] != b"PK":
        return "tar.bz2" if magic == b"BZh" else None
    if end and int.from_bytes(end[1], "little") > MAX_MEMBERS:
        raise BadInput(f"{path.name} has more than {MAX_MEMBERS:,} members", "split it")
    with _explaining_damage(path), zipfile.ZipFile(path) as archive:
        return "conda" if _conda_parts(archive, "info") else "zip"


@contextmanager
def opened(path: Path, wanted: Callable[[str], bool] | None = None) -> Iterator[Iterator[Member]]:
    """The members, or those whose names are `wanted`. Read them inside the block."""
    budget = Budget(path.name)
    members = {"zip": _zip_members, "conda": _conda_members}.get(kind_of(path) or "", _plain_tar_members)

    def checked() -> Iterator[Member]:
        for member in members(path, budget):
            if wanted is None or wanted(member.name):
                if member.link and (member.link[0] == "/" or ".." in member.link.split("/")):
                    raise budget.escape(member.name)
                yield member

    with _explaining_damage(path):
        yield checked()


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        # gzip and bz2 report damage with no errno, and a zip's bad offset fails a seek.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise BadInput(f"{path.name} is truncated or damaged ({cause}): {REMAKE}") from error


def _zip_members(path: Path, budget: Budget) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            budget.admit(entry.filename, entry.file_size)
        for entry in filter(lambda entry: entry.filename, archive.infolist()):
            name, content, mode = entry.filename, partial(archive.open, entry), entry.external_attr >> 16
            if stat.S_ISLNK(mode):
                with content() as target:
                    yield _symlink(name, os.fsdecode(target.read(4096)), content)
            else:
                yield Member(
                    name, entry.file_size, content, entry.compress_size, mode=mode, is_folder=entry.is_dir()
                )


def _conda_members(path: Path, budget: Budget) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        for part in ("info", "pkg"):
            names = _conda_parts(archive, part)
            if len(names) != 1:
                raise zipfile.BadZipFile(f"it needs one {part}-*.tar.zst")
            with archive.open(names[0]) as packed:
                plain = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
                yield from _tar_members(cast(IO[bytes], plain), budget)


def _conda_parts(archive: zipfile.ZipFile, part: str) -> list[str]:
    return [name for name in archive.namelist() if name.startswith(f"{part}-") and name.endswith(".tar.zst")]


def _plain_tar_members(path: Path, budget: Budget) -> Iterator[Member]:
    """tarfile's own decompression has no bound, and checks neither a stream's end nor its checksum."""
    with path.open("rb") as file:
        if file.peek(8).startswith(b"!<arch>\n"):
            # A .deb is an `ar` archive: 60-byte headers, with the files' tar as its last member.
            file.seek(8)
            while not (header := file.read(60)).startswith(b"data.tar"):
                file.seek((int(header[48:58]) + 1) // 2 * 2, os.SEEK_CUR)
        magic = file.read(8)
        file.seek(-len(magic), os.SEEK_CUR)
        opener = next((opener for start, opener in _DECOMPRESSORS.items() if magic.startswith(start)), None)
        yield from _tar_members(opener(file) if opener else file, budget)


def _tar_members(stream: IO[bytes], budget: Budget) -> Iterator[Member]:
    rationed = _Rationed(stream)
    with tarfile.open(fileobj=rationed, mode="r|", bufsize=1 << 16, tarinfo=_StrictHeader) as tar:
        for entry in tar:
            budget.admit(entry.name, entry.size)
            rationed.left = entry.size + _MAX_TAR_HEADER
            name = entry.name.removeprefix("./")
            content = cast(Callable[[], IO[bytes]], partial(tar.extractfile, entry))
            if entry.issym():
                yield _symlink(name, entry.linkname, content)
            elif entry.islnk():
                yield Member(name, 0, content, link=entry.linkname)
            elif entry.isfile() or entry.isdir():
                yield Member(name, entry.size, content, mode=entry.mode, is_folder=entry.isdir())
    try:
        stream.read(_MAX_PADDING)  # checksums come after the tar's padding
    except gzip.BadGzipFile as error:
        # Raised for what follows a sound stream, such as the byte that pads a member of a .deb.
        if not str(error).startswith("Not a gzipped file"):
            raise


def _symlink(name: str, text: str, content: Callable[[], IO[bytes]]) -> Member:
    return Member(name, 0, content, link=os.path.normpath(PurePosixPath(name).parent / text), symlink=text)


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


class _Rationed(io.RawIOBase):
    """tarfile reads an extended header whole, however large it claims to be."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.left = _MAX_TAR_HEADER

    def read(self, size: int = -1) -> bytes:
        # One read at a time, so that tarfile's read-ahead never meets what follows a compressed stream.
        content = cast(io.BufferedIOBase, self._stream).read1(size)
        self.left -= len(content)
        if self.left < 0:
            raise tarfile.ReadError("a tar header is too large")
        return content
