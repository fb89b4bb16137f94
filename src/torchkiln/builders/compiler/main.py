"""One call of gcc or nvcc: CONFIG PROGRAM ARGUMENT..."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from torchkiln.builders.compiler import flags
from torchkiln.builders.compiler.arguments import (
    DEPENDENCY_FILE,
    OUTPUT,
    attached,
    inputs_of,
    last_value,
    links,
    source_of,
)
from torchkiln.builders.compiler.folders import Folders
from torchkiln.builders.compiler.toolkits import Toolkits

_NESTED = "TORCHKILN_INSIDE_SHIM"
_CPU_FLAG = re.compile(r"(?<![^\s,='\"])-m(?!axrreg|inblocks|axntid)[a-z][\w.=-]*")
_ONLY_PREPROCESSES = {"-E", "-M", "-MM", "--preprocess", "--generate-dependencies"}
_MAKES_NO_PROGRAM = re.compile(
    r"(?<!\S)--?(shared|r|dc|dlink|device-c|device-link|compile|lib|ptx|cubin|fatbin)\b"
)


def main() -> int:
    config, program = json.loads(Path(sys.argv[1]).read_text()), sys.argv[2]
    config["file"] = sys.argv[1]
    is_nested = _NESTED in os.environ
    os.environ[_NESTED] = "1"
    kind = "nvcc" if program == "nvcc" else "gcc"
    given = flags.expanded(sys.argv[3:], kind)
    call: dict[str, Any] = {"compiler": kind, "native": sorted(set(flags.NATIVE.findall(" ".join(given))))}
    given, call["named_a_toolkit"] = Toolkits(config).redirect(flags.without_native(config, given))
    if kind == "nvcc":
        detected = config["gpu"] if Path(config["asked"], "gpu").exists() else None
        arguments, call["adjustment"], call["hard_coded"] = flags.for_nvcc(config, given, detected)
    else:
        arguments = flags.for_gcc(config, given)
    command = [config["programs"][program], *arguments]
    status = subprocess.call(command) if is_nested else _run_for_the_project(config, command, given, call)
    output = Path(last_value(given, OUTPUT) or "a.out")
    if kind == "gcc" and links(given) and status == 0 and output.is_file():
        # This copy later proves where a library came from.
        shutil.copyfile(output, Path(config["linked"], f"{os.urandom(8).hex()}-{output.name}"))
    return status if status >= 0 else 128 - status


def _run_for_the_project(
    config: dict[str, Any], command: list[str], given: list[str], call: dict[str, Any]
) -> int:
    # Not at the top, since nvcc calls gcc several times for each file, and those calls need none of it.
    from torchkiln.builders.compiler import compiling, ways

    source, kind, output = source_of(given), call["compiler"], last_value(given, OUTPUT)
    call.update(
        source=source and os.path.realpath(source),
        output=output and os.path.realpath(output),
        is_trial=_is_trial(config, source or output or "a.out", given),
        makes_a_program=links(given) and not _MAKES_NO_PROGRAM.search(" ".join(given)),
        by_build_tool="MAKELEVEL" in os.environ or ".dir/" in (output or ""),
        cpu_flags=_CPU_FLAG.findall(" ".join(command[1:])),
        reads=_libraries_read(config, given) if links(given) else {},
    )
    nvcc = Toolkits(config).foreign_nvcc()
    if nvcc:
        call.update(source=nvcc, is_trial=False)
        status = compiling.refuse(call, f"{nvcc}:1: error: it is of another CUDA toolkit than this build's")
    elif source and _ONLY_PREPROCESSES.isdisjoint(given):
        if "-c" in given and not call["is_trial"] and ways.is_of_another_part(config, given, source, kind):
            return _leave_empty(config, given)
        status = compiling.Compilation(config, command, kind, call).run()
    else:
        status = compiling.run_noting_messages(command, call)
        if status and config["part"] and Path(config["asked"], "left-out").exists():
            return _leave_empty(config, given)
    call.update(failed=status != 0, said=call.get("said", "") if status else "", ended=time.time())
    call["target"] = [call["source"], call["output"], *(word for word in given if "EXTENSION_NAME=" in word)]
    compiling.write_report(Path(config["calls"], os.urandom(8).hex()), call)
    return status


def _leave_empty(config: dict[str, Any], arguments: list[str]) -> int:
    """For another part's file, or a link that needs one, so that the build goes on to this part's files."""
    Path(config["asked"], "left-out").touch()
    output = last_value(arguments, OUTPUT) or Path(source_of(arguments) or "a").stem + ".o"
    listing = last_value(arguments, DEPENDENCY_FILE)
    if listing:
        Path(listing).write_text(f"{output}:\n")
    return subprocess.call([config["programs"]["gcc"], "-c", "-x", "c", os.devnull, "-o", output])


def _is_trial(config: dict[str, Any], file: str, arguments: list[str]) -> bool:
    """Tell whether this is a small program by which a build tool tries the compiler."""
    name = os.path.realpath(file)
    # Outside the build's own folders, a path such as /tmp/library/a.cpp says nothing.
    folder = next((one for one in (config["source"], config["work"]) if name.startswith(f"{one}/")), name)
    is_named_so = re.search(r"/CMakeFiles/|/meson-private/|/tmp(\w{8})?/|/conftest\b", name[len(folder) :])
    in_trial = re.search(r"/CMakeFiles/(CMake(Tmp|Scratch)|[\d.]+/)", f"{Path.cwd()}/")
    reads_no_file = not (source_of(arguments) or any(map(os.path.isfile, inputs_of(arguments))))
    return bool(is_named_so or in_trial or reads_no_file or not _ONLY_PREPROCESSES.isdisjoint(arguments))


def _libraries_read(config: dict[str, Any], arguments: list[str]) -> dict[str, str]:
    """Hash what a link takes code from, apart from the toolchain's files and the objects just compiled."""
    folders = [*attached(arguments, "-L"), *filter(None, os.environ.get("LIBRARY_PATH", "").split(":"))]
    names = [word.rpartition("=")[2] for word in arguments if not word.endswith(".o")]
    names += [
        f"{one}/lib{name}.{kind}"
        for name in attached(arguments, "-l")
        for one in folders
        for kind in ("so", "a")
    ]
    source, toolchain = Folders([config["source"]]), Folders(config["toolchain"])
    files = {os.path.realpath(name) for name in filter(os.path.isfile, names)}
    return {
        file: hashlib.sha256(Path(file).read_bytes()).hexdigest()
        for file in files - {os.path.realpath(last_value(arguments, OUTPUT) or "")}
        if source.hold(file) or not toolchain.hold(file)
    }
