"""Find the cause of a failed build in its output."""

import re
from pathlib import Path

from torchkiln.errors import Failed

_COMPILER_ERROR = re.compile(
    r"(:\d+(:\d+)?|\(\d+\)): (fatal |catastrophic )?error\b|^(nvcc|ptxas|nvlink) (fatal|error)\b|^CMake Error"
    r"|undefined reference to|ld: cannot find|Killed signal"
)
_PYTHON_ERROR = re.compile(r"^(\w+\.)*\w*(Error|Exception)\b|^error: ")
_HINTS = {
    r"No module named '(?!torch)(\w+)": 'add the package that provides "{0}" to `requires` under [build]',
    r"Killed signal|died due to signal 9": "the compiler ran out of memory: set MAX_JOBS to a lower number",
    r"Unsupported gpu architecture '(\w+)'": (
        "the project hard-codes {0}, which this CUDA lacks: choose another variant, or patch the project"
    ),
    r"CUDA_HOME (?:environment variable )?is not set|nvcc was not found": (
        "the project needs nvcc, and this cell has none: build a CUDA variant, or turn its CUDA code off "
        "under [build.cpu.env]"
    ),
    r"no NVIDIA driver|No CUDA GPUs are available|not compiled with CUDA": (
        "the project's build uses a GPU, and builds see none: look for its switch (such as FORCE_CUDA=1) "
        "and pass it with --env"
    ),
}


def failure(output: str, log: Path) -> Failed:
    hint = next(
        (
            text.format(*match.groups())
            for cause, text in _HINTS.items()
            if (match := re.search(cause, output))
        ),
        None,
    )
    return Failed(f"the build failed:\n{first_error(output)}\nfull log: {log}", hint)


def first_error(output: str) -> str:
    """A compiler's first error comes long before the traceback that it causes."""
    lines = output.strip().splitlines()
    compiler = [number for number, line in enumerate(lines) if _COMPILER_ERROR.search(line)]
    python = [number for number, line in enumerate(lines) if _PYTHON_ERROR.search(line)]
    start = compiler[0] if compiler else python[-1] if python else max(len(lines) - 4, 0)
    return "\n".join(f"  {line[:300]}" for line in lines[start : start + 4])
