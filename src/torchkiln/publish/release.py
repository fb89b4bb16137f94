"""Publish and yank: files first and pages last, again from the start when another publisher gets between."""

import difflib
import random
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from torchkiln import report
from torchkiln.errors import BadInput, Unavailable
from torchkiln.index import catalogue, ledger, pages, tree
from torchkiln.index.sidecars import CURRENT_TESTS, UploadTime, Yank
from torchkiln.model import layout
from torchkiln.model.artifact import Artifact
from torchkiln.model.codec import dumps
from torchkiln.model.results import file_name
from torchkiln.publish import asked, damage, policy
from torchkiln.publish.changes import Decision, Planner
from torchkiln.publish.targets.base import PUBLISHED_TEXT, Conflict, Limits, Target, Upload
from torchkiln.publish.targets.folder import FolderTarget
from torchkiln.recipes.schema import SourceOf

_T = TypeVar("_T")
_Item = TypeVar("_Item")
_ATTEMPTS = 30


def publish(
    dist: Path,
    target: Target,
    source_of: SourceOf,
    *,
    only: Sequence[str] = (),
    limits: Limits | None = None,
    allow_untested: bool = False,
    dry_run: bool = False,
) -> list[Decision]:
    """`dist` is a workspace, or a published copy to mirror."""

    def attempt(listing: Mapping[str, str]) -> list[Decision]:
        known = catalogue.current(listing, target.read)
        repairs = damage.repairs(damage.find(target, listing, known, workspace), workspace)
        decisions = planner.plan(artifacts, workspace, listing, known)
        arriving = [decision.artifact for decision in decisions if decision.sends_file]
        versions = _page_versions(target, listing, known, arriving)
        _report_damage(known, repairs, arriving)
        if not dry_run:
            _prepare(target, listing)
            for damaged, content in repairs.items():
                target.restore(damaged.path, content)
            listing = {**listing, **dict.fromkeys((one.path for one in repairs), "")}
            dated = _date_old_files(target, known)
            # The names of yanked files that stay behind are taken, as are those of deleted ones.
            names = origin.removed | {one.path: one.sha256 for one in artifacts if one.yanked}
            names = {
                path: sha256 for path, sha256 in names.items() if known.hashes.get(path, sha256) == sha256
            }
            yanked = origin.yanked.union(one.path for one in artifacts if one.yanked)
            _copy_yanks(dist, target, yanked.intersection(names), listing)
            new = _upload_all(dist, target, decisions, listing)
            _write_pages(target, versions, [*dated, *new], names)
            target.commit(_describe(new))
        repaired = {one.row.path for one in repairs}
        return [
            replace(one, action="repaired")
            if one.action == "unchanged" and one.artifact.path in repaired
            else one
            for one in decisions
        ]

    with tree.frozen(dist):
        is_mirror = tree.is_published(dist)
        workspace, origin = _read_copy(dist) if is_mirror else (tree.artifacts(dist), catalogue.Catalogue())
        if not workspace and not origin.removed:
            raise BadInput(
                f"{dist} holds no artifact", "build one first, or name the output tree with --dist"
            )
        workspace = ledger.recall(workspace)
        recipes = asked.find_recipes(_select(workspace, only, dist))
        # A published file's tests are those of its day.
        workspace = workspace if is_mirror else asked.apply(workspace, recipes, source_of)
        artifacts = _select(workspace, only, dist)
        planner = Planner(target, limits or Limits(), allow_untested, recipes)
        return _until_settled(target, attempt)


def yank(target: Target, files: Sequence[str], *, reason: str = "", dry_run: bool = False) -> list[str]:
    """Take files off every page. They stay where they are, so a link with a hash still works."""

    def attempt(listing: Mapping[str, str]) -> list[str]:
        known = catalogue.current(listing, target.read)
        paths = list(dict.fromkeys(_find(file, known.hashes) for file in files))
        if not dry_run:
            versions = _page_versions(target, listing, known, ())
            if _is_workspace(listing):
                report.warn("this is an output tree, so the yank reaches users only when you publish it")
                target.prepare()
            else:
                _prepare(target, listing)
            for path in paths:
                if path + layout.YANKED not in listing:
                    target.create(path + layout.YANKED, dumps(Yank(report.redact(reason))))
            _write_pages(target, versions)
            target.commit(f"Yank {', '.join(map(layout.file_name, paths))}")
        return paths

    return _until_settled(target, attempt)


def _until_settled(target: Target, attempt: Callable[[Mapping[str, str]], _T]) -> _T:
    for number in range(_ATTEMPTS):
        target.refresh()
        listing = target.listing()
        if layout.CATALOGUE not in listing:
            pages.refuse_foreign(listing, target.read, "the destination")
        try:
            return attempt(listing)
        except Conflict:
            report.info("another publisher is at work; merging with its changes")
            time.sleep(random.uniform(0, min(0.2 * 2**number, 5)))
    raise Unavailable(f"the destination changed during each of {_ATTEMPTS} attempts", "run this again later")


def _read_copy(copy: Path) -> tuple[list[Artifact], catalogue.Catalogue]:
    """Return a published copy's artifacts and catalogue, unless a mirror would inherit its damage."""
    source = FolderTarget(copy)
    listing = source.listing()
    known = catalogue.current(listing, source.read)
    found = damage.find(source, listing, known)
    damage.refuse(found, str(copy))
    unusable = {one.row.path: one.row.sha256 for one in found if one.suffix != layout.YANKED}
    usable = tree.artifacts(copy, without={*unusable, *known.strays})
    sound = [replace(one, yanked=one.path in known.yanked) for one in usable]
    return sound, replace(known, removed=known.removed | unusable)


def _report_damage(
    known: catalogue.Catalogue, repairs: Iterable[damage.Damage], arriving: Sequence[Artifact]
) -> None:
    for one in repairs:
        report.warn(f"at the destination, {one.path} {one.cause}; publishing puts it back")
    kept = {one.path for one in (*known.artifacts, *arriving)}
    for path in (path for path in known.strays if path not in kept):
        report.warn(
            f"{path} was put into the destination by hand, and stays off its pages; publish it, or delete it"
        )
    for gone in (one for one in known.earlier if one.path not in kept and not one.yanked):
        report.warn(
            f"{gone.path} is gone from the destination, and leaves its pages; "
            "publishing the same file puts it back"
        )


def _copy_yanks(dist: Path, target: Target, paths: Iterable[str], listing: Mapping[str, str]) -> None:
    """Before the files, so that no other publisher puts one of them on a page."""
    for path in sorted(paths):
        marker = dist / (path + layout.YANKED)
        if path + layout.YANKED not in listing:
            target.create(path + layout.YANKED, marker.read_bytes() if marker.exists() else dumps(Yank()))


def _page_versions(
    target: Target, listing: Mapping[str, str], known: catalogue.Catalogue, arriving: Sequence[Artifact]
) -> Mapping[str, str]:
    extra = pages.extra([*known.artifacts, *arriving])
    if not extra:
        return listing
    versions = target.versions(extra)
    first_written = extra.intersection(versions) - pages.extra(known.earlier)
    pages.refuse_foreign_extra(first_written, target.read, "the destination")
    return {**listing, **versions}


def _is_workspace(listing: Collection[str]) -> bool:
    """Tell it by the fingerprints of its tests, since a copy that 0.1.0 published has no mark either."""
    has_fingerprints = any(f"{layout.RESULTS}/{CURRENT_TESTS}" in path for path in listing)
    return has_fingerprints and not layout.is_published(listing)


def _prepare(target: Target, listing: Mapping[str, str]) -> None:
    target.prepare()
    if layout.PUBLISHED not in listing:
        target.create(layout.PUBLISHED, PUBLISHED_TEXT)


def _date_old_files(target: Target, known: catalogue.Catalogue) -> list[Artifact]:
    """Release 0.1.0 wrote no upload times. What the host remembers is kept, before a copy can lose it."""
    undated = [one for one in known.artifacts if not one.uploaded]
    if not undated:
        return []
    # The catalogue knows a time whose file was lost.
    listed = {one.path: datetime.fromisoformat(one.uploaded) for one in known.earlier if one.uploaded}
    arrivals = {**target.arrivals([one.path for one in undated]), **listed}
    return _each(
        target, lambda one: replace(one, uploaded=_date(target, one.path, arrivals.get(one.path))), undated
    )


def _date(target: Target, path: str, moment: datetime | None = None) -> str:
    """The time that was written. Empty when the file has one already, which stays."""
    upload = UploadTime.at(moment)
    return upload.time if target.create(path + layout.UPLOADED, dumps(upload)) else ""


def _upload_all(
    dist: Path, target: Target, decisions: Sequence[Decision], listing: Mapping[str, str]
) -> list[Artifact]:
    """Returns the new artifacts, as the destination now has them."""
    due = [decision for decision in decisions if decision.sends_file or decision.action == "results"]
    if not due:
        return []
    total = sum(decision.artifact.size for decision in due if decision.sends_file)
    with report.step(f"copy {len(due)} of {len(decisions)} ({report.size(total)})", total or None) as advance:

        def upload(decision: Decision) -> Artifact | None:
            uploaded = _upload(dist, target, decision, listing)
            if not decision.sends_file:
                return None
            advance(decision.artifact.size)
            return _as_published(decision.artifact, uploaded)

        return list(filter(None, _each(target, upload, due)))


def _each(target: Target, write: Callable[[_Item], _T], items: Sequence[_Item]) -> list[_T]:
    if target.parallel_writes == 1:
        # In this thread, where Ctrl-C ends a long upload or a wait at once.
        return list(map(write, items))
    pool = ThreadPoolExecutor(target.parallel_writes)
    try:
        return list(pool.map(write, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _upload(dist: Path, target: Target, decision: Decision, listing: Mapping[str, str]) -> str:
    """Returns its upload time, if this is its first upload."""
    artifact, path = decision.artifact, decision.artifact.path
    # The file claims the name, so of two publishers with different bytes only one goes on.
    is_due = decision.sends_file and path not in listing
    is_taken = is_due and not target.create(path, Upload(dist / path, artifact.sha256))
    if is_taken and (theirs := target.sha256(path)) != artifact.sha256:
        raise policy.refuse([policy.other_bytes(artifact.file, artifact.sha256, theirs)])
    uploaded = "" if path + layout.UPLOADED in listing else _date(target, path)
    beside = {f"{layout.RESULTS}/{file_name(result)}": dumps(result) for result in artifact.counted}
    if artifact.metadata_sha256 and path + layout.METADATA not in listing:
        beside[layout.METADATA] = (dist / (path + layout.METADATA)).read_bytes()
    # Last, since any publisher puts a described file on the pages.
    beside[layout.DESCRIPTION] = (dist / (path + layout.DESCRIPTION)).read_bytes()
    for suffix, content in beside.items():
        if path + suffix not in listing:
            target.create(path + suffix, content)
    return uploaded


def _as_published(artifact: Artifact, uploaded: str) -> Artifact:
    """Cleared failures, outdated passes and the results of other bytes stay behind."""
    names = tuple(sorted(map(file_name, artifact.counted)))
    require = artifact.record.publish_require if artifact.record else "kernels"  # as its description says
    there = replace(
        artifact, result_files=names, current_tests={}, require=require, uploaded=uploaded, url=""
    )
    return there.with_results(artifact.counted)


def _write_pages(
    target: Target,
    versions: Mapping[str, str],
    written: Sequence[Artifact] = (),
    taken: Mapping[str, str] | None = None,
) -> None:
    """`versions` were read before the listing below, so no page is ever replaced from an older view."""
    current = catalogue.current(
        target.listing(), target.read, at_hand=written, distrust={one.path for one in written}, taken=taken
    )
    for path, content in target.spread(pages.render(current)).items():
        version = versions.get(path)
        if version is None or not target.holds(version, content):
            target.replace(path, content, version)


def _select(artifacts: list[Artifact], patterns: Sequence[str], dist: Path) -> list[Artifact]:
    if not patterns:
        return artifacts
    chosen: dict[str, Artifact] = {}
    for pattern in patterns:
        matches = [
            one for one in artifacts if fnmatchcase(one.file, pattern) or fnmatchcase(one.path, pattern)
        ]
        if not matches:
            raise BadInput(
                f"--only {pattern!r} matches nothing in {dist}", "write it like '*cu116*' or '*.conda'"
            )
        chosen |= {one.path: one for one in matches}
    return list(chosen.values())


def _find(file: str, published: Collection[str]) -> str:
    """`file` is a name, or a path or URL that ends with one."""
    wanted = unquote(file.strip().partition("#")[0])
    named = [path for path in published if layout.file_name(path) == layout.file_name(wanted)]
    found = [path for path in named if wanted.endswith(path)] or named
    if len(found) == 1:
        return found[0]
    if found:
        raise BadInput(f"{len(found)} published files are named {file}", f"name one of: {', '.join(found)}")
    near = difflib.get_close_matches(layout.file_name(wanted), map(layout.file_name, published), n=1)
    raise BadInput(
        f"{file} is not published there",
        f"did you mean {near[0]}?" if near else f"the destination's {layout.TABLE} lists its files",
    )


def _describe(new: list[Artifact]) -> str:
    releases = dict.fromkeys(f"{one.name} {one.public_version}" for one in new)
    return f"Publish {', '.join(releases)}"[:200] if new else "Update results and pages"
