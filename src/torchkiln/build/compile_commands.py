"""Write `compile_commands.json` for clangd, which knows neither nvcc's flags nor our gcc's headers."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torchkiln import report
from torchkiln.build.masking import Masker
from torchkiln.inject import reports
from torchkiln.inject.compiler.arguments import attached, values
from torchkiln.inject.config import Config
from torchkiln.model import archs
from torchkiln.store import atomic
from torchkiln.toolchain import compilers

FILE = "compile_commands.json"
# The options that clang has too, and nvcc's long names for them.
_KEPT = {option: option for option in ("-I", "-isystem", "-iquote", "-idirafter", "-include", "-D", "-U")} | {
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--pre-include": "-include",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
}


def write(config: Config, project: Path, masker: Masker) -> None:
    """Add this build's compiles to the file, without the flags that hold a masked value."""
    if (project / FILE).is_symlink():
        report.info(f"{FILE} is a link of yours, so it stays as it is")
        return
    entries = {}
    with suppress(OSError, ValueError, LookupError, TypeError):
        entries = {one["file"]: one for one in json.loads((project / FILE).read_bytes())}
    system = list(_system_flags(config))
    for call in reports.calls(config.layout.calls):
        if call.source and call.command and not call.is_trial:
            flags = (flag for flag in _flags(call.command) if masker.mask(flag) == flag)
            arguments = [*_clang(config, call), *flags, *system, "-c", call.source]
            entries[call.source] = {"directory": str(project), "file": call.source, "arguments": arguments}
    current = [entry for file, entry in sorted(entries.items()) if Path(project, file).exists()]
    atomic.write_json(project / FILE, current)


def _clang(config: Config, call: reports.Call) -> list[str]:
    if call.source.endswith(".c"):
        return ["clang"]
    if not call.source.endswith(".cu"):
        return ["clang++"]
    arch = archs.bare(config.cuda.archs[-1]).replace(".", "")
    options = [f"--cuda-path={config.layout.cuda_home}", f"--cuda-gpu-arch=sm_{arch}", "--cuda-host-only"]
    return [
        "clang++",
        "-xcuda",
        *options,
        "-nocudalib",
        "--no-cuda-version-check",
        "-Wno-unknown-cuda-version",
    ]


def _flags(command: list[str]) -> Iterator[str]:
    """Yield the flags that decide what the code means. Macros keep their order."""
    yield from (f"-std={standard}" for standard in values(command, ("-std", "--std"))[-1:])
    for word, following in zip(command, [*command[1:], ""], strict=True):
        for option, clangs in _KEPT.items():
            if word.startswith(option):
                yield clangs + attached([word, following], option)[0]
    if any("-fopenmp" in word for word in command):
        yield "-fopenmp"


def _system_flags(config: Config) -> Iterator[str]:
    yield "-nostdlibinc"
    for folder in compilers.include_folders(Path(config.programs["g++"])):
        # gcc's own intrinsics must come after clang's, and the C library after both.
        yield f"{'-isystem' if 'c++' in folder.parts else '-idirafter'}{folder}"
