"""What a user should know about a build that succeeded, and that its record must not say."""

from pathlib import Path

from torchkiln.audit import stable_abi
from torchkiln.audit.context import AuditContext
from torchkiln.audit.environment import Environment
from torchkiln.audit.expected import Expected
from torchkiln.builders.job import Job
from torchkiln.model.versions import has_stable_abi
from torchkiln.packages.contents import Contents
from torchkiln.pipeline.masking import Masker

_NAMED = 8


def of(job: Job, tree: Path, packed: Contents, expected: Expected) -> tuple[str, ...]:
    """`tree` is the unpacked artifact."""
    notes = []
    if left_out := job.source.left_out:
        more = f" and {len(left_out) - _NAMED} more" if len(left_out) > _NAMED else ""
        notes.append(
            f"not committed, so left out: {', '.join(left_out[:_NAMED])}{more} (source.include can name them)"
        )
    audit = AuditContext(packed, expected, Environment(), ours=True)
    if not job.cell.stable_abi and has_stable_abi(job.cell.torch.version) and stable_abi.oldest_torch(audit):
        notes.append(
            'it uses only the stable ABI: with torch-abi = "stable", it would serve every later torch too'
        )
    masker = Masker(job.env)
    for path in sorted(tree.rglob("*")) if job.env else ():
        for name in sorted(masker.variables_in(path.read_bytes())) if path.is_file() else ():
            notes.append(f"the project put the masked value of {name} into {path.relative_to(tree)}")
    return tuple(notes)
