"""Build a wheel on this host, with the project's own back end."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln import report
from torchkiln.build.backends import cross, hard_coded, observed, pep517, workspace
from torchkiln.build.backends.progress import Progress
from torchkiln.build.job import BuildOutput, Job
from torchkiln.build.sources import stage
from torchkiln.host import conda_prefix
from torchkiln.toolchain import environments, layers, nvidia_wheels, torch
from torchkiln.toolchain.activation import INSTALL_HOOKS, Environment, link_all
from torchkiln.toolchain.conda_requires import CondaRequirements
from torchkiln.toolchain.cuda import home
from torchkiln.toolchain.selection import Toolchain

# How torch's CMake files ask for CUDA, which they do whenever torch itself was built with it.
_CUDA_BLOCK = re.compile(
    r"^if\((?:1|ON)\)(?=\n(?:(?!^endif).*\n)*?.*(?:cuda\.cmake|TORCH_CUDA_LIBRARIES))", re.MULTILINE
)
_CUDA_TARGET = re.compile(r";(?:torch_cuda\w*|c10_cuda)(?=[;\"])")


@dataclass(frozen=True)
class NativeBuilder:
    toolchain: Toolchain
    name: str = "native"

    def build(self, job: Job, work: Path) -> BuildOutput:
        ready = set_up(job, self.toolchain, work)
        with report.step("compile", status=Progress(work)):
            wheel = pep517.build_wheel(ready.backend, work / "raw")
        return ready.output(wheel, self.name)


@dataclass(frozen=True)
class WheelBuild:
    """A copy of the project with all that it needs, ready for its back end to run."""

    backend: pep517.Backend
    toolchain: Toolchain
    from_conda: CondaRequirements | None

    def output(self, wheel: Path, builder: str) -> BuildOutput:
        tools, packages = self.toolchain.tools, self.from_conda.packages if self.from_conda else ()
        return BuildOutput(
            path=wheel,
            builder=builder,
            torch=self.toolchain.torch.version,
            compilers=tools.versions,
            requires=self.backend.requires | {f"conda-forge::{one.name}": one.version for one in packages},
            substitutions=self.toolchain.substitutions + tools.substitutions,
            site_packages=(torch.fetch(self.toolchain.torch).site_packages,),
            strip=tools.gcc.programs["strip"],
            observed=observed.collect(self.backend.job, self.backend.environment.config),
            from_conda=self.from_conda,
        )


def set_up(job: Job, toolchain: Toolchain, work: Path, *, compiles: bool = True) -> WheelBuild:
    from_conda = workspace.fetch_conda_requires(job)  # first, since a misspelled name fails here
    toolchain.tools  # noqa: B018 (fetches torch beside the compilers)
    source = stage.copy_for_build(job.source, work / "source")
    if compiles:
        hard_coded.redirect(job.source, source, work)
    site = torch.fetch(toolchain.torch).site_packages
    scripts_site = torch.fetch(torch.for_scripts(toolchain.torch)).site_packages
    if job.cell.platform.is_foreign:
        site = cross.site_packages(work / "site", site, scripts_site)
    _link_torch(work / "torch", site, hide_cuda=job.cell.cuda is None)
    environment = workspace.prepare(job, toolchain.activate(work, work / "torch"), source, from_conda)
    if job.cell.platform.is_foreign:
        environment = cross.prepare(job.cell, environment, work / "torch", scripts_site)
    others = job.cell.torch.environment.site_packages[1:] if job.cell.torch.environment else ()
    project = source / job.source.project.relative_to(job.source.root)
    backend = backend_for(job, project, toolchain, environment, [work / "torch", *others])
    return WheelBuild(backend, toolchain, from_conda)


def backend_for(
    job: Job, project: Path, toolchain: Toolchain, environment: Environment, site_packages: Sequence[Path]
) -> pep517.Backend:
    """Make a Python that sees the project's build requirements, then the `site_packages` that hold torch."""
    interpreter, layout = toolchain.tools.python, environment.config.layout
    folder = Path(environment.config.work, "environment")
    if prefix := _conda_prefix(torch.fetch(toolchain.torch).site_packages):
        # conda's pytorch finds its libraries by that Python's RPATH, and its headers by that Python's prefix.
        interpreter = layers.Python(interpreter.version, prefix, ())
        searched = f"{environment.variables['CMAKE_PREFIX_PATH']}:{prefix}"
        environment = environment.setting({"CMAKE_PREFIX_PATH": searched})

    def backend_with(requirements: list[str]) -> pep517.Backend:
        requires = environments.requirements_layer(
            torch.for_scripts(toolchain.torch), requirements, job.needs
        )
        libraries: layers.Layer | None = requires
        if job.cell.platform.is_foreign:
            wanted = nvidia_wheels.among(requirements)
            libraries = environments.requirements_layer(toolchain.torch, wanted) if wanted else None
        if libraries and layout.cuda_home.exists():
            home.extend(layout.cuda_home, sorted(libraries.site_packages.glob("nvidia/*")))
        shutil.rmtree(folder, ignore_errors=True)
        python = layers.new_environment(interpreter, folder, [requires.site_packages, *site_packages])
        if prefix:  # from Python 3.14, sysconfig gives the virtual environment for the prefix
            (folder / "include").symlink_to(prefix / "include")
        (interpreter.site_packages(folder) / "torchkiln-overrides.pth").write_text(
            f"import sys; sys.path.append({str(layout.code)!a}); {INSTALL_HOOKS}\n"
        )
        path = f"{python.parent}:{requires.folder / 'bin'}:{environment.variables['PATH']}"
        ready = environment.setting({"PATH": path, **job.env})
        versions = requires.versions()

        def supply(name: str) -> None:
            layer = environments.requirements_layer(torch.for_scripts(toolchain.torch), [name])
            (interpreter.site_packages(folder) / f"{name}.pth").write_text(f"{layer.site_packages}\n")
            versions.update(layer.versions())

        return pep517.Backend(job, project, python, ready, versions, supply)

    declared = pep517.requirements(job)
    backend = backend_with(declared)
    further = pep517.further_requirements(backend)
    return backend_with([*declared, *further]) if further else backend


def _conda_prefix(site_packages: Path) -> Path | None:
    """Return the conda environment whose pytorch package lies in this folder, if it is one's."""
    prefix = site_packages.parent.parent.parent
    return prefix if "pytorch" in conda_prefix.packages(prefix) else None


def _link_torch(folder: Path, site_packages: Path, *, hide_cuda: bool) -> None:
    """Show torch at a fixed place, so that its paths are the same in every build.

    With `hide_cuda`, CMake finds a CUDA build of torch as it would the CPU build.
    """
    package, prefix = site_packages / "torch", _conda_prefix(site_packages)
    # conda-forge moves torch's headers into the prefix, where no relative path leads from here.
    moved = list(prefix.glob("include/*")) if prefix and (prefix / "include/ATen").is_dir() else []
    if not (hide_cuda or moved):
        folder.symlink_to(site_packages)
        return
    if moved:
        link_all(folder / "torch/include", [*package.glob("include/*"), *moved])
    if hide_cuda:
        shutil.copytree(package / "share/cmake", folder / "torch/share/cmake")
        for script in folder.glob("torch/share/cmake/*/*.cmake"):
            text = script.read_text(encoding="utf-8")
            script.write_text(_CUDA_TARGET.sub("", _CUDA_BLOCK.sub("if(0)", text)), encoding="utf-8")
    for real, shown in ((site_packages, folder), (package, folder / "torch")):
        link_all(shown, (path for path in real.iterdir() if not (shown / path.name).exists()))
