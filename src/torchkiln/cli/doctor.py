"""`torchkiln doctor`: which of this machine's CUDA versions counts, and do the extensions fit torch?"""

import argparse
from collections.abc import Iterator, Sequence

from torchkiln import doctor, report
from torchkiln.cli.audit import brief, tally
from torchkiln.doctor.extensions import Extension
from torchkiln.doctor.machine import Machine
from torchkiln.host import interpreter, toolkit
from torchkiln.model import platforms
from torchkiln.model.codec import to_json
from torchkiln.model.records import Finding

_RULES = {
    "CUDA_HOME": "the CUDA_HOME variable",
    "CUDA_PATH": "the CUDA_PATH variable, as CUDA_HOME is unset",
    "PATH": "the first nvcc on PATH, as CUDA_HOME and CUDA_PATH are unset",
    "default": f"{toolkit.DEFAULT_HOME}, as no variable is set and no nvcc is on PATH",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--interpreter", metavar="EXE", help="the Python to check (default: the nearest one that has torch)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    python = interpreter.chosen(args.interpreter)
    diagnosis = doctor.diagnose(python)
    if args.json:
        report.result_json(_fields(diagnosis))
    else:
        _show(diagnosis)
    return 0 if diagnosis.ok else 1


def _fields(diagnosis: doctor.Diagnosis) -> dict[str, object]:
    machine = diagnosis.machine
    python, torch, imported = machine.python, machine.python.torch, machine.imported
    return {
        "ok": diagnosis.ok,
        "python": {"executable": str(python.executable), "version": python.python, "glibc": python.glibc},
        "torch": torch
        and {
            "version": torch.version,
            "variant": str(torch.variant),
            "cuda": torch.cuda,
            "cxx11_abi": torch.cxx11_abi,
            "path": str(torch.folder),
            "import_error": imported.error,
            "cuda_available": imported.cuda_available,
            "archs": list(imported.archs),
        },
        "driver": to_json(machine.nvidia.driver),
        "gpus": to_json(machine.nvidia.gpus),
        "conda_cuda": to_json(machine.conda_cuda),
        "cuda_home": to_json(machine.cuda_home),
        "nvcc": to_json(machine.nvcc),
        "compiler": to_json(machine.compiler),
        "extensions": [{**to_json(extension), "ok": extension.ok} for extension in diagnosis.extensions],
        "findings": to_json(diagnosis.findings),
    }


def _show(diagnosis: doctor.Diagnosis) -> None:
    machine = diagnosis.machine
    python = machine.python
    system, rows = python.machine, list(_for_running(machine))
    on_compiling = "torchkiln compiles only on Linux, which includes WSL."
    if platforms.is_linux():
        system = f"glibc {python.glibc or 'absent'}"
        rows += _for_compiling(machine)
        on_compiling = (
            "The toolkit counts only when you compile, and must then have torch's CUDA major."
            "\nTo compile with one that does, run: torchkiln run -- COMMAND"
        )
    report.result(f"{python.executable}: Python {python.python}, {system}\n")
    report.table(("what", "CUDA", "matters for", "found"), rows)
    report.result(
        "\nA prebuilt extension must match torch, and the driver must support torch's CUDA major."
        f"\n{on_compiling}\n"
    )
    if diagnosis.extensions:
        header = ("extension", "version", "requires", "CUDA", "archs", "result")
        report.table(header, [_row(extension) for extension in diagnosis.extensions])
    else:
        report.result("No compiled torch extension is installed.")
    _findings("Running", diagnosis.running)
    for extension in diagnosis.extensions:
        _findings(extension.name, extension.findings)
    _findings("Compiling only", diagnosis.compiling)
    report.result(f"\n{tally(diagnosis.findings, {})}")


def _for_running(machine: Machine) -> Iterator[tuple[str, str, str, str]]:
    driver, torch, conda = machine.nvidia.driver, machine.python.torch, machine.conda_cuda
    yield "driver", f"up to {driver.cuda}" if driver else "", "running", driver.version if driver else "none"
    for gpu in machine.nvidia.gpus:
        yield "GPU", "", "running", f"{gpu.name}, arch {gpu.arch}"
    if not machine.nvidia.gpus:
        yield "GPU", "", "running", "none: torch runs on the CPU"
    if torch is None:
        yield "torch", "", "both", "not installed" if machine.torch_is_missing else "broken"
    else:
        state = "does not import" if machine.imported.error else " ".join(machine.imported.archs)
        yield "torch", torch.cuda or "none", "both", ", ".join(filter(None, (torch.version, state)))
    if conda is None:
        yield "conda's CUDA", "", "", "none" if machine.python.is_conda else "not a conda environment"
    elif machine.torch_is_from_conda:
        yield "conda's CUDA", conda.version, "running", f"{conda.package}, whose libraries torch loads"
    else:
        yield "conda's CUDA", conda.version, "neither", f"{conda.package}; a torch from pip brings its own"


def _for_compiling(machine: Machine) -> Iterator[tuple[str, str, str, str]]:
    home, nvcc, compiler = machine.cuda_home, machine.nvcc, machine.compiler
    if home.found_by:
        where = f"{home.path or 'empty'}, from {_RULES[home.found_by]}"
    elif toolkit.cuda_home(None).found_by:
        where = "none: a torch without CUDA looks for no toolkit"
    else:
        where = f"none: no CUDA_HOME, no CUDA_PATH, no nvcc on PATH and no {toolkit.DEFAULT_HOME}"
    yield "toolkit", "", "compiling", where
    yield "nvcc", nvcc.version if nvcc else "", "compiling", nvcc.path if nvcc else "none"
    found = f"{compiler.path}, {compiler.name} {compiler.version}" if compiler else "none"
    yield "C++ compiler", "", "compiling", found


def _row(extension: Extension) -> tuple[str, ...]:
    cuda = ", ".join(extension.cuda) or ("none" if platforms.is_linux() else "not read")
    archs = " ".join(extension.archs)
    return extension.name, extension.version, extension.requires, cuda, archs, tally(extension.findings, {})


def _findings(title: str, findings: Sequence[Finding]) -> None:
    if findings:
        report.result(f"\n{title}:")
    # Findings with one cause have one fix, which is said once, after the last of them.
    for finding, following in zip(findings, [*findings[1:], None], strict=False):
        report.result(f"  {finding.severity} [{finding.code}] {finding.path} {brief(finding)}")
        if following is None or following.fix != finding.fix:
            report.result(f"    fix: {finding.fix}")
