"""Read a preprocessed file as stretches of text, each either torch's own or not to be touched."""

from __future__ import annotations

import os
import re
from typing import Iterator

from . import declarations
from .declarations import Span
from .folders import Folders

# The preprocessor writes 1 where it enters a file, and 2 where it returns to one. `#line` gives neither.
_CHANGES_FILE = re.compile(r'\n# \d+ "([^\n]*)" ([12])\b')
_WORD = re.compile(r"[A-Za-z_]\w*")
_QUALIFIER_BACKWARDS = re.compile(r"::\s*(\w+)")
_NAMES_A_NAMESPACE = re.compile(r"namespace\s[^;{]*;")
_FRIEND_CLASS = re.compile(r"friend\s+(?:class|struct)\s+(\w+)::(\w+)\s*;")
# These hold for a region. Any other pragma may belong to the declaration after it, or name one.
POSITIONAL_DIRECTIVE = re.compile(
    r"# \d|#pragma (?:once|pack|(?:nv_)?diag"
    r"|GCC (?:diagnostic|system_header|visibility|push_options|pop_options|target|optimize))"
)
_VIRTUAL = re.compile(r"virtual\b[^;{]*")
_DIRECTIVE = re.compile(r"\n(#(?! \d)[^\n]*)")
_BODY_MATTERS = re.compile(r"template|constexpr|consteval|auto\b|\(\(device\)\)")


class Unreadable(Exception):
    pass


class Spelled:
    """The names and namespaces that some code spells."""

    def __init__(self, code: str) -> None:
        self.friends: list[tuple[str, str]] = _FRIEND_CLASS.findall(code) if "friend" in code else []
        code = _FRIEND_CLASS.sub("", code) if self.friends else code
        self.words = frozenset(_WORD.findall(code))
        qualifiers = {name[::-1] for name in set(_QUALIFIER_BACKWARDS.findall(code[::-1]))}
        self.namespaces = qualifiers.union(_WORD.findall(" ".join(_NAMES_A_NAMESPACE.findall(code))))


class Declaration:
    """One declaration of torch's. `start` and `end` are offsets into its stretch."""

    def __init__(self, stretch: Stretch, span: Span) -> None:
        self.code = stretch.code[span.start : span.end].lstrip()
        self.start, self.end = span.end - len(self.code), span.end
        self.declared = declarations.declared(span.outline, self.code)
        self.follows_a_pragma = bool(stretch.pragmas and _pragmas(stretch.text[span.start : self.start]))
        self._stretch, self._span = stretch, span
        self._bodies: list[tuple[int, int]] | None = None
        self._mentions: dict[bool, Spelled] = {}

    def host_bodies(self) -> list[tuple[int, int]]:
        """Locate the bodies of its functions that neither device code nor a constant expression can use."""
        if self._bodies is None:
            self._bodies = list(_host_bodies(self._stretch.code, self._span))
        return self._bodies

    def mentions(self, *, without_host_bodies: bool) -> Spelled:
        if without_host_bodies not in self._mentions:
            cuts = self.host_bodies() if without_host_bodies else []
            edges = [self.start, *(edge for cut in cuts for edge in cut), self.end]
            pieces = (self._stretch.code[start:end] for start, end in zip(edges[::2], edges[1::2]))
            self._mentions[without_host_bodies] = Spelled(" ".join(pieces))
        return self._mentions[without_host_bodies]


def _host_bodies(code: str, span: Span) -> Iterator[tuple[int, int]]:
    if not span.body or _BODY_MATTERS.search(span.outline):
        return
    close = code.rfind("}", span.body, span.end)
    if re.match(r"(?:(?:public|private|protected) ?: ?)*(?:struct|class) [^=]*\{\} ?;$", span.outline):
        if not declarations.is_function(span.outline):
            for member in declarations.split(code, span.body + 1, close) or ():
                yield from _host_bodies(code, member)
    elif span.outline.endswith("}") and "((device))" not in code[span.body : close]:
        yield span.body, close + 1


class Stretch:
    """Text between two changes of file, or more if a declaration goes on across them."""

    def __init__(self, text: str, *, is_torchs: bool) -> None:
        self.text, self.code, self.is_torchs = text, declarations.code_only(text), is_torchs
        self.pragmas = _pragmas(text)
        spans = declarations.split(self.code)
        self.is_whole = spans is not None
        self.ends_in_a_pragma = bool(self.pragmas and _pragmas(text[spans[-1].end if spans else 0 :]))
        self.mentions = Spelled(" ".join(self.pragmas if is_torchs else [self.code, *self.pragmas]))
        self.virtual_names = _WORD.findall(" ".join(_VIRTUAL.findall(self.code)))
        # In order: the namespaces that each `{` opens, None for each `}`, and torch's declarations.
        self.items: list[tuple[str, ...] | Declaration | None] = []
        for span in spans or ():
            opened = declarations.namespaces_opened(span.outline)
            if opened is not None or span.outline == "}":
                self.items.append(opened)
            elif is_torchs:
                self.items.append(Declaration(self, span))


def _pragmas(text: str) -> list[str]:
    return [line for line in _DIRECTIVE.findall(text) if not POSITIONAL_DIRECTIVE.match(line)]


class Reader:
    """Reads the passes of one source. They are nearly the same, so each stretch is looked at once."""

    def __init__(self, torch_headers: Folders) -> None:
        self._torch_headers = torch_headers
        self._stretches: dict[tuple[str, bool], Stretch] = {}

    def read(self, text: str) -> list[Stretch]:
        """Cut the text into stretches, which give it back when they are joined."""
        found = []
        waiting, is_torchs = "", True
        for part, is_part_torchs in self._parts(text):
            waiting, is_torchs = waiting + part, is_torchs and is_part_torchs
            if (waiting, is_torchs) not in self._stretches:
                self._stretches[waiting, is_torchs] = Stretch(waiting, is_torchs=is_torchs)
            stretch = self._stretches[waiting, is_torchs]
            if stretch.is_whole:
                found.append(stretch)
                waiting, is_torchs = "", True
        if waiting:
            raise Unreadable
        return found

    def text_of_others(self, text: str) -> list[str]:
        """Return all the text that comes from other files than torch's headers."""
        return [part for part, is_torchs in self._parts(text) if not is_torchs]

    def _parts(self, text: str) -> Iterator[tuple[str, bool]]:
        """Yield the text between each two changes of file, and whether that file is torch's."""
        open_files, start = [False], 0
        for marker in _CHANGES_FILE.finditer(text):
            yield text[start : marker.start()], open_files[-1]
            start = marker.start()
            if marker[2] == "1":
                open_files.append(self._torch_headers.hold(unquoted(marker[1])))
            elif len(open_files) > 1:
                open_files.pop()
        yield text[start:], open_files[-1]


def included_files(text: str) -> set[str]:
    names = {name for name, change in _CHANGES_FILE.findall(text) if change == "1" and name[:1] != "<"}
    return set(map(unquoted, names))


def unquoted(name: str) -> str:
    return os.fsdecode((re.sub(r"\\(.)", r"\1", name) if "\\" in name else name).encode("latin-1"))


def heaviest_header(text: str, project: str) -> tuple[str | None, float]:
    """Return the outside header that brings the most code into the project's files, and its share."""
    weights: dict[str | None, int] = {}
    stack: list[str | None] = [None]
    for line in text.splitlines():
        marker = re.match(r'# \d+ "(.*)" ([12])\b', line) if line[:1] == "#" else None
        if not marker:
            weights[stack[-1]] = weights.get(stack[-1], 0) + (0 if line[:1] == "#" else len(line))
        elif marker.group(2) == "2":
            stack = stack[:-1] or [None]
        elif stack[-1] or os.path.realpath(marker.group(1)).startswith(project):
            stack.append(stack[-1])
        else:
            stack.append(marker.group(1).rpartition("include/")[2])
    total = sum(weights.values()) or 1
    weights[None] = 0
    header = max(weights, key=lambda name: weights[name])
    return header, weights[header] / total
