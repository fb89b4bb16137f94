"""Do a package's names, tags and requirements tell the truth about its binaries?"""

import re
from collections.abc import Iterator

from torchkiln import formats
from torchkiln.audit import advice
from torchkiln.audit.context import AuditContext, LoadFailure, some
from torchkiln.audit.names import needed_glibcs
from torchkiln.binary import mangling
from torchkiln.formats import wheel
from torchkiln.formats.base import Metadata
from torchkiln.model import manylinux
from torchkiln.model.records import Finding
from torchkiln.model.variant import Variant
from torchkiln.model.versions import numbers

_RELABEL = "build it with that version set, since renaming the file changes nothing inside"


def check(audit: AuditContext) -> Iterator[Finding]:
    if metadata := audit.contents.metadata:
        for message, fix in (*_names(audit, metadata), *_python_tag(audit), *_torch_release(audit)):
            yield Finding("label-mismatch", "error", audit.contents.name, message, fix)
        for message, fix in (*_installed_torch(audit), *_installed_python(audit, metadata)):
            yield LoadFailure("label-mismatch", "error", audit.contents.name, message, fix)
        yield from _loose_pin(audit)
    yield from _abi(audit)
    if audit.expected.glibc:
        yield from _too_new(audit, audit.expected.glibc)


def abi_name(cxx11: bool) -> str:
    return f"the {'new' if cxx11 else 'old'} C++ ABI (_GLIBCXX_USE_CXX11_ABI={cxx11:d})"


def _too_new(audit: AuditContext, glibc: str) -> Iterator[Finding]:
    harmless = {}
    for file in audit.contents.binaries:
        needs = needed_glibcs(file.elf) if file.elf else {}
        # conda brings a libstdc++ of its own.
        if audit.contents.kind == "conda":
            needs = {version: first for version, first in needs.items() if version.startswith("GLIBC_")}
        late = [version for version in needs if numbers(needs[version]) > numbers(glibc)]
        if not late:
            continue
        late.sort(key=lambda version: (numbers(needs[version]), version), reverse=True)
        needed = needs[late[0]]
        message = f"needs {some(late, 3)}, so a system with glibc {needed}, but it claims to run on {glibc}"
        fix = f"build it in a manylinux image or against an older sysroot, or declare glibc {needed}"
        # torch 1.x and its companions are tagged manylinux1, yet no torch runs below glibc 2.17.
        if (audit.uses_torch or audit.is_torch) and numbers(needed) <= numbers(manylinux.OLDEST):
            message += f" (harmless, as torch itself needs {manylinux.OLDEST})"
            harmless[numbers(needed)] = Finding("glibc-too-new", "warning", file.path, message, fix)
        else:
            yield Finding("glibc-too-new", "error", file.path, message, fix)
    if harmless:
        yield harmless[max(harmless)]


def _names(audit: AuditContext, metadata: Metadata) -> Iterator[tuple[str, str]]:
    contents = audit.contents
    if contents.archive_size and (
        conflict := formats.of(metadata.format).name_conflict(contents.name, metadata)
    ):
        yield conflict, _RELABEL
    label = audit.expected.label
    if record := audit.record:
        built = record.cell.label
        other_variant = label.variant not in (
            None,
            built.variant,
            Variant(built.variant.backend, built.variant.version[:1]),
        )
        if other_variant or label.torch not in (None, built.torch) or label.stable_abi > built.stable_abi:
            yield (
                f"is labelled {audit.expected.label_text}, but its build record says {record.local_version}",
                "build it again for that label",
            )


def _python_tag(audit: AuditContext) -> Iterator[tuple[str, str]]:
    parts = wheel.name_parts(audit.contents.name)
    tagged = {tag.interpreter for tag in parts[2] if tag.abi.startswith("cp")} if parts else set()
    found = (re.search(r"\.cpython-(\d+)[a-z]*-", file.name) for file, _ in audit.libraries)
    built = {f"cp{match[1]}" for match in found if match}
    if tagged and built and not tagged & built:
        yield (
            f"is tagged {some(sorted(tagged))}, but its extension modules are for {some(sorted(built))}",
            "build it with the Python that the tag names",
        )


def _torch_release(audit: AuditContext) -> Iterator[tuple[str, str]]:
    pin, promised = audit.expected.pin, audit.expected.torch
    if promised and not pin.admits(promised):
        yield (
            f"is meant for torch {promised}, but requires {pin.text}",
            f"take the build for torch {promised}, or make one that requires torch=={promised}.*",
        )


def _installed_torch(audit: AuditContext) -> Iterator[tuple[str, str]]:
    pin, torch = audit.expected.pin, audit.environment.torch
    if torch is None or audit.is_torch:
        return
    built_for = audit.expected.label.torch
    exact = audit.record.cell.label.exact_torch if audit.record else ""
    if not pin.admits(torch.release) or exact not in ("", torch.plain_version):
        fault = f"requires {pin.text}"
    elif built_for not in (None, torch.release) and any(
        audit.unstable_symbols(e) for _, e in audit.libraries
    ):
        fault = f"is labelled for torch {built_for}"
    else:
        return
    yield f"{fault}, but torch {torch.version} is installed", advice.other_build(audit)


def _installed_python(audit: AuditContext, metadata: Metadata) -> Iterator[tuple[str, str]]:
    python, contents = audit.environment.python, audit.contents
    parts = wheel.name_parts(contents.name)
    tags = [str(tag) for tag in parts[2]] if parts else metadata.wheel_tags
    # Once it is installed, the tag matters only to a module whose own name does not say.
    untagged = (
        f"PyInit_{re.sub(r'([.]abi3)?[.]so$', '', file.name)}" in e.defined for file, e in audit.libraries
    )
    if python is None or not (contents.kind == "wheel" or any(untagged)):
        return
    abi = re.search(r"cpython-(\w+)", python.module_suffixes[0])
    built = [match for tag in tags if (match := re.match(r"cp3(\d{1,2})-(cp\w+|abi3)-", tag))]
    minor = numbers(python.python)[1]
    if (
        abi
        and built
        and not any(m[2] == f"cp{abi[1]}" or (m[2] == "abi3" and int(m[1]) <= minor) for m in built)
    ):
        listed = some(sorted({match[0].rstrip("-") for match in built}))
        yield (
            f"is tagged {listed}, but this Python is cp{abi[1]}",
            f"install a build for Python {python.python}",
        )


def _loose_pin(audit: AuditContext) -> Iterator[Finding]:
    pin = audit.expected.pin
    for file, elf in audit.libraries if len(pin.releases) > 1 and not audit.expected.stable_abi else ():
        if symbols := audit.unstable_symbols(elf):
            (example,) = mangling.demangled([min(symbols, key=lambda symbol: (len(symbol), symbol))])
            admits = f"{pin.text} admits other releases" if pin.text else "it does not require torch at all"
            yield Finding(
                "loose-torch-pin",
                "error",
                file.path,
                f"uses torch's C++ ABI, which changes with each release ({len(symbols)} symbols, "
                f"such as {example}), yet {admits}",
                f"require torch=={audit.expected.torch or 'X.Y'}.*, the release that it was built against",
            )
            return


def _abi(audit: AuditContext) -> Iterator[Finding]:
    torch, record = audit.environment.torch, audit.record
    release = audit.expected.torch or audit.expected.pin.only
    installed = f"the installed torch {torch.version} has" if torch else ""
    claims = [
        (installed, torch.cxx11_abi)
        if torch
        else (f"torch {release or f'for {audit.expected.variant}'} has", audit.expected.cxx11_abi),
        ("its label says", audit.expected.label.cxx11_abi),
        ("its build record says", record.cxx11_abi if record else None),
    ]
    uses = {
        f.path: e.cxx11_abi
        for f, e in audit.libraries
        if audit.unstable_symbols(e) and e.cxx11_abi is not None
    }
    if record and torch and not uses and not record.cell.stable_abi:
        # Its import guard goes by the record.
        uses, claims = {audit.contents.name: record.cxx11_abi}, claims[:1]
    for path, used in uses.items():
        for claim, expected in claims:
            if expected is not None and expected != used:
                kind = LoadFailure if claim == installed else Finding
                fix = f"take the build for that torch, or compile with -D_GLIBCXX_USE_CXX11_ABI={expected:d}"
                if audit.ours:
                    fix = "the project sets _GLIBCXX_USE_CXX11_ABI itself: leave that to torch"
                elif audit.contents.kind == "installed" and claim == installed:
                    fix = advice.other_build(audit)
                yield kind(
                    "abi-mismatch",
                    "error",
                    path,
                    f"uses {abi_name(used)}, but {claim} {abi_name(expected)}",
                    fix,
                )
                break
