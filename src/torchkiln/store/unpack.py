"""Unpack other people's archives, within limits and never outside the target folder."""

import bz2
import errno
import gzip
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self, cast

from torchkiln import report
from torchkiln.errors import BadInput

MAX_BYTES = 32 * 10**9
MAX_MEMBERS = 500_000
_REMAKE = "get a sound copy of the archive"
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
)
_MAX_PADDING = 16 << 20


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
        return BadInput(f"{self.archive} has a member or link that leaves its folder: {name}", _REMAKE)


def unpack(archive: Path, target: Path) -> None:
    """Unpack a zip or a tar (plain, gzip, bzip2 or xz), told apart by content."""
    with archive.open("rb") as file, _explaining_damage(archive.name):
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        if is_zip:
            _unpack_zip(file, _Writer(archive.name, target))
        else:
            unpack_tar(file, archive.name, target)


def unpack_tar(
    stream: IO[bytes], name: str, target: Path, wanted: Callable[[str], bool] | None = None
) -> None:
    """Unpack a tar in one pass, so `stream` need not seek. `wanted` picks members by name."""
    writer = _Writer(name, target)
    with _explaining_damage(name):
        plain = _decompressed(stream)
        with tarfile.open(fileobj=plain, mode="r|", tarinfo=_StrictMember) as tar:
            for member in tar:
                writer.budget.admit(member.name, member.size)
                if wanted and not wanted(member.name):
                    continue
                if member.isdir():
                    writer.folder(member.name)
                elif member.issym():
                    writer.link(member.name, member.linkname)
                elif member.islnk():
                    writer.duplicate(member.name, member.linkname)
                elif member.isfile() and (content := tar.extractfile(member)):
                    writer.file(member.name, content, member.mode)
        _check_end(plain)
        writer.make_links()


def _check_end(plain: IO[bytes]) -> None:
    """The compression's checksum lies after the tar's padding."""
    try:
        plain.read(_MAX_PADDING)
    except gzip.BadGzipFile as error:
        # Raised for what follows a sound stream, such as the byte that pads a member of a .deb.
        if not str(error).startswith("Not a gzipped file"):
            raise


@contextmanager
def _explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        # gzip and bz2 report damage with no errno, and a zip's bad offset fails a seek.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise BadInput(f"{name} is not a whole tar or zip archive: {error}", _REMAKE) from error


class _StrictMember(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


class _Peeked:
    """A stream whose first bytes are known, though it cannot seek."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.head = stream.read(8)
        self._stream = stream

    def read(self, size: int) -> bytes:
        taken, self.head = self.head[:size], self.head[size:]
        return taken + self._stream.read(size - len(taken))


def _decompressed(stream: IO[bytes]) -> IO[bytes]:
    """tarfile's own stream mode checks neither a compressed stream's end nor gzip's checksum."""
    peeked = _Peeked(stream)
    openers = [opener for magic, opener in _DECOMPRESSORS.items() if peeked.head.startswith(magic)]
    return cast(IO[bytes], openers[0](peeked) if openers else peeked)


def _unpack_zip(file: IO[bytes], writer: "_Writer") -> None:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            writer.budget.admit(member.filename, member.file_size)
        for member in archive.infolist():
            mode = member.external_attr >> 16
            if member.is_dir():
                writer.folder(member.filename)
                continue
            with archive.open(member) as content:
                if stat.S_ISLNK(mode):
                    writer.link(member.filename, os.fsdecode(content.read(4096)))
                else:
                    writer.file(member.filename, content, mode)
    writer.make_links()


class _Writer:
    """Makes links last, so that no member is ever written through one."""

    def __init__(self, archive: str, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        self.budget = Budget(archive)
        self._root = target.resolve()
        self._links: dict[str, str] = {}

    def folder(self, name: str) -> None:
        self._inside(name).mkdir(parents=True, exist_ok=True)

    def file(self, name: str, content: IO[bytes], mode: int) -> None:
        path = self._inside(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file, 1 << 20)
        path.chmod(0o755 if mode & 0o100 else 0o644)

    def duplicate(self, name: str, original: str) -> None:
        source = self._inside(original)
        if not source.is_file():
            raise self.budget.escape(name)
        self.budget.admit(original, source.stat().st_size)
        if source != self._inside(name):
            with source.open("rb") as content:
                self.file(name, content, source.stat().st_mode)

    def link(self, name: str, destination: str) -> None:
        self._links[name] = destination

    def make_links(self) -> None:
        made = []
        for name, destination in self._links.items():
            path = self._inside(str(PurePosixPath(name).parent)) / PurePosixPath(name).name
            if path.is_dir() and not path.is_symlink():
                raise self.budget.escape(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.symlink_to(destination)
            made.append(name)
        # Checked together, since one link can change where another leads.
        for name in made:
            self._inside(name)

    def _inside(self, name: str) -> Path:
        path = Path(os.path.realpath(self._root / name))
        if not path.is_relative_to(self._root):
            raise self.budget.escape(name)
        return path
