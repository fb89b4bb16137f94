"""Call a project's build back end, without isolation."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyproject_hooks

from torchkiln.build import diagnosis
from torchkiln.build.job import Job
from torchkiln.errors import BadInput, Failed
from torchkiln.inject.ports import table
from torchkiln.model.requirements import is_valid, name_of
from torchkiln.recipes.fields import read_toml
from torchkiln.toolchain import nvidia_wheels
from torchkiln.toolchain.activation import ADMIT_OLD_CMAKE, Environment

_LEGACY = {"requires": ["setuptools", "wheel"], "build-backend": "setuptools.build_meta:__legacy__"}
# CMake 4 refuses a project that still admits CMake 3.4.
_CMAKE = "cmake<4"
_LAST_LINES = 5
_UNDECLARED = re.compile(r"(?m)^ModuleNotFoundError: No module named '(numpy|[Cc]ython)'")
_OLD_CMAKE = re.compile(r"CMake Error at (.+) \(\w+\):\s+Compatibility with CMake < 3\.5 has been removed")
_NAMED_COMPILER = re.compile(
    r"(?:: |')((gcc|g\+\+)-\d[\d.]*)(?:: (?:command not|not|No such)|'\n| failed: No such)"
)
_INSTALL_REQUIRES = re.compile(r"(?i)install_requires\s*=\s*\[((?:[^\[\]]|\[[^\[\]]*\])*)\]")


@dataclass(frozen=True)
class Backend:
    job: Job
    project: Path
    python: Path
    environment: Environment
    requires: dict[str, str]  # the versions of the build requirements
    supply: Callable[[str], None]  # adds one to them


def declared_requirements(project: Path) -> list[str]:
    """Return the project's own, and those that torch's build code needs whatever the back end."""
    return [*_build_system(project)["requires"], "setuptools", "wheel", "packaging"]


def requirements(job: Job) -> list[str]:
    return [*stated_requirements(job), *undeclared_cmake(job)]


def undeclared_cmake(job: Job) -> list[str]:
    """Return the requirement of a script that counts on the host's CMake, which a build does not see."""
    return [_CMAKE] if job.source.runs_cmake and "cmake" not in map(name_of, stated_requirements(job)) else []


def stated_requirements(job: Job) -> list[str]:
    lines = [*declared_requirements(job.source.project), *job.recipe.build.requires, *_nvidia_libraries(job)]
    return [line for line in lines if not (job.options.provided and name_of(line) in job.options.provided)]


def _nvidia_libraries(job: Job) -> list[str]:
    """Return NVIDIA's wheels that the project requires at run time, since its build may use their headers."""
    if not job.cell.cuda:
        return []
    project = _pyproject(job.source.project).get("project")
    listed = project.get("dependencies") if isinstance(project, dict) else None
    lines = [*job.recipe.build.install_requires, *(listed if isinstance(listed, list) else ())]
    if (script := job.source.project / "setup.py").is_file():
        for literal in _INSTALL_REQUIRES.findall(script.read_text(errors="replace")):
            lines += [line for _, line in re.findall(r"""(["'])(nvidia[-_].*?)\1""", literal)]
    major = job.cell.cuda.major
    return [line for line in lines if is_valid(str(line)) and nvidia_wheels.suits(str(line), major)]


def further_requirements(backend: Backend) -> list[str]:
    """Ask the back end what else it needs. That imports torch, so setuptools is asked only with a reason."""
    if _build_system(backend.project)["build-backend"].startswith("setuptools."):
        scripts = (backend.project / name for name in ("setup.py", "setup.cfg"))
        if not any(b"setup_requires" in script.read_bytes() for script in scripts if script.is_file()):
            return []
    return list(_call(backend, "get_requires_for_build_wheel"))


def build_wheel(backend: Backend, folder: Path, hook: str = "build_wheel") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / str(_call(backend, hook, str(folder)))


def _call(backend: Backend, hook: str, *arguments: str) -> Any:
    # The project's own deprecations would bury our progress.
    warnings.simplefilter("ignore", pyproject_hooks.BuildBackendWarning)

    def run(
        cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        tried: set[str] = set()
        while True:
            environment = backend.environment.setting(extra_environ or {})
            done = environment.run(cmd, cwd=backend.project, log=backend.job.log)
            if not done.status:
                return
            if not (backend.job.port and _port(backend, done.output, tried)):
                raise diagnosis.failure(done.output, backend.job)

    system = _build_system(backend.project)
    try:
        caller = pyproject_hooks.BuildBackendHookCaller(
            str(backend.project),
            system["build-backend"],
            system.get("backend-path"),
            run,
            str(backend.python),
        )
        given = backend.job.recipe.build.config_settings
        config = {key: values[0] if len(values) == 1 else list(values) for key, values in given.items()}
        return getattr(caller, hook)(*arguments, config_settings=config or None)
    except (pyproject_hooks.BackendUnavailable, pyproject_hooks.HookMissing, ValueError) as error:
        raise Failed(
            f"the build back end {system['build-backend']} failed in {hook}: {error}\nlog: {backend.job.log}",
            "check [build-system] in the project's pyproject.toml",
        ) from error


def _port(backend: Backend, output: str, tried: set[str]) -> bool:
    """Give a script what it has failed for, and return whether another try is worth it."""
    environment, end = backend.environment, "\n".join(output.strip().splitlines()[-_LAST_LINES:])
    if (lacked := _UNDECLARED.search(end)) and lacked[1].lower() not in tried:
        name, remedy, place = "undeclared-requirements", lacked[1].lower(), lacked[1]
        backend.supply(remedy)
    elif (old := _OLD_CMAKE.search(output)) and "cmake" not in tried:
        name, remedy, place = "cmake-minimum", "cmake", old[1]
        environment.variables.update(ADMIT_OLD_CMAKE)
    elif (named := _NAMED_COMPILER.search(output)) and named[1] not in tried:
        name, remedy, place = "named-compiler", named[1], named[1]
        environment.write_wrapper(environment.config.layout.wrappers / remedy, named[2])
    else:
        return False
    tried.add(remedy)
    table.tell(environment.config, name, [place])
    return True


def _pyproject(project: Path) -> dict[str, Any]:
    file = project / "pyproject.toml"
    return read_toml(file, "the project's pyproject.toml") if file.is_file() else {}


def _build_system(project: Path) -> dict[str, Any]:
    declared = _pyproject(project).get("build-system", {})
    system = {**_LEGACY, **declared} if isinstance(declared, dict) else {}
    requires = system.get("requires")
    if not (
        isinstance(requires, list)
        and all(isinstance(item, str) for item in (*requires, system["build-backend"]))
    ):
        raise BadInput(
            "[build-system] in the project's pyproject.toml is malformed", "see PEP 518 for its form"
        )
    return system
