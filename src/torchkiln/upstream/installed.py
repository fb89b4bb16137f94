"""The torch of an environment, as something to build against."""

from dataclasses import replace

from torchkiln.errors import BadInput, Unavailable
from torchkiln.host.interpreter import Interpreter
from torchkiln.model import platforms, spelling, table
from torchkiln.model.torch import TorchBuild, TorchEnvironment
from torchkiln.model.variant import CPU, Variant
from torchkiln.upstream import facts


def build_in(target: Interpreter, variant: Variant | None) -> TorchBuild:
    """Describe the environment's torch. `variant` is the extension's, if it is not the torch's own."""
    torch = target.torch
    if torch is None:
        raise Unavailable(
            f"{target.executable} has no torch", "install torch there, or name another with --interpreter"
        )
    variant = variant or torch.variant
    if variant != CPU and not (variant.is_cuda and variant.cuda_major == torch.variant.cuda_major):
        raise BadInput(
            f"torch {torch.version} is for {torch.variant}, so torchkiln cannot build {variant} against it",
            "pass --variant cpu" + (", or leave --variant out" if torch.variant.is_cuda else ""),
        )
    listed = table.assumed(
        spelling.torch(torch.plain_version), variant, target.python, platform=platforms.default()
    )
    found = facts.read_installed(listed, torch.folder)
    if table.find(listed.version, variant, platform=listed.platform):
        # The same compiler and archs as any other build against this release.
        found = replace(found, gcc=listed.gcc, archs=listed.archs)
    folders = tuple(dict.fromkeys([torch.folder.parent, *target.site_packages]))
    return replace(
        found, environment=TorchEnvironment(target.executable, folders, target.library_path, torch.variant)
    )
