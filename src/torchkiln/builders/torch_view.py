"""The torch that a build sees: links at a fixed place, so that its paths are the same in every build."""

import re
import shutil
from pathlib import Path

from torchkiln.builders.cuda_home import link_all

# How torch's CMake files ask for CUDA, which they do whenever torch itself was built with it.
_CUDA_BLOCK = re.compile(
    r"^if\((?:1|ON)\)(?=\n(?:(?!^endif).*\n)*?.*(?:cuda\.cmake|TORCH_CUDA_LIBRARIES))", re.MULTILINE
)
_CUDA_TARGET = re.compile(r";(?:torch_cuda\w*|c10_cuda)(?=[;\"])")


def assemble(folder: Path, site_packages: Path, *, hide_cuda: bool) -> None:
    """With `hide_cuda`, CMake finds a CUDA build of torch as it would the CPU build."""
    torch = site_packages / "torch"
    if not hide_cuda:
        folder.symlink_to(site_packages)
        return
    link_all(folder, (path for path in site_packages.iterdir() if path != torch))
    link_all(folder / "torch", (path for path in torch.iterdir() if path.name != "share"))
    shutil.copytree(torch / "share/cmake", folder / "torch/share/cmake")
    for script in folder.glob("torch/share/cmake/*/*.cmake"):
        text = script.read_text(encoding="utf-8")
        script.write_text(_CUDA_TARGET.sub("", _CUDA_BLOCK.sub("if(0)", text)), encoding="utf-8")
