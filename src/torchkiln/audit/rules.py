"""Run every rule over one package."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln.audit import device_rules, label_rules, link_rules, resolve_rules
from torchkiln.audit.case import Case
from torchkiln.audit.promise import Promise
from torchkiln.audit.target import Target
from torchkiln.binary.contents import Contents
from torchkiln.model import Finding

_BACKEND = re.compile(r"(?:cuda|cu|rocm|xpu)?\d+")
_PER_BACKEND = ("wrong-cuda", "unresolved-symbol", "glibc-too-new")


def check(
    contents: Contents,
    promise: Promise,
    *,
    site_packages: Sequence[Path] = (),
    glibc: str | None = None,
    ours: bool = False,
) -> list[Finding]:
    """The findings, errors first. `glibc` is that of the machine which `site_packages` is on."""
    case = Case(contents, promise, Target(site_packages), ours)
    findings = [
        *device_rules.check(case),
        *label_rules.check(case),
        *resolve_rules.check(case),
        *link_rules.check(case),
    ]
    if glibc:
        findings += label_rules.too_new(case, glibc, "this machine has", glibc_alone=True)
    if not ours:
        findings = _without_spare_backends(case, findings)
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.severity != "error")


def _without_spare_backends(case: Case, findings: list[Finding]) -> list[Finding]:
    """Of `libx_cuda118.so` and `libx_cuda124.so` a package loads one, so one that fits is enough."""
    faulty = {finding.path for finding in findings if finding.code in _PER_BACKEND}
    served = {_BACKEND.sub("#", file.path) for file, _ in case.libraries if file.path not in faulty}
    kept = []
    for finding in findings:
        if finding.code not in _PER_BACKEND or _BACKEND.sub("#", finding.path) not in served:
            kept.append(finding)
        elif finding.code == "glibc-too-new":
            kept.append(replace(finding, severity="warning"))
    return kept
