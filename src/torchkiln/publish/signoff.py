"""The rules that decide what may be published. They read plain values, and write nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchkiln import report
from torchkiln.errors import Failed
from torchkiln.index import catalogue, evidence
from torchkiln.index.catalogue import Entry

_SHOWN = 30


@dataclass(frozen=True)
class Refusal:
    file: str
    cause: str
    fix: str


def other_bytes(file: str, ours: str, theirs: str) -> Refusal:
    return Refusal(
        file,
        f"is already published with other bytes (sha256 {theirs[:12]} there, {ours[:12]} here)",
        "a published name never changes: raise `build.number` in the recipe, and build again",
    )


def too_large(entry: Entry, limit: int) -> Refusal:
    return Refusal(
        entry.file,
        f"is {report.size(entry.size)}, and this host takes files up to {report.size(limit)}",
        "build for fewer archs, or publish elsewhere; --max-file-size states another limit",
    )


def failed(entry: Entry, *, published: bool) -> list[Refusal]:
    fix = (
        "withdraw it with `torchkiln yank`, or leave it out with --only"
        if published
        else "correct the fault and build again; a later pass of the same check also clears a failure"
    )
    return [Refusal(entry.file, failure, fix) for failure in entry.failures]


def untested(arriving: Sequence[Entry], published: Mapping[str, Entry]) -> dict[str, Refusal]:
    """By path, the new CUDA artifacts that lack a pass, of their own or of another Python of their cell."""
    vouchers = catalogue.vouchers(list({**published, **{entry.path: entry for entry in arriving}}.values()))
    return {
        entry.path: Refusal(
            entry.file,
            f"needs a pass at level {entry.require}, and has {vouchers[entry.path].level or 'none'}",
            _how_to_test(entry),
        )
        for entry in arriving
        if entry.path not in published and catalogue.lacks_tests(entry, vouchers[entry.path])
    }


def refuse(refusals: Sequence[Refusal]) -> Failed:
    lines = [f"  {refusal.file} {refusal.cause}" for refusal in refusals[:_SHOWN]]
    if len(refusals) > _SHOWN:
        lines.append(f"  and {len(refusals) - _SHOWN} more")
    fixes = dict.fromkeys(refusal.fix for refusal in refusals)
    return Failed("\n".join(["refusing to publish:", *lines]), "\n       ".join(fixes))


def _how_to_test(entry: Entry) -> str:
    needs_gpu = evidence.rank(entry.require) > evidence.rank("import")
    where = " on a GPU host (or --bundle, then --results)" if needs_gpu else ""
    return f"run `torchkiln test`{where}; --allow-untested publishes anyway, and the pages then say so"
