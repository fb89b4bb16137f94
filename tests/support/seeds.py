"""The seeds of the differential tests: the same few in every run, or new ones for as long as is asked."""

import itertools
import os
import time


def seeds(few):
    first, minutes = int(os.environ.get("TEST_SEED", "0")), float(os.environ.get("TEST_MINUTES", "0"))
    end = time.monotonic() + 60 * minutes
    for seed in itertools.count(first):
        if seed >= first + few and time.monotonic() > end:
            return
        print(f"TEST_SEED={seed}", flush=True)
        yield seed
