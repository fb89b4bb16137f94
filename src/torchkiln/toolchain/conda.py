"""Cached conda-forge prefixes, installed by py-rattler: the host needs no conda."""

import json
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rattler

from torchkiln import report, settings
from torchkiln.archives.unpack import unpack
from torchkiln.errors import Forbidden, NotFound
from torchkiln.model import platforms
from torchkiln.model.platforms import LINUX_64, Platform
from torchkiln.model.records import Substitution
from torchkiln.store import atomic, cache, download, mirrors
from torchkiln.store.channels import gateway, run_rattler
from torchkiln.toolchain import lockfile
from torchkiln.toolchain.lockfile import LockedPackage

PACKAGE_CACHE = "conda-packages"
_CONTENTS = "torchkiln-packages.json"
_UNPACKED_RATIO = 4


@dataclass(frozen=True)
class Request:
    """Match specs to solve. `without` names packages of the solution that nothing here loads."""

    label: str
    specs: tuple[str, ...]
    without: tuple[str, ...] = ()
    glibc: str | None = None  # the newest that its packages may need, if not the host's
    platform: Platform = field(default_factory=platforms.default)  # on which its packages run

    @property
    def lock_key(self) -> str:
        return ("" if self.platform == LINUX_64 else f"{self.platform}: ") + ", ".join(self.specs)

    @property
    def package_cache(self) -> Path:
        """Packages of two platforms may have one name."""
        shared = settings.cache_dir() / PACKAGE_CACHE
        return shared if self.platform == LINUX_64 else shared / self.platform.subdir

    @property
    def entry_name(self) -> str:
        packages = [package.sha256 for package in lockfile.locked(self.lock_key)]
        inputs = [self.specs, self.without, packages, *filter(None, [self.glibc])]
        return cache.keyed(self.label + self.platform.suffix, inputs)


@dataclass(frozen=True)
class Prefix:
    path: Path
    versions: dict[str, str]
    substitutions: tuple[Substitution, ...]


def environment(label: str, specs: Sequence[str]) -> Prefix:
    return prefix(Request(label, tuple(specs)))


def prefix(request: Request, finish: Callable[[Path], None] | None = None) -> Prefix:
    """`finish` adjusts a new prefix. It must replace files, not edit them: they are hard links."""
    return _cached(request, lambda packages, folder: _install(packages, folder, request), finish)


def excerpt(request: Request, wanted: Callable[[str], bool]) -> Prefix:
    """Only some files of a large package, of which nothing else is kept."""
    return _cached(request, lambda packages, folder: _extract(packages, folder, wanted), None)


def solve(request: Request, *, glibc: str | None = None) -> list[LockedPackage]:

    virtual = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in {
            "__glibc": glibc or request.glibc or platform.libc_ver()[1],
            "__linux": "4.18",
            "__unix": "0",
            # Compiling needs no GPU, so any CUDA may be solved for.
            "__cuda": "99",
        }.items()
    ]
    records = run_rattler(
        f"cannot find {request.lock_key} on conda-forge",
        lambda: rattler.solve(
            [mirrors.conda_channel()],
            request.specs,
            gateway=gateway(),
            platforms=[rattler.Subdir(request.platform.subdir), "noarch"],
            virtual_packages=virtual,
        ),
    )
    return [
        LockedPackage(f"{record.subdir}/{record.file_name}", (record.sha256 or b"").hex(), record.size or 0)
        for record in records
        if record.name.normalized not in request.without
    ]


def _cached(
    request: Request,
    place: Callable[[list[LockedPackage], Path], None],
    finish: Callable[[Path], None] | None,
) -> Prefix:
    def fetch(packages: list[LockedPackage], folder: Path) -> None:
        size = sum(package.size for package in packages)
        cache.require_space(size * _UNPACKED_RATIO, request.label)
        with report.step(
            f"fetch {request.label}{request.platform.suffix} from conda-forge ({report.size(size)})"
        ):
            place(packages, folder)

    def fill(folder: Path) -> None:
        settings.require_online(request.label)
        locked = lockfile.locked(request.lock_key)
        packages = locked or solve(request)
        try:
            fetch(packages, folder)
        except NotFound as error:
            if not locked or isinstance(error, Forbidden):
                raise
            report.warn(f"a locked package of {request.label} is gone from the channel; solving afresh")
            cache.remove_tree(folder)
            folder.mkdir()
            packages = solve(request)
            fetch(packages, folder)
        if finish:
            finish(folder)
        atomic.write_json(
            folder / _CONTENTS, {"schema": 1, "packages": [str(package) for package in packages]}
        )

    def forget_shared_files() -> None:
        for record in cache.path_of("conda", request.entry_name).glob("conda-meta/*.json"):
            cache.remove_tree(request.package_cache / record.stem)

    folder = cache.entry("conda", request.entry_name, fill, forget_shared_files)
    used = [LockedPackage.parse(line) for line in json.loads((folder / _CONTENTS).read_bytes())["packages"]]
    stems = {package.conda_name: package.conda_stem for package in used}
    substitutions = tuple(
        Substitution(package.conda_name, package.conda_stem, stems.get(package.conda_name, "nothing"))
        for package in lockfile.locked(request.lock_key)
        if stems.get(package.conda_name) != package.conda_stem
    )
    return Prefix(folder, {package.conda_name: package.conda_version for package in used}, substitutions)


def _install(packages: list[LockedPackage], folder: Path, request: Request) -> None:

    channel = mirrors.conda_channel()
    with cache.sharing_downloads():
        run_rattler(
            "cannot fetch from conda-forge",
            lambda: rattler.install(
                [_record(package, channel) for package in packages],
                folder,
                cache_dir=request.package_cache,
                platform=rattler.Subdir(request.platform.subdir),
                execute_link_scripts=False,
                show_progress=False,
            ),
        )


def _record(package: LockedPackage, channel: str) -> Any:
    name, version, build = package.conda_stem.rsplit("-", 2)
    subdir = package.path.partition("/")[0]
    record = rattler.PackageRecord(
        name,
        version,
        rattler.BuildString(build),
        0,
        subdir,
        sha256=bytes.fromhex(package.sha256),
        size=package.size,
    )
    return rattler.RepoDataRecord(record, package.file_name, f"{channel}/{package.path}", channel)


def _extract(packages: list[LockedPackage], folder: Path, wanted: Callable[[str], bool]) -> None:
    for package in packages:
        archive = folder / package.file_name
        download.fetch(
            f"{mirrors.conda_channel()}/{package.path}", archive, sha256=package.sha256, size=package.size
        )
        unpack(archive, folder, wanted)
        archive.unlink()
