"""Runs conda-build's own command line, less one cost.

Before its first solve, conda-build makes a Python object of every record in every channel, which is
most of its time and memory. The solver reads the channels by itself, and looks only for local ones
among those objects. Their one other use is to find a package that the solver has already returned.

That takes two changes to internals. Where they do not fit, plain conda-build runs in this process's place.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

_SIGNS_OF_OTHER_INTERNALS = (AttributeError, ImportError, LookupError, TypeError)


def main() -> Any:
    try:
        return _run_patched()
    except _SIGNS_OF_OTHER_INTERNALS as error:
        print(f"running plain conda-build, since the faster way failed with {error!r}", flush=True)
    plain = str(Path(sys.executable).with_name("conda-build"))
    return os.execv(sys.executable, [sys.executable, plain, *sys.argv[1:]])


def _run_patched() -> Any:
    # Here, since each process that unpacks a download imports this file again.
    from conda.core.index import Index
    from conda.core.package_cache_data import ProgressiveFetchExtract
    from conda_build import render
    from conda_build.cli.main_build import execute

    realize, download = Index._realize, render.execute_download_actions

    def realize_local_channels(index: Any) -> None:
        channels = index.channels
        index.channels = {
            channel: [data for data in subdirs if data.channel.scheme == "file"]
            for channel, subdirs in channels.items()
        }
        try:
            realize(index)
        finally:
            index.channels = channels

    def download_directly(metadata: Any, records: Any, *arguments: Any, **options: Any) -> Any:
        ProgressiveFetchExtract(records).execute()
        return download(metadata, records, *arguments, **options)

    Index._realize = realize_local_channels
    render.execute_download_actions = download_directly
    return execute()


if __name__ == "__main__":
    sys.exit(main())
