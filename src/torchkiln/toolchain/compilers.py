"""gcc against a pinned glibc, and the build tools beside it."""

import re
from dataclasses import dataclass
from pathlib import Path

from torchkiln import process
from torchkiln.model import Substitution
from torchkiln.store import atomic
from torchkiln.toolchain import conda
from torchkiln.variants import table

TRIPLE = "x86_64-conda-linux-gnu"
BUILD_TOOLS = conda.Request("ccache-and-ninja", ("ccache=4.11", "ninja", "make"))
OLD_RUNTIME = "old-libstdcxx"

# The newest C++ runtime symbols that each manylinux policy allows.
_RUNTIME_LIMITS: dict[str, dict[str, tuple[int, ...]]] = {
    "2.17": {"GLIBCXX": (3, 4, 19), "CXXABI": (1, 3, 7)},
    "2.28": {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)},
}


@dataclass(frozen=True)
class Gcc:
    prefix: Path
    version: str
    glibc: str
    substitutions: tuple[Substitution, ...]

    def program(self, name: str) -> Path:
        return self.prefix / "bin" / f"{TRIPLE}-{name}"


def gcc_request(major: int, glibc: str) -> conda.Request:
    return conda.Request(
        f"gcc{major}-glibc{glibc}", (f"gxx_impl_linux-64={major}", f"sysroot_linux-64={glibc}")
    )


def gcc(major: int, glibc: str) -> Gcc:
    def finish(folder: Path) -> None:
        _drop_rpath(folder)
        _write_old_runtime(folder, _RUNTIME_LIMITS[glibc])

    prefix = conda.prefix(gcc_request(major, glibc), finish)
    return Gcc(prefix.path, prefix.versions["gxx_impl_linux-64"], glibc, prefix.substitutions)


def _drop_rpath(prefix: Path) -> None:
    """conda-forge's gcc writes its own folder into every library, which would tie the bytes to this cache."""
    for specs in prefix.glob(f"lib/gcc/{TRIPLE}/*/specs"):
        library_folder = re.escape(f"{prefix}/lib")
        atomic.write(specs, re.sub(rf"-rpath {library_folder}\b", "", specs.read_text()))


def _write_old_runtime(prefix: Path, limits: dict[str, tuple[int, ...]]) -> None:
    """Let a new gcc make libraries for an old libstdc++, as manylinux's own compilers do.

    Links see a stub that offers only the allowed symbols, and take newer ones from the static library.
    """
    compiler = prefix / "bin" / f"{TRIPLE}-g++"
    shared, static = (
        process.run([compiler, f"-print-file-name=libstdc++.{suffix}"]).stdout.strip()
        for suffix in ("so", "a")
    )
    listing = process.run([prefix / "bin" / f"{TRIPLE}-readelf", "--dyn-syms", "--wide", shared]).stdout
    assembly = []
    versions: dict[str, list[str]] = {}
    pattern = r"^\s*\d+: \w+\s+(\w+) (FUNC|OBJECT|TLS)\s+\w+\s+\w+\s+\d+ (\w+)@@([A-Z]+)_([\d.]+)$"
    for size, kind, name, family, version in re.findall(pattern, listing, re.MULTILINE):
        if table.numbers(version) <= limits[family]:
            versions.setdefault(f"{family}_{version}", []).append(name)
            section = {"FUNC": ".text", "OBJECT": ".data", "TLS": '.section .tdata,"awT"'}[kind]
            length = 1 if kind == "FUNC" else int(size, 0)
            assembly.append(
                f"{section}\n.balign 16\n.globl {name}\n.type {name}, STT_{kind}\n"
                f".size {name}, {length}\n{name}: .zero {length}\n"
            )
    folder = prefix / OLD_RUNTIME
    atomic.write(folder / "stub.s", "".join(assembly) + '.section .note.GNU-stack,"",@progbits\n')
    atomic.write(
        folder / "stub.map", "".join(f"{v} {{ {'; '.join(names)}; }};\n" for v, names in versions.items())
    )
    flags = ["-shared", "-nostdlib", "-Wl,-soname,libstdc++.so.6", "-Wl,--version-script=stub.map"]
    process.run([compiler, *flags, "stub.s", "-o", "stub.so"], cwd=folder, env={"PATH": "/usr/bin:/bin"})
    atomic.write(folder / "libstdc++.so", f'INPUT("{folder}/stub.so" "{static}")\n')
