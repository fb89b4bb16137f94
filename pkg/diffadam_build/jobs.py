"""Runs compiler calls in parallel, and skips those whose inputs have not changed."""

from __future__ import annotations

import hashlib
import os
import shlex
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from .errors import BuildError


@dataclass(frozen=True)
class Job:
    """One call. Its paths are relative to the work folder, so that ccache hits from any folder."""

    output: str
    command: Sequence[str]
    inputs: Sequence[str]
    toolchain: str  # names whatever else the output depends on


def run_jobs(jobs: Sequence[Job], folder: Path) -> None:
    """Runs `jobs`, in which each must come after those that make its inputs."""
    started: dict[str, Future[None]] = {}

    def run_when_ready(job: Job) -> None:
        for name in job.inputs:
            if name in started:
                started[name].result()
        _run_if_stale(job, folder)

    with ThreadPoolExecutor(_job_limit()) as pool:
        for job in jobs:
            started[job.output] = pool.submit(run_when_ready, job)
        try:
            for future in started.values():
                future.result()
        finally:
            for future in started.values():
                future.cancel()


def output_of(command: Sequence[str], folder: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}.") from None
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise BuildError(f"{_quoted(command)} failed:\n{output}")
    return output


def _run_if_stale(job: Job, folder: Path) -> None:
    digest = hashlib.sha256(repr((list(job.command), job.toolchain)).encode())
    for name in job.inputs:
        digest.update(hashlib.sha256((folder / name).read_bytes()).digest())
    stamp = folder / f"{job.output}.inputs"
    if (folder / job.output).exists() and stamp.exists() and stamp.read_bytes() == digest.digest():
        return
    stamp.write_bytes(b"")
    print(_quoted(job.command) + "\n", end="", flush=True)
    print(output_of(job.command, folder), end="", flush=True)
    stamp.write_bytes(digest.digest())


def _job_limit() -> int:
    text = os.environ.get("MAX_JOBS", "").strip()
    if not text:
        return len(os.sched_getaffinity(0))
    if not text.isdigit() or int(text) < 1:
        raise BuildError(f"MAX_JOBS must be a positive whole number, not {text!r}.")
    return int(text)


def _quoted(command: Sequence[str]) -> str:
    return " ".join(map(shlex.quote, command))
