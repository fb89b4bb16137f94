"""Say what an install will do to the packages that are there."""

from collections.abc import Iterator, Mapping, Sequence

from packaging.utils import canonicalize_name

from torchkiln.install.own_torch import pinned_version
from torchkiln.install.wanted import Wanted
from torchkiln.model.artifact import version_order
from torchkiln.packages.installed import Distribution


def of_packages(packages: Sequence[Wanted], present: Mapping[str, Distribution], python: str) -> list[str]:
    versions = {one.name: str(pinned_version(one) or "") for one in packages}
    new = [
        " ".join(filter(None, (one.name, versions[one.name] or f"from {one.path or one.url}")))
        for one in packages
        if one.name not in present
    ]
    return [*([f"install {', '.join(new)}"] if new else []), *of_versions(versions, present, python)]


def of_versions(
    versions: Mapping[str, str], present: Mapping[str, Distribution], python: str
) -> Iterator[str]:
    """Yield each replacement, and each requirement that it breaks. An empty version is not known yet."""
    for name, version in versions.items():
        if name in present:
            old = present[name].version
            is_older = version and version_order(version.partition("+")[0]) < version_order(
                old.partition("+")[0]
            )
            yield f"{'downgrade' if is_older else 'replace'} {name} {old}" + (
                f" to {version}" if is_older else f" with {version}" if version else ""
            )
    for other in (one for one in present.values() if one.name not in versions):
        for required in other.requirements(python) if any(name in present for name in versions) else ():
            version = versions.get(canonicalize_name(required.name), "")
            if version and not required.specifier.contains(version, prereleases=True):
                yield f"leave a conflict: the installed {other.name} {other.version} requires {required}"
