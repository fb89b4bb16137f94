"""Stands in front of gcc and nvcc: compiler_shim.py CONFIG PROGRAM ARGUMENT...

It holds each compile to one pool of cores and memory, runs it through ccache, gives nvcc the cell's
archs, and keeps a copy of whatever is linked, which later proves where a library came from.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any

_NESTED = "TORCHKILN_INSIDE_SHIM"
_SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|cu|C|ptx)$")
_NO_LINK = {"-c", "-E", "-S", "-M", "-MM", "-fsyntax-only"}
_NVCC_COMPILES = {"-c", "--compile", "-dc", "--device-c"}
_COMPILER_VARIABLE = re.compile(r"NVCC_|CUDAFE_|PTXAS_|OPENCC_|CICC_|GCC_|COMPILER_PATH$|INCLUDES$")
_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"\n]+)', re.MULTILINE)
_GENCODE = ("-gencode", "--generate-code")
_ARCH_OPTIONS = (*_GENCODE, "-arch", "--gpu-architecture")


def main(config: dict[str, Any], program: str, arguments: list[str]) -> int:
    nested = _NESTED in os.environ
    os.environ[_NESTED] = "1"
    is_nvcc = program == "nvcc"
    source = next((word for word in arguments if _SOURCE.match(word)), None)
    links = not is_nvcc and _NO_LINK.isdisjoint(arguments) and any(word[:1] != "-" for word in arguments)
    if is_nvcc:
        # nvcc then finds the cell's gcc on PATH, and ccache sees no path of this build.
        arguments = _without(arguments, ("-ccbin", "--compiler-bindir"))
        if source and not _is_probe(source):
            arguments = with_archs(arguments, config["archs"], config["keep_archs"])
    else:
        arguments = [
            *(config["link_flags"] if links else ()),
            *arguments,
            *(config["flags"] if source else ()),
        ]
    command = [config["programs"][program], *arguments]
    if source and not nested:
        cacheable = not _NVCC_COMPILES.isdisjoint(arguments)
        status = _compile(config, command, source, "nvcc" if is_nvcc else "gcc", cacheable)
    else:
        status = subprocess.call(command)
    output = Path(_value(arguments, "-o") or "a.out")
    if links and status == 0 and output.is_file():
        shutil.copyfile(output, Path(config["linked"], os.urandom(8).hex()))
    return status if status >= 0 else 128 - status


def with_archs(arguments: list[str], archs: list[str], keep: bool) -> list[str]:
    """Supply the cell's archs where torch dropped them, and drop hard-coded ones that it cannot use."""
    if not any(word.partition("=")[0] in _ARCH_OPTIONS for word in arguments):
        return arguments + [flag for arch in archs for flag in _gencode_flags(arch)]
    if keep or not archs:
        return arguments
    majors = {arch.partition(".")[0] for arch in archs}
    given = _values(arguments, _GENCODE)
    useful = [
        value
        for value in given
        if "compute_" in value.partition("code=")[2] or majors.intersection(re.findall(r"sm_(\d+)\d", value))
    ]
    # A file with none of the cell's archs is written for one GPU alone, and stays as it is.
    if not useful or useful == given:
        return arguments
    return _without(arguments, _GENCODE) + [f"-gencode={value}" for value in useful]


def _gencode_flags(arch: str) -> list[str]:
    number = arch.partition("+")[0].replace(".", "")
    codes = ["sm", "compute"] if arch.endswith("+PTX") else ["sm"]
    return [f"-gencode=arch=compute_{number},code={code}_{number}" for code in codes]


def _is_probe(source: str) -> bool:
    return "CMakeCUDACompilerId" in source


def _compile(config: dict[str, Any], command: list[str], source: str, kind: str, cacheable: bool) -> int:
    identity = config["identities"][kind] + unseen_inputs(command, source, config["source"], kind)
    held = [_wait_for_twin(config, identity, command)] if cacheable else []
    held += _wait_for_room(config["pool"], config["pool"]["costs"][kind])
    statistics = Path(config["compiles"], os.urandom(8).hex())
    variables = dict(os.environ, CCACHE_STATSLOG=str(statistics), CCACHE_COMPILERCHECK=identity)
    started = time.monotonic()
    status = subprocess.call([config["ccache"], *command] if cacheable else command, env=variables)
    seconds = time.monotonic() - started
    cached = statistics.exists() and "_cache_hit" in statistics.read_text()
    entry = {"source": Path(source).name, "seconds": seconds, "cached": cached}
    if config["weigh_headers"] and status == 0 and cacheable and not cached:
        entry["header"], entry["header_share"] = heaviest_header(_preprocessed(command), config["source"])
    statistics.with_suffix(".json").write_text(json.dumps(entry))
    for file in held:
        file.close()
    return status


def unseen_inputs(command: list[str], source: str, project: str, kind: str) -> str:
    """A hash of what changes the object, but not ccache's key.

    Compilers read flags from variables. And ccache preprocesses a .cu file once, where nvcc does so for
    the host and for each arch, so it misses whatever an `#if __CUDA_ARCH__` hides.
    """
    inputs = sorted(f"{name}={value}" for name, value in os.environ.items() if _COMPILER_VARIABLE.match(name))
    if kind == "nvcc":
        inputs += _attached(command, "-D") + _attached(command, "-U")
        folders = [Path(folder) for option in ("-I", "-isystem") for folder in _attached(command, option)]
        files = [Path(source).resolve()]
        for file in files:
            inputs.append(file.read_text("latin-1") if file.is_file() else "")
            for name in _INCLUDE.findall(inputs[-1]):
                near = (folder / name for folder in (file.parent, *folders))
                found = (path.resolve() for path in near if path.is_file())
                files += [path for path in found if str(path).startswith(project) and path not in files]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def _attached(arguments: list[str], option: str) -> list[str]:
    """The values of an option that is written `-Dx` or `-D x`."""
    pairs = zip(arguments, [*arguments[1:], ""])
    return [
        word[len(option) :].lstrip("=") or following for word, following in pairs if word.startswith(option)
    ]


def _wait_for_twin(config: dict[str, Any], identity: str, command: list[str]) -> IO[str]:
    """Cells that start together would all miss the cache on the same file, so the later ones wait for it."""
    call = json.dumps([identity, config["torch"], [word.replace(config["work"], "") for word in command]])
    # Few names, so that the files do not pile up. A chance match only makes one job wait.
    name = "twin" + hashlib.sha256(call.encode()).hexdigest()[:3]
    folder = Path(config["pool"]["folder"])
    turn = (folder / name).open("a")
    fcntl.flock(turn, fcntl.LOCK_EX)
    return turn


def _wait_for_room(pool: dict[str, Any], memory: int) -> list[IO[str]]:
    """Take one core and some units of memory, each a locked file. Jobs wait in line, so none starves."""
    folder = Path(pool["folder"])
    # A line for each MAX_JOBS, or a build that is held to one core would keep the others from the rest.
    core = _take(folder, "core", pool["cores"], 1, line=f"core-line{pool['cores']}")
    return core + _take(folder, "memory", pool["memory"], min(memory, pool["memory"]), line="memory-line")


def _take(folder: Path, name: str, total: int, wanted: int, line: str) -> list[IO[str]]:
    with (folder / line).open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        return _poll(folder, name, total, wanted)


def _poll(folder: Path, name: str, total: int, wanted: int) -> list[IO[str]]:
    held: list[IO[str]] = []
    while True:
        for number in range(total):
            file = (folder / f"{name}{number}").open("a")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                continue
            held.append(file)
            if len(held) == wanted:
                return held
        time.sleep(0.02)


def _preprocessed(command: list[str]) -> str:
    words = _without(command, ("-o", "-MF", "-MT", "--dependency-output", *_GENCODE))
    dropped = {"-MD", "-MMD", "--generate-dependencies-with-compile", *_NVCC_COMPILES}
    done = subprocess.run(
        [*(word for word in words if word not in dropped), "-E"], capture_output=True, check=False
    )
    return done.stdout.decode(errors="replace")


def heaviest_header(preprocessed: str, project: str) -> tuple[str | None, float]:
    """Of the outside headers that the project's own files include, the one with most of the code."""
    weights: dict[str | None, int] = {}
    stack: list[str | None] = [None]
    for line in preprocessed.splitlines():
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


def _values(arguments: list[str], options: tuple[str, ...]) -> list[str]:
    found = []
    for word, following in zip(arguments, [*arguments[1:], ""]):
        option, equals, value = word.partition("=")
        if option in options:
            found.append(value if equals else following)
    return found


def _value(arguments: list[str], option: str) -> str | None:
    return next(reversed(_values(arguments, (option,))), None)


def _without(arguments: list[str], options: tuple[str, ...]) -> list[str]:
    return [
        word
        for earlier, word in zip(["", *arguments], arguments)
        if earlier not in options and word.partition("=")[0] not in options
    ]


if __name__ == "__main__":
    sys.exit(main(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2], sys.argv[3:]))
