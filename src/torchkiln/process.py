"""The one place that starts a program."""

import errno
import functools
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from torchkiln import report
from torchkiln.errors import Failed, Unavailable, disk_full
from torchkiln.inject.scripts import reaper

Arguments = Sequence[str | Path]
# Those that are run by their path, under any Python.
SCRIPTS = Path(__file__).parent / "inject/scripts"

_running: set["subprocess.Popen[bytes]"] = set()
_stopping = threading.Event()
_reaper_lock = threading.Lock()


@dataclass(frozen=True)
class Completed:
    status: int
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    def tail(self, lines: int = 15) -> str:
        return "\n".join(self.output.strip().splitlines()[-lines:])


def run(
    arguments: Arguments,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    log: Path | None = None,
    stdin: bytes | None = None,
    timeout: float | None = None,
    check: bool = True,
) -> Completed:
    """Run a program to its end. `env` replaces the environment.

    With `log`, both streams are appended to that file as they come, less any credentials,
    and are returned together as `stdout`.
    """
    words = [str(argument) for argument in arguments]
    child = _start(words, cwd, env, merge=log is not None, feed=stdin is not None)
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        _kill(child)

    timer = threading.Timer(timeout, expire) if timeout else None
    try:
        if timer:
            timer.start()
        if log is None:
            out, err = (stream.decode(errors="replace") for stream in child.communicate(stdin))
        else:
            out, err = _follow(child, words, log, stdin), ""
    except BaseException:
        _kill(child)
        raise
    finally:
        if timer:
            timer.cancel()
        child.wait()
        _running.discard(child)
        _tell_reaper(child)
    check_stopping()
    done = Completed(child.returncode, out, err)
    name = Path(words[0]).name
    if expired.is_set():
        raise Unavailable(f"{name} did not finish within {timeout:.0f} s")
    # git prefixes what the other side says, and that is not about our disk.
    if done.status and re.search(r"^(?!remote:).*No space left on device", done.output, re.MULTILINE):
        raise disk_full(f"{name} could not write")
    if done.status and check:
        where = f"\nfull log: {log}" if log else ""
        raise Failed(f"{name} exited with status {done.status}:\n{done.tail()}{where}")
    return done


def shell_line(words: Sequence[str]) -> str:
    """Return a command as this system's shell takes it."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def run_to_its_end(
    arguments: Arguments, *, env: Mapping[str, str], folder: Path, lock: int | None
) -> Completed:
    """Run a program that must not stop halfway. It outlives Ctrl-C and this process, and holds `lock`."""
    check_stopping()
    with (folder / "output").open("w+", encoding="utf-8", errors="replace") as output:
        child = subprocess.Popen(
            list(map(str, arguments)),
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            pass_fds=[lock] if lock is not None and os.name == "posix" else [],
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        try:
            child.wait()
        except KeyboardInterrupt:
            report.info("the installer first finishes the packages that it has begun")
            child.wait()
            raise
        output.seek(0)
        return Completed(child.returncode, output.read(), "")


def become(arguments: Sequence[str], env: Mapping[str, str], keep_open: Iterable[int]) -> NoReturn:
    """Replace this process with a program, which so gets its streams, signals and exit code."""
    if _reaper.cache_info().currsize:
        _reaper().communicate()  # or the program would have a child that it never started
    for descriptor in keep_open:
        os.set_inheritable(descriptor, True)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        try:
            os.execvpe(arguments[0], list(arguments), env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A shell runs a script that has no #! line, and many a make.sh has none.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *arguments], env)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        failure = Failed(f"cannot run {arguments[0]!r}: {cause}", "check its name, and that it is executable")
        failure.exit_code = 126 if isinstance(error, PermissionError) else 127  # as a shell's
        raise failure from error


def stop_all() -> None:
    """End every program that any thread started, and start no more."""
    _stopping.set()
    for child in list(_running):
        _kill(child)


def check_stopping() -> None:
    """For a thread that works a long time without starting a program."""
    if _stopping.is_set():
        raise KeyboardInterrupt


def _start(
    words: list[str], cwd: Path | None, env: Mapping[str, str] | None, *, merge: bool, feed: bool
) -> "subprocess.Popen[bytes]":
    check_stopping()
    try:
        child = subprocess.Popen(
            words,
            cwd=cwd,
            env=env,
            stdin=subprocess.PIPE if feed else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if merge else subprocess.PIPE,
            # Its own session, so that a compiler's children end with it.
            start_new_session=True,
        )
    except OSError as error:
        raise Unavailable(
            f"cannot run {words[0]}: {error.strerror}", "install it, or check its path and permissions"
        ) from error
    _running.add(child)
    _tell_reaper(child)
    if _stopping.is_set():  # it came while the child was starting
        _kill(child)
    return child


def _tell_reaper(child: "subprocess.Popen[bytes]") -> None:
    """Once when a child starts, and once when it has ended."""
    if hasattr(os, "killpg"):
        with _reaper_lock, suppress(OSError):
            if pipe := _reaper().stdin:
                os.write(pipe.fileno(), b"%d\n" % child.pid)


@functools.cache
def _reaper() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-IS", reaper.__file__],
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _follow(child: "subprocess.Popen[bytes]", words: list[str], log: Path, stdin: bytes | None) -> str:
    assert child.stdout
    if child.stdin:
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(stdin or b"")
    lines = []
    log.parent.mkdir(parents=True, exist_ok=True)
    with child.stdout, log.open("a", encoding="utf-8", errors="replace", buffering=1) as file:
        file.write(f"$ {report.redact(shlex.join(words))}\n")
        report.detail(f"$ {shlex.join(words)}")
        for line in child.stdout:
            lines.append(report.redact(line.decode(errors="replace")))
            file.write(lines[-1])
            report.detail(lines[-1])
    return "".join(lines)


def _kill(child: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            reaper.end_session(child.pid)
        else:
            child.kill()
