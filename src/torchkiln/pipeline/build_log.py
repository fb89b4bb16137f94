"""A build's log, without the values of its masked variables."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TextIO

from torchkiln.builders.job import Job
from torchkiln.errors import KilnError
from torchkiln.pipeline.masking import Masker, private_among
from torchkiln.store import cache


@contextmanager
def masked(job: Job) -> Iterator[Job]:
    """The job with a private log, whose lines reach the real one masked. So does an error's text."""
    masker, finished = Masker(private_among(job.shell) | job.env), threading.Event()

    def copy(private: TextIO, public: TextIO) -> None:
        unfinished, is_last = "", False
        # A full disk stops the build too, which says so.
        with suppress(OSError):
            while not is_last:
                is_last = finished.wait(0.2)
                lines, end, unfinished = (unfinished + private.read() + "\n" * is_last).rpartition("\n")
                public.write(masker.mask(lines + end * (not is_last)))
                public.flush()

    job.log.parent.mkdir(parents=True, exist_ok=True)
    with (
        cache.workspace() as folder,
        (folder / "log").open("w+", encoding="utf-8", errors="replace") as private,
        job.log.open("a", encoding="utf-8") as public,
    ):
        copier = threading.Thread(target=copy, args=(private, public), daemon=True)
        copier.start()
        try:
            yield replace(job, log=folder / "log")
        except KilnError as error:
            error.message = str(job.log).join(map(masker.mask, error.message.split(str(folder / "log"))))
            error.fix = error.fix and masker.mask(error.fix)
            raise
        finally:
            finished.set()
            copier.join()
