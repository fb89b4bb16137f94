"""Have a project's own back end make its sdist, in the environment that builds one of its cells."""

import gzip
import tarfile
from pathlib import Path

from packaging.utils import canonicalize_name, canonicalize_version

from torchkiln import report
from torchkiln.archives.writer import OLDEST_TIME
from torchkiln.build.backends import native, pep517
from torchkiln.build.job import Job
from torchkiln.errors import Failed
from torchkiln.formats.base import header_values
from torchkiln.store import cache

_COMPILED = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")


def build(job: Job, name: str, version: str, folder: Path) -> Path | None:
    """Return the sdist, or None with a warning if the project gives it a local version."""
    with cache.workspace() as work:
        backend = native.set_up(job, job.toolchain(), work, compiles=False).backend
        with report.step("make the sdist"):
            raw = pep517.build_wheel(backend, work / "raw", hook="build_sdist")
        try:
            with tarfile.open(raw) as archive:
                return _repack(archive, job, name, version, folder)
        except tarfile.TarError as error:
            raise Failed(
                f"the build back end's sdist, {raw.name}, is no tar file", f"see {job.log}"
            ) from error


def _repack(archive: tarfile.TarFile, job: Job, name: str, version: str, folder: Path) -> Path | None:
    """Pack it under the name that PyPI requires, and with no owner or time, so that its bytes repeat."""
    members = {member.name.partition("/")[2]: member for member in archive if not member.isdir()}
    core = archive.extractfile(members["PKG-INFO"]) if "PKG-INFO" in members else None
    stated = "".join(header_values(core.read() if core else b"", "Version"))
    if canonicalize_version(stated.partition("+")[0]) != canonicalize_version(version):
        raise Failed(
            f"the sdist of {name} has version {stated or 'none'}, and its wheels have {version}",
            "make the project's version the same in every build, and build again",
        )
    if "+" in stated:
        report.warn(
            f"there is no sdist, since PyPI refuses its version, {stated}; have the project drop that +"
        )
        return None
    _warn_of_missing_sources(job, set(members))
    stem = f"{canonicalize_name(name).replace('-', '_')}-{version}"
    with (
        gzip.GzipFile(folder / f"{stem}.tar.gz", "wb", mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w") as sdist,
    ):
        for path, member in sorted(members.items()):
            plain = tarfile.TarInfo(f"{stem}/{path}")
            plain.mtime, plain.mode = OLDEST_TIME, 0o755 if member.mode & 0o100 else 0o644
            if member.issym():
                plain.type, plain.linkname = tarfile.SYMTYPE, member.linkname
                sdist.addfile(plain)
            elif content := archive.extractfile(member):
                plain.size = content.seek(0, 2)
                content.seek(0)
                sdist.addfile(plain, content)
    return folder / f"{stem}.tar.gz"


def _warn_of_missing_sources(job: Job, packed: set[str]) -> None:
    """Name the headers that setuptools left out, since only a user's compile would show that."""
    project = job.source.project
    files = (path.relative_to(project).as_posix() for path in project.rglob("*") if path.suffix in _COMPILED)
    if missing := sorted(set(files) - packed):
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        report.warn(
            f"the sdist lacks {', '.join(missing[:3])}{more}; if a build needs them, add them to MANIFEST.in"
        )
