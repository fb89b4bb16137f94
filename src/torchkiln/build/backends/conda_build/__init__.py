"""Build a conda package with the real conda-build, against conda-forge's pytorch."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import report
from torchkiln.build import diagnosis
from torchkiln.build.backends import hard_coded, observed, workspace
from torchkiln.build.backends.conda_build import activation, generated, recipe_folder
from torchkiln.build.backends.progress import Progress
from torchkiln.build.job import BuildOutput, Job
from torchkiln.build.sources import stage
from torchkiln.errors import BadInput, Failed, KilnError
from torchkiln.host import conda_prefix
from torchkiln.model.torch import TorchBuild
from torchkiln.toolchain import compilers, conda_tools, layers, providers
from torchkiln.toolchain.selection import Toolchain

_RECORDED = ("python", "pytorch", "cudatoolkit", "cuda-version", "pip", "setuptools", "wheel", "numpy")


@dataclass(frozen=True)
class _InSession(providers.Fetched):
    """Provides conda's own Python, and gcc where conda-build is about to put it."""

    session: conda_tools.Session

    def python(self, version: str) -> layers.Python:
        return layers.Python(conda_tools.PYTHON, self.session.tools.path, self.session.tools.substitutions)

    def gcc(self, major: int, torch: TorchBuild) -> compilers.Gcc:
        return compilers.in_conda_prefix(
            self.session.root / "_build_env", str(major), torch.glibc, torch.platform
        )


@dataclass(frozen=True)
class CondaBuilder:
    toolchain: Toolchain
    name: str = "conda-build"

    def build(self, job: Job, work: Path) -> BuildOutput:
        cell, is_generated = job.cell, not recipe_folder.handwritten_files(job.recipe.folder)
        arguments = recipe_folder.write(job, self.toolchain.gcc, work)
        # A meta.yaml of the recipe's own expects the source's root at the top.
        copy = stage.copy_for_build(job.source, work / "source", nested=is_generated)
        hard_coded.redirect(job.source, copy, work)
        site, channels = f"lib/python{cell.python}/site-packages", job.recipe.conda_channels
        with conda_tools.session(cell, channels, work / "conda", job.log, path=f"{work}/tools") as session:
            toolchain = replace(self.toolchain, provider=_InSession(session))
            environment = workspace.prepare(
                job,
                toolchain.activate(work, work / activation.HOST / site),
                session.root / "work" / copy.relative_to(work / "source"),
                workspace.fetch_conda_requires(job),
                conda_host=work / activation.HOST,
            )
            activation.offer(job, environment, session.root)
            with report.step("conda-build", status=Progress(work)):
                done = session.conda_build(
                    *arguments, "--no-test", "--package-format", "2", "--zstd-compression-level", "1"
                )
        if done.status:
            raise _failure(done.output, job)
        built, tools = _only_package(job, session.root), toolchain.tools
        if is_generated:
            built = generated.complete(job, built, work / "completed")
        host_prefix = next(session.root.glob("_h_env_moved*"))
        host, of_build = (
            conda_prefix.packages(host_prefix),
            conda_prefix.packages(session.root / "_build_env"),
        )
        if f"gxx_impl_{cell.platform.subdir}" not in of_build:
            raise BadInput(
                "meta.yaml asks for no C++ compiler", "add {{ compiler('cxx') }} to requirements/build"
            )
        return BuildOutput(
            path=built,
            builder=self.name,
            torch=f"{host['pytorch'][0]}+{str(cell.torch.conda_build).replace('cuda', 'cu')}",
            compilers={
                **tools.versions,
                "gcc": of_build[f"gxx_impl_{cell.platform.subdir}"][0],
                "sysroot": of_build[f"sysroot_{cell.platform.subdir}"][0],
            },
            requires={name: " ".join(host[name]) for name in sorted(_RECORDED) if name in host},
            substitutions=toolchain.substitutions + tools.substitutions,
            site_packages=(host_prefix / site,),
            strip=tools.gcc.programs["strip"],
            observed=observed.collect(job, environment.config),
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
