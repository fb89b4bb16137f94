"""Read a preprocessed file as stretches of text, each either torch's own or not to be touched."""

from __future__ import annotations

import os
import re
from typing import Iterator

from . import declarations
from .declarations import Declared, Span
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
_INSTANTIATED = re.compile(r"template\s+(?:class|struct|union)\b[^<;{]*?(\w+)\s*<")
_CALLED = re.compile(r"(\w+)\s*[()]")
_LABELS = re.compile(r"^(?:(?:public|private|protected)\s*:\s*)+")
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
    """One declaration of torch's, or a member of one. `start` and `end` are offsets into its stretch."""

    def __init__(self, stretch: Stretch, span: Span, owner: Declaration | None = None) -> None:
        self.code = stretch.code[span.start : span.end].lstrip()
        self.outline = span.outline
        if owner:
            self.code, self.outline = _LABELS.sub("", self.code, 1), _LABELS.sub("", self.outline, 1)
            name = declarations.member_name(self.outline, self.code)
            self.declared = Declared((name,) if name else ())
        else:
            self.declared = declarations.declared(self.outline, self.code)
        self.start, self.end = span.end - len(self.code), span.end
        self.follows_a_pragma = bool(stretch.pragmas and _pragmas(stretch.text[span.start : self.start]))
        # What stands before the body, if this defines a class.
        self.head = declarations.class_head(self.outline) if span.body and self.outline[-1] == ";" else ""
        self._stretch, self._opening = stretch, span.body
        self._bodies_matter: bool = bool(
            span.body and ((owner and owner._bodies_matter) or _BODY_MATTERS.search(self.outline))
        )
        self._members: list[Declaration] | None = None
        self._mentions: dict[bool, Spelled] = {}

    def members(self) -> list[Declaration]:
        """Split a class into its members, unless a pragma in it may belong to one."""
        if self._members is None:
            stretch, spans = self._stretch, None
            if self.head and not (stretch.pragmas and _pragmas(stretch.text[self.start : self.end])):
                close = stretch.code.rfind("}", 0, self.end)
                spans = declarations.split(stretch.code, self._opening + 1, close)
            self._members = [Declaration(stretch, span, self) for span in spans or ()]
        return self._members

    def host_body(self) -> tuple[int, int] | None:
        """Locate a function's body, if neither device code nor a constant expression can use it."""
        is_needed = self._bodies_matter or self.outline[-1] != "}" or "((device))" in self.code
        return (self._opening, self.end) if self._opening and not is_needed else None

    def mentions(self, *, without_host_body: bool) -> Spelled:
        """Return what it spells, apart from its members."""
        if without_host_body not in self._mentions:
            start, end = (without_host_body and self.host_body()) or (self.end, self.end)
            if self.members():
                start, end = self.members()[0].start, self.members()[-1].end
            code = self._stretch.code
            self._mentions[without_host_body] = Spelled(f"{code[self.start : start]} {code[end : self.end]}")
        return self._mentions[without_host_body]


class Stretch:
    """Text between two changes of file, or more if a declaration goes on across them."""

    def __init__(self, text: str, *, is_torchs: bool) -> None:
        self.text, self.code, self.is_torchs = text, declarations.code_only(text), is_torchs
        self.pragmas = _pragmas(text)
        spans = declarations.split(self.code)
        self.is_whole = spans is not None
        self.ends_in_a_pragma = bool(self.pragmas and _pragmas(text[spans[-1].end if spans else 0 :]))
        self.mentions = Spelled(" ".join(self.pragmas if is_torchs else [self.code, *self.pragmas]))
        self.virtual_names = _CALLED.findall(" ".join(_VIRTUAL.findall(self.code)))
        self.instantiated = _INSTANTIATED.findall(self.code)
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
        self._is_torchs: dict[str, bool] = {}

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
                if marker[1] not in self._is_torchs:
                    self._is_torchs[marker[1]] = self._torch_headers.hold(unquoted(marker[1]))
                open_files.append(self._is_torchs[marker[1]])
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
