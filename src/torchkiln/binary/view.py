"""Checked random access to a file's bytes. Reads keep memory flat, where a mapping would count in full."""

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_READ = 128 << 20


class Damaged(Exception):
    """A binary's own offsets and sizes do not hold. The caller knows its name, and adds it."""


class View:
    def __init__(self, source: bytes | int) -> None:
        """`source` is the content, or an open file's descriptor."""
        self._source = source
        self.size = len(source) if isinstance(source, bytes) else os.fstat(source).st_size

    def peek(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes; fewer at the end of the file."""
        count = min(count, self.size - offset)
        if offset < 0 or count <= 0:
            return b""
        if isinstance(self._source, bytes):
            return self._source[offset : offset + count]
        if sys.platform == "win32":
            os.lseek(self._source, offset, os.SEEK_SET)
            return os.read(self._source, count)
        return os.pread(self._source, count, offset)

    def read(self, offset: int, count: int, what: str) -> bytes:
        self.require(offset, count, what)
        if count > MAX_READ:
            raise Damaged(f"{what} is larger than {MAX_READ >> 20} MiB")
        content = self.peek(offset, count)
        if len(content) != count:
            raise Damaged(f"{what} cannot be read")
        return content

    def unpack(self, layout: struct.Struct, offset: int, what: str) -> tuple[Any, ...]:
        return layout.unpack(self.read(offset, layout.size, what))

    def require(self, offset: int, count: int, what: str) -> None:
        if count and offset + count > self.size:
            raise Damaged(f"{what} lies past the end of the file")


@contextmanager
def opened(path: Path) -> Iterator[View]:
    with path.open("rb") as file:
        yield View(file.fileno())
