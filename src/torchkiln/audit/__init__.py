"""Rules from what a package holds, and what it promises, to findings."""

from collections.abc import Sequence
from pathlib import Path

from torchkiln.model import Finding


def audit_file(
    path: Path,
    *,
    variant: str | None = None,
    torch: str | None = None,
    archs: Sequence[str] | None = None,
    site_packages: Sequence[Path] = (),
    ours: bool = False,
) -> list[Finding]:
    """Check a wheel, conda package or library against its label, or against the promises given here.

    `archs=()` promises no particular arch. `site_packages` holds the torch to resolve symbols against.
    `ours` holds the file to the standard of torchkiln's own builds. Waivers are left to the caller.
    """
    # Imported here so that a build with nothing to do never loads the readers.
    from torchkiln.audit import promise, rules
    from torchkiln.binary import contents

    found = contents.read(path)
    promised = promise.of(found, variant=variant, torch=torch, archs=archs)
    return rules.check(found, promised, site_packages=site_packages, ours=ours)
