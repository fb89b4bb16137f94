"""Read a compiler's command line."""

from __future__ import annotations

import re

GENCODE = ("-gencode", "--generate-code")
OUTPUT = ("-o", "--output-file")
DEPENDENCY_FLAGS = {
    *("-MD", "--generate-dependencies-with-compile"),
    *("-MMD", "--generate-nonsystem-dependencies-with-compile"),
}
DEPENDENCY_FILE = ("-MF", "--dependency-output")
DEPENDENCY_TARGET = ("-MT", "-MQ", "--dependency-target-name")
_TAKES_A_FILE = (*OUTPUT, *DEPENDENCY_FILE, *DEPENDENCY_TARGET, "-include", "--pre-include", "-imacros", "-D")
_SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|c\+\+|cu|C|ptx)$")
_HEADER = re.compile(r"\.(h|hh|hpp|hxx|H)$")
_NO_LINK = {"-c", "-E", "-S", "-M", "-MM", "-fsyntax-only"}


def sources_of(arguments: list[str]) -> list[str]:
    return [word for word in without(arguments, _TAKES_A_FILE) if _SOURCE.match(word)]


def source_of(arguments: list[str]) -> str | None:
    return next(iter(sources_of(arguments)), None)


def inputs_of(arguments: list[str]) -> list[str]:
    """Return the words that may be input files: all but the options, and the values of the common ones."""
    return [word for word in without(arguments, (*_TAKES_A_FILE, "-x", "-I", "-isystem")) if word[:1] != "-"]


def links(arguments: list[str]) -> bool:
    is_for_a_header = any(language.endswith("-header") for language in attached(arguments, "-x"))
    linked = [word for word in inputs_of(arguments) if not _HEADER.search(word)]
    return _NO_LINK.isdisjoint(arguments) and not is_for_a_header and bool(linked or "-" in arguments)


def attached(arguments: list[str], option: str) -> list[str]:
    """Return the values of an option that is written `-Dx` or `-D x`."""
    pairs = zip(arguments, [*arguments[1:], ""])
    return [
        word[len(option) :].lstrip("=") or following for word, following in pairs if word.startswith(option)
    ]


def values(arguments: list[str], options: tuple[str, ...]) -> list[str]:
    found = []
    for word, following in zip(arguments, [*arguments[1:], ""]):
        option, equals, value = word.partition("=")
        if option in options:
            found.append(value if equals else following)
    return found


def last_value(arguments: list[str], options: tuple[str, ...]) -> str | None:
    return next(reversed(values(arguments, options)), None)


def without(arguments: list[str], options: tuple[str, ...]) -> list[str]:
    return [
        word
        for earlier, word in zip(["", *arguments], arguments)
        if earlier not in options and word.partition("=")[0] not in options
    ]
