"""Tell whether an installed extension may stay, or must be built again.

A release stays while it has the same source, torch and options. A folder is always built again, since
nothing can know all that its build reads, and the compiler cache makes that quick.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from torchkiln.audit import names
from torchkiln.doctor import extensions
from torchkiln.doctor.machine import Machine
from torchkiln.install import origin
from torchkiln.install.local_build import BuildChoices, LocalBuild
from torchkiln.install.own_torch import FAMILY, pinned_version
from torchkiln.install.wanted import Wanted
from torchkiln.model import archs, requirements
from torchkiln.model.codec import read_json
from torchkiln.model.records import BuildRecord
from torchkiln.packages.installed import Distribution


def misfits(
    among: Collection[str], present: Mapping[str, Distribution], machine: Callable[[], Machine]
) -> set[str]:
    """Return those of these names that are installed, and do not fit this torch or GPU."""
    compiled = [
        name
        for name in {*among} - {*FAMILY}
        if name in present and present[name].is_torch_extension(names.is_torch)
    ]
    examined = extensions.check(machine(), compiled) if compiled else ()
    return {requirements.name_of(one.name) for one in examined if not one.ok}


def is_for_an_unknown_torch(installed: Distribution) -> bool:
    """Tell whether an extension was compiled from a known source, with no record of its torch.

    It may load beside a later torch whose classes have changed, and its binary does not tell.
    """
    if installed.name in FAMILY or (installed.info / BuildRecord.FILE).exists():
        return False
    with suppress(OSError):
        # conda keeps its packages in step with its pytorch, and their origin is on its build machine.
        if (installed.info / "INSTALLER").read_bytes().strip() == b"conda":
            return False
    known = origin.recorded(installed)
    if not known or known.wheel or known.index:
        return False
    return any("libc10.so" in library.needed for _, library in installed.libraries())


def same_release(build: LocalBuild, present: Mapping[str, Distribution]) -> Distribution | None:
    """Return the installed package that is this build's release, with the same options."""
    if build.folder:
        return None
    if build.wanted.url:
        key = build.key(present)
        found = (one for one in present.values() if key and (known := origin.own(one)) and known.key == key)
        return next((one for one in found if _has_archs(one, build.options.cuda_archs)), None)
    installed = present.get(build.name)
    is_same = (
        installed
        and origin.own(installed)
        and str(pinned_version(build.wanted)) == installed.version.partition("+")[0]
        and _has_archs(installed, build.options.cuda_archs)
    )
    return installed if is_same else None


def was_built_otherwise(installed: Distribution | None, one: Wanted, choices: BuildChoices) -> bool:
    """Tell whether the options ask for another build than the one of ours that is installed."""
    known = installed and origin.own(installed)
    if not (installed and known) or known.index:
        return False
    options, settings = choices.options, {**one.config_settings, **choices.config_settings}
    if known.wheel:
        return choices.shape_the_build or bool(settings)
    return not (
        archs.without_list(options.env).items() <= known.env.items()
        and settings.items() <= known.config_settings.items()
        and str(choices.variant or known.variant) == known.variant
        and _has_archs(installed, options.cuda_archs)
    )


def recorded_archs(installed: Distribution) -> tuple[str, ...]:
    file = installed.info / BuildRecord.FILE
    return read_json(BuildRecord, file).archs if file.is_file() else ()


def _has_archs(installed: Distribution, asked: Sequence[str]) -> bool:
    return {*map(archs.bare, asked)} - {"upstream"} <= {*map(archs.bare, recorded_archs(installed))}
