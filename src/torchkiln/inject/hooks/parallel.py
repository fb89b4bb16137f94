"""Keep all cores busy where setuptools and torch would leave some idle.

setuptools builds one extension after another, and without ninja one file after another.
"""

from __future__ import annotations

import functools
import os
import shutil
from pathlib import Path
from typing import Any, Callable

from .. import costs, pool
from ..config import Config
from .imports import Finder

_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
_commands: list[Any] = []  # how the forked workers get the command, which cannot be pickled


class _Compiled(Exception):
    """Ends a worker's `build_extension` before the link, with the objects that it made."""


def install(config: Config, finder: Finder) -> None:
    finder.after("setuptools.command.build_ext", lambda module: _compile_ahead(config, module.build_ext))
    finder.after("torch.utils.cpp_extension", lambda module: _start_with_the_longest(config, module))


def _compile_ahead(config: Config, build_ext: Any) -> None:
    one_by_one = build_ext._build_extensions_serial

    def side_by_side(command: Any) -> None:
        # A project's own `build_extension` may write a file that the compile then reads.
        is_usual = getattr(command.build_extension, "__func__", None) is build_ext.build_extension
        if is_usual and all(_can_be_split(command, one) for one in command.extensions):
            _build(config, command, one_by_one)
        else:
            one_by_one(command)

    build_ext._build_extensions_serial = side_by_side


def _can_be_split(command: Any, extension: Any) -> bool:
    sources = [Path(name) for name in extension.sources]
    return (
        all(one.suffix in _SUFFIXES and ".." not in one.parts and one.is_file() for one in sources)
        and len({one.with_suffix("") for one in sources}) == len(sources)
        and type(extension).__name__ != "Library"
    )


def _build(config: Config, command: Any, one_by_one: Callable[[Any], None]) -> None:
    """Compile everything in forked workers, while the usual loop takes their objects and links in order."""
    has_ninja = getattr(command, "use_ninja", False)
    shares = [
        (number, share)
        for number, extension in enumerate(command.extensions)
        for share in ([None] if has_ninja else range(len(extension.sources)))
    ]
    executor = _workers(min(len(shares), pool.here(config.pool).cores)) if len(shares) > 1 else None
    if not executor:
        one_by_one(command)
        return
    _commands[:] = [command]
    with executor:
        futures = {share: executor.submit(_compile_share, *share) for share in shares}
        build_extension, compile_here = command.build_extension, command.compiler.compile

        def link(extension: Any) -> None:
            mine = [one for (number, _), one in futures.items() if command.extensions[number] is extension]
            made = [pair for future in mine for pair in future.result()]
            command.compiler.compile = (lambda *_, **__: _put_in_place(made)) if made else compile_here
            build_extension(extension)

        command.build_extension = link
        try:
            one_by_one(command)
        finally:
            del command.build_extension
            command.compiler.compile = compile_here
            for future in futures.values():
                future.cancel()


def _workers(count: int) -> Any:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    try:
        return ProcessPoolExecutor(count, multiprocessing.get_context("fork"))
    except (OSError, NotImplementedError):
        return None  # a sandbox with no semaphores


def _compile_share(number: int, share: int | None) -> list[tuple[str, str]]:
    """Compile an extension's files, or one of them. Returns each object, and the place where it belongs."""
    (command,) = _commands
    extension, compile_here = command.extensions[number], command.compiler.compile

    def compile_apart(sources: list[str], output_dir: str, **options: object) -> None:
        # Two extensions may compile one source, with other macros, to the same place.
        folder = Path(output_dir, f"extension-{number}")
        objects = compile_here(sources if share is None else [sources[share]], str(folder), **options)
        raise _Compiled([(name, str(Path(output_dir, os.path.relpath(name, folder)))) for name in objects])

    command.compiler.compile = compile_apart
    try:
        type(command).build_extension(command, extension)
    except _Compiled as done:
        return list(done.args[0])
    finally:
        command.compiler.compile = compile_here
    return []  # it is up to date


def _put_in_place(made: list[tuple[str, str]]) -> list[str]:
    for name, place in made:
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(name, place)
    return [place for _, place in made]


def _start_with_the_longest(config: Config, cpp_extension: Any) -> None:
    write = cpp_extension._write_ninja_file

    def order(pair: tuple[str, str]) -> tuple[bool, float]:
        cost = costs.recorded(config, pair[0])
        return (True, -cost.seconds) if cost else (False, not pair[0].endswith(".cu"))

    @functools.wraps(write)
    def write_in_order(*arguments: object, **options: Any) -> object:
        # Where ninja links too, this order is that of the static initializers.
        if options.get("sources") and not (
            options["library_target"] or options.get("cuda_dlink_post_cflags")
        ):
            pairs = sorted(zip(options["sources"], options["objects"]), key=order)
            options["sources"], options["objects"] = map(list, zip(*pairs))
        return write(*arguments, **options)

    cpp_extension._write_ninja_file = write_in_order
