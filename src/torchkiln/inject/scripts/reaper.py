"""Outlive a torchkiln that is killed, and end the programs that would go on writing to the cache.

Each session's id comes on stdin twice: when it starts, and when it has ended.
"""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress


def end_session(leader: int) -> None:
    """Kill the leader's group, and then the session's others, since ninja makes one for each compile."""
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
    with suppress(FileNotFoundError):  # macOS
        for process in map(int, filter(str.isdecimal, os.listdir("/proc"))):  # noqa: PTH208
            with suppress(OSError):
                if os.getsid(process) == leader:
                    os.killpg(os.getpgid(process), signal.SIGKILL)


if __name__ == "__main__":
    leaders: set[int] = set()
    for line in sys.stdin:
        leaders ^= {int(line)}
    for one in leaders:
        end_session(one)
