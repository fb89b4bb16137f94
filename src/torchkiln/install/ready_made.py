"""Wheels that need no compile: those of a package's authors, and those in a wheelhouse."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote, urldefrag

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from torchkiln import process, report, settings
from torchkiln.archives.unpack import unpack
from torchkiln.doctor import extensions
from torchkiln.doctor.machine import Machine
from torchkiln.errors import KilnError, NotFound
from torchkiln.formats import wheel as wheels
from torchkiln.install import pages, wanted
from torchkiln.model import archs, gpu_support, label, name_template
from torchkiln.model.cell import Cell
from torchkiln.model.variant import CPU
from torchkiln.packages import contents
from torchkiln.recipes.schema import Recipe
from torchkiln.store import atomic, cache, download, hashing, mirrors
from torchkiln.testing.job import LOAD_MODULES, libraries_to_load

_HASH_LENGTH = 32


def from_authors(
    recipe: Recipe, cell: Cell, machine: Machine, gpus: Sequence[str], folder: Path, hashes: Sequence[str]
) -> tuple[Path, str] | None:
    """Download the authors' wheel, if one fits. Return it with its URL and hash, or say why not."""
    reasons: list[str] = []
    for link in _links(recipe, cell, machine, reasons):
        url, file = urldefrag(link).url, folder / Path(download.file_name(link)).name
        try:
            download.fetch(url, file, sha256=wanted.fragment_of(link, "sha256") or None)
            sha256 = hashing.file_sha256(file)
            is_unlisted = hashes and f"sha256:{sha256}" not in hashes
            fault = (
                "no --hash is its hash"
                if is_unlisted
                else _other_package(file, recipe) or misfit(file, machine, gpus)
            )
        except NotFound:
            fault = "there is no such file"
        except KilnError as error:
            fault = error.message
        if not fault:
            report.info(f"took the authors' wheel {url}\n  sha256 {sha256}; --no-binary compiles instead")
            return file, f"{url}#sha256={sha256}"
        reasons.append(f"{file.name}: {fault}")
    why = "".join(
        f"\n  {reason}"
        for reason in reasons or [f"they have none for torch {cell.torch} and Python {cell.python}"]
    )
    report.info(f"no wheel of its authors fits, so it is built:{why}")
    return None


def _links(recipe: Recipe, cell: Cell, machine: Machine, reasons: list[str]) -> Iterator[str]:
    torch, version = machine.python.torch, recipe.source.version or ""
    assert torch
    fields = {
        "version": version,
        "python_tag": f"cp{cell.python.replace('.', '')}",
        "machine": cell.platform.machine,
    }
    for template in recipe.source.wheels:
        url = name_template.expand(
            template, torch.variant, torch.plain_version, cell.torch.cxx11_abi, **fields
        )
        url = quote(url, safe=":/@%#=?&[]")
        if url.endswith(".whl") and not _is_for(url, version, cell, machine):
            continue
        listed = ([url] if pages.answers(url) else None) if url.endswith(".whl") else pages.links(url, ())
        if listed is None:
            reasons.append(f"{url} is out of reach")
        named = (
            link
            for link in listed or ()
            if download.file_name(link).lower().startswith(recipe.name.lower().replace("-", "_") + "-")
        )
        yield from (
            link for link in named if mirrors.is_secure(link) and _is_for(link, version, cell, machine)
        )


def _is_for(link: str, version: str, cell: Cell, machine: Machine) -> bool:
    """Judge a wheel by its name, to spare a download."""
    file, python = download.file_name(link), machine.python
    try:
        found = parse_wheel_filename(file)[1]
    except ValueError:
        return False
    said = label.parse(found.local or "")
    is_other = (
        said.releases and cell.torch.release not in said.releases and not said.stable_abi
    ) or said.cxx11_abi not in (None, cell.torch.cxx11_abi)
    fits_cuda = said.variant is None or said.variant.cuda_major == cell.variant.cuda_major
    return (
        Version(found.public) == Version(version)
        and fits_cuda
        and not is_other
        and wheels.runs_on(file, python.python, python.glibc, cell.platform.machine)
    )


def _other_package(wheel: Path, recipe: Recipe) -> str:
    metadata = contents.read(wheel).metadata
    assert metadata
    is_same = Version(Version(metadata.version).public) == Version(recipe.source.version or "")
    return "" if is_same else f"it holds version {metadata.version}"


def misfit(wheel: Path, machine: Machine, gpus: Sequence[str]) -> str:
    """Say why a wheel does not serve this torch and these archs, or does not load."""
    packed = contents.read(wheel)
    assert machine.python.torch
    for finding in extensions.examine(machine, packed).findings:
        if finding.severity == "error" or finding.code in ("wrong-cuda", "cpu-extension", "missing-arch"):
            return f"{finding.path} {finding.message}"
    targets = [code.target for file in packed.files for code in file.kernels]
    if lacking := [arch for arch in gpus if not gpu_support.best(targets, archs.bare(arch))]:
        return f"it has no code for arch {' '.join(lacking)}"
    with cache.workspace() as tree:
        unpack(wheel, tree)
        # Its libraries look for others' from where they will be installed.
        for name in ("torch", "nvidia"):
            if not (tree / name).exists():
                (tree / name).symlink_to(machine.python.torch.folder.parent / name)
        variables = settings.environment()
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tree), settings.get("PYTHONPATH")]))
        command = [str(machine.python.executable), str(LOAD_MODULES), *libraries_to_load(packed)]
        done = process.run(command, cwd=tree, env=variables, timeout=600, check=False)
    return done.tail(2) or "it does not load" if done.status else ""


def from_wheelhouse(
    entry: Path, machine: Machine, cell: Cell, wanted_archs: Sequence[str], folder: Path
) -> Path | None:
    """Copy a wheel out of the wheelhouse's folder for these inputs, if it is whole and works here."""
    for shared in sorted(entry.glob("*/*.whl")):
        try:
            atomic.copy(shared, wheel := folder / shared.name)
            if hashing.file_sha256(wheel)[:_HASH_LENGTH] != shared.parent.name:
                report.warn(f"{shared} is damaged, so it is not used")
                continue
            metadata = contents.read(wheel).metadata
            built = metadata.record.archs if metadata and metadata.record else ()
            has_archs = cell.variant == CPU or all(
                arch in built or arch in map(archs.bare, built) for arch in wanted_archs
            )
            if not (
                has_archs
                and wheels.runs_on(wheel.name, cell.python, machine.python.glibc, cell.platform.machine)
            ):
                continue
            fault = misfit(wheel, machine, ())
        except (KilnError, OSError) as error:
            fault = str(error)
        if not fault:
            report.info(f"took {shared}")
            return wheel
        report.info(f"{shared} is not used: {fault}")
    return None


def share(wheel: Path, entry: Path) -> None:
    """Leave a wheel in the wheelhouse. Its folder is named by its hash, so no writer disturbs another."""
    wheelhouse, folder = entry.parent, entry / hashing.file_sha256(wheel)[:_HASH_LENGTH]
    try:
        wheelhouse.mkdir(parents=True, exist_ok=True)
        # Whoever may use the wheelhouse may use what is put there, whatever this user's umask.
        mode = wheelhouse.stat().st_mode & 0o7777
        for made in (one for one in (folder.parent, folder) if not one.exists()):
            made.mkdir(exist_ok=True)
            made.chmod(mode)
        with atomic.replacing(folder / wheel.name) as partial:
            atomic.copy_plain(wheel, partial)
        report.info(f"left {wheel.name} in {wheelhouse}")
    except OSError as error:
        report.warn(f"{wheel.name} is not shared, since {wheelhouse} cannot be written: {error.strerror}")
