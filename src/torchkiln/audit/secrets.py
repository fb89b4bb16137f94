"""Look for secrets in what is about to leave this machine. A finding names a file, and never a value."""

import bz2
import gzip
import lzma
import re
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

import zstandard

from torchkiln.archives import reader
from torchkiln.errors import BadInput, Failed
from torchkiln.model.artifact import Artifact
from torchkiln.model.records import Secret

FIX = (
    "take the secret out of the project or its recipe, and build again; if it is none, such as a test key, "
    'add waive-secrets = { "PATH" = "why" } under [publish] in the recipe'
)
MASKED = "the masked value of "
_CHUNK, _OVERLAP = 1 << 22, 1 << 13
_DEEPEST = 8  # archives in archives
_ENV_FILE = re.compile(r"(?:.*/)?\.env(?:\.(?!(?:example|sample|template|dist|in)$)[\w.-]+)?")
# A program that reads keys holds the first line too, but no body after it. JSON writes line ends as \n.
_PRIVATE_KEY = re.compile(
    rb"PRIVATE KEY(?: BLOCK)?-----"
    rb"(?:[\s\"']|\\[rn]|[A-Z][\w-]{1,20}: [^\n\\]{1,100}){0,200}+[A-Za-z0-9+/]{40}"
)
_PUTTY_KEY = re.compile(rb"Private-Lines: \d+\s+[A-Za-z0-9+/]{40}")
# An address ends where another begins, as in a list of indexes with commas between them.
_URL = re.compile(rb"://((?:[!#-&(-9;=?-\[\]-_a-~]|:(?!//)){3,2000})")
_USER = re.compile(rb"([^/:@]*)(?::(?!\d*(?:/|$))([^/]+|[^@]{1,100}))?@[\w\[]")
_TOKEN = re.compile(
    rb"(?i)(?:token|signature|sig|password|api[_-]?key)=([\w%.~+/-]{16,})|/t/([a-z]{2}-[0-9a-f-]{36})/"
)
_TEMPLATE = re.compile(rb"[{}\[\]]|\$[A-Z_(]|%[s(]|\*\*|\.\.\.")
_EXAMPLE = re.compile(
    rb"(?i)\$?(?:(?:my|your|the|some|proxy)[_-]?)?"
    rb"(?:p(?:ass(?:word|wd)?|wd?)?|secret|(?:access[_-]?)?token|api[_-]?key)\d?|your[_-][a-z_-]+|x+|ba[rz]"
)
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstandard.open,
}


def in_files(files: Mapping[str, Path], masked: Mapping[bytes, str] | None = None) -> list[Secret]:
    """Search files, by the names to report, and archives among them. `masked` names each value's variable."""
    found: list[Secret] = []
    for name, file in files.items():
        with file.open("rb") as stream:
            found += _Search(masked or {}).stream(stream, name, 0, file)
    return list(dict.fromkeys(found))


def in_folder(folder: Path, masked: Mapping[bytes, str] | None = None) -> list[Secret]:
    files = filter(Path.is_file, sorted(folder.rglob("*")))
    return in_files({file.relative_to(folder).as_posix(): file for file in files}, masked)


def in_text(name: str, content: bytes) -> list[Secret]:
    return [Secret(name, kind) for kind in dict.fromkeys(_kinds(content))]


def recorded(artifact: Artifact) -> list[Secret]:
    """Return the masked values that its build found."""
    found = artifact.record.secrets if artifact.record else ()
    return [Secret(f"{artifact.file}/{one.path}", one.kind) for one in found]


def unwaived(found: Iterable[Secret], waivers: Collection[str]) -> list[Secret]:
    """A waiver matches the end of a path, since a wheel, an sdist and a bundle each add their own folders."""
    return [one for one in found if not any(fnmatchcase(f"/{one.path}", f"*/{path}") for path in waivers)]


def refuse(found: Iterable[Secret], waivers: Collection[str], action: str) -> None:
    if lines := [f"  {one}" for one in unwaived(found, waivers)]:
        raise Failed("\n".join([f"refusing to {action}:", *lines]), FIX)


@dataclass
class _Search:
    masked: Mapping[bytes, str]
    budget: reader.Budget = field(default_factory=lambda: reader.Budget("it"))

    def stream(self, stream: IO[bytes], name: str, depth: int, file: Path | None = None) -> Iterator[Secret]:
        """A member of an archive is named as if the archive were a folder."""
        head = stream.read(512)
        if head and _ENV_FILE.fullmatch(name):
            yield Secret(name, "environment variables")
        decompress = next((one for magic, one in _COMPRESSED.items() if head.startswith(magic)), None)
        if not (decompress or head.startswith(b"PK\x03\x04") or head[257:262] == b"ustar"):
            yield from (Secret(name, kind) for kind in self._content(head, stream))
        elif file:
            yield from self._packed(file, name, depth, decompress)
        else:
            # Closed before it is read, since Windows opens no temporary file twice.
            with tempfile.TemporaryDirectory() as scratch:
                with Path(scratch, "member").open("wb") as copy:
                    copy.write(head)
                    while chunk := self._read(stream):
                        copy.write(chunk)
                yield from self._packed(Path(copy.name), name, depth, decompress)

    def _packed(
        self, file: Path, name: str, depth: int, decompress: Callable[[IO[bytes]], Any] | None
    ) -> Iterator[Secret]:
        try:
            if depth > _DEEPEST:
                raise BadInput("its archives are nested too deeply")
            if decompress:
                with file.open("rb") as packed, decompress(packed) as plain:
                    yield from self.stream(plain, name, depth + 1)
                return
            with reader.opened(file) as members:
                for member in members:
                    if not (member.is_folder or member.link):
                        with member.open() as content:
                            yield from self.stream(content, f"{name}/{member.name}", depth + 1)
        except (BadInput, EOFError, OSError, lzma.LZMAError, zlib.error, zstandard.ZstdError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            yield Secret(name, "an archive that is too damaged or too large to search")

    def _content(self, head: bytes, stream: IO[bytes]) -> list[str]:
        kinds: dict[str, None] = {}
        text = head + self._read(stream)
        while True:
            kinds |= dict.fromkeys(_kinds(text))
            kinds |= {MASKED + name: None for value, name in self.masked.items() if value in text}
            if not (more := self._read(stream)):
                return list(kinds)
            text = text[-_OVERLAP:] + more

    def _read(self, stream: IO[bytes]) -> bytes:
        if chunk := stream.read(_CHUNK):
            self.budget.admit("", len(chunk))
        return chunk


def _kinds(text: bytes) -> Iterator[str]:
    if _PRIVATE_KEY.search(text) or _PUTTY_KEY.search(text):
        yield "a private key"
    for url in _URL.finditer(text):
        before = text[max(url.start() - 20, 0) : url.start()]
        if _has_credentials(url[1], is_requirement=bool(re.search(rb"@ ?[a-z+]+$", before))):
            yield "credentials in a URL"
            return


def _has_credentials(address: bytes, *, is_requirement: bool) -> bool:
    """`address` follows "://". Documentation has example passwords, and a requirement has real ones."""
    if user := _USER.match(address):
        secret = user[2] or (user[1] if _is_random(user[1]) else b"")
        if secret and not _TEMPLATE.search(secret) and (is_requirement or not _EXAMPLE.fullmatch(secret)):
            return True
    # The token of a README's badge is meant to be seen.
    tokens = () if re.search(rb"badge|\.svg", address) else _TOKEN.findall(address)
    return any(_is_random(b"".join(token)) for token in tokens)


def _is_random(word: bytes) -> bool:
    return len(word) >= 16 and bool(re.search(rb"\d", word)) and bool(re.search(rb"[A-Za-z]", word))
