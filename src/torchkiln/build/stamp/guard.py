"""Put the import guard where it runs before any library loads."""

import ast
import inspect
import io
import re
import tokenize
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from torchkiln import formats
from torchkiln.binary.elf import Elf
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
# Several distributions install this file, and whichever comes last wins.
_SHARED_INIT = re.compile(rb"^[^#\n]*\b(extend_path|declare_namespace)\b", re.MULTILINE)
_PLACEHOLDER = re.compile(rb"\{\{|\{%|@\w+@|\$[\w{]|%\(\w+\)")


def add(
    site_packages: Path,
    libraries: Mapping[Path, Elf],
    record: BuildRecord,
    index_url: str | None,
    *,
    is_local: bool = False,
) -> None:
    """Guard the packages in `site_packages`. `libraries` are the artifact's own, wherever they lie."""
    own = {name for path, elf in libraries.items() for name in (path.name, elf.soname)}
    needed = {name for elf in libraries.values() for name in elf.needed if _FROM_CUDA_TORCH.fullmatch(name)}
    is_only_baseline = set(record.cpu_features) <= {
        one.name for one in cpu.features(record.cpu_baseline or cpu.DEFAULT_BASELINE)
    }
    texts = formats.of(record.cell.format).guard_texts(record, redact(index_url or "<index>").rstrip("/"))
    built = {
        **texts,
        "cpu_fix": "build it for this CPU, with a lower build.cpu-baseline",
        "abi_fix": f"take both from pip or both from conda, for one variant: {texts['torch_fix']}",
        "torch": record.cell.label.series,
        "or_later": record.cell.stable_abi,
        "cxx11_abi": record.cxx11_abi,
        "cpu": list(record.cpu_features),
        "cpu_baseline": record.cpu_baseline if is_only_baseline else "newer CPUs",
        "libraries": sorted(needed - own),
    }
    if is_local:
        built["fix"] = built["abi_fix"] = "torchkiln rebuild"
        built["cpu_fix"] = "take the flags for newer CPUs out of its build script, and install it again"
    guard = _call(_torchkiln_guard, built)
    modules = _entry_points(site_packages, libraries)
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
    """Put `code` first, after the docstring and `__future__` imports. The file keeps its encoding."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(source).readline)
    lines = io.StringIO(source.decode(encoding), newline="").readlines()
    row, column = _prologue_end([line.rstrip("\r\n") + "\n" for line in lines])
    offset = sum(map(len, lines[: row - 1])) + column
    text = "".join(lines)
    head, rest = text[:offset], text[offset:]
    separator = "\n" if head and not head.endswith(("\n", "\r")) else ""
    return (head + separator + code + rest).encode(encoding)


def _prologue_end(lines: list[str]) -> tuple[int, int]:
    """Locate the first ordinary statement by tokens alone, since the file may be for a newer Python."""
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


def _entry_points(site_packages: Path, libraries: Collection[Path]) -> list[Path]:
    """The outermost packages and modules: an import of anything else runs one of them first.

    A folder that is no package may be a namespace or hold data, so there a file must lead to a library.
    """
    stems = "|".join(re.escape(path.name.partition(".")[0].removeprefix("lib")) for path in libraries)
    mention = re.compile(rf"(?:\b|lib)(?:{stems})\b|load_library".encode())

    def leads_to_library(path: Path) -> bool:
        if not libraries or any(path in library.parents for library in libraries):
            return True
        return any(
            mention.search(file.read_bytes()) for file in ([path] if path.is_file() else path.rglob("*.py"))
        )

    def below(folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            module = path / "__init__.py" if path.is_dir() else path
            if not path.name.removesuffix(".py").isidentifier() or path.name == "__init__.py":
                continue
            if path.is_dir() and (not module.is_file() or _SHARED_INIT.search(module.read_bytes())):
                yield from below(path)
            elif module.suffix == ".py" and module.is_file() and not _is_template(module):
                yield from [module] if folder == site_packages or leads_to_library(path) else ()

    return list(below(site_packages))


def _is_template(module: Path) -> bool:
    """A syntax error alone does not tell: the file may be for a newer Python than this one."""
    source = module.read_bytes()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(source)
    except (SyntaxError, ValueError):
        return bool(_PLACEHOLDER.search(source))
    return False
