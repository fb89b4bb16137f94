"""`torchkiln audit`: does a file keep its label's, or the flags', promises?"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchkiln import report
from torchkiln.audit import rules, stable_abi
from torchkiln.audit.context import AuditContext
from torchkiln.audit.environment import Environment
from torchkiln.audit.expected import Expected, expected_of
from torchkiln.errors import BadInput
from torchkiln.host import interpreter
from torchkiln.model import archs, spelling
from torchkiln.model.codec import to_json
from torchkiln.model.records import Finding
from torchkiln.model.variant import CPU
from torchkiln.model.versions import release_of
from torchkiln.packages import contents
from torchkiln.packages.metadata import format_of

_SYMBOLS_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="a wheel, conda package or library"
    )
    parser.add_argument("--variant", help="the variant that it should be, in place of its label's")
    parser.add_argument("--torch", metavar="X.Y", help="the torch release that it should be for")
    parser.add_argument("--cuda-arch", metavar="LIST", help="the GPU archs that it should run on")
    parser.add_argument(
        "--interpreter", metavar="EXE", help="check that it would load in this Python's environment"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    variant = None if args.variant is None else spelling.variant(args.variant)
    torch = None if args.torch is None else _release(args.torch)
    promised_archs = None if args.cuda_arch is None else archs.parse(args.cuda_arch)
    if variant == CPU and promised_archs:
        raise BadInput("--cuda-arch promises GPUs, but --variant is cpu", "drop one of the two")
    python = None if args.interpreter is None else interpreter.examine(args.interpreter)
    environment = _environment(python, args.files) if python else Environment()
    rows, ok, stable = [], True, {}
    for path in args.files:
        found = contents.read(path)
        expected = expected_of(found, variant=variant, torch=torch, archs=promised_archs)
        findings = rules.check_in(environment, found, expected)
        waivers = {f: reason for f in findings if (reason := rules.waiver(found, f)) is not None}
        ok &= not any(f.severity == "error" and f not in waivers for f in findings)
        rows += [{**to_json(f), "file": str(path), "waived": waivers.get(f)} for f in findings]
        if oldest := stable_abi.oldest_torch(AuditContext(found, expected, environment, ours=False)):
            stable[str(path)] = oldest
        if not args.json:
            report.result(f"{found.name} ({_describe(expected, python)}): {tally(findings, waivers)}")
            if oldest:
                report.result(f"  uses only torch's stable ABI; its symbols need torch {oldest} or later")
            show(findings, waivers, within=found.name)
    if args.json:
        report.result_json({"ok": ok, "findings": rows, "stable_abi": stable})
    return 0 if ok else 1


def tally(findings: Sequence[Finding], waivers: Mapping[Finding, str]) -> str:
    kinds = ["waived finding" if f in waivers else f.severity for f in findings]
    counts = {kind: kinds.count(kind) for kind in ("error", "warning", "waived finding") if kind in kinds}
    words = [f"{count} {kind}{'s' * (count > 1)}" for kind, count in counts.items()]
    return ", ".join(words if "error" in counts else ["ok", *words])


def show(findings: Sequence[Finding], waivers: Mapping[Finding, str], within: str = "") -> None:
    for finding in findings:
        where = "" if finding.path == within else f"{finding.path} "
        if finding in waivers:
            report.result(f"  waived [{finding.code}] {where}{brief(finding)}")
            report.result(f"    reason: {waivers[finding]}")
        else:
            report.result(f"  {finding.severity} [{finding.code}] {where}{brief(finding)}")
            report.result(f"    fix: {finding.fix}")


def brief(finding: Finding) -> str:
    """The message, with a list of missing symbols set one to a line and cut short."""
    lead, found, listed = finding.message.partition(" lacks: ")
    if not found:
        return finding.message
    symbols = listed.split("; ")
    more = ["... (--json names more)"] if symbols[_SYMBOLS_SHOWN:] else []
    return "\n      ".join([f"{lead} lacks:", *symbols[:_SYMBOLS_SHOWN], *more])


def _environment(python: interpreter.Interpreter, files: Sequence[Path]) -> Environment:
    def import_torch() -> interpreter.TorchImport:
        # torch would otherwise import each package that registers a backend.
        return interpreter.import_torch(python.executable, TORCH_DEVICE_BACKEND_AUTOLOAD="0")

    # Importing torch could run a library or a package that lies in the environment itself.
    folders = [folder.resolve() for folder in (python.prefix, *python.site_packages, *python.library_path)]
    loose = [path.resolve() for path in files if path.is_dir() or (path.is_file() and not format_of(path))]
    overlaps = any(a.is_relative_to(b) or b.is_relative_to(a) for a in loose for b in folders)
    return Environment(python.site_packages, python, None if overlaps else import_torch)


def _release(text: str) -> str:
    return release_of(spelling.torch_version(text))


def _describe(expected: Expected, python: interpreter.Interpreter | None) -> str:
    parts = [str(expected.variant or "no variant promised")]
    if expected.torch:
        parts.append(f"torch {expected.torch}")
    if expected.archs:
        parts.append(f"archs {' '.join(expected.archs)}")
    if python:
        parts.append(f"beside torch {python.torch.version}" if python.torch else "no torch installed")
    return "; ".join(parts)
