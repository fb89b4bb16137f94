"""What a symbol's name shows: whether it is torch's, its C++ ABI, and how a person would write it."""

import re
import sys
from collections.abc import Iterable, Sequence

from torchkiln import process
from torchkiln.errors import KilnError
from torchkiln.process import SCRIPTS

_TORCH_CXX = re.compile(
    r"_Z(?:T[VISTHW]|GV|Z)*N[KVRO]*(?:2at|3c10|4c10d|5torch|6caffe2|8pybind116detail11type_casterIN(?:2at|3c10))"
    r"|(?:_Z\d+)?THP[A-Z]"
)
_TORCH_STABLE = ("aoti_torch_",)
# Each part of a mangled name that holds a digit or an S. A bare number is the length of an identifier.
_TOKEN = re.compile(r"S[a-z]|S[0-9A-Z]*_|[TA]\d*_|L[a-z]n?\d+E|[CD]\d|(\d{1,4})", re.ASCII)
_STRINGS = (
    "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >",
    "std::basic_string<char, std::char_traits<char>, std::allocator<char> >",
)


def is_torch_cxx(symbol: str) -> bool:
    """Part of torch's C++ ABI, which changes with every release."""
    return _TORCH_CXX.match(symbol) is not None


def is_torch(symbol: str) -> bool:
    return symbol.startswith(_TORCH_STABLE) or is_torch_cxx(symbol)


def function_name(symbol: str) -> str:
    """The name of a function outside any namespace, with C or C++ linkage. Empty for any other symbol."""
    if match := re.match(r"_Z(\d{1,4})", symbol, re.ASCII):
        name, rest = symbol[match.end() :][: int(match[1])], symbol[match.end() + int(match[1]) :]
        return "" if rest.startswith("I") else name
    return "" if symbol.startswith("_Z") else symbol


def cxx11_abi(undefined: frozenset[str], defined: frozenset[str]) -> bool | None:
    """What crosses into torch decides, since a static libstdc++ brings in both kinds of std::string."""
    for symbols in (filter(is_torch_cxx, undefined), filter(is_torch_cxx, defined), undefined, defined):
        shown = _abis(symbols)
        if len(shown) == 1:
            return shown.pop()
    return None


def demangled(symbols: Sequence[str]) -> list[str]:
    """As C++, or as given on a machine with no libstdc++. A child does it, as damaged names can crash it."""
    script = SCRIPTS / "demangle.py"
    names = "\n".join(symbol.replace("\n", "?") for symbol in symbols).encode()
    try:
        lines = process.run([sys.executable, "-IS", script], stdin=names, timeout=5).stdout.split("\n")[:-1]
    except KilnError:
        lines = []
    if len(lines) != len(symbols):
        return list(symbols)
    new, old = _STRINGS
    return [line.replace(new, "std::__cxx11::string").replace(old, "std::string") for line in lines]


def _abis(symbols: Iterable[str]) -> set[bool]:
    shown = set()
    for symbol in symbols:
        if "St7__cxx11" in symbol or "B5cxx11" in symbol:
            shown.add(True)
        elif False not in shown and "Ss" in symbol and symbol.startswith("_Z") and _has_old_string(symbol):
            shown.add(False)
    return shown


def _has_old_string(symbol: str) -> bool:
    """`Ss` is the old std::string, unless it is part of an identifier such as `computeSsim`."""
    at = 2
    while token := _TOKEN.search(symbol, at):
        if token[0] == "Ss":
            return True
        at = token.end() + int(token[1] or 0)
    return False
