"""Keep all cores busy where setuptools and torch would leave some idle.

setuptools builds one extension after another, and without ninja one file after another.
Each Python under a toolchain loads this file, so what only a build needs is imported late.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Callable, Iterator, List, Optional, Tuple, Union

from ..config import Config
from .imports import Finder

_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
# With what setuptools and torch call, such as Cython where it is installed, and namedtuple's constructors.
_USUAL_MODULE = re.compile(
    r"(_torchkiln\w*|torch|setuptools|distutils|pkg_resources|jaraco|more_itertools|packaging|Cython"
    r"|namedtuple_\w+)\b"
)
# An extension's number, and that of one of its sources, or None for all.
_Share = Tuple[int, Optional[int]]
# Each object with the place where it belongs, or what the compile raised.
_Outcome = Union[List[Tuple[str, str]], Exception]


class _Compiled(Exception):
    """Ends a worker's `build_extension` before the link, with the objects that it made."""


def install(config: Config, finder: Finder) -> None:
    finder.after("setuptools.command.build_ext", lambda module: _compile_ahead(config, module.build_ext))
    finder.after("torch.utils.cpp_extension", lambda module: _start_with_the_longest(config, module))


def _compile_ahead(config: Config, build_ext: Any) -> None:
    one_by_one = build_ext._build_extensions_serial

    def side_by_side(command: Any) -> None:
        has_ninja = getattr(command, "use_ninja", False)
        shares: list[_Share] = [
            (number, source)
            for number, extension in enumerate(command.extensions)
            for source in ([None] if has_ninja else range(len(extension.sources)))
        ]
        if len(shares) > 1 and _can_be_split(command):
            _link(command, one_by_one, _compile_all(command, shares, config), shares, config)
        else:
            one_by_one(command)

    build_ext._build_extensions_serial = side_by_side


def _can_be_split(command: Any) -> bool:
    # ninja runs in that folder, so a relative flag may lead to what the project has put there.
    left = (one for one in Path(command.build_temp).rglob("*") if one.is_file())
    return all(map(_has_plain_sources, command.extensions)) and all(
        one.suffix in (".o", ".d") or "ninja" in one.name for one in left
    )


@contextmanager
def _before_foreign_code(act: Callable[[], None]) -> Iterator[None]:
    """Act before each call of a function that is not Python's own, setuptools', torch's or torchkiln's.

    However the project has hooked it in, it may write what the next compile reads, or keep a state.
    """
    library, outer_import = f"{Path(os.__file__).parent}/", _innermost_import(sys._getframe())

    def profile(frame: FrameType, event: str, _: object) -> None:
        file = frame.f_code.co_filename
        if event != "call" or (file.startswith(("<frozen ", library)) and "-packages/" not in file):
            return
        is_usual = _USUAL_MODULE.match(str(frame.f_globals.get("__name__")))
        # What those import late runs every import hook, and the top of any library.
        if not is_usual and _innermost_import(frame) is outer_import:
            act()

    earlier = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(earlier)


def _innermost_import(frame: FrameType | None) -> FrameType | None:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame


def _has_plain_sources(extension: Any) -> bool:
    sources = [Path(name) for name in extension.sources]
    return (
        all(one.suffix in _SUFFIXES and ".." not in one.parts and one.is_file() for one in sources)
        and len({one.with_suffix("") for one in sources}) == len(sources)
        and type(extension).__name__ != "Library"
    )


def _compile_all(command: Any, shares: list[_Share], config: Config) -> dict[_Share, _Outcome]:
    """Compile each share in a process of its own, and start no more once one has failed.

    If one meets the project's own code, it ends before that runs, and no outcome counts.
    """
    import pickle
    import tempfile

    from .. import pool

    cores = pool.here(config.pool).cores
    waiting = shares[::-1]
    running: dict[int, _Share] = {}
    outcomes: dict[_Share, _Outcome] = {}
    is_sound = True
    with tempfile.TemporaryDirectory() as folder:
        while waiting or running:
            if waiting and len(running) < cores:
                share = waiting.pop()
                sys.stdout.flush()
                sys.stderr.flush()
                child = os.fork()
                if not child:
                    try:
                        with _before_foreign_code(lambda: os._exit(1)):
                            outcome = _compile(command, *share)
                        Path(folder, str(os.getpid())).write_bytes(pickle.dumps(outcome))
                        sys.stdout.flush()
                        os._exit(0)
                    finally:
                        os._exit(1)
                running[child] = share
                continue
            time.sleep(0.02)
            for child, status in (os.waitpid(one, os.WNOHANG) for one in list(running)):
                if child:
                    share = running.pop(child)
                    if status:
                        is_sound = False
                    else:
                        outcomes[share] = pickle.loads(Path(folder, str(child)).read_bytes())
                    if not isinstance(outcomes.get(share), list):
                        waiting.clear()
    return outcomes if is_sound else {}


def _compile(command: Any, number: int, source: int | None) -> _Outcome:
    compile_here = command.compiler.compile

    def compile_apart(sources: list[str], output_dir: str, **options: object) -> None:
        # Two extensions may compile one source to one place. At the same depth, relative flags still hold.
        folder = f"{Path(output_dir)}-{number}"
        objects = compile_here(sources if source is None else [sources[source]], folder, **options)
        raise _Compiled([(name, str(Path(output_dir, os.path.relpath(name, folder)))) for name in objects])

    command.compiler.compile = compile_apart
    try:
        command.build_extension(command.extensions[number])
    except _Compiled as done:
        return list(done.args[0])
    except Exception as failure:
        return failure
    return []  # it is up to date


def _link(
    command: Any,
    one_by_one: Callable[[Any], None],
    outcomes: dict[_Share, _Outcome],
    shares: list[_Share],
    config: Config,
) -> None:
    """Run the usual loop, in which each extension finds its objects or its error, or else compiles."""
    from .. import reports

    build_extension, compile_here = command.build_extension, command.compiler.compile

    def build(extension: Any) -> None:
        made: list[tuple[str, str]] = []
        is_whole = True
        for share in (one for one in shares if command.extensions[one[0]] is extension):
            outcome = outcomes.get(share, [])
            if isinstance(outcome, Exception):
                raise outcome
            if not outcome:
                reports.withdraw_calls(config.layout.calls, f"{Path(command.build_temp).name}-{share[0]}")
            made, is_whole = [*made, *outcome], is_whole and bool(outcome)
        command.compiler.compile = (lambda *_, **__: _put_in_place(made)) if is_whole else compile_here
        build_extension(extension)

    command.build_extension = build
    try:
        with _before_foreign_code(outcomes.clear):
            one_by_one(command)
    finally:
        command.build_extension, command.compiler.compile = build_extension, compile_here


def _put_in_place(made: list[tuple[str, str]]) -> list[str]:
    import shutil

    for name, place in made:
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(name, place)
    return [place for _, place in made]


def _start_with_the_longest(config: Config, cpp_extension: Any) -> None:
    write = cpp_extension._write_ninja_file

    def order(pair: tuple[str, str]) -> tuple[bool, float]:
        from .. import costs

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
