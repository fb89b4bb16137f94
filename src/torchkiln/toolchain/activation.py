"""An activated toolchain: a folder of wrappers and links, and the variables that lead a program to them."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchkiln import inject, process, report, settings
from torchkiln.inject import pool, resources
from torchkiln.inject.config import Config

# They name other compilers or another toolkit than those that fit the torch.
CHOOSE_TOOLS = re.compile(
    r"CC|CXX|CPP|GCC|GXX|AR|AS|LD|LD(CXX)?SHARED|RANLIB|STRIP|GCC_EXEC_PREFIX|COMPILER_PATH|NVCC_CCBIN"
    r"|PYTORCH_NVCC|CUDA(CXX|HOSTCXX|ARCHS|Toolkit_ROOT|_HOME|_PATH|_ROOT|_BIN_PATH|_TOOLKIT_ROOT(_DIR)?)"
)
_LISTS = re.compile(r"(PYTHON)?PATH|CMAKE_(PREFIX|LIBRARY|INCLUDE)_PATH|PKG_CONFIG_PATH|LD_LIBRARY_PATH")
ADMIT_OLD_CMAKE = {"CMAKE_POLICY_VERSION_MINIMUM": "3.5"}
CODE = Path(inject.__file__).parent
INSTALL_HOOKS = "import _torchkiln.hooks; _torchkiln.hooks.install()"


@dataclass(frozen=True)
class Environment:
    config: Config
    variables: dict[str, str]
    python: Path  # runs the wrappers
    is_local: bool = False  # its compilers are the machine's own, as the shell chose them

    def run(
        self, arguments: process.Arguments, *, cwd: Path | None = None, log: Path | None = None
    ) -> process.Completed:
        return process.run(arguments, cwd=cwd, env=self.variables, log=log, check=False)

    def configured(self, **changes: Any) -> "Environment":
        """Change fields of the config, also in the file that the wrappers and the hooks read."""
        config = self.config._replace(**changes)
        config.write()
        return replace(self, config=config)

    def setting(self, variables: Mapping[str, str]) -> "Environment":
        return replace(self, variables={**self.variables, **variables})

    def inheriting(self, shell: Mapping[str, str]) -> "Environment":
        """Add a shell's variables. Its search paths come after ours, and it does not choose the tools."""
        replaced = sorted(filter(CHOOSE_TOOLS.fullmatch, shell))
        if self.is_local:
            replaced = [name for name in replaced if name not in ("GCC_EXEC_PREFIX", "COMPILER_PATH")]
        elif replaced:
            report.info(f"the compilers that fit torch are used, whatever {', '.join(replaced)} may name")
        ours = self.variables
        return self.setting(
            {
                name: ":".join(dict.fromkeys(f"{ours[name]}:{value}".split(":")))
                if name in ours and value and _LISTS.fullmatch(name)
                else value
                for name, value in shell.items()
                if name not in replaced and (value or name not in ours)
            }
        )

    def write_wrapper(self, file: Path, program: str) -> None:
        """Write a script that has `inject` answer for a program."""
        layout = self.config.layout
        command = shlex.join(map(str, [self.python, "-IS", layout.code, layout.config, program]))
        write_script(file, f'exec {command} "$@"')


def copy_code(folder: Path) -> None:
    """Put `inject` where another Python can import it, and run it as a program."""
    shutil.copytree(CODE, folder / "_torchkiln", ignore=shutil.ignore_patterns("__pycache__", "scripts"))
    shutil.copy(CODE / "scripts/sitecustomize.py", folder)
    (folder / "__main__.py").write_text("import _torchkiln.__main__\n")


def write_script(path: Path, line: str) -> None:
    path.unlink(missing_ok=True)  # it may be a link into the cache
    path.write_text(f"#!/bin/sh\n{line}\n", encoding="utf-8")
    path.chmod(0o755)


def link_all(folder: Path, targets: Iterable[Path]) -> None:
    """Link each target that exists into `folder`. The first of a name wins."""
    folder.mkdir(parents=True, exist_ok=True)
    for target in targets:
        if os.path.exists(target) and not (folder / target.name).is_symlink():  # noqa: PTH110
            (folder / target.name).symlink_to(target)


def max_jobs() -> int:
    """Return the one number that build tools are told. The pool runs fewer if their memory needs it."""
    by_memory = resources.free_memory() // (2 * pool.MEMORY_UNIT)
    return settings.max_jobs() or max(1, min(resources.cores(), by_memory))
