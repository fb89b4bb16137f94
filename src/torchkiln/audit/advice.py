"""What to do about a library that would not load, by its cause."""

import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln import settings
from torchkiln.audit import names
from torchkiln.audit.context import AuditContext
from torchkiln.audit.environment import Environment
from torchkiln.binary import mangling
from torchkiln.formats import torches
from torchkiln.host import conda_prefix
from torchkiln.model.versions import numbers

# The newest version of each family that a release of gcc brings.
_GCC_BRINGS = {
    "GLIBCXX": {
        7: "3.4.24",
        8: "3.4.25",
        9: "3.4.28",
        11: "3.4.29",
        12: "3.4.30",
        13: "3.4.32",
        14: "3.4.33",
    },
    "CXXABI": {8: "1.3.11", 10: "1.3.12", 11: "1.3.13", 13: "1.3.14", 14: "1.3.15"},
}
_SYMBOL_CAUSES = {
    r"__cudaRegisterLinkedBinary|__fatbinwrap_": "it was compiled with -rdc=true, but its device code was "
    "never linked: pass dlink=True to CUDAExtension, or drop -rdc",
    r"GOMP_|omp_": "it uses OpenMP without linking it: add -fopenmp to the linker's flags",
    r"_ZNK?St\w*10filesystem": "before gcc 9, std::filesystem is a library of its own: link with -lstdc++fs",
    r"_?Py": "it was compiled against another Python's headers: install a build for this Python",
}
_LINKED_BY_NAME = (
    *("libcuda", "libcudart", "libcublas", "libcudnn", "libcufft", "libcurand", "libcusolver", "libcusparse"),
    *("libnccl", "libnvjpeg", "libnvrtc", "libnvToolsExt"),
)


def other_build(audit: AuditContext) -> str:
    """For a package that does not fit the environment's torch."""
    torch, metadata = audit.environment.torch, audit.contents.metadata
    if torch is None:
        return install(audit.environment, audit.expected.pin.text or "torch")
    if audit.is_sibling:
        return "build against the exact torch: turn sibling-torch off, and make PyTorch's index reachable"
    if audit.contents.kind != "installed" or metadata is None:
        return (
            f"install a build for torch {torch.release} and {torch.variant}, or compile it against this torch"
        )
    fix = rebuild(audit.environment, metadata.name)
    wanted = audit.expected.torch or audit.expected.pin.only
    return f"{fix}; or go back to torch {wanted}" if wanted and wanted != torch.release else fix


def rebuild(environment: Environment, name: str) -> str:
    """Return the command that replaces an installed extension with one that fits torch and the GPUs."""
    name, python = canonicalize_name(name), environment.python
    command = f"torchkiln install {name}" if name in torches.COMPANIONS else f"torchkiln rebuild {name}"
    active = settings.get("VIRTUAL_ENV") or settings.get("CONDA_PREFIX")
    if python and not (active and Path(active).resolve() == python.prefix.resolve()):
        return f"run: {command} --interpreter {shlex.quote(str(python.executable))}"
    return f"run: {command}"


def install(environment: Environment, requirement: str) -> str:
    python = shlex.quote(str(environment.python.executable)) if environment.python else "python"
    return f'run: {python} -m pip install "{requirement}"'


def older_numpy(environment: Environment) -> str:
    python = environment.python
    if python and "numpy" in conda_prefix.packages(python.prefix):
        return f'run: conda install -p {shlex.quote(str(python.prefix))} "numpy<2"'
    return install(environment, "numpy<2")


def belongs_to_another_torch(audit: AuditContext, name: str) -> bool:
    """A library that comes with some torch, but not with this one."""
    torch, major = audit.environment.torch, names.cuda_major(name)
    if names.is_torch(name) or not names.is_toolkit(name):
        return names.is_torch(name)
    if torch is None or torch.cuda is None or names.unhashed(name) != name:
        return torch is not None
    return major != torch.variant.cuda_major if major else audit.environment.has_another_version(name)


def missing_library(audit: AuditContext, name: str) -> str:
    """For a library that is nowhere in the environment."""
    if names.is_driver(name):
        return "it is part of NVIDIA's driver: install that, or start the container with --gpus all"
    if belongs_to_another_torch(audit, name):
        return other_build(audit)
    if "/" in name:
        return "it was linked by its path on the build machine: give that library a SONAME, and link again"
    if names.stem(name).startswith("libpython"):
        return "an extension takes Python's symbols from the interpreter: link it without -lpython"
    if names.is_toolkit(name):
        return (
            f"install NVIDIA's package that holds {name}. A build must require that package, "
            "and have an RPATH from $ORIGIN to its folder"
        )
    if names.unhashed(name) != name:
        return "it is a private copy from one wheel: reinstall the package, or build it without that link"
    return "install what provides it, or ship it inside the package (auditwheel repair)"


def unreachable_library(audit: AuditContext, needed_by: Path, library: Path) -> str:
    entry = f"$ORIGIN/{os.path.relpath(library.parent, needed_by.parent)}".removesuffix("/.")
    if needed_by.suffix == ".py":
        return "open it by its full path, since the loader does not search Python's packages"
    if audit.contents.kind != "installed":
        return f"link {needed_by.name} with -Wl,-rpath,{shlex.quote(entry)}"
    return f"run: pip install patchelf && {shlex.join(['patchelf', '--add-rpath', entry, str(needed_by)])}"


def old_library(environment: Environment, library: Path, versions: Collection[str]) -> str:
    """For a library that lacks these symbol versions."""
    python, folder = environment.python, Path(os.path.realpath(library.parent))
    in_prefix = python and python.is_conda and folder == Path(os.path.realpath(python.prefix / "lib"))
    package = {"libstdc++": "libstdcxx-ng", "libgcc_s": "libgcc-ng", "libgomp": "libgomp"}.get(
        names.stem(library.name)
    )
    gcc = max(map(_first_gcc, versions))
    if python and in_prefix:
        conda = f"conda install -p {shlex.quote(str(python.prefix))} -c conda-forge"
        if package:
            return (
                f'run: {conda} "{package}>={gcc}"'
                if gcc
                else f"run: {conda.replace('install', 'update', 1)} {package}"
            )
        return f"update the conda package that holds {library.name}"
    if python and folder in (Path(os.path.realpath(entry)) for entry in python.library_path):
        return f"take {folder} out of LD_LIBRARY_PATH, where it hides any newer copy"
    if any(version.startswith("GLIBC_") for version in versions):
        return (
            "glibc cannot be updated on its own: use a newer system or container, or a build for an older one"
        )
    if package:
        newer = f"the {names.stem(library.name)} of {f'gcc {gcc} or later' if gcc else 'a newer gcc'}"
        return (
            f"install {newer}, or use a conda environment that has it, or compile the package on this machine"
        )
    return f"install the release of {names.stem(library.name)} that it was built against, or a later one"


def executable_stack(library: Path) -> str:
    return f"run: pip install patchelf && patchelf --clear-execstack {shlex.quote(str(library))}"


def undefined_symbols(
    audit: AuditContext, symbols: set[str], defined: frozenset[str], unlinked: Path | None
) -> str:
    """`defined` are the library's own symbols. `unlinked` is at hand and has some of those that it lacks."""
    for pattern, fix in _SYMBOL_CAUSES.items():
        if any(re.match(pattern, symbol) for symbol in symbols):
            return fix
    if unlinked:
        return f"{unlinked.name} defines them, but is not linked: add -l{names.stem(unlinked.name)[3:]}"
    if any(map(mangling.is_torch, symbols)):
        if audit.ours and not audit.is_sibling:
            return (
                "torch's headers declare them, but this torch does not export them: "
                "use its public API, and data_ptr<T> only for the types of tensors"
            )
        return other_build(audit)
    for library in _LINKED_BY_NAME:
        if any(re.match(names.symbol_pattern(library) or "$^", symbol) for symbol in symbols):
            return f'link {library} (libraries=["{library[3:]}"]), or install a release of it that has them'
    if {*map(mangling.function_name, symbols)} & {*map(mangling.function_name, defined)} - {""}:
        return (
            "a function of that name is defined, but differently: "
            'give its declaration and its definition the same parameter types, and the same extern "C"'
        )
    return "compile and link the source that defines it: a .cu file may have been left out"


def _first_gcc(version: str) -> int:
    family, _, number = version.partition("_")
    if family not in _GCC_BRINGS or not re.fullmatch(r"\d{1,3}(\.\d{1,3})*", number):
        return 0
    brings = _GCC_BRINGS[family]
    return next(
        (gcc for gcc, newest in brings.items() if numbers(newest) >= numbers(number)), max(brings) + 1
    )
