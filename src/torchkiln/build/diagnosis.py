"""Find the cause of a failed build in its output."""

import os
import re
import shlex
from itertools import takewhile
from pathlib import Path, PurePosixPath

from torchkiln import settings
from torchkiln.audit.stable_abi import PORT_OR_PIN
from torchkiln.build.job import Job
from torchkiln.build.sources import git
from torchkiln.errors import Failed
from torchkiln.inject.compiler import messages
from torchkiln.inject.compiler.advice import (
    PYTHON_FRAME,
    TOOL_ERROR,
    KnownFailure,
    around,
    find,
    telling_error,
)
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
# ptxas names only a line of nvcc's own output.
_OLD_INSTRUCTION = re.compile(r"Instruction '(shfl|vote)' without")
_SPELLINGS = {"shfl": r"\bshfl\.(?!sync)\w", "vote": r"\b__(any|all|ballot)\s*\(|\bvote\.(?!sync)\w"}
_MISSING_HEADER = re.compile(
    r':\d+(?::\d+)?: fatal error: (\S+): No such file|cannot open source file "([^"]+)'
)
_SAYS_MISSING = re.compile(
    r"No such file|, missing and|No rule to|does not contain|(?i:can ?not|could not) (find|open)"
)
_RECIPE_TABLE = re.compile(r"\[(?=(?:audit|build|source|test)[\w.]*\])")
_SOURCES = (".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".cuh")
_SHOWN = 4


def failure(output: str, job: Job) -> Failed:
    lines = _with_short_paths(output, job).strip().splitlines()
    table, said = _table(job), "\n".join(lines)
    start = telling_error(table, lines, _first_error(lines))
    error, first, place = (
        around(lines, start),
        "\n".join(lines[start : start + 1]),
        _own_place(lines, start, job),
    )
    known = _ignored_file(first, job) or find(table, error, said)
    if empty := _empty_submodule("\n".join(lines[start : start + _SHOWN]), place, job, known):
        return empty
    known = _lacking_in_sdist(first, job, known) or known
    if job.cell.stable_abi and _UNSTABLE.search(error):
        known = KnownFailure("unstable-symbol: it uses more of torch than the stable ABI has", PORT_OR_PIN)
    # The script's traceback only says that the tool failed.
    excerpt = takewhile(lambda line: "Traceback (most" not in line, lines[start + 1 : start + _SHOWN])
    shown = "\n".join(f"  {line[:300]}" for line in (*lines[start : start + 1], *excerpt))
    cause = f"\ncause: {known.cause}" if known else ""
    return Failed(
        f"the build failed{place and f' at {place}'}:\n{shown}{cause}\nfull log: {job.log}",
        for_its_recipe(known.fix, job) if known else None,
    )


def first_error(output: str, job: Job) -> str:
    lines = _with_short_paths(output, job).strip().splitlines() or ["an error without a message"]
    return lines[_first_error(lines)].strip()[:300]


def known_failure(job: Job, error: str) -> KnownFailure | None:
    return find(_table(job), error)


def for_its_recipe(fix: str, job: Job) -> str:
    """Name a recipe's tables as a pyproject.toml has them, for a project with no recipe file."""
    location = job.recipe.location
    is_in_pyproject = location and (location.is_dir() or location.name == "pyproject.toml")
    return _RECIPE_TABLE.sub("[tool.torchkiln.", fix) if is_in_pyproject else fix


def _table(job: Job) -> list[KnownFailure]:
    source = job.recipe.location or job.recipe.source.path or "FOLDER"
    return advice.table(job.cell.platform.subdir, str(source), has_recipe=not job.options.as_is)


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


def _own_place(lines: list[str], start: int, job: Job) -> str:
    """Return the project's own line behind an error, which may lie in a header or in setuptools."""

    def is_own(file: str) -> bool:
        return not file.startswith("/") and (job.source.root / file).is_file()

    output = "\n".join(lines)
    if instruction := _OLD_INSTRUCTION.search("".join(lines[start : start + 1])):
        return _first_use(_SPELLINGS[instruction[1]], job)
    if errors := messages.errors(output, is_own):
        return next((os.path.normpath(one.place) for one in errors if one.start == start and one.place), "")
    named = PYTHON_FRAME.findall(output.replace('File "<string>"', 'File "setup.py"'))
    return next((":".join(frame) for frame in reversed(named) if is_own(frame[0])), "")


def _first_use(pattern: str, job: Job) -> str:
    for file in sorted(job.source.files):
        if file.endswith(_SOURCES) and (job.source.root / file).is_file():
            text = (job.source.root / file).read_text(errors="replace")
            if found := re.search(pattern, text):
                return "{}:{}".format(file, text.count("\n", 0, found.start()) + 1)
    return ""


def _empty_submodule(error: str, place: str, job: Job, known: KnownFailure | None) -> Failed | None:
    """Blame the submodule that an error's path leads into, or the one that a missing header may belong in."""
    root = job.recipe.source.path if job.recipe.source.is_folder else None
    root = (root or job.source.root).resolve()
    top = next((one for one in [*root.parents[::-1], root] if (one / ".gitmodules").is_file()), None)
    if top is None or not _SAYS_MISSING.search(error):
        return None
    header = _MISSING_HEADER.search(error.partition("\n")[0])
    name = (header[1] or header[2]) if header else ""
    bases = (root, root / job.recipe.source.subdirectory, (root / place).parent if place else root)
    words = [name] if name else re.findall(r"[\w.+-]*/[\w.+/-]+", error)
    paths = [Path(os.path.normpath(base / word)) for base in bases for word in words]
    empties = git.empty_submodules(top)
    blamed = [one for one in empties if any(path.is_relative_to(one) for path in paths)]
    if name and (known is None or known.lacks):
        for text in (name.lower(), job.source.script_text.lower()):
            blamed += [one for one in empties if one.name.lower() in re.findall(r"[\w-]+", text)]
    if not blamed:
        return None
    use = (
        f"{place or 'the project'} includes <{name}> from it"
        if name
        else f"the build needs it:\n  {error.splitlines()[0][:300]}"
    )
    if not (top / ".git").exists():
        fix = "this copy came without git, so clone the repository with: git clone --recursive URL"
    elif Path.cwd().is_relative_to(top):
        fix = git.FILL_SUBMODULES
    else:
        fix = f"cd {shlex.quote(str(top))} && {git.FILL_SUBMODULES}"
    shown = os.path.relpath(blamed[0], root)
    return Failed(f"{shown} is an empty git submodule, and {use}\nfull log: {job.log}", fix)


def _lacking_in_sdist(error: str, job: Job, known: KnownFailure | None) -> KnownFailure | None:
    missing = _MISSING_FILE.search(error)
    if not missing or missing[5] or not (job.source.project / "PKG-INFO").is_file():
        return None
    if known and known.lacks != "file":
        return None
    name = next(filter(None, missing.groups()))
    if any(PurePosixPath(file).name == PurePosixPath(name).name for file in job.source.files):
        return None
    # A library's header is as a rule included in angle brackets.
    if _first_use(re.escape(f"<{name}>"), job):
        return None
    return KnownFailure(
        f"the sdist lacks {name}",
        "take the source from the project's repository, as in `torchkiln install git+URL@TAG`"
        if job.options.as_is
        else "build from the project's repository (`git` and `rev` under [source])",
    )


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
