"""Demangle the C++ names on stdin, one a line, with libstdc++'s own demangler."""

import ctypes
import resource
import sys


def main() -> None:
    # A damaged name can expand without end.
    resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    for name in sys.stdin.buffer.read().split(b"\n"):
        plain = demangle(name, None, None, None) if name.startswith(b"_Z") else None
        sys.stdout.buffer.write((plain or name)[:2000] + b"\n")


if __name__ == "__main__":
    main()
