"""The flags that the toolchain adds to a compile, and those that it takes away."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from pathlib import Path

from ..config import Config
from . import archs
from .arguments import attached, links, source_of, without

NATIVE = re.compile(r"-m(?:arch|tune|cpu)=native\b")
_RESPONSE_FILE = re.compile(r"(?:@|--options-file=|-optf=)(.+)")
_NAMES_A_FILE = (["--options-file"], ["-optf"])
_SHARED_CUDA_LIBRARY = re.compile(r"cu(dart|blas|blasLt|dnn|fft|rand|solver|sparse)|nvrtc|nccl")
NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def expanded(arguments: list[str], kind: str) -> list[str]:
    """Add the flags of response files and of nvcc's variables, since some of them may have to change."""
    words: list[str] = []
    for word in arguments:
        named = _RESPONSE_FILE.fullmatch(f"{words[-1]}={word}" if words[-1:] in _NAMES_A_FILE else word)
        text = os.fsdecode(Path(named[1]).read_bytes()) if named and Path(named[1]).is_file() else None
        # Compilers differ from the shell in what a backslash means.
        if text is None or ("\\" in text and not NATIVE.search(text)) or not _splits(text):
            words.append(word)
        else:
            words = [*(words[:-1] if words[-1:] in _NAMES_A_FILE else words), *shlex.split(text)]
    if kind == "nvcc":
        before, after = (_split_variable(name) for name in NVCC_VARIABLES)
        return [*before, *words, *after]
    return words


def _splits(text: str) -> bool:
    try:
        shlex.split(text)
    except ValueError:
        return False
    return True


def rejoined(arguments: list[str]) -> list[str]:
    """Mend a folder that a shell has split at its spaces, since torch 2.11 leaves its own unquoted."""
    for start, word in enumerate(arguments):
        if word.startswith(("-L/", "-I/")):
            rest = itertools.takewhile(lambda one: one[:1] not in ("-", "/"), arguments[start + 1 :])
            for count, whole in enumerate(itertools.accumulate([word, *rest], "{} {}".format)):
                if count and "/" in arguments[start + count] and os.path.isdir(whole[2:]):  # noqa: PTH112
                    return [*arguments[:start], whole, *rejoined(arguments[start + count + 1 :])]
    return arguments


def _split_variable(name: str) -> list[str]:
    """Take a variable's flags from nvcc, unless it has quotes, which nvcc reads in its own way."""
    text = os.environ.get(name, "")
    if re.search(r"[\\\"']", text) and "native" not in text:
        return []
    return shlex.split(os.environ.pop(name, ""))


def without_native(config: Config, arguments: list[str]) -> list[str]:
    """Replace `native` by the CPU baseline, also inside a word, as after `-Xcompiler`."""
    if not config.cpu.baseline:
        return arguments
    baseline = f"-march={config.cpu.baseline}"
    return [
        NATIVE.sub(lambda flag: baseline if "arch" in flag[0] else "-mtune=generic", w) for w in arguments
    ]


def for_gcc(config: Config, arguments: list[str]) -> list[str]:
    # gcc knows the baselines by name only from version 11 on. nvcc's calls of gcc come through here too.
    spelled = {f"-march={config.cpu.baseline}": config.cpu.flags}
    portable = [flag for word in arguments for flag in spelled.get(word, [word])]
    before = config.link_flags if links(arguments) else ()
    after = _run_paths(config, arguments) if links(arguments) else ()
    # A header that is precompiled, or text on stdin, includes files too.
    compiles = source_of(arguments) or (
        not config.project.source and any(word[:2] == "-x" for word in arguments)
    )
    return [*before, *portable, *after, *(config.flags if compiles else ())]


def _run_paths(config: Config, arguments: list[str]) -> list[str]:
    """Lead a program to CUDA's shared libraries. An extension needs none, since torch has loaded them."""
    by_path = (Path(word).name[3:].partition(".so")[0] for word in arguments if ".so" in word)
    libraries = [*attached(arguments, "-l"), *by_path]
    is_extension = "-shared" in arguments and (config.project.source or "c10" in libraries)
    is_needed = not is_extension and any(map(_SHARED_CUDA_LIBRARY.fullmatch, libraries))
    # The older kind of path also serves the libraries that those need.
    paths = [f"-Wl,--disable-new-dtags,-rpath,{folder}" for folder in config.cuda.library_folders]
    has_runtime = "-shared" not in arguments and any(
        word.startswith(("-fsanitize", "-fopenmp")) for word in arguments
    )
    runtime = [f"-Wl,-rpath,{config.runtime_folder}"] if has_runtime and config.runtime_folder else []
    return [*(paths if is_needed else ()), *runtime]


def for_nvcc(config: Config, arguments: list[str], detected: str | None) -> archs.NvccCall:
    # nvcc then finds our gcc on PATH.
    arguments = [*without(arguments, ("-ccbin", "--compiler-bindir")), *config.cuda.flags]
    source = source_of(arguments) or ""
    has_archs = any(
        re.match(r"-+(arch|gpu-architecture|gencode|generate-code)\b", word) for word in arguments
    )
    if source.endswith("CMakeCUDACompilerABI.cu"):
        arguments += ["-include", str(config.layout.cmake_gpus)]
    if "CMakeCUDACompilerId" in source or not (source or has_archs):
        return archs.NvccCall(arguments)
    return archs.with_archs(arguments, config.cuda, detected)
