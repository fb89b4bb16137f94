"""Compiles one file with NVRTC: python nvrtc.py LIBRARY SOURCE OUTPUT [OPTION...].

A program of its own, because NVRTC compiles one file at a time in a process.
"""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path


def version(library: Path) -> tuple[int, int]:
    nvrtc = ctypes.CDLL(str(library))
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def main(library: str, source: str, output: str, *options: str) -> None:
    nvrtc = ctypes.CDLL(library)
    program = ctypes.c_void_p()
    text = Path(source).read_bytes()
    argv = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, source.encode(), 0, None, None):
        sys.exit(f"error: NVRTC could not read {source}")
    if nvrtc.nvrtcCompileProgram(program, len(options), argv):
        sys.exit(_fetch(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace"))
    if output.endswith(".ptx"):
        image = _fetch(nvrtc, program, "PTX").rstrip(b"\0")
    else:
        image = _fetch(nvrtc, program, "CUBIN")
    if not image:
        sys.exit(f"error: NVRTC made nothing for {output}")
    Path(output).write_bytes(image)


if __name__ == "__main__":
    main(*sys.argv[1:])
