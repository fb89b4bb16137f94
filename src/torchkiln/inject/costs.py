"""What each file's compile took on this machine, which orders the next build and sizes its jobs."""

from __future__ import annotations

import hashlib
import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .config import Config
from .pool import MEMORY_COSTS, MEMORY_UNIT


class Cost(NamedTuple):
    seconds: float  # of CPU time
    memory: int  # bytes, at the peak


def recorded(config: Config, source: str) -> Cost | None:
    with suppress(OSError, ValueError, TypeError):
        seconds, memory = json.loads(_file(config, source).read_bytes())
        return Cost(float(seconds), int(memory))
    return None


def record(config: Config, source: str, cost: Cost) -> None:
    """Keep the highest peak, since a compile whose steps come from the cache needs less."""
    for name in (source, _neighbours(source)):
        earlier, file = recorded(config, name), _file(config, name)
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            partial = file.with_suffix(f".{os.urandom(4).hex()}")
            partial.write_text(json.dumps([cost.seconds, max(cost.memory, earlier.memory if earlier else 0)]))
            partial.replace(file)


def memory_to_reserve(config: Config, source: str, kind: str) -> int:
    """Return the pool's units for a file: by its own peak, else by the highest in its folder."""
    own = recorded(config, source)
    known = own or recorded(config, _neighbours(source))
    if not known:
        return MEMORY_COSTS[kind]
    # The first of a folder's files to finish are its lightest.
    return max(math.ceil(known.memory * 1.1 / MEMORY_UNIT), 1 if own else MEMORY_COSTS[kind] * 2 // 3)


def _neighbours(source: str) -> str:
    return str(Path(source).with_name("*" + Path(source).suffix))


def _file(config: Config, source: str) -> Path:
    # A project is built in a new folder each time.
    name = os.path.realpath(source).replace(f"{config.project.source or chr(0)}/", f"{config.project.name}:")
    facts = [name, config.fast, list(config.cuda.archs) if source.endswith(".cu") else ()]
    return Path(config.cache, "notes", "costs", hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24])
