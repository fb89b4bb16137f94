"""Import an installed package in a child process, and say which of its lines fails or hangs."""

import linecache
import re
import shlex
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln import process, settings
from torchkiln.errors import Unavailable
from torchkiln.host import gpu
from torchkiln.host.interpreter import Interpreter
from torchkiln.inject.compiler.advice import PYTHON_FRAME
from torchkiln.model.records import Finding
from torchkiln.packages.installed import Distribution
from torchkiln.testing.job import top_level_modules

SECONDS = 60
_SECONDS_FOR_TORCH = 300
_TRACEBACK = re.compile(r"(?m)^(?=Traceback \(most recent call last\)|Timeout \(\d|Fatal Python error: )")
_WANTS_GPU = re.compile(r"NVIDIA driver|No CUDA GPUs|not compiled with CUDA|0 active drivers|libcuda\.so")
_FIXES = {
    r"No module named '(?!torch\b|numpy\.|imp'|distutils\b)(\w+)'": "install the package that provides {0}",
    r"CUDA_HOME|nvcc|Ninja is required|Error building extension": "it compiles when it is imported, so "
    "start your program with `torchkiln run -- COMMAND`",
    r"undefined symbol|cannot open shared object|was built for": "run: torchkiln rebuild {name}",
    r"No module named|has no attribute|cannot import name": "change that line: what it uses was removed",
}


@dataclass(frozen=True)
class _Failure:
    error: str
    frames: tuple[tuple[str, str], ...]  # each file and line, the innermost first
    hangs: bool
    lock: str = ""  # the file that torch waits for


def check(python: Interpreter, distribution: Distribution) -> list[Finding]:
    """Return a finding for each top-level module of the distribution that does not import."""
    modules = top_level_modules(distribution.import_paths)
    findings = {
        module: _explain(module, failure, distribution)
        for module in modules
        if (failure := _attempt(python, module))
    }
    libraries = [path.replace("/", ".") for path in distribution.import_paths if path.endswith(".so")]
    compiled = {module for module in modules if any(path.startswith(f"{module}.") for path in libraries)}
    # find_packages() also packs folders that the project's code imports only from its checkout.
    for module, finding in findings.items():
        if compiled and compiled.isdisjoint(findings) and canonicalize_name(module) != distribution.name:
            fix = f"its compiled code loads, so this matters only if you import {module}: then {finding.fix}"
            findings[module] = replace(finding, severity="warning", fix=fix)
    return list(findings.values())


def _attempt(python: Interpreter, module: str) -> _Failure | None:
    command = [str(python.executable), str(process.SCRIPTS / "import_module.py"), module, str(SECONDS)]
    limit = SECONDS + _SECONDS_FOR_TORCH
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        try:
            done = process.run(
                command, cwd=Path(empty), env=settings.environment(), timeout=limit, check=False
            )
        except Unavailable as error:
            return _Failure(error.message, (), hangs=True)
    return _read(done) if done.status else None


def _read(done: process.Completed) -> _Failure:
    said = _TRACEBACK.split(done.stderr)[-1]
    lines = said.strip().splitlines()
    if said.startswith("Traceback"):
        error = next((line for line in lines[1:] if line[:1].strip()), "")
        lock = said.partition("\nwaits for: ")[2].rstrip("\n")
        return _Failure(error, tuple(PYTHON_FRAME.findall(said)[::-1]), error == "KeyboardInterrupt", lock)
    if said.startswith(("Timeout", "Fatal")):
        # faulthandler lists the main thread last.
        frames = PYTHON_FRAME.findall(said.rpartition("most recent call first")[2])
        return _Failure(lines[0], tuple(frames), hangs=said.startswith("Timeout"))
    return _Failure(" ".join([f"Python ended with status {done.status}", *lines[-1:]]), (), hangs=False)


def _explain(module: str, failure: _Failure, distribution: Distribution) -> Finding:
    where = _own_place(failure, distribution)
    if failure.hangs:
        return _explain_wait(module, failure, where)
    message = f"does not import{where}: {failure.error[:300]}"
    if _WANTS_GPU.search(failure.error):
        if gpu.gpus():
            fix = "it asks for the GPU when it is imported, so install a torch that can use this one"
            return Finding("import-fails", "error", module, message, fix)
        fix = "it asks for a GPU when it is imported, so use it where there is one"
        return Finding("import-needs-gpu", "warning", module, message, fix)
    fixes = (
        fix.format(*found.groups(), name=distribution.name)
        for pattern, fix in _FIXES.items()
        if (found := re.search(pattern, failure.error))
    )
    otherwise = f'run python -X faulthandler -c "import torch, {module}" for the whole traceback'
    return Finding("import-fails", "error", module, message, next(fixes, otherwise))


def _explain_wait(module: str, failure: _Failure, where: str) -> Finding:
    message = f"has not finished its import after {SECONDS} s{where}"
    if failure.lock:
        fix = f"unless another process is compiling there, run: rm {shlex.quote(failure.lock)}"
        return Finding("import-hangs", "error", module, f"{message}: it waits for a compile's lock", fix)
    if any(file.endswith("/cpp_extension.py") for file, _ in failure.frames):
        fix = f'let it finish once: torchkiln run -- python -c "import {module}"'
        return Finding("import-compiles", "warning", module, f"{message}: it is compiling", fix)
    return Finding("import-hangs", "error", module, message, "see what that line waits for")


def _own_place(failure: _Failure, distribution: Distribution) -> str:
    for file, line in failure.frames:
        if Path(file) in distribution.import_paths.values():
            return f", at {file}:{line} ({linecache.getline(file, int(line)).strip()})"
    return ""
