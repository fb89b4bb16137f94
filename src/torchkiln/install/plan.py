"""Look at an index and at a machine, and settle on one build."""

import difflib
import platform
import re
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from torchkiln import settings
from torchkiln.errors import BadInput, Failed
from torchkiln.host import gpu
from torchkiln.host.interpreter import Interpreter, default, examine
from torchkiln.host.torch_install import Torch
from torchkiln.index import instructions, layout, published
from torchkiln.index.catalogue import Entry, version_order
from torchkiln.install.choose import Machine, Verdict
from torchkiln.store import download


def parse_request(text: str) -> Requirement:
    try:
        request = Requirement(text.strip())
    except InvalidRequirement:
        request = None
    if request is None or request.url or request.marker or request.extras:
        raise BadInput(f"{text!r} is not a package's name", "write it like NAME, NAME==1.2 or 'NAME<2'")
    return request


def target_interpreter(named: str | None) -> Interpreter:
    """An active environment is the one meant, even when it has no torch and another has."""
    chosen = named or settings.get("VIRTUAL_ENV") or settings.get("CONDA_PREFIX")
    return examine(chosen) if chosen else default()


def builds(name: str, root: str) -> list[Entry]:
    try:
        entries = published.read(root)
    except download.NotFound as error:
        raise BadInput(
            f"{root} is not the root of an index: it has no {layout.CATALOGUE}",
            "give --index the URL or folder that holds index.html and whl/",
        ) from error
    if found := [entry for entry in entries if canonicalize_name(entry.name) == canonicalize_name(name)]:
        return found
    names = sorted({entry.name for entry in entries})
    near = difflib.get_close_matches(canonicalize_name(name), names, n=1)
    raise Failed(
        f"{root} has no package {name}",
        f"did you mean {near[0]}?" if near else f"it has: {', '.join(names[:50]) or 'nothing'}",
    )


def look_at(interpreter: Interpreter, entries: Sequence[Entry], root: str) -> Machine:
    torch = interpreter.torch
    if torch is None:
        raise Failed(
            f"{interpreter.executable} has no torch, so no build can be chosen; nothing was changed\n"
            f"there are builds for: {_offered(entries)}",
            f"install one of those torches first ({root.rstrip('/')}/{layout.PAGE} gives the commands), "
            "or name another environment with --interpreter",
        )
    survey = gpu.survey()
    return Machine(
        python=interpreter.python,
        glibc=interpreter.glibc,
        processor=platform.machine(),
        torch=torch,
        conda_variant=_conda_variant(interpreter.prefix / "conda-meta", torch),
        driver=survey.driver,
        gpus=survey.gpus,
    )


def describe(machine: Machine) -> str:
    gpus = ", ".join(f"{one.name} ({one.arch})" for one in dict.fromkeys(machine.gpus)) or "no GPU"
    driver = f"driver {machine.driver.version}" if machine.driver else "no driver"
    return (
        f"torch {machine.torch.version} ({machine.torch.variant}), Python {machine.python}, {driver}, {gpus}"
    )


def nothing_fits(verdicts: Sequence[Verdict], machine: Machine) -> Failed:
    entries = [verdict.entry for verdict in verdicts]
    name, torch = entries[0].name, machine.torch
    return Failed(
        f"no build of {name} fits {describe(machine)}; nothing was changed",
        f"use a torch that it is built for ({_offered(entries)}), or build it from its source: "
        f"torchkiln build SOURCE --torch {torch.release} --variant {torch.variant} --python {machine.python}",
    )


def leave_to_conda(entry: Entry, root: str) -> Failed:
    return Failed(
        f"this torch is conda's, and what fits it is the conda package {entry.file}; nothing was changed",
        instructions.conda_steps(entry, root)[-1].command,
    )


def _conda_variant(records: Path, torch: Torch) -> str | None:
    if not any(records.glob(f"pytorch-{torch.release}.*.json")):
        return None
    for record in sorted(records.glob("cuda*.json")) if torch.cuda else ():
        if toolkit := re.match(r"(?:cudatoolkit|cuda-version)-(\d+)\.(\d)", record.name):
            return f"cu{toolkit[1]}{toolkit[2]}"
    return torch.variant


def _offered(entries: Sequence[Entry]) -> str:
    variants: dict[str, set[str]] = {}
    for entry in entries:
        if not entry.yanked:
            variants.setdefault(entry.torch, set()).add(entry.variant)
    releases = sorted(variants, key=version_order)
    return "; ".join(f"torch {torch} {', '.join(sorted(variants[torch]))}" for torch in releases) or "none"
