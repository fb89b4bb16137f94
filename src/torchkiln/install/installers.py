"""Run pip or uv for one chosen wheel, in a way that cannot bring another torch."""

import re
import shlex
from collections.abc import Sequence
from importlib import metadata

from packaging.utils import canonicalize_name

from torchkiln import process, report, settings
from torchkiln.errors import Failed, Unavailable
from torchkiln.formats import instructions, torches
from torchkiln.host.interpreter import Interpreter
from torchkiln.host.torch_install import InstalledTorch
from torchkiln.install import choose
from torchkiln.model import layout, placement, platforms
from torchkiln.model.artifact import Artifact
from torchkiln.model.requirements import is_torch
from torchkiln.publish import targets
from torchkiln.recipes import load
from torchkiln.toolchain import layers, tools

NAMES = ("auto", "pip", "uv")


def commands(
    artifact: Artifact,
    root: str,
    interpreter: Interpreter,
    torch: InstalledTorch,
    installer: str,
    needs: Sequence[Artifact] = (),
    *,
    is_local_build: bool = False,
) -> list[list[str]]:
    """`needs` are wheels under the same root that it requires."""
    # With no label in the version, a pin would admit other builds, and PyPI's.
    is_pinned = "+" in artifact.version
    if is_pinned and not targets.is_github(root):
        pages = placement.served(artifact)
        served = next((one for one in pages if one.variant == torch.variant), pages[0])
        wanted = instructions.pip_arguments(served, instructions.page_of(served, root))
    else:
        wanted = [_by_url(artifact, root)]
    install = [*install_command(interpreter, installer), *wanted]
    if settings.offline() or (is_local_build and not layers.index_is_within_reach()):
        install.append("--no-index")
    # Only a reinstall moves to another build of the same version.
    alone = [*install, *([] if "--no-index" in install else ["--no-index"]), "--no-deps", "--force-reinstall"]
    if all(map(is_torch, choose.requirements(artifact))):
        return [alone]
    # With its wheels ruled out, the installed torch is the only one that can meet the pin.
    resolved = [*install, f"torch=={torch.version.partition('+')[0]}", "--no-binary", "torch"]
    resolved += [_by_url(one, root) for one in needs]
    # An installer would compile these against whichever torch is newest.
    required = {canonicalize_name(one.name) for one in choose.requirements(artifact)}
    resolved += [
        word for name in sorted(required & load.by_name().keys()) for word in ("--only-binary", name)
    ]
    origin = torches.download(torch.plain_version, torch.variant, platforms.host())
    if (index := settings.torch_index()) and origin and origin.index:
        for name in torches.companions([artifact]):
            resolved += ["-f", f"{index}{origin.index.removeprefix(settings.PYTORCH_INDEX)}/{name}/"]
    # An installer keeps a package whose version fits, though its bytes are those of another build.
    alone += [_by_url(one, root) for one in needs if _is_installed(one.name, interpreter)]
    may_stay = any(_is_installed(one.name, interpreter) for one in (artifact, *needs))
    return [resolved, alone] if may_stay or artifact.build_number or not is_pinned else [resolved]


def _is_installed(name: str, interpreter: Interpreter) -> bool:
    return any(metadata.distributions(name=name, path=list(map(str, interpreter.site_packages))))


def _by_url(artifact: Artifact, root: str) -> str:
    return f"{artifact.name} @ {artifact.url or layout.url(root, artifact.link())}#sha256={artifact.sha256}"


def run(command: list[str]) -> None:
    done = process.run(command, env=settings.environment(), check=False)
    if done.status == 0:
        report.info(done.tail(3))
    elif "externally managed" in done.output.lower().replace("-", " "):
        raise Unavailable(
            "that Python belongs to the system, and refuses installs",
            "install torch into a virtual environment, and name it with --interpreter",
        )
    elif "--no-index" in command and re.search(r"No matching distribution|was not found in the", done.output):
        raise Unavailable(
            f"a requirement is not installed, and the package index is out of reach:\n{done.tail(3)}",
            "install that requirement where there is a network, and run this again",
        )
    else:
        raise Failed(
            f"the installer failed, and torch is as it was:\n$ {shlex.join(command)}\n{done.tail()}",
            "if a requirement needs another torch, install a version of it that fits this one first",
        )


def install_command(interpreter: Interpreter, installer: str) -> list[str]:
    """pip comes first, for it knows the user's mirrors. A uv environment has none."""
    has_pip = any((site / "pip").is_dir() for site in interpreter.site_packages)
    if installer == "pip" and not has_pip:
        raise Unavailable(f"{interpreter.executable} has no pip", "use --installer uv")
    if installer != "uv" and has_pip:
        return [str(interpreter.executable), "-m", "pip", "install"]
    return [str(tools.uv()), "pip", "install", "--python", str(interpreter.executable)]
