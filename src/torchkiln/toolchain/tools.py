"""Programs that are installed with torchkiln, or fetched where the machine lacks them."""

import shutil
import sysconfig
from pathlib import Path

from uv import find_uv_bin

from torchkiln.errors import Unavailable
from torchkiln.toolchain import conda

PATCH = conda.Request("patch", ("patch=2.8",))


def uv() -> Path:
    return Path(find_uv_bin())


def patchelf() -> Path:
    for folder in (sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"), None):
        if found := shutil.which("patchelf", path=folder):
            return Path(found)
    raise Unavailable("patchelf is missing", "reinstall torchkiln, or run: pip install patchelf")
