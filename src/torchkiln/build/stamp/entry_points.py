"""The Python files through which an import reaches a package's libraries."""

import ast
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

# Several distributions install this file, and whichever comes last wins.
_SHARED_INIT = re.compile(rb"^[^#\n]*\b(extend_path|declare_namespace)\b", re.MULTILINE)
_PLACEHOLDER = re.compile(rb"\{\{|\{%|@\w+@|\$[\w{]|%\(\w+\)")


def find(site_packages: Path, libraries: Collection[Path]) -> list[Path]:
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
