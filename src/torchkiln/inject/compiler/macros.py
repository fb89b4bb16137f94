"""Give the headers that a port includes before a file the macros that the file would have given them.

A header is read once, so a later `#define NDEBUG` of the project's would miss it. The file is preprocessed
with and without its ports, and each header that has moved gets the macros that it had in its own place.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Callable, Dict, Iterator, NamedTuple

from .. import pool
from ..config import Config
from .arguments import source_of
from .commands import CompilePlainly, CompilerCommands
from .folders import Folders
from .preprocessed import unquoted

_LINE = re.compile(r'(?m)^#(?: (?P<line>\d+) "(?P<file>.*)"(?P<flags>.*)|(?:define|undef) (?P<name>\w+).*)')
_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|//.*|/\*[\s\S]*?\*/')
_CONDITION = re.compile(r"(?m)^[ \t]*#[ \t]*(?:el)?if.*")
_OURS = re.compile(r".*/macros-[0-9a-f]{16}\.h")

_Macros = Dict[str, str]  # the last #define or #undef of each name that the project has changed


class Unsound(Exception):
    """Raised with a compiler's error when no one value of a macro suits all the headers that have moved."""


class _Pass(NamedTuple):
    forced: dict[str, _Macros]  # the headers that the ports brought, and the macros that each got
    included: list[tuple[str, _Macros]]  # each time that the file itself entered a header of somebody else's
    after_includes: _Macros
    places: dict[str, str]  # where the project first sets each macro


def around_ports(config: Config, command: list[str], kind: str) -> list[str]:
    """Return the command with the project's macros set before the headers of its ports, and reset after."""
    command = _without_forced(command, lambda file: bool(_OURS.fullmatch(file)))
    ports = [
        file for flag, file in zip(command, command[1:]) if flag == "-include" and _is_port(config, file)
    ]
    if not any("#include" in Path(port).read_text(encoding="utf-8") for port in ports):
        return command
    plain = _passes(config, _without_forced(command, ports.__contains__), kind)
    if not any(one.places for one in plain):
        return command
    wanted = _wanted(plain, _passes(config, command, kind))
    if not wanted:
        return command
    before = "".join(
        f'#pragma push_macro("{name}")\n#undef {name}\n{line}\n' for name, line in wanted.items()
    )
    after = "".join(f'#pragma pop_macro("{name}")\n' for name in wanted)
    first = command.index(ports[0]) - 1
    return [*command[:first], *_forcing(config, before), *command[first:], *_forcing(config, after)]


def _wanted(plain: list[_Pass], ported: list[_Pass]) -> _Macros:
    places = {name: place for one in plain for name, place in one.places.items()}
    # The values that headers had where they test a macro, or only use it; and guesses for the ports' own.
    tested: dict[str, set[str]] = defaultdict(set)
    used, guessed = tested.copy(), tested.copy()
    given: _Macros = {}
    for before, after in zip(plain, ported):
        for header, macros in after.forced.items():
            given = macros
            for name, is_tested in _mentions(header, places):
                had = [state.get(name, "") for file, state in before.included if file == header]
                has = [state.get(name, "") for file, state in after.included if file == header]
                # A header with no guard, such as assert.h, may still be read in its place.
                moved = {*had[:1], *(Counter(had) - Counter(has))}
                (tested if is_tested else used)[name] |= moved
                if is_tested:
                    guessed[name].add(before.after_includes.get(name, ""))
    wanted = {}
    for name in sorted(places):
        if len(tested[name]) > 1:
            raise Unsound(
                f"{places[name]}: error: {name} is set between headers that read it, and a port has to "
                "include them all first. Set it before the first #include, or on the command line"
            )
        values = tested[name] or used[name] or guessed[name]
        if len(values) == 1 and values != {given.get(name, "")}:
            (wanted[name],) = values
    # One macro may be defined by another.
    known, lines = plain[0].after_includes, list(wanted.values())
    for line in lines:
        for word in sorted((known.keys() & re.findall(r"\w+", line)) - wanted.keys()):
            wanted[word] = known[word]
            lines.append(known[word])
    return wanted


def _mentions(header: str, names: dict[str, str]) -> Iterator[tuple[str, bool]]:
    """Yield those of the names that a header has, each with whether a condition of its tests it."""
    text = Path(header).read_text(encoding="latin-1")
    if names.keys().isdisjoint(re.findall(r"\w+", text)):
        return
    text = _COMMENT.sub(" ", text.replace("\\\n", ""))
    tested = set(re.findall(r"\w+", " ".join(_CONDITION.findall(text))))
    yield from ((name, name in tested) for name in names.keys() & re.findall(r"\w+", text))


def _passes(config: Config, command: list[str], kind: str) -> list[_Pass]:
    with tempfile.TemporaryDirectory() as scratch:
        listing = "-Xcompiler=-dD" if kind == "nvcc" else "-dD"
        commands = CompilerCommands(config, [*command, listing], kind, Path(scratch))
        try:
            commands.preprocess()
        except CompilePlainly as failure:
            raise Unsound(
                f"{source_of(command[1:])}:1: error: a port cannot see its macros: {failure}"
            ) from None
        return [_read(config, one.files[-1].read_text(encoding="latin-1")) for one in commands.passes]


def _read(config: Config, text: str) -> _Pass:
    project, others = Folders([config.project.source]), Folders([*config.toolchain, *config.torch_headers])
    forced: dict[str, _Macros] = {}
    included: list[tuple[str, _Macros]] = []
    places: dict[str, str] = {}
    macros: _Macros = {}
    theirs: _Macros = {}  # as the command line and others' headers have set them
    after_includes, is_past_includes = macros, False
    open_files = [("", True)]  # each with whether it is the project's, as are all that led to it
    line, end = 0, 0
    for found in _LINE.finditer(text):
        (file, is_own), code, end = open_files[-1], text[end : found.start()], found.end()
        line += code.count("\n")
        is_past_includes = is_past_includes or (is_own and bool(code.strip()))
        if found["name"]:
            name = found["name"]
            if not is_own or file.startswith("<"):
                theirs[name] = found[0]
                continue
            macros = {other: directive for other, directive in macros.items() if other != name}
            if _meaning(found[0]) != _meaning(theirs.get(name, "#undef")):
                macros[name] = found[0]
                places.setdefault(name, f"{file}:{line}")
            after_includes = after_includes if is_past_includes else macros
            continue
        file, flags, line = unquoted(found["file"]), found["flags"].split(), int(found["line"]) - 1
        if "1" not in flags:
            del open_files[len(open_files) - flags.count("2") :]
            open_files[-1] = (file, open_files[-1][1])
            continue
        is_theirs = "3" in flags or "/include/python3" in file or _is_port(config, file)
        open_files.append((file, is_own and not is_theirs and (project.hold(file) or not others.hold(file))))
        if not open_files[0][0].startswith("<"):
            if not open_files[-1][1]:
                included.append((os.path.realpath(file), macros))
                after_includes, is_past_includes = macros, False
        elif _is_port(config, open_files[1][0]):
            forced.setdefault(os.path.realpath(file), macros)
    return _Pass(forced, included, after_includes, places)


def _meaning(directive: str) -> list[str]:
    """Return what a directive leaves a macro as. -DNAME gives 1, and means the same as a bare #define."""
    words = directive.split()
    return [] if words[0] == "#undef" else [words[1], *(words[2:] or ["1"])]


def _is_port(config: Config, file: str) -> bool:
    return file.startswith(f"{config.layout.ports}/")


def _without_forced(command: list[str], is_dropped: Callable[[str], bool]) -> list[str]:
    pairs = zip(command, [*command[1:], ""])
    return [word for word, later in pairs if not is_dropped(later if word == "-include" else word)]


def _forcing(config: Config, directives: str) -> list[str]:
    content = f"#pragma GCC system_header\n{directives}".encode("latin-1")
    # The folder of `run` may be read-only.
    folder = config.layout.scratch if config.project.source else Path(pool.here(config.pool).folder)
    file = folder / f"macros-{hashlib.sha256(content).hexdigest()[:16]}.h"
    if not file.exists():
        file.with_suffix(f".{os.getpid()}").write_bytes(content)
        file.with_suffix(f".{os.getpid()}").replace(file)
    return ["-include", str(file)]
