"""Run every rule over one package."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln.audit import device_rules, label_rules, link_rules, resolve_rules, stable_abi
from torchkiln.audit.context import AuditContext, LoadFailure, backend_family
from torchkiln.audit.environment import Environment
from torchkiln.audit.expected import Expected
from torchkiln.model.records import Finding
from torchkiln.packages.contents import Contents

_PER_BACKEND = ("wrong-cuda", "glibc-too-new")


def check(
    contents: Contents, expected: Expected, *, site_packages: Sequence[Path] = (), ours: bool = False
) -> list[Finding]:
    """`site_packages` holds the torch, and any other package, whose libraries it may load."""
    return check_in(Environment(site_packages), contents, expected, ours=ours)


def check_in(
    environment: Environment, contents: Contents, expected: Expected, *, ours: bool = False
) -> list[Finding]:
    """The findings, errors first. `ours` holds the file to the standard of torchkiln's own builds."""
    audit = AuditContext(contents, expected, environment, ours)
    promises = [*device_rules.check(audit), *label_rules.check(audit)]
    findings = [
        *(promises if ours else _without_spare_backends(audit, promises)),
        *stable_abi.check(audit),
        *link_rules.check_numpy(audit),
        *resolve_rules.check(audit),
        *link_rules.check(audit),
    ]
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != "error")


def waiver(contents: Contents, finding: Finding) -> str | None:
    """The reason that the package's build record gives for it."""
    record = contents.metadata.record if contents.metadata else None
    is_fatal = isinstance(finding, LoadFailure) and finding.severity == "error"
    return record.waivers.get(finding.code) if record and not is_fatal else None


def _without_spare_backends(audit: AuditContext, findings: list[Finding]) -> list[Finding]:
    """Of several libraries for one backend each, one that fits is enough."""
    faulty = {finding.path for finding in findings if finding.code in _PER_BACKEND}
    served = {backend_family(file.path) for file, _ in audit.libraries if file.path not in faulty}
    kept = []
    for finding in findings:
        if finding.code not in _PER_BACKEND or backend_family(finding.path) not in served:
            kept.append(finding)
        elif finding.code == "glibc-too-new":
            kept.append(replace(finding, severity="warning"))
    return kept
