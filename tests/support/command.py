"""The torchkiln command as a user runs it."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
FOR_CU130 = ("--variant", "cu130", "--torch", "2.11", "--python", "3.11", "--builder", "native")
FOR_CPU = ("--variant", "cpu", "--torch", "2.11", "--python", "3.11", "--builder", "native")


# The smallest old torch, which keeps the tests within the disk of a hosted runner.
FOR_OLD_CPU = ("--variant", "cpu", "--torch", "1.12", "--python", "3.10", "--builder", "native")
OLD_TORCH = {"torch": "1.12.1", "variant": "cu102", "python": "3.10"}


def command(*arguments):
    return [sys.executable, "-m", "torchkiln", *map(str, arguments)]


def torchkiln(*arguments, status=0, cwd=REPOSITORY, **variables):
    """Run it, and check its exit code. A variable of None is unset."""
    env = {**os.environ, "TORCH_CUDA_ARCH_LIST": None, **variables}
    env = {name: str(value) for name, value in env.items() if value is not None}
    done = subprocess.run(command(*arguments), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def hear_ctrl_c():
    """For `preexec_fn`. Tests that were started as a shell's background job would pass on its deafness."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def commands_in(page, heading=None):
    """Return the shell blocks of a page of the manual, or of one of its sections."""
    text = (REPOSITORY / page).read_text()
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text
    return "".join(re.findall(r"^```sh\n(.*?)^```", section, re.MULTILINE | re.DOTALL))
