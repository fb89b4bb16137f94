"""gcc against a pinned glibc, and the build tools beside it."""

import re
from dataclasses import dataclass
from pathlib import Path

from torchkiln import process
from torchkiln.model import manylinux
from torchkiln.model.platforms import LINUX_64, Platform
from torchkiln.model.records import Substitution
from torchkiln.store import atomic
from torchkiln.toolchain import conda

OLD_RUNTIME = "old-libstdcxx"


@dataclass(frozen=True)
class Gcc:
    prefix: Path
    version: str
    glibc: str
    target: Platform
    substitutions: tuple[Substitution, ...]

    def program(self, name: str) -> Path:
        return self.prefix / "bin" / f"{self.target.triple}-{name}"


def gcc_request(major: int, glibc: str, target: Platform) -> conda.Request:
    # Not every major release has both a cross compiler and a native one for Arm.
    versions = f"={major}" if target == LINUX_64 else f" >={major - 1},<{major + 1}"
    specs = (f"gxx_impl_{target.subdir}{versions}", f"sysroot_{target.subdir}={glibc}")
    return conda.Request(f"gcc{major}-glibc{glibc}" + (target.suffix if target.is_foreign else ""), specs)


def gcc(major: int, glibc: str, target: Platform) -> Gcc:
    def finish(folder: Path) -> None:
        _drop_rpath(folder)
        _write_old_runtime(Gcc(folder, str(major), glibc, target, ()))

    prefix = conda.prefix(gcc_request(major, glibc, target), finish)
    return Gcc(prefix.path, prefix.versions[f"gxx_impl_{target.subdir}"], glibc, target, prefix.substitutions)


def _drop_rpath(prefix: Path) -> None:
    """conda-forge's gcc writes its own folder into every library, which would tie the bytes to this cache."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        library_folder = re.escape(f"{prefix}/lib")
        atomic.write(specs, re.sub(rf"-rpath {library_folder}\b", "", specs.read_text()))


def _write_old_runtime(gcc: Gcc) -> None:
    """Let a new gcc make libraries for an old libstdc++, as manylinux's own compilers do.

    Links see a stub that offers only the allowed symbols, and take newer ones from the static library.
    """
    compiler = gcc.program("g++")
    shared, static = (
        process.run([compiler, f"-print-file-name=libstdc++.{suffix}"]).stdout.strip()
        for suffix in ("so", "a")
    )
    listing = process.run([gcc.program("readelf"), "--dyn-syms", "--wide", shared]).stdout
    assembly = []
    versions: dict[str, list[str]] = {}
    pattern = r"^\s*\d+: \w+\s+(\w+) (FUNC|OBJECT|TLS)\s+\w+\s+\w+\s+\d+ (\w+)@@([A-Z]+)_([\d.]+)$"
    for size, kind, name, family, version in re.findall(pattern, listing, re.MULTILINE):
        if manylinux.allows(gcc.glibc, family, version):
            versions.setdefault(f"{family}_{version}", []).append(name)
            section = {"FUNC": ".text", "OBJECT": ".data", "TLS": '.section .tdata,"awT"'}[kind]
            length = 1 if kind == "FUNC" else int(size, 0)
            assembly.append(
                f"{section}\n.balign 16\n.globl {name}\n.type {name}, STT_{kind}\n"
                f".size {name}, {length}\n{name}: .zero {length}\n"
            )
    folder = gcc.prefix / OLD_RUNTIME
    atomic.write(folder / "stub.s", "".join(assembly) + '.section .note.GNU-stack,"",@progbits\n')
    atomic.write(
        folder / "stub.map", "".join(f"{v} {{ {'; '.join(names)}; }};\n" for v, names in versions.items())
    )
    flags = ["-shared", "-nostdlib", "-Wl,-soname,libstdc++.so.6", "-Wl,--version-script=stub.map"]
    process.run([compiler, *flags, "stub.s", "-o", "stub.so"], cwd=folder, env={"PATH": "/usr/bin:/bin"})
    atomic.write(folder / "libstdc++.so", f'INPUT("{folder}/stub.so" "{static}")\n')
