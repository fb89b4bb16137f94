"""Find what hides an installed package's compiled files from a Python that starts in this folder."""

import filecmp
import itertools
import os
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from torchkiln.audit import rules
from torchkiln.audit.context import LoadFailure
from torchkiln.audit.expected import expected_of
from torchkiln.doctor.machine import Machine
from torchkiln.errors import BadInput, Unavailable
from torchkiln.model import platforms
from torchkiln.model.records import Finding
from torchkiln.packages import contents
from torchkiln.recipes.load import PROJECT_FILES

_CODE = "hidden-package"
_INSTALL = "run: torchkiln install ."


def check(machine: Machine, names: Collection[str]) -> Iterator[Finding]:
    """Check the distributions with these canonical names. Nothing in the folder is run."""
    with suppress(OSError):  # the folder may be gone, or somebody else's
        here = Path.cwd()
        dangling = list(_dangling_links(machine, here))
        for link in dangling:
            yield Finding(
                _CODE, "error", str(link), f"is a link to {link.readlink()}, which is gone", _INSTALL
            )
        for name in names:
            distribution = machine.environment.distributions[name]
            libraries = filter(contents.LIBRARY_NAME.search, distribution.import_paths)
            found = (
                _hider(machine, here, library, distribution.import_paths[library])
                for library in libraries
                if here / library not in dangling
            )
            yield from itertools.islice(filter(None, found), 1)


def _dangling_links(machine: Machine, here: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(here):
        folders[:] = [name for name in folders if os.path.lexists(f"{parent}/{name}/__init__.py")]
        for path in (Path(parent, name) for name in names if contents.LIBRARY_NAME.search(name)):
            is_for_this_python = ".cpython-" not in path.name or path.name.endswith(
                machine.python.module_suffixes[0]
            )
            if is_for_this_python and not path.exists() and "site-packages" in path.readlink().parts:
                yield path


def _hider(machine: Machine, here: Path, library: str, installed: Path) -> Finding | None:
    stem, top = library.partition(".")[0], library.partition("/")[0].partition(".")[0]
    if not (installed.is_file() and all(map(str.isidentifier, library.split("/")[:-1]))):
        return None
    spellings = (here / f"{stem}{suffix}" for suffix in machine.python.module_suffixes)
    if copy := next(filter(Path.is_file, (*spellings, here / library)), None):
        return None if filecmp.cmp(copy, installed) else _other_build(machine, copy, installed)
    # A folder without __init__.py yields to the installed package.
    entry = next(filter(Path.is_file, (here / top / "__init__.py", here / f"{top}.py")), None)
    if entry is None:
        return None
    hider = entry.parent if entry.name == "__init__.py" else entry
    is_checkout = hider.is_dir() and any((here / file).is_file() for file in PROJECT_FILES)
    return Finding(
        _CODE,
        "error",
        str(hider),
        f"hides the installed {top} from a Python that starts in this folder, and lacks {installed.name}",
        _INSTALL if is_checkout else "rename it, or start Python in another folder",
    )


def _other_build(machine: Machine, copy: Path, installed: Path) -> Finding:
    try:
        read = contents.read(copy)
        findings = rules.check_in(machine.environment, read, expected_of(read, archs=()))
        faults = [one.message for one in findings if isinstance(one, LoadFailure) and one.severity == "error"]
    except BadInput:
        faults = ["is damaged"] if platforms.is_linux() else []
    except Unavailable:  # only Linux's binaries can be checked
        faults = []
    message = f"is another build than {installed}, and hides it from a Python that starts in this folder"
    return Finding(
        _CODE,
        "error" if faults else "warning",
        str(copy),
        "; it ".join([message, *faults[:1]]),
        f"run: rm {shlex.quote(str(copy))}"
        + (" && torchkiln install ." if copy.parent != Path.cwd() else ""),
    )
