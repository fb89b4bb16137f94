"""A few members of a large zip file, without downloading the rest where the host serves ranges."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urldefrag

from torchkiln import settings
from torchkiln.errors import Unavailable
from torchkiln.store import cache, download

_READ_AHEAD = 2 << 20


@contextmanager
def opened(link: str) -> Iterator[zipfile.ZipFile]:
    url = urldefrag(link).url
    with ExitStack() as stack:
        source: Any
        if url.startswith("file:"):
            source = settings.path_of_url(url)
        elif first := download.read_range(url, "0-0"):
            source = io.BufferedReader(_RemoteFile(url, first[1]), _READ_AHEAD)
        else:
            source = stack.enter_context(cache.workspace()) / "whole.zip"
            download.fetch(url, source, sha256=None)
        try:
            yield stack.enter_context(zipfile.ZipFile(source))
        except (zipfile.BadZipFile, zlib.error, EOFError, FileNotFoundError) as error:
            raise Unavailable(f"{url} cannot be read as a wheel: {error}", "check the index") from error


class _RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        if end <= self._position:
            return 0
        reply = download.read_range(self._url, f"{self._position}-{end - 1}")
        if reply is None or len(reply[0]) > len(buffer):
            raise Unavailable(f"{self._url} no longer comes in ranges", "run this again")
        buffer[: len(reply[0])] = reply[0]
        self._position += len(reply[0])
        return len(reply[0])
