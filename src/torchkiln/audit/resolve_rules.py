"""Would each library load? Every link and symbol is looked up as the loader would, and nothing is run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torchkiln.audit import libraries, names
from torchkiln.audit.case import Case, links_torch, some
from torchkiln.audit.target import load, on_this_machine
from torchkiln.binary import mangling
from torchkiln.binary.contents import File
from torchkiln.binary.elf import Elf
from torchkiln.model import Finding
from torchkiln.variants import table

# Only the CUDA 11 builds of torch 1.x split libtorch_cuda in two.
_SPLIT_LIBRARIES = ("libtorch_cuda_cu.so", "libtorch_cuda_cpp.so")
# Read first: they hold nearly all that an extension asks for.
_CORE = ("libc10.so", "libtorch_cpu.so")
_ALWAYS_LOADED = ("libtorch_python.so", "libtorch_global_deps.so")
_SYSTEM = ("libc.so.6", "libm.so.6", "libstdc++.so.6", "libgcc_s.so.1", "libgomp.so.1")
_SHOWN = 100


@dataclass
class _Links:
    found: list[Path] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)  # there when it runs, but not here to read


def check(case: Case) -> Iterator[Finding]:
    if case.target.torch is None:
        yield from _split_libraries(case)
    if not case.target.sites:
        return
    links = {file.path: _links(case, file, elf) for file, elf in case.libraries}
    something_loads = not all(found.missing for found in links.values())
    for file, elf in case.libraries:
        missing = links[file.path].missing
        if missing:
            # Plug-ins for FFmpeg, MPI or another GPU are left unloaded on a machine that lacks those.
            essential = links_torch(elf) and any(names.is_torch(n) or names.is_cuda(n) for n in missing)
            optional = something_loads and not essential and not case.ours
            yield Finding(
                "unresolved-symbol",
                "warning" if optional else "error",
                file.path,
                f"needs {some(missing)}, which {_target_name(case)} lacks",
                _library_fix(case, missing),
            )
        if case.target.torch and links_torch(elf) and not case.is_torch:
            yield from _symbols(case, file, elf, links[file.path])


def _split_libraries(case: Case) -> Iterator[Finding]:
    promise = case.promise
    release = promise.torch or promise.pin.only
    if not promise.cuda_major or (promise.cuda_major == 11 and (release or "1.").startswith("1.")):
        return
    for file, elf in case.libraries:
        if needed := [name for name in elf.needed if name in _SPLIT_LIBRARIES and name not in case.inside]:
            yield Finding(
                "unresolved-symbol",
                "error",
                file.path,
                f"needs {some(needed)}, which only the CUDA 11 builds of torch 1.x have",
                "build it against the torch that its label names, or drop the link if it is unused",
            )


def _links(case: Case, file: File, elf: Elf) -> _Links:
    links = _Links()
    for name in elf.needed:
        if name in case.inside or names.is_system(name):
            continue
        path = case.target.find(name) or case.target.by_rpath(name, file.path, elf, case.contents.root)
        if path and _only_in_sibling(case, name):
            links.missing.append(name)
        elif path:
            links.found.append(path)
        elif names.is_driver(name) or _only_in_labelled_torch(case, name):
            links.unseen.append(name)
        # What the build machine happens to have is no use to those who install our build.
        elif not case.ours and (path := on_this_machine(name, elf.rpath)):
            links.found.append(path)
        else:
            links.missing.append(name)
    return links


def _is_sibling(case: Case) -> bool:
    """The target is the torch that the record says stood in for the label's."""
    record, torch = case.record, case.target.torch
    if record is None or torch is None or torch.variant == case.promise.variant:
        return False
    stood_in = any("torch" in substitution.component for substitution in record.substitutions)
    return case.ours and stood_in and torch.release == record.cell.label.torch


def _only_in_sibling(case: Case, name: str) -> bool:
    if not _is_sibling(case):
        return False
    return names.unhashed(name) != name or (name in _SPLIT_LIBRARIES and case.promise.cuda_major != 11)


def _only_in_labelled_torch(case: Case, name: str) -> bool:
    major = case.promise.cuda_major
    if not _is_sibling(case) or major is None or names.unhashed(name) != name:
        return False
    return names.is_toolkit(name) and names.cuda_major(name) in (None, major)


def _symbols(case: Case, file: File, elf: Elf, links: _Links) -> Iterator[Finding]:
    left = case.not_defined_inside(libraries.foreign_symbols(elf) - elf.weak)
    left = {symbol for symbol in left if elf.bound_to.get(symbol) not in (*links.missing, *links.unseen)}
    target = case.target
    cuda_is_foreign = _is_sibling(case) and case.promise.variant == table.CPU
    core, loaded = ([p for name in group if (p := target.find(name))] for group in (_CORE, _ALWAYS_LOADED))
    for path in target.closure([*core, *links.found, *loaded]):
        if not left:
            return
        if not (cuda_is_foreign and names.is_cuda(path.name)):
            left -= load(path).defined
    for name in (*filter(names.is_system, elf.needed), *_SYSTEM):
        if left and (system := on_this_machine(name)):
            left -= load(system).defined
    # A library that is not here to read may define any symbol of its own kind.
    absent = [*links.missing, *links.unseen]
    if absent or any(name not in case.inside for other in _linked_inside(case, elf) for name in other):
        left = set(filter(mangling.is_torch, left))
    if any(map(names.is_torch_cuda, absent)):
        left = {symbol for symbol in left if "cuda" not in symbol.lower()}
    if left:
        shown = mangling.demangled(sorted(left, key=lambda symbol: (len(symbol), symbol))[:_SHOWN])
        more = f"; and {len(left) - _SHOWN} more" if len(left) > _SHOWN else ""
        own_fault = not any(map(mangling.is_torch, left))
        yield Finding(
            "unresolved-symbol",
            "error",
            file.path,
            f"needs {len(left)} symbol{'s' * (len(left) > 1)} that {_target_name(case)} lacks: "
            f"{'; '.join(shown)}{more}",
            "compile and link the source that defines it: a .cu file may have been left out"
            if own_fault
            else _other_build(case),
        )


def _linked_inside(case: Case, elf: Elf) -> Iterator[list[str]]:
    """For each library of the package that `elf` links, its own links to yet other projects."""
    for name in elf.needed:
        if name in case.inside and (other := case.inside[name].elf):
            yield [n for n in other.needed if not names.is_system(n) and not names.is_torch(n)]


def _target_name(case: Case) -> str:
    torch = case.target.torch
    if _is_sibling(case):
        return f"torch {case.promise.torch} for {case.promise.variant}"
    return f"the environment of torch {torch.version}" if torch else "the environment"


def _library_fix(case: Case, missing: list[str]) -> str:
    if not any(names.is_torch(name) or names.is_cuda(name) for name in missing):
        return "install what provides it, or ship it inside the package (auditwheel repair)"
    if case.target.torch is None:
        return "install torch there" if any(map(names.is_torch, missing)) else "install those CUDA libraries"
    return _other_build(case)


def _other_build(case: Case) -> str:
    torch = case.target.torch
    assert torch
    if _is_sibling(case):
        return "build against the exact torch: turn sibling-torch off, and make PyTorch's index reachable"
    return f"install a build for torch {torch.release} and {torch.variant}, or compile it against this torch"
