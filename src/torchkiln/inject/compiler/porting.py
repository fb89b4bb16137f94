"""Choose ports for a compiler's command that has failed, by what its errors say."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path
from typing import Iterator, NamedTuple

from ..config import Config
from ..ports import sections
from ..ports.sections import Section
from . import messages
from .arguments import attached, source_of
from .folders import Folders
from .messages import Error

# How gcc and nvcc say that a name is unknown.
_UNKNOWN = [
    re.compile(pattern)
    for pattern in (
        r"'(?P<name>[\w:]+)' (?:was not declared|has not been declared|does not name a|undeclared)",
        r"(?:no arguments to|unknown type name|declaration of function) '(?P<name>\w+)'",
        r"'(?P<name>\w+)' (?:is not a member of|in namespace) '(?P<scope>[\w:]+)'",
        r"namespace '(?P<scope>[\w:]+)' has no member(?: class)? '(?P<name>\w+)'",
        r"(?:identifier|global scope has no|error:) '?(?P<name>\w+)'?(?: is undefined| is not a template|$)",
    )
]
# Then the message may not have the whole name, but the source line has.
_UNKNOWN_SCOPE = re.compile(
    r"name followed by '::'|has not been declared|has no member|is not a member|does not name a"
    r"|qualified name is not allowed|incomplete type|not a class or struct name"
    r"|expected (template|class)-name"
)
_MISSING_HEADER = re.compile(r"error: (\S+): No such file|cannot open source file '([^']+)")
# The namespaces whose names another one has too, as a rule or after a usual `using namespace`.
_ALSO_IN = {"": ("std", "at", "c10"), "torch": ("at", "c10"), "at": ("c10",), "at::cuda": ("c10::cuda",)}
# For errors that name nothing unknown: a pattern in the error and its source line, and a section.
SYMPTOMS = {
    r"DeprecatedTypeProperties.*ScalarType": "scalar_type_of_type",
    r"\b(lazyInitCUDA|getTHCState) *\(": "context_gives_state",
    r"\batomicAdd\b.*already been defined|redefinition of .*\batomicAdd\b": "own_atomic_add",
    r"\blerp\(.*' conflicts with|overloaded function 'lerp' matches": "<math.h>",
    r"\bjit::RegisterOperators\b": "jit_register_operators",
    r"\b(zeros|ones)(\(|' matches.*\n.*\()(const )?at::DeprecatedTypeProperties": "factories_of_type",
    r"\bconvert_to_float<(double|float)>": "maps_with_references",
}
_DEFINITION = re.compile(r"(?m)^[ \t]*(?!return\b|else\b)(?:[\w:<>]+[ \t*&]+)+(\w+) *\(")
_DECLARES_STATE = re.compile(r"(?m)^\s*extern\s+(struct\s+)?THCState\s*\*\s*state\b")
_DEFINES_STATE = re.compile(r"(?m)^(struct\s+)?THCState\s*\*\s*state\b\s*[=;]")
_OF_CXX_17 = r"'(?:optional|string_view|variant|void_t|byte|\w+_v)'"
_NEEDS_STANDARD = re.compile(
    r"(?:#error.*|requires at least |only available (?:from|with '-std=))[Cc]\+\+ ?(14|17|20|23)"
    rf"|namespace 'std' has no member {_OF_CXX_17}|{_OF_CXX_17} (?:is not a member of|in namespace) 'std'"
)
_STANDARD = re.compile(r"(?:(?<=std=)|^)(c|gnu)\+\+(98|03|0x|1[147yz]|20)\b")
_STANDARD_YEARS = {"98": -2, "0x": 11, "1y": 14, "1z": 17}
_REMOVED_LIBRARY = re.compile(r"cannot find -l(nvToolsExt|TH|THC|ATen|caffe2|caffe2_gpu|_C)\b(?![.-])")


class Ported(NamedTuple):
    command: list[str]
    places: dict[str, list[str]]  # by port; empty if no port can help


def errors_in(config: Config, said: str) -> list[Error]:
    project, toolchain = Folders([config.project.source]), Folders([*config.toolchain, *config.torch_headers])
    return messages.errors(said, lambda file: project.hold(file) or not toolchain.hold(file))


def amended(config: Config, command: list[str], said: str) -> Ported:
    """Return the command with the ports that its messages call for, and that it does not have yet."""
    errors = errors_in(config, said)
    source = source_of(command[1:]) or ""
    for error in errors:
        # Then the other errors may be of its making.
        newer = _with_newer_standard(error.text, command)
        if newer != command:
            return Ported(newer, {"cxx-standard": [source]})
    result = command
    places: dict[str, list[str]] = {}
    for error, wanted in zip(errors, _sections_for(config, errors, command, is_c=source.endswith(".c"))):
        ports = [section.port for section in wanted]
        for section in wanted:
            flag = _flag_for(config, section)
            result = result if flag[1] in result else [*result, *flag]
        for port, change in _FLAG_PORTS.items():
            changed = change(config, error.text, result)
            if changed != result:
                ports.append(port)
                result = changed
        for port in ports:
            places.setdefault(port, []).append(error.place or source or "the link")
    return Ported(result, places)


def _flag_for(config: Config, section: Section) -> list[str]:
    folder, is_header, _ = section.file.partition("/include/")
    if is_header:
        return ["-isystem", str(config.layout.ports / folder / "include")]
    return ["-include", str(config.layout.ports / section.file)]


def _sections_for(
    config: Config, errors: list[Error], command: list[str], *, is_c: bool
) -> list[list[Section]]:
    """Return each error's sections for the next try.

    The project's own definition of an old name may itself be what failed. So headers get a try before any
    definition, and a name that a failing line seems to define comes last.
    """
    lines = "".join(error.source_line for error in errors)
    defined = {found[1] for found in _DEFINITION.finditer(lines)}
    ranked: list[list[tuple[int, Section]]] = []
    for error in errors:
        names = list(_names_in(error, is_c=is_c))
        if _DECLARES_STATE.search(error.source_line) and not _DEFINES_STATE.search(lines):
            names.append("global_state")
        ranked.append([])
        for name in names:
            section = sections.by_name().get(name)
            if section and _flag_for(config, section)[1] not in command:
                is_header = name.startswith("<") or section.port == "implicit-includes"
                ranked[-1].append((2 if name in defined else 0 if is_header else 1, section))
    first = min((rank for found in ranked for rank, _ in found), default=0)
    return [[section for rank, section in found if rank == first] for found in ranked]


def _names_in(error: Error, *, is_c: bool) -> Iterator[str]:
    """Yield the sections' names that this error may be about."""
    first = error.text.partition("\n")[0]
    header = _MISSING_HEADER.search(first)
    if header:
        yield f"<{header[1] or header[2]}>"
    unknown = [
        f"{found.groupdict().get('scope', '')}::{found['name']}"
        for found in (pattern.search(first) for pattern in _UNKNOWN)
        if found
    ]
    yield from (_listed_as(name, is_c=is_c) for name in unknown)
    evidence = f"{error.text}\n{error.source_line}"
    yield from (name for pattern, name in SYMPTOMS.items() if re.search(pattern, evidence))
    if _UNKNOWN_SCOPE.search(first):
        # These may be known already, so they get a header, and never a definition.
        nearby = filter(None, (_listed_as(one, is_c=is_c) for one in re.findall(r"\w+(?:::\w+)+", evidence)))
        yield from (name for name in nearby if sections.by_name()[name].port == "implicit-includes")


def _listed_as(name: str, *, is_c: bool) -> str:
    # Without the inline namespaces that name a version of the library.
    scope, _, last = re.sub(r"::(_V_|CUB_|THRUST_|__)\w+(?=::)", "", name).lstrip(":").rpartition("::")
    scopes = [scope] if is_c else [scope, *_ALSO_IN.get(scope, ())]
    return next(filter(sections.by_name().__contains__, (f"{one}::{last}".lstrip(":") for one in scopes)), "")


def _with_newer_standard(error: str, command: list[str]) -> list[str]:
    needed = _NEEDS_STANDARD.search(error)
    if not needed:
        return command
    year = int(needed[1] or 17)

    def raised(found: re.Match[str]) -> str:
        return f"{found[1]}++{year}" if int(_STANDARD_YEARS.get(found[2], found[2])) < year else found[0]

    if needed[1] and not any(map(_STANDARD.search, command[1:])):
        return [*command, f"-std=c++{year}"]
    return [command[0], *(_STANDARD.sub(raised, word) for word in command[1:])]


def _allowing_deprecated(config: Config, error: str, command: list[str]) -> list[str]:
    flag = "-Wno-error=deprecated-declarations"
    flag = f"-Xcompiler={flag}" if command[0].endswith("nvcc") else flag
    return (
        [*command, flag] if "[-Werror=deprecated-declarations]" in error and flag not in command else command
    )


def _without_library(config: Config, error: str, command: list[str]) -> list[str]:
    removed = {f"-l{name}" for name in _REMOVED_LIBRARY.findall(error)}
    return [word for word in command if word not in removed]


def _with_folders_of_project(config: Config, error: str, command: list[str]) -> list[str]:
    """Before torch used ninja, a compile ran in the project's folder, where a relative -I was meant."""
    header, source = _MISSING_HEADER.search(error), Path(source_of(command[1:]) or "")
    relative = [folder for folder in attached(command, "-I") if not Path(folder).is_absolute()]
    if not header or not source.is_absolute():
        return command
    project = next((above for above in source.parents if (above / "setup.py").is_file()), None)
    if not project or not any((project / one / (header[1] or header[2])).is_file() for one in relative):
        return command
    return [*command, *(flag for flag in (f"-I{project / one}" for one in relative) if flag not in command)]


def _with_nvtx(config: Config, error: str, command: list[str]) -> list[str]:
    """A toolkit from conda-forge has no NVTX, and torch's copy lies beside its headers."""
    flag = f"-I{config.layout.cuda_home}/include"
    return [*command, flag] if "error: nvtx3/" in error and flag not in command else command


_FLAG_PORTS = {
    "cuda-names": _with_nvtx,
    "relative-includes": _with_folders_of_project,
    "deprecation-errors": _allowing_deprecated,
    "removed-libraries": _without_library,
}


def with_kernels_shown(config: Config, command: list[str], said: str, scratch: Path) -> Ported:
    """Link copies of the objects, in which a kernel template's stub is weak as it was before CUDA 13."""
    objects = [word for word in command if word.endswith(".o") and Path(word).is_file()]
    if not re.search(r"hidden symbol .* isn't defined|undefined (hidden symbol|reference to)", said):
        return Ported(command, {})

    def symbols(file: str, kind: str) -> set[str]:
        listed = subprocess.run([config.layout.tools / "nm", "-P", file], capture_output=True, check=False)
        return set(re.findall(rf"(?m)^(_Z\w+) {kind}\b", listed.stdout.decode(errors="replace")))

    wanted = set().union(*(symbols(file, "U") for file in objects))
    copies = {}
    for number, file in enumerate(objects):
        hidden = sorted(wanted & symbols(file, "t"))
        if hidden:
            copies[file] = str(scratch / f"{number}-{Path(file).name}")
            # In two runs, since objcopy weakens only what is global already.
            for verb, read in (("globalize", file), ("weaken", copies[file])):
                changes = [f"--{verb}-symbol={name}" for name in hidden]
                subprocess.run([config.layout.tools / "objcopy", *changes, read, copies[file]], check=False)
    places = {"template-kernels": [Path(file).name for file in copies]} if copies else {}
    return Ported([copies.get(word, word) for word in command], places)
