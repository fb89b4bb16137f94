"""gcc against a pinned glibc, and the build tools beside it."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import process
from torchkiln.model import manylinux
from torchkiln.model.platforms import LINUX_64, Platform
from torchkiln.model.records import Substitution
from torchkiln.store import atomic
from torchkiln.toolchain import conda

BINUTILS = ("ar", "as", "ld", "nm", "objcopy", "objdump", "ranlib", "readelf", "strip")
_OLD_RUNTIME = "old-libstdcxx"


@dataclass(frozen=True)
class Gcc:
    programs: dict[str, Path]  # "gcc", "g++" and the binutils
    version: str
    glibc: str
    identity: str
    folders: tuple[Path, ...] = ()  # of its own headers, if they lie outside the cache
    link_flags: tuple[str, ...] = ()
    substitutions: tuple[Substitution, ...] = ()


def in_conda_prefix(prefix: Path, version: str, glibc: str, target: Platform) -> Gcc:
    programs = {name: prefix / "bin" / f"{target.triple}-{name}" for name in ("gcc", "g++", *BINUTILS)}
    link_flags = (f"-L{prefix / _OLD_RUNTIME}", "-Wl,--exclude-libs,libstdc++.a")
    return Gcc(programs, version, glibc, prefix.name, link_flags=link_flags)


def include_folders(cxx: Path) -> list[Path]:
    """Return the folders that a compiler searches by itself, in order."""
    said = process.run([cxx, "-E", "-v", "-x", "c++", "/dev/null"], env={"PATH": "/usr/bin:/bin"}).stderr
    listed = said.partition("<...> search starts here:")[2].partition("End of search list")[0]
    return [Path(line.strip()).resolve() for line in listed.strip().splitlines()]


def system_libraries(platform: Platform) -> str:
    """Return the flag that searches the system's libraries after the sysroot's."""
    folders = ("lib64", f"lib/{platform.machine}-linux-gnu", "lib")
    return "-Wl,-Y," + ":".join(f"{root}/{folder}" for root in ("/usr/local", "/usr") for folder in folders)


def gcc_request(major: int, glibc: str, target: Platform) -> conda.Request:
    # Not every major release has both a cross compiler and a native one for Arm.
    versions = f"={major}" if target == LINUX_64 else f" >={major - 1},<{major + 1}"
    specs = (f"gxx_impl_{target.subdir}{versions}", f"sysroot_{target.subdir}={glibc}")
    return conda.Request(f"gcc{major}-glibc{glibc}" + (target.suffix if target.is_foreign else ""), specs)


def gcc(major: int, glibc: str, target: Platform) -> Gcc:
    def finish(folder: Path) -> None:
        _drop_rpath(folder)
        _write_old_runtime(in_conda_prefix(folder, str(major), glibc, target), folder / _OLD_RUNTIME)

    prefix = conda.prefix(gcc_request(major, glibc, target), finish)
    found = in_conda_prefix(prefix.path, prefix.versions[f"gxx_impl_{target.subdir}"], glibc, target)
    return replace(found, substitutions=prefix.substitutions)


def _drop_rpath(prefix: Path) -> None:
    """conda-forge's gcc writes its own folder into every library, which would tie the bytes to this cache."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        library_folder = re.escape(f"{prefix}/lib")
        atomic.write(specs, re.sub(rf"-rpath {library_folder}\b", "", specs.read_text()))


def _write_old_runtime(gcc: Gcc, folder: Path) -> None:
    """Let a new gcc make libraries for an old libstdc++, as manylinux's own compilers do.

    Links see a stub that offers only the allowed symbols, and take newer ones from the static library.
    """
    compiler = gcc.programs["g++"]
    shared, static = (
        process.run([compiler, f"-print-file-name=libstdc++.{suffix}"]).stdout.strip()
        for suffix in ("so", "a")
    )
    listing = process.run([gcc.programs["readelf"], "--dyn-syms", "--wide", shared]).stdout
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
    atomic.write(folder / "stub.s", "".join(assembly) + '.section .note.GNU-stack,"",@progbits\n')
    atomic.write(
        folder / "stub.map", "".join(f"{v} {{ {'; '.join(names)}; }};\n" for v, names in versions.items())
    )
    flags = ["-shared", "-nostdlib", "-Wl,-soname,libstdc++.so.6", "-Wl,--version-script=stub.map"]
    process.run([compiler, *flags, "stub.s", "-o", "stub.so"], cwd=folder, env={"PATH": "/usr/bin:/bin"})
    atomic.write(folder / "libstdc++.so", f'INPUT("{folder}/stub.so" "{static}")\n')
