"""What a build adds to its toolchain: a watched project, a described machine, and a withheld host."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchkiln import report, settings
from torchkiln.archives.writer import OLDEST_TIME
from torchkiln.build.job import Job
from torchkiln.inject import config, resources
from torchkiln.inject.compiler import stores
from torchkiln.model import cpu, platforms
from torchkiln.recipes.schema import StagedSource
from torchkiln.toolchain import conda_requires
from torchkiln.toolchain.activation import CHOOSE_TOOLS, Environment, link_all, max_jobs
from torchkiln.toolchain.conda_requires import CondaRequirements
from torchkiln.toolchain.cuda import home
from torchkiln.toolchain.selection import gpu_to_tell_of

HOST_TOOLS_HIDDEN = re.compile(
    r"(.*-)?(cc|c\+\+|cpp|gcc|g\+\+|clang\+*|gfortran|ccache|hipcc|cmake|pip|python|pkg-config)[-\d.]*|nv.*|ptxas"
)
_NEVER_PASSED_ON = re.compile(
    r"PATH|TMPDIR|MAX_JOBS|CUDA_VISIBLE_DEVICES|TORCH_CUDA_ARCH_LIST|TORCHKILN_.*|CCACHE_.*"
    r"|PYTHON(HOME|NOUSERSITE|SAFEPATH)|_(CONDA_)?PYTHON_.*"
)
# Every build's tools would have read these.
_READ_BY_TOOLS = re.compile(
    r"(C|CPP|CXX|LD|CUDA|NVCC_APPEND_|NVCC_PREPEND_)FLAGS|CPATH|(C|CPLUS)_INCLUDE_PATH|LIBRARY_PATH"
    r"|CMAKE_ARGS|SKBUILD_.*|SETUPTOOLS_SCM_.*"
)
_OF_THE_SESSION = re.compile(
    r"HOME|USER|PWD|SHELL|LANG|LC_.*|TERM|_|CONDA_PREFIX|VIRTUAL_ENV|CMAKE_BUILD_PARALLEL_LEVEL"
)
_COMPILED = (".cu", ".cpp", ".cc", ".cxx")


def fetch_conda_requires(job: Job) -> CondaRequirements | None:
    wanted = conda_requires.request(job.recipe.build.conda_requires_for(job.cell.variant), job.cell)
    return conda_requires.fetch(wanted) if wanted else None


def prepare(
    job: Job,
    environment: Environment,
    source: Path,
    from_conda: CondaRequirements | None,
    conda_host: Path | None = None,
) -> Environment:
    """Make an activated toolchain ready for the project in `source`.

    conda-build installs the recipe's conda packages by itself, into `conda_host`.
    """
    work, layout, options = Path(environment.config.work), environment.config.layout, job.options
    project = config.Project(
        source=str(source.resolve()),
        name=job.recipe.name,
        cpu_minutes=job.recipe.build.cpu_minutes,
        withheld=sorted(_withheld(job)),
        expected=None if job.expected is None else sorted(job.expected),
        part=options.part or (),
        largest_first=_largest_first(source) if options.part else (),
        weigh_headers=options.timings,
        recompile=options.rebuild,
    )
    cuda = environment.config.cuda._replace(keep_archs=job.keep_archs)
    environment = environment.configured(project=project, cuda=cuda, fast=job.fast_compile, port=job.port)
    environment = _describe_machine(job, environment)
    if from_conda:
        environment = _add_conda_packages(job, environment, from_conda, conda_host)
    if not conda_host:
        home.supply_cudnn(layout.cuda_home, source, job.cell.torch.version)
    link_all(layout.tools, _host_programs(job))
    for folder in ("home", "tmp"):
        (work / folder).mkdir(exist_ok=True)
    remote = settings.get("TORCHKILN_CCACHE_REMOTE")
    variables = {
        **dict.fromkeys(("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"), str(max_jobs())),
        **stores.ccache_variables(environment.config.cache, None if settings.offline() else remote),
        "HOME": str(work / "home"),
        "TMPDIR": str(work / "tmp"),
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",
        "PYTHONNOUSERSITE": "1",
        "SOURCE_DATE_EPOCH": str(OLDEST_TIME),
        **settings.network_environment(),
    }
    if (own := job.cell.torch.environment) and own.library_path:
        # A container's torch finds its libraries there.
        variables["LD_LIBRARY_PATH"] = ":".join(map(str, own.library_path))
    passed_on = {name: value for name, value in job.shell.items() if not _NEVER_PASSED_ON.fullmatch(name)}
    return environment.setting(variables).inheriting(passed_on)


def name_missed_variables(job: Job, work: Path) -> None:
    """Warn of each withheld variable that the project read."""
    noted = config.Layout(work).asked / "variables"
    read = {*job.source.variables, *(noted.read_text().split() if noted.exists() else ())}
    for name in sorted(name for name in _withheld(job) if name in read or _READ_BY_TOOLS.fullmatch(name)):
        report.warn(
            f"the project's build reads {name}, which is set here, and `build` withholds it; "
            f'to pass it on, add --env {name}="${name}"'
        )


def steering_variables(source: StagedSource, names: Iterable[str]) -> list[str]:
    """Return those of a shell's variables that a project's scripts, or the tools that they run, may read."""
    text = source.script_text
    # A script may put a name together, as in f"BUILD_{op}".
    starts = tuple(re.findall(r"""["']([A-Z][A-Z\d_]*_)["'{%]""", text))
    ends = tuple(re.findall(r"""(?:[}"']|%s)(_[A-Z][A-Z\d_]*)["']""", text))
    named = {*source.variables, *re.findall(r"""(?<=["'])\w+(?=["'])""", text)}
    return sorted(
        name
        for name in names
        if name in named or name.startswith(starts) or name.endswith(ends) or _READ_BY_TOOLS.fullmatch(name)
        if not any(kind.fullmatch(name) for kind in (CHOOSE_TOOLS, _NEVER_PASSED_ON, _OF_THE_SESSION))
    )


def _withheld(job: Job) -> set[str]:
    """Return the names that are set in the shell, and that the build does not get."""
    given = {
        *job.shell,
        *job.env,
        *settings.network_environment(),
        "HOME",
        "LANG",
        "PWD",
        "SHELL",
        "SHLVL",
        "_",
    }
    names = settings.environment().keys() - given
    return {name for name in names if not (CHOOSE_TOOLS.fullmatch(name) or _NEVER_PASSED_ON.fullmatch(name))}


def _describe_machine(job: Job, environment: Environment) -> Environment:
    """Tell the build of the cell's CPU, and of its GPU unless the user builds for the one that is here."""
    baseline, platform, layout = job.cpu_baseline, job.cell.platform, environment.config.layout
    features = cpu.every_feature(baseline)
    vendor, title = ("GenuineIntel", "flags\t") if platform == platforms.LINUX_64 else ("ARM", "Features")
    core = f"vendor_id\t: {vendor}\nmodel name\t: {baseline}\n{title}\t: {' '.join(features)}\n\n"
    layout.cpuinfo.write_text(
        "".join(f"processor\t: {number}\n{core}" for number in range(resources.cores()))
    )
    environment.write_wrapper(layout.wrappers / "lscpu", "lscpu")
    environment = environment.configured(
        cpu=config.Cpu(baseline, platform.machine, vendor, features, cpu.compiler_flags(baseline))
    )
    if job.options.as_is and job.archs and not gpu_to_tell_of(job.archs):
        link_all(layout.wrappers, map(Path, filter(None, [shutil.which("nvidia-smi")])))
        return environment.setting(settings.gpu_environment())
    if job.gpu:
        environment.write_wrapper(layout.wrappers / "nvidia-smi", "nvidia-smi")
    return environment.configured(gpu=job.gpu).setting({"CUDA_VISIBLE_DEVICES": ""})


def _add_conda_packages(
    job: Job, environment: Environment, packages: CondaRequirements, conda_host: Path | None
) -> Environment:
    prefix, before, variables = conda_host or packages.prefix, environment.config, environment.variables
    if "CUDA_HOME" in variables:
        home.extend(before.layout.cuda_home, [packages.prefix / job.cell.platform.cuda_folder])
    environment = environment.configured(
        flags=[*(f"-idirafter{prefix / folder}" for folder in packages.include_folders), *before.flags],
        link_flags=[*before.link_flags, f"-L{prefix}/lib", f"-Wl,-rpath-link,{prefix}/lib"],
    )
    if conda_host:
        return environment
    tools = str(before.layout.tools)
    return environment.setting(
        {
            # After our compilers, since a package may bring an nvcc along.
            "PATH": variables["PATH"].replace(tools, f"{packages.programs}:{tools}"),
            "CMAKE_PREFIX_PATH": f"{variables['CMAKE_PREFIX_PATH']}:{prefix}",
            "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig:{prefix}/share/pkgconfig",
        }
    )


def _host_programs(job: Job) -> Iterator[Path]:
    """Yield the host's ordinary programs, without its compilers unless those are the toolchain."""
    is_local = job.options.provider.is_local
    for folder in [*filter(os.path.isabs, job.shell.get("PATH", "").split(":")), "/usr/bin", "/bin"]:
        yield from (
            path for path in Path(folder).glob("*") if is_local or not HOST_TOOLS_HIDDEN.fullmatch(path.name)
        )


def _largest_first(source: Path) -> list[str]:
    """Order the sources so that the parts get about equal work when they are dealt out."""
    files = [path for path in source.rglob("*.c*") if path.suffix in _COMPILED and path.is_file()]
    files.sort(key=lambda path: (path.suffix != ".cu", -path.stat().st_size, path))
    return [str(path.relative_to(source)) for path in files]
