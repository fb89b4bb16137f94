"""An activated toolchain as the user's own commands get it. Recalling one is quick, and imports little."""

import json
import socket
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from torchkiln import __version__, settings
from torchkiln.inject import config
from torchkiln.store import cache
from torchkiln.toolchain.activation import Environment

USES = "uses"  # links to the manifest of each cache entry that the toolchain needs
VARIABLES = "variables.json"
# All that can change which toolchain is chosen, apart from the command line and the files that are watched.
_DECIDING = (
    *("PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_VISIBLE_DEVICES", "TORCH_CUDA_ARCH_LIST"),
    *("CUDA_HOME", "CUDA_PATH", "CXX", "TORCHKILN_TOOLCHAIN", "TORCHKILN_CACHE"),
)


@dataclass(frozen=True)
class Activated:
    folder: str
    interpreter: str
    is_local: bool  # its compilers are the machine's own
    chose_archs: bool  # and not the user, so a later torchkiln chooses again
    notes: list[str]  # for the user, each time
    watched: list[str]  # the choice stands while these files and folders do

    def variables(self, given: Mapping[str, str]) -> dict[str, str]:
        """Return the whole environment of a command. `given` are the variables of `--env`."""
        ours, shell = json.loads(Path(self.folder, VARIABLES).read_bytes()), settings.environment()
        layout, own_programs = config.Layout(self.folder), Path(self.interpreter).parent
        # The environment's programs come first, unless one of them is a compiler that may not fit.
        hides_ours = any((own_programs / name).exists() for name in ("nvcc", "gcc", "g++"))
        ours["PATH"] = f"{ours['PATH']}:{own_programs}" if hides_ours else f"{own_programs}:{ours['PATH']}"
        environment = Environment(config.read(str(layout.config)), ours, Path(), self.is_local)
        paths = {name: value for name, value in given.items() if name.endswith("PATH") and name in ours}
        found = environment.inheriting({"PATH": "/usr/bin:/bin", **shell, **paths}).variables
        found |= {name: value for name, value in given.items() if name not in paths}
        found |= {name: ours[name] for name in ours if name.startswith(("TORCH_CUDA_ARCH", "TORCHKILN_"))}
        if self.chose_archs:
            found[settings.CHOSEN_ARCHS] = ours.get("TORCH_CUDA_ARCH_LIST", "")
        found |= {settings.OUTER + name: shell[name] for name in settings.REMEMBERED if name in shell}
        if (own_programs.parent / "pyvenv.cfg").exists():
            found["VIRTUAL_ENV"] = str(own_programs.parent)
        return found | {settings.ACTIVE: self.folder}


def remember(question: object, activated: Activated) -> None:
    cache.note(_with_context(question), [asdict(activated), fingerprint(map(Path, activated.watched))])


def recall(question: object) -> Activated | None:
    """Return what the same question gave within the hour, if it still holds, and keep `prune` from it."""
    asked = _with_context(question)
    if not cache.noted(asked) or not (noted := cache.recall(asked)):
        return None
    activated = Activated(**noted[0])
    manifests = [link.readlink() for link in Path(activated.folder, USES).glob("*.json")]
    entries = [Path(activated.folder), *(manifest.with_suffix("") for manifest in manifests)]
    is_current = fingerprint(map(Path, activated.watched)) == noted[1]
    return activated if is_current and all(map(cache.hold, entries)) else None


def fingerprint(paths: Iterable[Path]) -> list[list[int]]:
    return [[path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else [] for path in paths]


def _with_context(question: object) -> object:
    """The host's name and its GPUs' devices tell apart the machines and the jobs that share a cache."""
    gpus = sorted(device.name for device in Path("/dev").glob("nvidia*"))
    shell = [settings.get(name) for name in _DECIDING]
    return ["toolchain", __version__, __file__, socket.gethostname(), gpus, shell, repr(question)]
