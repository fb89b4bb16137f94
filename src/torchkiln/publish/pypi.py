"""Which wheels of a workspace go to PyPI, which has no local versions, and so one build for each Python."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from torchkiln import report
from torchkiln.archives import reader
from torchkiln.errors import BadInput, Failed, Unavailable
from torchkiln.index import ledger, tree
from torchkiln.index.catalogue import Catalogue
from torchkiln.model import requirements, table
from torchkiln.model.artifact import Artifact
from torchkiln.model.torch import FormatName
from torchkiln.model.versions import numbers
from torchkiln.publish import asked
from torchkiln.publish.changes import Decision, Planner
from torchkiln.publish.targets.base import Limits
from torchkiln.publish.targets.folder import FolderTarget
from torchkiln.recipes import cells
from torchkiln.recipes.schema import Recipe, StagedSource
from torchkiln.store import atomic, download, mirrors
from torchkiln.testing import selection as built
from torchkiln.testing.job import TestJob

_SIZE_LIMIT = 100 << 20  # until PyPI's administrators raise it for a project
_OPEN_FOR = timedelta(days=14)
_CODE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".py")


def choose(dist: Path, recipe: Recipe, selection: cells.Selection, source: StagedSource) -> list[TestJob]:
    """One torch release's wheels, the newest unless one is selected, for the torch that PyPI has."""
    if FormatName.CONDA in (*selection.formats, *(cell.format for cell in selection.cells)):
        raise BadInput("PyPI takes no conda package", "select wheels")
    wheels = replace(selection, formats=(FormatName.WHEEL,))
    found = built.each_file_once(built.chosen(dist, [recipe], wheels))
    matrix = [cell for _, cell in cells.select([recipe], cells.Selection())] if recipe.matrix else []
    # A project with no CUDA code has one build for every torch of a release.
    is_cpu_only = bool(matrix) and not any(cell.cuda for cell in matrix)
    fitting = [one for one in found if (not one.cell.cuda if is_cpu_only else one.cell.torch.on_pypi)]
    others = set(selection.variants) - {one.cell.variant for one in fitting}
    if not fitting or others:
        variants = ", ".join(sorted(map(str, others or {one.cell.variant for one in found})))
        raise Failed(
            f"`pip install {recipe.name}` brings PyPI's own variant of torch, "
            f"and the selected wheels are for {variants}",
            "build that variant, and leave --variant out" + _pypi_variants(found),
        )
    current = [
        one
        for one in fitting
        if _is_from(one.artifact, source) and one.artifact.build_number == recipe.build.number
    ]
    if not current:
        raise Failed(
            f"no such wheel in {dist} is from today's source and `build.number`, as the sdist would be",
            "build them again, or check out the source that they came from",
        )
    releases = sorted({one.artifact.torch for one in current}, key=numbers)
    if len(releases) > 1 and (selection.torch or selection.cells):
        raise BadInput(
            f"the wheels for torch {' and '.join(releases)} would have the same names on PyPI",
            "select one torch",
        )
    chosen = [one for one in current if one.artifact.torch == releases[-1]]
    if len(versions := {one.artifact.public_version for one in chosen}) > 1:
        raise Failed(
            f"{dist} has versions {', '.join(sorted(versions))} of one source",
            "delete the older wheels, and run `torchkiln index`",
        )
    labels, pythons = {one.cell.label for one in chosen}, {python for one in chosen for python in one.pythons}
    planned = (cell for cell in matrix if cell.label in labels and cell.format is FormatName.WHEEL)
    if lacking := [cell.python for cell in planned if cell.python not in pythons]:
        report.warn(f"there is no wheel for Python {', '.join(lacking)}, where pip will compile the sdist")
    return chosen


def _is_from(artifact: Artifact, source: StagedSource) -> bool:
    """Tell whether every file that went into it is as it was, packed data too."""
    record = artifact.record
    if not record or record.source_sha256 != source.sha256:
        return False
    if record.other_sources is None:
        return not record.other_inputs_sha256
    return {entry.partition(" ")[2][:16] for entry in source.files.values()}.issuperset(record.other_sources)


def warn_of_added_data(sdist: Path, chosen: Sequence[TestJob], source: StagedSource) -> None:
    """Name the data that the sdist has in a package and a wheel lacks. No record tells if that is meant."""
    shipped = {name.partition("/")[2] for name in _names(sdist)}
    inside = source.project.relative_to(source.root)
    data = {
        name
        for name in shipped
        if (inside / name).as_posix() not in source.hashed and not name.endswith(_CODE)
    }
    lacking = set()
    for packed in (_names(one.file) for one in chosen):
        packages = {name.partition("/")[0] for name in packed if name.endswith("/__init__.py")}
        for name in data:
            in_wheel = name.removeprefix("src/")
            if in_wheel.partition("/")[0] in packages and in_wheel not in packed:
                lacking.add(name)
    if lacking:
        more = f" and {len(lacking) - 3} more" if len(lacking) > 3 else ""
        report.warn(
            f"the sdist has {', '.join(sorted(lacking)[:3])}{more}, which a wheel lacks; "
            "if that was added since the build, build again before you upload"
        )


def _names(archive: Path) -> set[str]:
    with reader.opened(archive) as members:
        return {member.name for member in members if not member.is_folder}


def _pypi_variants(found: Sequence[TestJob]) -> str:
    builds = (build for one in found for build in table.builds(one.artifact.torch) if build.on_pypi)
    return "".join(dict.fromkeys(f"; for torch {build.release} it is {build.variant}" for build in builds))


def admit(
    chosen: Sequence[TestJob], source: StagedSource, dist: Path, scratch: Path, *, allow_untested: bool
) -> list[Decision]:
    """Through the same gate as `publish`. `scratch` is an empty folder, which stands for the destination."""
    recipes = {one.artifact.path: one.recipe for one in chosen}
    workspace = asked.apply(ledger.recall(tree.artifacts(dist)), recipes, lambda _: source)
    artifacts = [one for one in workspace if one.path in recipes]
    for artifact in artifacts:
        if direct := next((line for line in artifact.requires if requirements.parse(line).url), None):
            raise Failed(
                f"{artifact.file} requires {direct}, and PyPI refuses a requirement with a URL",
                "require it by name and version",
            )
    planner = Planner(FolderTarget(scratch), Limits(), allow_untested, recipes)
    return planner.plan(artifacts, workspace, {}, Catalogue())


def refuse_closed_release(artifact: Artifact, files: Sequence[Path]) -> None:
    """Raise if PyPI has had this version for too long to take these files. pip's index stands for PyPI."""
    page = f"{mirrors.pip_mirrors().index_url}/{canonicalize_name(artifact.name)}/"
    try:
        listed = json.loads(download.read(page, headers={"Accept": "application/vnd.pypi.simple.v1+json"}))
        uploaded = {
            row["filename"]: datetime.fromisoformat(row["upload-time"])
            for row in listed["files"]
            if _version_of(row["filename"]) == Version(artifact.public_version)
        }
        is_closed = bool(uploaded) and datetime.now(UTC) - min(uploaded.values()) > _OPEN_FOR
    except (Unavailable, ValueError, LookupError, TypeError):
        return  # a new project, or an index that tells no times; PyPI itself still decides
    if is_closed and (new := [file.name for file in files if file.name not in uploaded]):
        raise Failed(
            f"PyPI has had {artifact.name} {artifact.public_version} since {min(uploaded.values()).date()}, "
            f"and takes no new file such as {new[0]} for a release that is over {_OPEN_FOR.days} days old",
            "give the project a new version, such as a post-release, and build that",
        )


def _version_of(file: str) -> Version | None:
    with suppress(ValueError):
        return (parse_wheel_filename(file) if file.endswith(".whl") else parse_sdist_filename(file))[1]
    return None


def deliver(files: Sequence[Path], folder: Path) -> None:
    """The folder ends up with these alone, since people upload all that is in it."""
    names = {file.name for file in files}
    if stray := sorted(path.name for path in folder.glob("[!.]*") if path.name not in names):
        raise BadInput(f"{folder} also holds {stray[0]}, which would be uploaded too", "name an empty folder")
    for file in files:
        if file.stat().st_size > _SIZE_LIMIT:
            report.warn(
                f"{file.name} is {report.size(file.stat().st_size)}; ask PyPI to raise its limit of 100 MiB"
            )
        atomic.copy(file, folder / file.name)
