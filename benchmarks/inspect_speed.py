"""Time `torchkiln inspect` against `unzip -t` on the same wheel, and measure its memory.

python benchmarks/inspect_speed.py WHEEL... [--repeats N]
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

MAX_RATIO = 2.0
MAX_MEGABYTES = 300


def measure(command):
    """Seconds on the clock, seconds of CPU, and the peak resident memory in MB."""
    started = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{command[0]} exited with status {child.returncode}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wheels", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    met = True
    for wheel in args.wheels:
        commands = (["unzip", "-tq", wheel], [sys.executable, "-m", "torchkiln", "inspect", wheel])
        # In turns, so that a busy spell or a cold disk weighs on both.
        runs = [[measure(command) for command in commands] for _ in range(args.repeats)]
        unzip, inspect = (min(run[which] for run in runs) for which in (0, 1))
        ratio, memory = inspect[0] / unzip[0], max(run[1][2] for run in runs)
        met &= ratio <= MAX_RATIO and memory < MAX_MEGABYTES
        print(f"{wheel.name} ({wheel.stat().st_size / 1e6:.0f} MB)")
        print(f"  unzip -t  {unzip[0]:.1f} s ({unzip[1]:.1f} s of CPU)")
        print(f"  inspect   {inspect[0]:.1f} s ({inspect[1]:.1f} s of CPU)")
        print(f"  ratio {ratio:.2f} (target {MAX_RATIO}), memory {memory:.0f} MB (target {MAX_MEGABYTES})")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
