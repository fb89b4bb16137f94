"""Configure cibuildwheel for one cell, run it, and explain its failure."""

import re
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import process, report, settings
from torchkiln.build import diagnosis
from torchkiln.build.backends.cibuildwheel import mounts
from torchkiln.build.backends.native import WheelBuild
from torchkiln.build.backends.progress import Progress
from torchkiln.build.job import Job
from torchkiln.errors import BadInput, Failed, KilnError, Unavailable
from torchkiln.toolchain import compilers
from torchkiln.toolchain.container import engine
from torchkiln.toolchain.container.probe import ImageContents

# All but the user's settings for cibuildwheel, and what makes it colour its log or write a CI job's summary.
_INHERITED = re.compile(r"(?!CIBW_|CI$|GITHUB_|TRAVIS$|APPVEYOR$|AZURE_HTTP_USER_AGENT|FORCE_COLOR)")
_IMAGE_TOO_OLD = re.compile(r"version `(GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found")
# PyPA's images have none: https://github.com/pypa/manylinux/issues/484
_NO_LIBPYTHON = re.compile(
    r"Could NOT find Python\w*\s+\(missing:[^)]*(Development\.Embed|_LIBRARIES)|cannot find -lpython3"
)
_OWN_ERROR = re.compile(r"^(?:SystemExit: )?(?:Error: |cibuildwheel: (?:error: )?)(.*)", re.MULTILINE)
_HOOK = re.compile(r"Running before_(all|build)\.\.\.\n(?!(?s:.*)\nBuilding \w)")
# These beat the project's table. The stamp, the audit and the smoke test follow on the host.
_OPTIONS = {
    "CIBW_BUILD_FRONTEND": "build; args: --no-isolation --skip-dependency-check",
    "CIBW_DEPENDENCY_VERSIONS": "latest",
    "CIBW_PROJECT_REQUIRES_PYTHON": ">=3",
    **dict.fromkeys(("CIBW_AUDIT_COMMAND", "CIBW_REPAIR_WHEEL_COMMAND", "CIBW_TEST_COMMAND"), ""),
    "CIBW_ENVIRONMENT_PASS_LINUX": "",
    "NO_COLOR": "1",
    "PYTHONUTF8": "1",
}


class UnfitContainer(Unavailable):
    """The container failed, not the project: a native build may well succeed."""


@dataclass(frozen=True)
class Container:
    image: engine.Image
    contents: ImageContents
    insist: bool  # the user asked for cibuildwheel


def build_wheel(container: Container, build: WheelBuild, work: Path) -> Path:
    job, folder, source = build.backend.job, work / "container", work / "source"
    has_hooks, machine = container.insist and job.source.configures_cibuildwheel, job.cell.platform.machine
    folder.mkdir(mode=0o700)
    given = mounts.lay_out(build, container.contents, folder, has_hooks=has_hooks)
    (folder / "none.toml").write_text("[tool.cibuildwheel]\n")
    only = f"--only=cp{job.cell.python.replace('.', '')}-manylinux_{machine}"
    command = [sys.executable, "-P", "-m", "cibuildwheel", only, str(build.backend.project)]
    command += [] if has_hooks else [f"--config-file={folder}/none.toml"]
    variables = {name: text for name, text in settings.environment().items() if _INHERITED.match(name)}
    with (
        report.step("compile in the container", status=Progress(work)),
        engine.run_options(container.image.engine) as options,
    ):
        name, create = container.image.engine, shlex.join([*options, *given])
        variables |= _OPTIONS | {
            "CIBW_CONTAINER_ENGINE": f"{name}; disable_host_mount: true; create_args: {create}",
            f"CIBW_MANYLINUX_{machine.upper()}_IMAGE": container.image.id,
            "CIBW_CACHE_PATH": str(folder / "cache"),
            "CIBW_OUTPUT_DIR": str(folder / "wheelhouse"),
        }
        if pairs := job.recipe.build.config_pairs:
            variables["CIBW_CONFIG_SETTINGS"] = shlex.join(pairs)
        done = process.run(command, cwd=source, env=variables, log=job.log, check=False)
        if done.status or not (folder / "started").exists():
            raise _failure(done, container, job, started=(folder / "started").exists())
    return next(folder.glob("wheelhouse/*.whl"))


def seen_from_inside(container: Container, build: WheelBuild, source: Path) -> WheelBuild:
    """Give the wrappers the paths that the project and Python have in the container."""
    environment, platform = build.backend.environment, build.backend.job.cell.platform
    config = environment.config
    environment = environment.configured(
        project=config.project._replace(
            source=config.project.source.replace(str(source.resolve()), "/project")
        ),
        toolchain=[*config.toolchain, "/opt/python", *container.contents.pythons.values()],
    )
    if container.insist:
        # After the sysroot's, whose glibc decides the manylinux tag.
        environment = environment.configured(
            flags=[*config.flags, *(f"-idirafter{root}/include" for root in ("/usr/local", "/usr"))],
            link_flags=[
                *config.link_flags,
                compilers.system_libraries(platform),
            ],
        )
    return replace(build, backend=replace(build.backend, environment=environment))


def _failure(done: process.Completed, container: Container, job: Job, *, started: bool) -> KilnError:
    log, too_old = f"full log: {job.log}", _IMAGE_TOO_OLD.search(done.output)
    # What follows is the front end's and cibuildwheel's report that the build failed.
    output = re.split(r"\nERROR Backend subprocess|\n(?:cibuildwheel: e|E)rror: Command \[", done.output)[0]
    if hook := _HOOK.search(output):
        lines = re.findall(r"^ {0,4}\S.*", output.rpartition("+ sh -c ")[2], re.MULTILINE)
        # pip's advice can push its error out of the last lines.
        errors = [line for line in lines[:-8] if line.strip().lower().startswith("error")]
        said = "".join(f"\n  {line[:300]}" for line in [*errors[-2:], *lines[-8:]])
        fix = "the cell's torch is installed already; for other tools, name an image in TORCHKILN_IMAGE"
        return Failed(f"the project's before-{hook[1]} failed:{said}\n{log}", fix)
    own = _OWN_ERROR.search(done.output)
    cause = too_old[0] if too_old else (own[1] if own else done.tail(1))[:400]
    if done.status == 2 and not re.search("Starting container|argument --only", output):
        return BadInput(f"cibuildwheel refuses the project's settings: {cause}", "correct them")
    if too_old or not started:
        return UnfitContainer(
            f"the build cannot run in {container.image.name}: {cause} ({log})",
            "set TORCHKILN_IMAGE to another image, or pass --builder native",
        )
    if _NO_LIBPYTHON.search(output):
        return UnfitContainer(
            f"the project asks for libpython, which {container.image.name} lacks ({log})",
            "ask CMake for Python's Development.Module in place of Development, or pass --builder native",
        )
    if "a pure Python wheel was generated" in output:
        return Failed(
            f"the project built a pure Python wheel, which cibuildwheel refuses\n{log}",
            "look in its setup.py for the switch that turns its extension on, and pass it with --env",
        )
    return diagnosis.failure(re.sub(r"(?<![\w./])/project/", "", output), job)
