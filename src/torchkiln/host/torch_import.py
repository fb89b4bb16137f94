"""Try to import an environment's torch, in a process of its own."""

import json
from dataclasses import dataclass
from pathlib import Path

from torchkiln import process
from torchkiln.errors import KilnError

_SCRIPT = Path(__file__).parent / "standalone" / "import_torch.py"


@dataclass(frozen=True)
class Import:
    error: str | None
    cuda_available: bool = False
    archs: tuple[str, ...] = ()  # such as "sm_80" and "compute_90"


def attempt(python: Path) -> Import:
    try:
        done = process.run([python, _SCRIPT], timeout=300, check=False)
    except KilnError as error:
        return Import(error.message)
    try:
        answer = json.loads(done.stdout.splitlines()[-1])
        error_text = answer["error"] and " ".join(answer["error"].split())[:500]
        return Import(error_text, bool(answer["cuda_available"]), tuple(answer["archs"]))
    except (ValueError, LookupError, TypeError):
        ending = f"signal {-done.status}" if done.status < 0 else f"status {done.status}"
        return Import(f"Python ended with {ending} {done.tail(1)}".strip())
