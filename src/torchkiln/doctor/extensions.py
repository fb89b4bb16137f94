"""Each installed torch extension, checked against the installed torch. None is imported."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from torchkiln.audit import advice, coverage, rules
from torchkiln.audit.context import AuditContext, LoadFailure, own_binaries, some
from torchkiln.audit.expected import expected_of
from torchkiln.audit.names import cuda_major, is_torch
from torchkiln.doctor import gpus
from torchkiln.doctor.machine import Machine
from torchkiln.errors import BadInput
from torchkiln.model import platforms
from torchkiln.model.records import Finding
from torchkiln.model.variant import CPU
from torchkiln.model.versions import is_public, numbers
from torchkiln.packages.contents import Contents

# The audit's other findings are for those who publish a package, and do not stop it from running here.
_BADLY_BUILT = ("bundled-library", "no-device-code")
_MISLABELLED = ("abi-mismatch", "label-mismatch")


@dataclass(frozen=True)
class Extension:
    name: str
    version: str
    requires: str  # its requirement on torch
    cuda: tuple[str, ...]  # the releases that compiled its kernels
    archs: tuple[str, ...]
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


def check(machine: Machine, names: Collection[str] | None = None) -> Iterator[Extension]:
    """Examine the installed extensions, or only those with these canonical names."""
    for name, distribution in machine.environment.distributions.items():
        is_wanted = name != "torch" and (names is None or name in names)
        if not (is_wanted and distribution.is_torch_extension(is_torch)):
            continue
        try:
            if lost := distribution.lost_libraries():
                raise BadInput(f"it has lost {some(lost)}")
            yield examine(machine, distribution.read())
        except (BadInput, OSError) as error:
            fix = advice.rebuild(machine.environment, name)
            damaged = Finding("damaged-package", "error", name, f"cannot be read: {error}", fix)
            yield Extension(name, "", "", (), (), (damaged,))


def examine(machine: Machine, contents: Contents) -> Extension:
    """Check an installed package or a wheel against this machine's torch and GPUs."""
    metadata = contents.metadata
    assert metadata
    expected = expected_of(contents, archs=())
    audit = AuditContext(contents, expected, machine.environment, ours=False)
    if not platforms.is_linux():
        misfits = tuple(_by_label_alone(machine, audit))
        return Extension(metadata.name, metadata.version, expected.pin.text, (), (), misfits)
    findings: list[Finding] = []
    for finding in rules.check_in(machine.environment, contents, expected):
        if rules.waiver(contents, finding) is not None or finding.code == "torch-import-fails":
            continue
        if isinstance(finding, LoadFailure) or (finding.code in _BADLY_BUILT and finding.severity == "error"):
            findings.append(finding)
        elif finding.code in _MISLABELLED:
            findings.append(replace(finding, fix=advice.other_build(audit)))
    if not any(finding.code == "label-mismatch" for finding in findings):
        findings += _other_release(machine, audit)
    codes = [code for file in own_binaries(contents) for code in file.kernels]
    findings += gpus.check(machine, metadata.name, codes)
    if not findings:
        findings += [*_other_variant(machine, audit), *_unreleased_torch(machine, audit)]
    archs = tuple(coverage.listing(codes).split(", ")) if codes else ()
    cuda = tuple(coverage.compilers(codes))
    return Extension(metadata.name, metadata.version, expected.pin.text, cuda, archs, tuple(findings))


def _by_label_alone(machine: Machine, audit: AuditContext) -> Iterator[Finding]:
    """Go by its label and its requirement on torch, since only Linux's binaries can be read."""
    torch, said = machine.python.torch, audit.expected
    if torch is None:
        return
    if not said.pin.admits(torch.release):
        wanted = said.pin.text
    elif said.torch not in (None, torch.release) and not said.stable_abi:
        wanted = f"torch {said.torch}"
    elif said.cuda_major not in (None, torch.variant.cuda_major):
        wanted = str(said.variant)
    else:
        return
    message = f"was built for {wanted}, but torch {torch.version} is installed"
    yield Finding("label-mismatch", "error", audit.contents.name, message, advice.other_build(audit))


def _other_release(machine: Machine, audit: AuditContext) -> Iterator[Finding]:
    """Go by the build record as the import guard does, whatever the libraries link."""
    torch, record = machine.python.torch, audit.record
    if torch and record and not record.cell.label.serves(torch.plain_version):
        message = f"was built for {record.cell.label.torches}, but torch {torch.version} is installed"
        yield Finding("label-mismatch", "error", audit.contents.name, message, advice.other_build(audit))


def _other_variant(machine: Machine, audit: AuditContext) -> Iterator[Finding]:
    """It loads, but it is not the build that goes with this torch."""
    torch = machine.python.torch
    if torch is None or torch.cuda is None:
        return
    contents, fix = audit.contents, advice.other_build(audit)
    needed = {name for file in own_binaries(contents) if file.elf for name in file.elf.needed}
    versioned = {name: major for name in sorted(needed) if (major := cuda_major(name))}
    if versioned and numbers(torch.cuda)[0] not in versioned.values():
        message = f"loads {some(list(versioned))}, a second CUDA beside torch's {torch.cuda}"
        yield Finding("wrong-cuda", "warning", contents.name, message, fix)
    if audit.expected.variant == CPU and machine.nvidia.gpus:
        message = "is a cpu build, so it cannot work on this torch's CUDA tensors"
        yield Finding("cpu-extension", "warning", contents.name, message, fix)


def _unreleased_torch(machine: Machine, audit: AuditContext) -> Iterator[Finding]:
    torch, record = machine.python.torch, audit.record
    if torch is None or is_public(torch.plain_version) or (record and record.cell.label.exact_torch):
        return
    # One that was compiled beside this torch names no release, or requires this very version.
    pin = audit.expected.pin
    is_for_a_release = audit.expected.torch or (pin.only and torch.plain_version not in pin.text)
    if is_for_a_release and any(audit.unstable_symbols(elf) for _, elf in audit.libraries):
        fix = advice.other_build(audit)
        yield Finding("unreleased-torch", "warning", audit.contents.name, torch.mismatch_with_release, fix)
