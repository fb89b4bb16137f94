"""Check that each arch's code has every kernel and device variable that the host's code uses.

The host's pass has all of the project's text and every launch in torch's, so those are the plain build's.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Callable

from .arguments import last_value
from .commands import CompilePlainly, CompilerStep

# The body that nvcc gives a kernel template on the host. It writes a real one for each kernel that it made.
_PLACEHOLDER = "::cudaLaunchKernel(0, 0, 0, 0, 0, 0);"
_REFUSAL = 'asm(".error \\"a kernel is missing from the device code\\"");'
_REGISTERED = re.compile(r"__cudaRegisterEntry\([^;]*, (\w+), \(-?\d+\)\);|__shadow_var\((\w+),")
_DEVICE_VARIABLE = re.compile(r"\(\((?:device|constant|managed)\)\)[^;{}()=]*?(\w+)\s*[\[=;{]")


def compile_checked(front_ends: list[CompilerStep], output: Path, compile_host: Callable[[], None]) -> None:
    """Run `compile_host` after the front ends, or raise `CompilePlainly`."""
    archs = [step for step in front_ends if step.program == "cicc"]
    hosts = [step for step in front_ends if step not in archs]
    if not archs or len(hosts) != 1:
        raise CompilePlainly("nvcc's steps are not the known ones")
    stubs = " ".join(_read(_named(step, "--stub_file_name")) for step in archs)
    registered = {kernel or variable for kernel, variable in _REGISTERED.findall(stubs)}
    for step in archs:
        missing = registered.difference(re.findall(r"\w+", _read(step.files[-1])))
        if missing:
            raise CompilePlainly(f"{min(missing)} is missing from {step.files[-1].name}")
    _refuse_placeholders(_named(hosts[0], "--gen_c_file_name"))
    compile_host()
    # A variable that is no template has its text in every pass. An instance has a symbol on the host.
    names = set(_DEVICE_VARIABLE.findall(_read(hosts[0].files[-1])))
    instance = re.compile("|".join(rf"{len(name)}{name}I\w*E$" for name in names) or "(?!)")
    for symbol in set(re.findall(r"(?<=\0)_Z\w+(?=\0)", _read(output))) - registered:
        if instance.search(symbol):
            raise CompilePlainly(f"{symbol} is missing from the device code")


def _refuse_placeholders(host_code: Path) -> None:
    """Make the assembler fail if the host's code uses a kernel that nvcc gave only a placeholder body."""
    text = _read(host_code)
    if "__wrapper__device_stub_" in text and _PLACEHOLDER not in text:
        raise CompilePlainly("nvcc's host code is not of the known form")
    host_code.write_bytes(text.replace(_PLACEHOLDER, _REFUSAL).encode("latin-1"))


def _named(step: CompilerStep, option: str) -> Path:
    return Path(last_value(step.words, (option,)) or "")


def _read(file: Path) -> str:
    return file.read_bytes().decode("latin-1")
