"""Find the cause of a failed build in its output."""

import re
from itertools import takewhile
from pathlib import PurePosixPath

from torchkiln import settings
from torchkiln.audit.stable_abi import PORT_OR_PIN
from torchkiln.build.job import Job
from torchkiln.errors import Failed
from torchkiln.inject.compiler.advice import TOOL_ERROR, KnownFailure, around, find
from torchkiln.toolchain import advice

_PYTHON_ERROR = re.compile(r"^(\w+\.)*\w*(Error|Exception)\b|^error: ")
# How pip reports that the project's own build failed.
_FROM_PIP = re.compile(r"error: (subprocess-exited|metadata-generation|failed-wheel|legacy-install)")
_MISSING_FILE = re.compile(
    r"No such file or directory: '([^']+)'|error: (\S+): No such file|ninja: error: '([^']+)', needed by"
    r"|cannot open source file \"([^\"]+)|No module named '([\w.]+)'"
)
# torch's other headers refuse TORCH_TARGET_VERSION, and without them their namespaces are unknown.
_UNSTABLE = re.compile(
    r"TORCH_STABLE_ONLY or TORCH_TARGET_VERSION"
    r"|error\b.*(\W(at|c10)\W.*(name a|declared)|namespace \W(at|c10)\W)"
)
_SHOWN = 4


def failure(output: str, job: Job) -> Failed:
    lines = _with_short_paths(output, job).strip().splitlines()
    start = _first_error(lines)
    error = around(lines, start)
    known = _ignored_file("\n".join(lines[start : start + 1]), job) or known_failure(
        job, error, "\n".join(lines)
    )
    if job.cell.stable_abi and _UNSTABLE.search(error):
        known = KnownFailure("unstable-symbol: it uses more of torch than the stable ABI has", PORT_OR_PIN)
    # The script's traceback only says that the tool failed.
    excerpt = takewhile(lambda line: "Traceback (most" not in line, lines[start + 1 : start + _SHOWN])
    shown = "\n".join(f"  {line[:300]}" for line in (*lines[start : start + 1], *excerpt))
    cause = f"\ncause: {known.cause}" if known else ""
    return Failed(f"the build failed:\n{shown}{cause}\nfull log: {job.log}", known.fix if known else None)


def first_error(output: str, job: Job) -> str:
    lines = _with_short_paths(output, job).strip().splitlines() or ["an error without a message"]
    return lines[_first_error(lines)].strip()[:300]


def known_failure(job: Job, error: str, output: str = "") -> KnownFailure | None:
    table = advice.table(job.cell.platform.subdir, has_recipe=not job.options.as_is)
    return find(table, error, output)


def _first_error(lines: list[str]) -> int:
    """Find the line of a tool's first error, which comes long before the traceback that it causes."""
    bare = [line.strip() for line in lines]
    of_tools = [number for number, line in enumerate(bare) if TOOL_ERROR.search(line)]
    of_python = [n for n, line in enumerate(bare) if _PYTHON_ERROR.search(line) and not _FROM_PIP.match(line)]
    # A script may ask git or nvidia-smi, and go on without the answer.
    if of_python and "CalledProcessError" not in bare[of_python[-1]]:
        of_tools = [number for number in of_tools if not bare[number].startswith(("fatal:", "nvidia-smi"))]
    return of_tools[0] if of_tools else of_python[-1] if of_python else max(len(lines) - _SHOWN, 0)


def _with_short_paths(output: str, job: Job) -> str:
    """Make paths relative to the source's root, since the copy is gone when the user reads them."""
    work = re.escape(f"{settings.cache_dir()}/work/") + r"[^/\s]+/(?:conda/root/)?"
    above = PurePosixPath(job.source.prefix).parts
    for depth in range(len(above), -1, -1):
        folder = "".join(re.escape(f"{part}/") for part in above[:depth])
        output = re.sub(f"{work}(?:source|work)/{folder}", "../" * (len(above) - depth), output)
    return re.sub(rf"{work}(?!(?:shims|tools|torch|cuda|environment|tmp|home)/|_|conda/)", "../", output)


def _ignored_file(error: str, job: Job) -> KnownFailure | None:
    missing, origin = _MISSING_FILE.search(error), job.recipe.source.path
    if not missing or not origin:
        return None
    name = missing[5].rpartition(".")[2] + ".py" if missing[5] else next(filter(None, missing.groups()))
    base = PurePosixPath(name).name
    for ignored in job.source.left_out:
        if PurePosixPath(ignored).name == base or any(
            path.name == base for path in (origin / ignored).rglob("*")
        ):
            listed = ", ".join(f'"{one}"' for one in (*(job.recipe.source.include or (".",)), ignored))
            return KnownFailure(
                f"{ignored} is not committed, and `build` leaves it out",
                f"commit it, or write include = [{listed}] under [source]",
            )
    return None
