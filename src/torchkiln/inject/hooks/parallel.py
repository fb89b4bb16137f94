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
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, Callable, Iterator, List, Optional, Tuple, Union

from ..config import Config
from .imports import Finder

_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu")
# With what setuptools and torch call, such as Cython where it is installed, and namedtuple's constructors.
_USUAL_PACKAGE = re.compile(
    r"_torchkiln\w*|torch|setuptools|distutils|pkg_resources|jaraco|more_itertools|packaging|Cython"
    r"|namedtuple_\w+"
)
# An extension's number, and that of one of its sources, or None for all.
_Share = Tuple[int, Optional[int]]
# The places where the objects belong, or what the compile raised.
_Outcome = Union[List[str], Exception]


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
            import shutil

            try:
                _link(command, one_by_one, _compile_all(command, shares, config), shares, config)
            finally:
                for number in range(len(command.extensions)):
                    shutil.rmtree(_folder_apart(command, number), ignore_errors=True)
        else:
            one_by_one(command)

    build_ext._build_extensions_serial = side_by_side


def _can_be_split(command: Any) -> bool:
    import signal
    import threading

    # A profiler, a thread or a handler of SIGCHLD would not get on with the workers.
    is_alone = not sys.getprofile() and threading.active_count() == 1
    return (
        is_alone
        and signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL
        and all(map(_has_plain_sources, command.extensions))
        # ninja runs in that folder, so a relative flag may lead to what the project has put there.
        and _holds_only_objects(Path(command.build_temp))
    )


def _holds_only_objects(folder: Path) -> bool:
    files = (one for one in folder.rglob("*") if one.is_file())
    return all(one.suffix in (".o", ".d") or "ninja" in one.name for one in files)


def _folder_apart(command: Any, number: int) -> Path:
    """Return an extension's own folder for objects, since two extensions may share a source.

    It lies as deep as the usual one, so that relative flags still hold.
    """
    return Path(f"{Path(command.build_temp)}-{number}")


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
        # What those import late runs every import hook, and the top of any library.
        if not _is_usual(frame) and _innermost_import(frame) is outer_import:
            act()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def _is_usual(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if not _USUAL_PACKAGE.fullmatch(package):
        return False
    # A project may give a file of its own any module's name.
    folders = getattr(sys.modules.get(package), "__path__", ())
    return frame.f_code.co_filename.startswith(("<string>", *(f"{one}/" for one in folders)))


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
    import signal
    import tempfile

    from .. import pool, processes

    cores = pool.here(config.pool).cores
    waiting = shares[::-1]
    running: dict[int, _Share] = {}
    outcomes: dict[_Share, _Outcome] = {}
    is_sound = True

    def interrupt_the_rest() -> None:
        # An interrupted worker kills ninja, whose compiles would go on and overwrite a later build's objects.
        for process in processes.with_descendants(list(running)):
            with suppress(OSError):
                os.kill(process, signal.SIGINT)
        for child in running:
            os.waitpid(child, 0)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as at_the_end:
        at_the_end.callback(interrupt_the_rest)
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
    # An object that has a file beside it, such as gcov's notes, holds that file's path.
    folders = (_folder_apart(command, number) for number in range(len(command.extensions)))
    return outcomes if is_sound and all(map(_holds_only_objects, folders)) else {}


def _compile(command: Any, number: int, source: int | None) -> _Outcome:
    compile_here = command.compiler.compile

    def compile_apart(sources: list[str], output_dir: str, **options: object) -> None:
        folder = str(_folder_apart(command, number))
        objects = compile_here(sources if source is None else [sources[source]], folder, **options)
        raise _Compiled([str(Path(output_dir, os.path.relpath(name, folder))) for name in objects])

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
        number = next(number for number, one in enumerate(command.extensions) if one is extension)
        folder = _folder_apart(command, number)
        found = [outcomes.get(share, []) for share in shares if share[0] == number]
        made: list[str] = []
        for outcome in found:
            if isinstance(outcome, Exception):
                raise outcome
            made += outcome
        if found and all(found):
            command.compiler.compile = lambda *_, **__: _put_in_place(folder, Path(command.build_temp), made)
        else:
            reports.withdraw_calls(config.layout.calls, folder.name)
            command.compiler.compile = compile_here
        build_extension(extension)

    command.build_extension = build
    try:
        with _before_foreign_code(outcomes.clear):
            one_by_one(command)
    finally:
        command.build_extension, command.compiler.compile = build_extension, compile_here


def _put_in_place(folder: Path, usual: Path, objects: list[str]) -> list[str]:
    """Leave the objects, the lists of headers and ninja's build file as a compile in place does."""
    for file in (one for one in folder.rglob("*") if one.suffix in (".o", ".d", ".ninja") and one.is_file()):
        place, content = usual / file.relative_to(folder), file.read_bytes()
        if file.suffix != ".o":
            content = content.replace(os.fsencode(f"{folder.name}/"), os.fsencode(f"{usual.name}/"))
        place.parent.mkdir(parents=True, exist_ok=True)
        place.write_bytes(content)
    return objects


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
