"""Typed access to a recipe's TOML, with errors that name the file, the key and the fix."""

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from torchkiln.errors import BadInput

MAX_BYTES = 10**6
_T = TypeVar("_T")
# tomllib's time grows with the square of a key's parts.
_LONG_KEY = re.compile(rb"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){50}""")


class Number(str):
    """A TOML float as it was typed, since versions such as 2.10 do not survive being numbers."""


def read_toml(path: Path, shown: str | None = None) -> dict[str, Any]:
    shown = shown or str(path)
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise BadInput(f"{shown} is larger than 1 MB, the limit for a recipe", "check that it is the recipe")
    if key := _LONG_KEY.search(content):
        line = content.count(b"\n", 0, key.start()) + 1
        raise BadInput(f"{shown} has a key of too many parts (line {line})", "check that it is the recipe")
    try:
        return tomllib.loads(content.decode("utf-8-sig"), parse_float=Number)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{shown} is not UTF-8 text (line {line})", "save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{shown} is not valid TOML: {error}",
            "correct that line; if it was pasted from a web page, type its spaces again",
        ) from error


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    nearest = difflib.get_close_matches(word.strip().lower().replace("_", "-")[:100], choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"use one of: {', '.join(choices)}"


class Table:
    """One table of a recipe. `known` lists its keys; None admits any."""

    def __init__(self, values: dict[str, Any], file: str, name: str, known: Iterable[str] | None) -> None:
        self.values = values
        self._file = file
        self._name = name
        if known is not None:
            keys = list(known)
            for key in values:
                if key not in keys:
                    raise BadInput(f"{file}: unknown key {self._path(key)!r}", suggestion(key, keys))

    def problem(self, key: str, cause: str, fix: str | None) -> BadInput:
        return BadInput(f"{self._file}: {self._path(key)} {cause}", fix)

    def table(self, key: str, known: Iterable[str] | None) -> "Table":
        values = self.values.get(key, {})
        if not isinstance(values, dict):
            raise self.problem(key, "must be a table", f"start it with the line [{self._path(key)}]")
        return Table(values, self._file, self._path(key), known)

    def tables(self, key: str, known: Iterable[str]) -> list["Table"]:
        listed = self._listed(key)
        if not all(isinstance(values, dict) for values in listed):
            raise self.problem(key, "must hold tables", f"start each with the line [[{self._path(key)}]]")
        return [Table(values, self._file, self._path(key), known) for values in listed]

    def text(self, key: str) -> str | None:
        return self._word(key, self.values[key]) if key in self.values else None

    def texts(self, key: str) -> tuple[str, ...]:
        """A list without repeats. One value stands for a list of one."""
        return tuple(dict.fromkeys(self._word(key, value) for value in self._listed(key)))

    def spelled(self, key: str, spell: Callable[[str], _T]) -> tuple[_T, ...]:
        return tuple(dict.fromkeys(self.checked(key, spell, word) for word in self.texts(key)))

    def versions(self, key: str, spell: Callable[[str], str]) -> tuple[str, ...]:
        for value in self._listed(key):
            if isinstance(value, Number) and re.fullmatch(r"\d+\.\d+0", value):
                raise self.problem(
                    key,
                    f"has the number {value}, which TOML reads as {float(value)}",
                    f'put it in quotes: "{value}"',
                )
        return self.spelled(key, spell)

    def checked(self, key: str, read: Callable[[str], _T], word: str) -> _T:
        """`read(word)`, with this file and key added to its error."""
        try:
            return read(word)
        except BadInput as error:
            raise BadInput(f"{self._file}: {self._path(key)}: {error.message}", error.fix) from error

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise self.problem(key, f"is {value!r}", "write true or false, without quotes")
        return value

    def count(self, key: str, default: int) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 0:
            raise self.problem(key, f"is {value!r}", "write a whole number of 0 or more, without quotes")
        return value

    def command(self, key: str) -> tuple[str, ...]:
        words = self.values.get(key, [])
        if not isinstance(words, list):
            raise self.problem(key, "must be a list of arguments", 'write it like ["python", "-m", "pytest"]')
        return tuple(self.verbatim(key, word) for word in words)

    def verbatims(self, key: str) -> tuple[str, ...]:
        return tuple(self.verbatim(key, value) for value in self._listed(key))

    def verbatim(self, key: str, value: object) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int) or "\0" in str(value):
            raise self.problem(key, f"has {value!r} where text belongs", "write text in quotes")
        return str(value)

    def _word(self, key: str, value: object) -> str:
        word = self.verbatim(key, value).strip()
        if not word:
            raise self.problem(key, "has an empty value", "fill it in, or remove it")
        return word

    def _listed(self, key: str) -> list[Any]:
        value = self.values.get(key, [])
        return value if isinstance(value, list) else [value]

    def _path(self, key: str) -> str:
        return ".".join(part for part in (self._name, key) if part)
