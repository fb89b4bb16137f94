"""Handle one call of gcc or nvcc."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from ..config import Config
from . import flags
from .archs import NvccCall
from .arguments import (
    OUTPUT,
    last_value,
    links,
)
from .toolkits import Toolkits

_NESTED = "TORCHKILN_INSIDE_SHIM"


def run(config: Config, program: str, arguments: list[str]) -> int:
    is_nested = _NESTED in os.environ
    os.environ[_NESTED] = "1"
    kind = "nvcc" if program == "nvcc" else "gcc"
    asked = flags.expanded(arguments if config.project.source else flags.rejoined(arguments), kind)
    given, named_a_toolkit = Toolkits(config).redirect(flags.without_native(config, asked))
    if kind == "nvcc":
        final = flags.for_nvcc(config, given, config.gpu if (config.layout.asked / "gpu").exists() else None)
    else:
        final = NvccCall(flags.for_gcc(config, given))
    command = [config.programs[program], *final.arguments]
    if is_nested:
        status = subprocess.call(command)
    else:
        # Not at the top, since nvcc calls gcc several times for each file, and those calls need none of it.
        from .. import pool
        from ..reports import Call
        from . import outer_call

        call = Call(kind, named_a_toolkit=named_a_toolkit, native=flags.NATIVE.findall(" ".join(asked)))
        call.adjustment, call.hard_coded = final.adjustment, final.hard_coded
        if final.is_narrowed and not config.project.source:
            call.adjustment = "the code for other GPU generations than the cell's archs was left out"
        status = outer_call.run(config._replace(pool=pool.here(config.pool)), command, given, call)
    output = Path(last_value(given, OUTPUT) or "a.out")
    if config.project.source and kind == "gcc" and links(given) and status == 0 and output.is_file():
        # This copy later proves where a library came from.
        shutil.copyfile(output, config.layout.linked / f"{os.urandom(8).hex()}-{output.name}")
    return status if status >= 0 else 128 - status
