"""Put the import guard where it runs before any library loads."""

import inspect
import io
import re
import tokenize
from collections.abc import Callable, Mapping
from pathlib import Path

from torchkiln import formats
from torchkiln.binary.elf import Elf
from torchkiln.build.stamp import entry_points
from torchkiln.errors import Failed
from torchkiln.inject.guard import _torchkiln_guard, _torchkiln_load
from torchkiln.model import cpu
from torchkiln.model.records import BuildRecord
from torchkiln.report import redact
from torchkiln.store import atomic

# The driver is not torch's to supply, so libcuda is not here.
_FROM_CUDA_TORCH = re.compile(
    r"lib(c10_cuda|torch_cuda\w*|cu(dart|blas|dnn|fft|rand|solver|sparse)\w*|nvrtc|nccl)\.so.*"
)
_BLANK = (tokenize.COMMENT, tokenize.NL)


def add(
    site_packages: Path, libraries: Mapping[Path, Elf], record: BuildRecord, index_url: str | None
) -> None:
    """`libraries` are the artifact's own, wherever they lie."""
    own = {name for path, elf in libraries.items() for name in (path.name, elf.soname)}
    needed = {name for elf in libraries.values() for name in elf.needed if _FROM_CUDA_TORCH.fullmatch(name)}
    is_only_baseline = set(record.cpu_features) <= {
        one.name for one in cpu.features(record.cpu_baseline or cpu.DEFAULT_BASELINE)
    }
    built = {
        **formats.of(record.cell.format).guard_texts(record, redact(index_url or "<index>").rstrip("/")),
        "torch": record.cell.label.series,
        "or_later": record.cell.stable_abi,
        "cxx11_abi": record.cxx11_abi,
        "cpu": list(record.cpu_features),
        "cpu_baseline": record.cpu_baseline if is_only_baseline else "newer CPUs",
        "libraries": sorted(needed - own),
    }
    guard = _call(_torchkiln_guard, built)
    modules = entry_points.find(site_packages, libraries)
    for module in modules:
        try:
            content = insert(module.read_bytes(), guard)
        except (SyntaxError, tokenize.TokenError, UnicodeError) as error:
            raise Failed(f"{module.relative_to(site_packages)} is not valid Python: {error}") from error
        atomic.write(module, content)
        for stale in module.parent.glob(f"__pycache__/{module.stem}.*.pyc"):
            stale.unlink()
    for path, elf in libraries.items():
        name = path.name.partition(".")[0]
        if f"PyInit_{name}" in elf.defined and _is_unguarded(path, site_packages, modules):
            shim = _call(_torchkiln_load, path.name)
            atomic.write(path.with_name(name) / "__init__.py", guard + shim)


def insert(source: bytes, code: str) -> bytes:
    """`code` goes first, after the docstring and `__future__` imports. The file keeps its encoding."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(source).readline)
    lines = io.StringIO(source.decode(encoding), newline="").readlines()
    row, column = _prologue_end([line.rstrip("\r\n") + "\n" for line in lines])
    offset = sum(map(len, lines[: row - 1])) + column
    text = "".join(lines)
    head, rest = text[:offset], text[offset:]
    separator = "\n" if head and not head.endswith(("\n", "\r")) else ""
    return (head + separator + code + rest).encode(encoding)


def _prologue_end(lines: list[str]) -> tuple[int, int]:
    """Where the first ordinary statement starts. Only tokens are read: the file may be for a newer Python."""
    statement: list[tokenize.TokenInfo] = []
    first = True
    for token in tokenize.generate_tokens(iter(lines).__next__):
        if token.type in _BLANK or (token.type == tokenize.NEWLINE and not statement):
            continue
        if token.type == tokenize.NEWLINE or token.string == ";":
            if [word.string for word in statement] == ["from"]:
                return statement[0].start
            statement, first = [], False
            continue
        statement.append(token)
        is_docstring = first and all(
            word.type == tokenize.STRING or word.string in ("(", ")") for word in statement
        )
        is_future = [word.string for word in statement[:2]] == ["from", "__future__"][: len(statement)]
        if not (is_docstring or is_future):
            return statement[0].start
    return len(lines) + 1, 0


def _is_unguarded(library: Path, site_packages: Path, guarded: list[Path]) -> bool:
    if not library.is_relative_to(site_packages):
        return False
    namesake = library.with_name(library.name.partition(".")[0]) / "__init__.py"
    return not namesake.is_file() and not any(folder / "__init__.py" in guarded for folder in library.parents)


def _call(function: Callable[..., None], argument: object) -> str:
    name = function.__name__
    return f"{inspect.getsource(function)}\n\n{name}(__name__, {argument!a})\ndel {name}\n\n"
