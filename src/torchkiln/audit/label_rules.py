"""Do a package's names, tags and requirements tell the truth about its binaries?"""

import re
from collections.abc import Iterator

from packaging.utils import canonicalize_name, canonicalize_version

from torchkiln.audit import manylinux, promise
from torchkiln.audit.case import Case, some
from torchkiln.binary import mangling
from torchkiln.binary.package import Metadata
from torchkiln.model import Finding
from torchkiln.variants.table import numbers

_RELABEL = "build it with that version set, since renaming the file changes nothing inside"


def check(case: Case) -> Iterator[Finding]:
    if metadata := case.contents.metadata:
        for message, fix in (*_names(case, metadata), *_python_tag(case), *_torch_release(case)):
            yield Finding("label-mismatch", "error", case.contents.name, message, fix)
        yield from _loose_pin(case)
    yield from _abi(case)
    if case.promise.glibc:
        yield from too_new(case, case.promise.glibc, "it claims to run on")


def abi_name(cxx11: bool) -> str:
    return f"the {'new' if cxx11 else 'old'} C++ ABI (_GLIBCXX_USE_CXX11_ABI={cxx11:d})"


def too_new(case: Case, glibc: str, whose: str, *, glibc_alone: bool = False) -> Iterator[Finding]:
    """`glibc_alone` leaves out libstdc++, whose version need not follow glibc's on a given machine."""
    harmless = {}
    for file in case.contents.binaries:
        needs = manylinux.needs(file.elf) if file.elf else {}
        if glibc_alone or case.contents.kind == "conda":
            needs = {version: first for version, first in needs.items() if version.startswith("GLIBC_")}
        late = [version for version in needs if numbers(needs[version]) > numbers(glibc)]
        if not late:
            continue
        late.sort(key=lambda version: (numbers(needs[version]), version), reverse=True)
        needed = needs[late[0]]
        message = f"needs {some(late, 3)}, so a system with glibc {needed}, but {whose} {glibc}"
        fix = f"build it in a manylinux image or against an older sysroot, or declare glibc {needed}"
        # torch 1.x and its companions are tagged manylinux1, yet no torch runs below glibc 2.17.
        if (case.uses_torch or case.is_torch) and numbers(needed) <= numbers(manylinux.OLDEST):
            message += f" (harmless, as torch itself needs {manylinux.OLDEST})"
            harmless[numbers(needed)] = Finding("glibc-too-new", "warning", file.path, message, fix)
        else:
            yield Finding("glibc-too-new", "error", file.path, message, fix)
    if harmless:
        yield harmless[max(harmless)]


def _names(case: Case, metadata: Metadata) -> Iterator[tuple[str, str]]:
    name = case.contents.name
    if metadata.conda_index is not None:
        inside = f"{metadata.name}-{metadata.version}-{metadata.conda_index.get('build', '')}"
        stem = re.sub(r"\.(conda|tar\.bz2)$", "", name)
        if stem != name and stem.count("-") >= 2 and stem != inside:
            yield f"its file name says {stem}, but info/index.json says {inside}", _RELABEL
    elif case.contents.kind == "wheel":
        project, _, version = metadata.dist_info.removesuffix(".dist-info").rpartition("-")
        places = {"its dist-info folder": (project, version)}
        if parts := promise.wheel_name(case.contents):
            places = {"its file name": parts[:2], **places}
        for place, said in places.items():
            if _canonical(*said) != _canonical(metadata.name, metadata.version):
                yield (
                    f"{place} says {' '.join(said)}, but METADATA says {metadata.name} {metadata.version}",
                    _RELABEL,
                )
                break
    label = case.promise.label
    if record := case.record:
        built = record.cell.label
        if label.variant not in (None, built.variant) or label.torch not in (None, built.torch):
            text = promise.label_text(case.contents)
            yield (
                f"is labelled {text}, but its build record says {built.local}",
                "build it again for that label",
            )


def _python_tag(case: Case) -> Iterator[tuple[str, str]]:
    parts = promise.wheel_name(case.contents)
    tagged = {tag.interpreter for tag in parts[2] if tag.abi.startswith("cp")} if parts else set()
    found = (re.search(r"\.cpython-(\d+)[a-z]*-", file.name) for file, _ in case.libraries)
    built = {f"cp{match[1]}" for match in found if match}
    if tagged and built and not tagged & built:
        yield (
            f"is tagged {some(sorted(tagged))}, but its extension modules are for {some(sorted(built))}",
            "build it with the Python that the tag names",
        )


def _torch_release(case: Case) -> Iterator[tuple[str, str]]:
    pin, promised = case.promise.pin, case.promise.torch
    if promised and not pin.admits(promised):
        yield (
            f"is meant for torch {promised}, but requires {pin.text}",
            f"take the build for torch {promised}, or make one that requires torch=={promised}.*",
        )
        return
    torch = case.target.torch
    if torch is None or case.is_torch:
        return
    built_for = case.promise.label.torch
    if not pin.admits(torch.release):
        fault = f"requires {pin.text}"
    elif built_for not in (None, torch.release) and any(case.unstable_symbols(e) for _, e in case.libraries):
        fault = f"is labelled for torch {built_for}"
    else:
        return
    yield f"{fault}, but torch {torch.version} is installed", f"install a build for torch {torch.release}"


def _loose_pin(case: Case) -> Iterator[Finding]:
    pin = case.promise.pin
    for file, elf in case.libraries if len(pin.releases) > 1 else ():
        if symbols := case.unstable_symbols(elf):
            (example,) = mangling.demangled([min(symbols, key=lambda symbol: (len(symbol), symbol))])
            admits = f"{pin.text} admits other releases" if pin.text else "it does not require torch at all"
            yield Finding(
                "loose-torch-pin",
                "error",
                file.path,
                f"uses torch's C++ ABI, which changes with each release ({len(symbols)} symbols, "
                f"such as {example}), yet {admits}",
                f"require torch=={case.promise.torch or 'X.Y'}.*, the release that it was built against",
            )
            return


def _abi(case: Case) -> Iterator[Finding]:
    torch, record = case.target.torch, case.record
    release = case.promise.torch or case.promise.pin.only
    witnesses = [
        (f"the installed torch {torch.version} has", torch.cxx11_abi)
        if torch
        else (f"torch {release or 'for ' + case.promise.cuda_name} has", case.promise.cxx11_abi),
        ("its label says", case.promise.label.cxx11_abi),
        ("its build record says", record.cxx11_abi if record else None),
    ]
    for file, elf in case.libraries:
        if not case.unstable_symbols(elf) or elf.cxx11_abi is None:
            continue
        for witness, expected in witnesses:
            if expected is not None and expected != elf.cxx11_abi:
                yield Finding(
                    "abi-mismatch",
                    "error",
                    file.path,
                    f"uses {abi_name(elf.cxx11_abi)}, but {witness} {abi_name(expected)}",
                    f"take the build for that torch, or compile with -D_GLIBCXX_USE_CXX11_ABI={expected:d}",
                )
                break


def _canonical(project: str, version: str) -> tuple[str, str]:
    return canonicalize_name(project), canonicalize_version(version)
