"""The ports of build scripts. Each acts only where the script would have failed.

The patches of setuptools were checked against 69 and 81.
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any, Callable, Iterator

from ..config import Config
from ..ports import table
from .imports import Finder
from .told import is_a_build_script

_STAND_INS = {
    "imp": "imp.py",
    "pkg_resources": "pkg_resources.py",
    **{
        f"numpy.distutils{part}": "numpy_distutils.py"
        for part in ("", ".core", ".extension", ".misc_util", ".system_info")
    },
}
_HOLD_VERSIONS = ("python_requires", "install_requires", "setup_requires", "extras_require")
_ORDERED_WILDCARD = re.compile(r"([<>]=?\s*\d[\d.]*?)\.?\*")


def install(config: Config, finder: Finder) -> None:
    sys.meta_path.append(_LastResort(config))
    finder.after("setuptools.dist", lambda module: _mend_arguments(config, module.Distribution))
    finder.after("setuptools.config.setupcfg", lambda module: _mend_options(config, module.ConfigHandler))
    finder.after("setuptools.command.build_ext", lambda module: _mend_build(config, module.build_ext))


class _LastResort:
    """Finds a removed module when no other finder has, unless the script is ready to do without it."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in _STAND_INS or not (self._config.project.source or is_a_build_script()):
            return None
        from importlib.util import spec_from_file_location

        importers = list(_importers())
        if not importers or not _is_import(*importers[0]) or any(_is_in_try(*one) for one in importers):
            return None
        table.tell(self._config, "removed-modules", ["{}:{}".format(*importers[0])])
        file = Path(table.__file__).with_name("modules") / _STAND_INS[name]
        return spec_from_file_location(name, file, submodule_search_locations=[])


def _importers() -> Iterator[tuple[str, int]]:
    """Yield the line that imports, and those of the modules that led to it, up to setup.py."""
    frame: Any = sys._getframe(2)
    is_first = True
    while frame:
        file = str(frame.f_globals.get("__file__"))
        if not frame.f_code.co_filename.startswith("<frozen") and (
            is_first or frame.f_code.co_name == "<module>"
        ):
            is_first = False
            yield file, frame.f_lineno
            if frame.f_globals.get("__name__") == "__main__":
                return
        frame = frame.f_back


def _statements_at(file: str, line: int) -> list[Any]:
    import ast

    nodes: Any = ast.walk(ast.parse(Path(file).read_bytes())) if Path(file).is_file() else ()
    return [one for one in nodes if isinstance(one, ast.stmt) and one.lineno <= line <= _last_line(one)]


def _last_line(node: Any) -> int:
    import ast

    return max(getattr(inner, "lineno", 0) for inner in ast.walk(node))


def _is_import(file: str, line: int) -> bool:
    return any(type(one).__name__ in ("Import", "ImportFrom") for one in _statements_at(file, line))


def _is_in_try(file: str, line: int) -> bool:
    tries = (one for one in _statements_at(file, line) if getattr(one, "handlers", None))
    return any(line <= _last_line(one.body[-1]) for one in tries)


def _without_wildcards(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_wildcards(inner) for name, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(_without_wildcards, value))
    return _ORDERED_WILDCARD.sub(r"\1", value) if isinstance(value, str) else value


def _mended(config: Config, name: str, value: Any, file: str) -> Any:
    if name not in _HOLD_VERSIONS or _without_wildcards(value) == value:
        return value
    table.tell(config, "old-specifiers", [file])
    return _without_wildcards(value)


def _mend_arguments(config: Config, distribution: Any) -> None:
    start = distribution.__init__

    def start_mended(self: object, attrs: dict[str, Any] | None = None) -> None:
        if attrs:
            attrs.update({name: _mended(config, name, value, "setup.py") for name, value in attrs.items()})
        start(self, attrs)

    distribution.__init__ = start_mended


def _mend_options(config: Config, handler: Any) -> None:
    assign = handler.__setitem__
    handler.__setitem__ = lambda self, name, value: assign(
        self, name, _mended(config, name, value, "setup.cfg")
    )


def restore_compilers(config: Config, place: str = "setup.py") -> None:
    """Take back a script's choice of CC or CXX, if there is no such program."""
    import shutil

    for variable, ours in (("CC", "gcc"), ("CXX", "g++")):
        program, _, flags = os.environ.get(variable, ours).strip().partition(" ")
        if re.search(r"(gcc|g\+\+|cc|c\+\+)[-\d.]*$", program) and not shutil.which(program):
            os.environ[variable] = f"{config.layout.wrappers / ours} {flags}".strip()
            table.tell(config, "named-compiler", [place])


def _mend_build(config: Config, build_ext: Any) -> None:
    run, build_extension = build_ext.run, build_ext.build_extension

    def run_with_our_compilers(command: object) -> None:
        restore_compilers(config)
        run(command)

    def build_with_distinct_objects(command: Any, extension: Any) -> None:
        stems = [str(Path(source).with_suffix("")) for source in extension.sources]
        if len(set(stems)) < len(stems):
            command.compiler.object_filenames = _distinct(config, command.compiler.object_filenames)
            extension.sources = list({str(Path(source)): source for source in extension.sources}.values())
        build_extension(command, extension)

    build_ext.run, build_ext.build_extension = run_with_our_compilers, build_with_distinct_objects


def _distinct(config: Config, object_filenames: Callable[..., list[str]]) -> Callable[..., list[str]]:
    def names(sources: list[str], *arguments: object, **options: object) -> list[str]:
        objects = list(object_filenames(sources, *arguments, **options))
        for number, source in enumerate(sources):
            if objects[number] in objects[:number]:
                objects[number] = str(Path(objects[number]).with_name(f"{Path(source).name}.o"))
                table.tell(config, "object-names", [str(source)])
        return objects

    return names
