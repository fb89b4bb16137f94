"""Run conda-build for one cell."""

import re
from pathlib import Path

from torchkiln import report
from torchkiln.builders import diagnosis, environment, hard_coded, observed
from torchkiln.builders.conda_build import activation, generated, handwritten, recipe_folder
from torchkiln.builders.job import BuildOutput, Job
from torchkiln.builders.progress import Progress
from torchkiln.errors import BadInput, Failed, KilnError
from torchkiln.host import conda_prefix
from torchkiln.model.records import Substitution
from torchkiln.sources import stage
from torchkiln.toolchain import build_tools, compilers, conda_tools, cuda, layers
from torchkiln.toolchain.selection import Compilers

_RECORDED = ("python", "pytorch", "cudatoolkit", "cuda-version", "pip", "setuptools", "wheel", "numpy")


def build(
    job: Job, gcc: int, device: cuda.CudaSource | None, planned: tuple[Substitution, ...], work: Path
) -> BuildOutput:
    cell, folder = job.cell, work / "conda"
    arguments = recipe_folder.write(job, gcc, work)
    # A meta.yaml of the recipe's own expects the source's root at the top.
    copy = stage.copy_for_build(job.source, work / "source", nested=not handwritten.files(job.recipe.folder))
    hard_coded.redirect(job.source, copy, work)
    path = str(work / "tools")
    with conda_tools.session(cell, job.recipe.conda_channels, folder, job.log, path=path) as session:
        tools = _compilers(job, session, gcc, device)
        front, variables = environment.configure(
            job,
            tools,
            environment.fetch_conda_requires(job),
            work=work,
            source=session.root / "work" / copy.relative_to(work / "source"),
            torch_site=work / "no-wheels",
            conda_host=work / activation.HOST,
        )
        activation.offer(job, front, variables, work, session.root)
        with report.step("conda-build", status=Progress(front)):
            done = session.conda_build(
                *arguments, "--no-test", "--package-format", "2", "--zstd-compression-level", "1"
            )
    if done.status:
        raise _failure(done.output, job)
    built = _only_package(job, session.root)
    if not handwritten.files(job.recipe.folder):
        built = generated.complete(job, built, work / "completed")
    host_prefix = next(session.root.glob("_h_env_moved*"))
    host, of_build = conda_prefix.packages(host_prefix), conda_prefix.packages(tools.gcc.prefix)
    if f"gxx_impl_{cell.platform.subdir}" not in of_build:
        raise BadInput(
            "meta.yaml asks for no C++ compiler", "add {{ compiler('cxx') }} to requirements/build"
        )
    return BuildOutput(
        path=built,
        builder="conda-build",
        torch=f"{host['pytorch'][0]}+{str(cell.torch.conda_build).replace('cuda', 'cu')}",
        compilers={
            **tools.versions,
            "gcc": of_build[f"gxx_impl_{cell.platform.subdir}"][0],
            "sysroot": of_build[f"sysroot_{cell.platform.subdir}"][0],
        },
        requires={name: " ".join(host[name]) for name in sorted(_RECORDED) if name in host},
        substitutions=planned + tools.substitutions,
        site_packages=(host_prefix / f"lib/python{cell.python}/site-packages",),
        strip=tools.gcc.program("strip"),
        linked=front.linked,
        compiles=front.compiles(),
        observed=observed.collect(job, front, tools.gcc.program("gcc")),
    )


def _compilers(job: Job, session: conda_tools.Session, gcc: int, source: cuda.CudaSource | None) -> Compilers:
    """gcc is where conda-build is about to put it."""
    tools = build_tools.fetch(job.cell.python)
    device = source.fetch() if source else None
    replaced = session.tools.substitutions + tools.substitutions
    return Compilers(
        python=layers.Python(conda_tools.PYTHON, session.tools.path, ()),
        gcc=compilers.Gcc(session.root / "_build_env", str(gcc), job.cell.torch.glibc, job.cell.platform, ()),
        build_tools=tools,
        cuda=device,
        cuda_identity=source.identity if source else "",
        substitutions=replaced + (device.substitutions if device else ()),
    )


def _only_package(job: Job, root: Path) -> Path:
    subdir = job.cell.platform.subdir
    built = [file for file in root.glob(f"{subdir}/*.conda") if not file.name.startswith(activation.COMPILER)]
    if len(built) != 1:
        raise BadInput(
            f"meta.yaml gave {len(built)} {subdir} packages for {job.cell.id}, where a cell is one"
            f"\nfull log: {job.log}",
            "remove `skip`, `noarch` or `outputs` from it, and give each key of its own in "
            "conda_build_config.yaml one value",
        )
    return built[0]


def _failure(output: str, job: Job) -> KilnError:
    if unsolved := conda_tools.unsolved(output):
        return Failed(
            f"conda cannot solve the build's environment:\n{unsolved}\nfull log: {job.log}",
            "if conda-forge has it under another name, put a meta.yaml beside the recipe; "
            "if another channel has it, add that to `channels` under [conda]",
        )
    if "BuildScriptException" in output:
        # What follows is conda-build's own traceback, which would hide the project's.
        script = re.split(r"^Traceback .*\n.*conda_build/", output, maxsplit=1, flags=re.MULTILINE)[0]
        return diagnosis.failure(script, job)
    return diagnosis.failure(output, job)
