"""Removes a build's containers once it lets go of a lock: janitor.py ENGINE LABEL IN_USE SWEPT

Containers belong to their engine, so they outlive a killed build. This process outlives it too, and
holds SWEPT, where it writes its complaints, until it has finished.
"""

import fcntl
import os
import subprocess
import sys

_PATIENCE_SECONDS = 60


def main(engine: str, label: str, in_use_path: str, swept_path: str) -> None:
    in_use = os.open(in_use_path, os.O_RDONLY)
    swept = os.open(swept_path, os.O_WRONLY | os.O_CREAT, 0o600)
    fcntl.flock(swept, fcntl.LOCK_EX)
    if os.fork():
        return
    os.setsid()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(swept, stream.fileno())
    fcntl.flock(in_use, fcntl.LOCK_EX)
    try:
        left = _ask(engine, "ps", "--all", "--quiet", f"--filter=label={label}").split()
        if left:
            _ask(engine, "rm", "--force", "--volumes", *left)
    except (OSError, subprocess.SubprocessError) as error:
        print(error)


def _ask(*command: str) -> str:
    return subprocess.run(
        command, capture_output=True, text=True, timeout=_PATIENCE_SECONDS, check=True
    ).stdout


if __name__ == "__main__":
    main(*sys.argv[1:])
