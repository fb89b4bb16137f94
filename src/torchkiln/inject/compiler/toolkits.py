"""Make a hard-coded CUDA folder mean our toolkit, so that one binary never mixes two."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import Iterable

from ..config import Config
from .arguments import attached
from .folders import Folders

# Where NVIDIA's installers and Linux distributions put a toolkit. This host need not have it.
USUAL_FOLDER = r"/(?:usr/local|usr/lib|opt)/+cuda(?:-\d[\d.]*\b)?(?![\w.-])"
# In the build's folder. `build/backends/hard_coded.py` puts it before such a path in the project's files.
PREFIX = "hard-coded"
INCLUDE = re.compile(rb"[ \t]*#[ \t]*include\b")
_PART = re.compile(r"(?:/targets/[^/]+|/extras/CUPTI)?(/(?:include|lib|lib64|bin|nvvm)(?:/.*)?)?$")
_PATH = re.compile(
    r"(?:(?<![^\s,=:'\"])|(?<=^-[IL])|(?<=[\s,=]-[IL])|(?<=-isystem)|(?<=-idirafter))/[^\s,:'\"]+"
)
_SEARCH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
_HEADER = "cuda_runtime_api.h"


class Toolkits:
    def __init__(self, config: Config) -> None:
        self._home, self._work = str(config.layout.cuda_home), config.work
        self._ours = Folders([config.project.source, config.work, *config.cuda.folders])
        # A user's own command beside a torch without CUDA may use any toolkit.
        self._has_a_say = bool(config.cuda.version or config.project.source)
        self.prefix = os.fsencode(f"{self._work}/{PREFIX}")

    def redirect(self, arguments: list[str]) -> tuple[list[str], bool]:
        """Return the arguments with our toolkit for any other, and whether there was another.

        The variables that compilers search are changed in the same way.
        """
        if not self._has_a_say:
            return arguments, False
        before = [os.environ.get(name, "") for name in _SEARCH_VARIABLES]
        after = list(map(self._redirected, before))
        os.environ.update(pair for pair in zip(_SEARCH_VARIABLES, after) if pair[1])
        # A macro keeps the path that the project wrote, since it may be meant for the user's machine.
        words = [word.replace(f"{self._work}/{PREFIX}", "") for word in arguments]
        words = [word if word.startswith("-D") else self._redirected(word) for word in words]
        # A folder that holds other things too, such as a conda environment's, stays behind ours.
        searched = ":".join(after).split(":")
        if self._any_holds([*attached(words, "-I"), *attached(words, "-isystem"), *searched], _HEADER):
            words = [f"-I{self._home}/include", *words]
        if self._any_holds([*attached(words, "-L"), *searched], "libcudart.so"):
            words = [f"-L{self._home}/lib64", *words]
        return words, (words, after) != (arguments, before)

    def take_the_prefix_out(self, source: Path) -> None:
        """Give a generated source the path that the project wrote, since the binary may keep it."""
        status, text = source.stat(), source.read_bytes()
        lines = (one if INCLUDE.match(one) else one.replace(self.prefix, b"") for one in text.split(b"\n"))
        restored = b"\n".join(lines)
        if restored != text:
            # By a rename, since other compiles may be reading it.
            partial = source.with_name(f"{source.name}.{os.getpid()}")
            partial.write_bytes(restored)
            os.utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
            partial.replace(source)

    def foreign_header(self, files: Iterable[str]) -> str | None:
        """Find a file of another toolkit that a compile has read all the same."""
        found = (one for one in files if one.endswith(f"/{_HEADER}") and not self._ours.hold(one))
        return next(found, None) if self._has_a_say else None

    def foreign_nvcc(self) -> str | None:
        """Find the nvcc that has called this gcc, if the build ran one of the host's by its path."""
        folder = os.environ.get("_HERE_", "")
        is_foreign = self._has_a_say and ("_NVVM_BRANCH_" in os.environ or "CICC_PATH" in os.environ)
        return f"{folder}/nvcc" if folder and is_foreign and not self._ours.hold(f"{folder}/nvcc") else None

    def _redirected(self, word: str) -> str:
        return _PATH.sub(lambda path: self._in_our_toolkit(path[0]), word)

    def _in_our_toolkit(self, given: str) -> str:
        path = os.path.normpath(given)
        usual = re.match(USUAL_FOLDER, path)
        root = usual[0] if usual else _toolkit_around(path)
        part = _PART.match(path[len(root) :]) if root else None
        if not part or self._ours.hold(f"{root}/bin"):
            return given
        # Our toolkit has a library under its plain name, whichever version it is.
        return self._home + re.sub(r"(?<=\.so)(\.\d+)+$", "", part[1] or "")

    def _any_holds(self, folders: list[str], name: str) -> bool:
        files = (f"{folder}/{name}" for folder in folders if folder and not folder.startswith(self._work))
        return any(os.path.exists(file) and not self._ours.hold(file) for file in files)  # noqa: PTH110


@functools.lru_cache(maxsize=None)
def _toolkit_around(path: str) -> str:
    """Return the folder above this path that holds a toolkit and nothing else, if there is one."""
    folder = Path(path)
    if len(folder.parts) < 2 or path in ("/usr", "/usr/local"):
        return ""
    is_toolkit = os.path.exists(folder / "include" / _HEADER) and not os.path.exists(folder / "conda-meta")  # noqa: PTH110
    return _toolkit_around(str(folder.parent)) or (path if is_toolkit else "")
