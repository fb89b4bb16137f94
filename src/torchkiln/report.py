"""Everything that torchkiln prints. Results go to stdout; progress and problems go to stderr."""

import functools
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, TextIO

from torchkiln.errors import KilnError, Unavailable

if TYPE_CHECKING:
    from rich.progress import Progress

_SECRETS = re.compile(
    # A password may hold "/", "#" or "@", so it reaches to the last "@".
    r"(?<=://)(?:[^/\s:]*:\S{1,2000}|[^/\s]+)(?=@)"
    r"|(?<=/t/)[\w-]{16,}(?=/)|(?:(?<=token=)|(?<=signature=)|(?<=credential=))[^&\s]+",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Without a terminal, a step prints a line this often, and sooner when its status has changed.
_HEARTBEAT_SECONDS, _NEWS_SECONDS = 30, 5


@dataclass(frozen=True)
class Status:
    """How far a step has come."""

    text: str = ""  # such as "3 of 12 files"
    share: float | None = None


@dataclass(frozen=True)
class StepTime:
    step: str
    seconds: float


_subject: ContextVar[tuple[str, list[StepTime]] | None] = ContextVar("subject", default=None)
_lock = threading.RLock()
_bars: "Progress | None" = None
_is_verbose = False


def redact(text: str) -> str:
    """Hide the credentials that URLs carry."""
    return _SECRETS.sub("****", text)


def result(text: str = "") -> None:
    _to_stdout(_printable(text) + "\n")


def verbatim(text: str) -> None:
    """Print for a program to read, with nothing hidden or replaced."""
    sys.stdout.flush()
    sys.stdout.buffer.write(os.fsencode(text + "\n"))
    flush()


def result_json(fields: Mapping[str, object]) -> None:
    _to_stdout(json.dumps({"schema": 1, **fields}, indent=2) + "\n")


def flush() -> None:
    _to_stdout("")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Plain aligned columns: file names and commands stay whole, so they can be copied."""
    widths = [max(len(row[column]) for row in (header, *rows)) for column in range(len(header))]
    for row in (header, *rows):
        result("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def info(text: str) -> None:
    _say(_about_subject(text))


@functools.cache
def info_once(text: str) -> None:
    """However many cells it is true of."""
    info(text)


def be_verbose(wanted: bool) -> None:
    global _is_verbose
    _is_verbose = wanted


def detail(text: str) -> None:
    """Shown only under --verbose."""
    if _is_verbose:
        info(text.rstrip("\r\n"))


def warn(text: str) -> None:
    _say(_about_subject(f"warning: {text}"))


def error(failure: KilnError) -> None:
    fix = f"\nfix:   {failure.fix}" if failure.fix else ""
    _say(f"error: {failure.message}{fix}")


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


@contextmanager
def subject(name: str) -> Iterator[list[StepTime]]:
    """Prefix this thread's lines with `name`, and collect the times of its steps."""
    timings: list[StepTime] = []
    token = _subject.set((name, timings))
    try:
        yield timings
    finally:
        _subject.reset(token)


@contextmanager
def step(
    name: str, total_bytes: int | None = None, status: Callable[[], Status] | None = None
) -> Iterator[Callable[[int], None]]:
    """A named, timed step: a bar on a terminal, plain lines elsewhere. Yields `advance(bytes)`.

    `status` is asked about once a second, from another thread.
    """
    title, started, received = _about_subject(name), time.monotonic(), 0
    finished = threading.Event()

    def advance(count: int) -> None:
        nonlocal received
        received += count

    def current() -> Status:
        if total_bytes:
            return Status(f"{min(received / total_bytes, 1):.0%}", received / total_bytes)
        return status() if status else Status()

    with (_bar if _is_terminal() else _lines)(title) as show:

        def watch() -> None:
            while not finished.wait(0.25 if total_bytes else 1):
                show(current(), time.monotonic() - started)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield advance
        finally:
            finished.set()
            watcher.join()
    seconds = time.monotonic() - started
    if subject := _subject.get():
        subject[1].append(StepTime(name, seconds))
    if seconds >= 1 or _is_terminal():
        _say(f"{title}: done in {seconds:.1f} s")


@contextmanager
def _lines(title: str) -> Iterator[Callable[[Status, float], None]]:
    said, said_at = "", 0.0

    def show(status: Status, seconds: float) -> None:
        nonlocal said, said_at
        if seconds - said_at >= (_HEARTBEAT_SECONDS if status.text == said else _NEWS_SECONDS):
            said, said_at = status.text, seconds
            _say(f"{title}: {seconds:.0f} s" + (f", {status.text}" if status.text else ""))

    _say(f"{title} ...")
    yield show


@contextmanager
def _bar(title: str) -> Iterator[Callable[[Status, float], None]]:
    from rich import progress
    from rich.console import Console

    global _bars
    with _lock:
        if _bars is None:
            _bars = progress.Progress(
                progress.SpinnerColumn(),
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=20),
                progress.TimeElapsedColumn(),
                progress.TextColumn("{task.fields[text]}", markup=False),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            _bars.start()
        bars = _bars
        task = bars.add_task(_printable(title), total=None, text="")

    def show(status: Status, seconds: float) -> None:
        total = None if status.share is None else 1
        bars.update(task, total=total, completed=min(status.share or 0, 0.999), text=_printable(status.text))

    try:
        yield show
    finally:
        with _lock:
            bars.remove_task(task)
            if not bars.tasks:
                bars.stop()
                _bars = None


def _about_subject(text: str) -> str:
    current = _subject.get()
    return f"[{current[0]}] {text}" if current else text


def _printable(text: str) -> str:
    # Names out of other people's files must not steer the terminal.
    return _CONTROL.sub("?", redact(text)).encode(errors="backslashreplace").decode()


def _say(text: str) -> None:
    with _lock:
        if _bars:
            _bars.console.print(_printable(text), markup=False, highlight=False, soft_wrap=True)
        else:
            # With nowhere to complain, the work goes on.
            with suppress(OSError):
                _write(sys.stderr, _printable(text) + "\n")


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _to_stdout(text: str) -> None:
    try:
        _write(sys.stdout, text)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Unavailable(
            f"cannot write to standard output: {error.strerror}", "redirect it elsewhere"
        ) from error


def _write(stream: TextIO | None, text: str) -> None:
    """A stream that was closed before the start is None."""
    if stream is None:
        return
    try:
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, errors="backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # Else Python would flush into it again on exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
