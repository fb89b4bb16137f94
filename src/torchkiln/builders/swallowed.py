"""Find the compiles and links that failed in a build that went on, and tell them from its feature probes."""

import os
import re
from typing import Any

from torchkiln.builders import diagnosis
from torchkiln.builders.job import Job
from torchkiln.builders.shims import Shims
from torchkiln.model.records import Finding

_MODULE = re.compile(r".*\.(cpython-[\w-]+|abi3)\.so")
_NAMED_AS_A_PROBE = re.compile(r"(?i)(?<![a-z])(tests?|checks?|probes?|try|has|have|detect)(?![a-z])")


def errors(job: Job, shims: Shims, calls: list[dict[str, Any]], root: str) -> tuple[Finding, ...]:
    """Return a finding for each failed call that was no probe. The compilers saw the source at `root`."""
    listing = shims.asked / "sources"
    declared = set(os.fsdecode(listing.read_bytes()).split("\0")) if listing.exists() else set()
    last = {tuple(call["target"]): call for call in sorted(calls, key=lambda call: call["ended"])}
    found = []
    for call in last.values():
        name = (call["source"] or os.path.basename(call["output"] or "")).removeprefix(f"{root}/")  # noqa: PTH119
        if call["failed"] and (call["source"] in declared or not _is_probe(job, call, name)):
            found.append(
                Finding(
                    "compile-error",
                    "error",
                    name,
                    f"the project went on without it, after: {diagnosis.first_error(call['said'], job)}",
                    "correct that error, or waive compile-error under [audit] if this part is optional",
                )
            )
    return tuple(found)


def _is_probe(job: Job, call: dict[str, Any], name: str) -> bool:
    if _MODULE.fullmatch(call["output"] or ""):
        return False
    if call["is_trial"] or call["makes_a_program"] or call["output"] == os.devnull:
        return True
    if not call["source"] or call["by_build_tool"]:
        return False
    # A script writes its probes as it goes, or keeps them as small programs.
    file = job.source.root / name
    if not file.is_file():
        return True
    return bool(_NAMED_AS_A_PROBE.search(name) or re.search(rb"\bmain\s*\(", file.read_bytes()))
