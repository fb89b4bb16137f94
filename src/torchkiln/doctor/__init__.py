"""Set a machine's CUDA versions side by side, and check its torch and extensions."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from packaging.utils import canonicalize_name

from torchkiln import process
from torchkiln.doctor import compiling, extensions, hiding, imports, machine, running
from torchkiln.doctor.extensions import Extension
from torchkiln.doctor.machine import Machine
from torchkiln.host.interpreter import Interpreter
from torchkiln.model.records import Finding

_IMPORTS_AT_ONCE = 4


@dataclass(frozen=True)
class Diagnosis:
    machine: Machine
    extensions: tuple[Extension, ...]
    running: tuple[Finding, ...]
    compiling: tuple[Finding, ...]

    @property
    def findings(self) -> list[Finding]:
        of_extensions = (finding for extension in self.extensions for finding in extension.findings)
        return [*self.running, *of_extensions, *self.compiling]

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


def diagnose(python: Interpreter) -> Diagnosis:
    found = machine.examine(python)
    with ThreadPoolExecutor(_IMPORTS_AT_ONCE) as pool:
        try:
            checked = tuple(pool.map(partial(_imported, found), extensions.check(found)))
        except KeyboardInterrupt:
            process.stop_all()
            raise
    names = {"torch", *(canonicalize_name(extension.name) for extension in checked)}
    hidden = hiding.check(found, sorted(names & found.environment.distributions.keys()))
    return Diagnosis(found, checked, (*running.check(found), *hidden), tuple(compiling.check(found)))


def _imported(found: Machine, extension: Extension) -> Extension:
    """Add what its import shows, unless a fault is known already."""
    distribution = found.environment.distributions.get(canonicalize_name(extension.name))
    if not (distribution and extension.ok) or found.imported.error:
        return extension
    return replace(extension, findings=(*extension.findings, *imports.check(found.python, distribution)))
