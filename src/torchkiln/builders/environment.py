"""Everything that a wheel's build sees, laid out in one folder."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln import settings
from torchkiln.builders import cross, cuda_home, hard_coded, observed, pep517, shell, shims, torch_view
from torchkiln.builders.job import BuildOutput, Job
from torchkiln.model import archs, platforms
from torchkiln.sources import stage
from torchkiln.toolchain import (
    compilers,
    conda_requires,
    cudnn,
    driver_stub,
    environments,
    layers,
    nvidia_wheels,
    selection,
)
from torchkiln.toolchain.torch import TorchChoice, for_scripts

# The earliest that a zip file can hold, in any time zone.
SOURCE_DATE_EPOCH = 315619200
_BINUTILS = ("ar", "as", "ld", "nm", "objcopy", "objdump", "ranlib", "readelf", "strip")
HOST_TOOLS_HIDDEN = re.compile(
    r"(.*-)?(cc|c\+\+|cpp|gcc|g\+\+|clang\+*|gfortran|ccache|hipcc|cmake|pip|python|pkg-config)[-\d.]*|nv.*|ptxas"
)


@dataclass(frozen=True)
class BuildEnvironment:
    backend: pep517.Backend
    toolchain: selection.Toolchain
    torch: str
    requires: layers.Layer
    shims: shims.Shims
    from_conda: conda_requires.CondaRequirements | None

    def output(self, wheel: Path, builder: str) -> BuildOutput:
        return BuildOutput(
            path=wheel,
            builder=builder,
            torch=self.torch,
            compilers=self.toolchain.compilers.versions,
            requires=self.requires.versions() | _versions(self.from_conda),
            substitutions=self.toolchain.substitutions,
            site_packages=(self.toolchain.torch.site_packages,),
            strip=self.toolchain.compilers.gcc.program("strip"),
            linked=self.shims.linked,
            compiles=self.shims.compiles(),
            observed=observed.collect(
                self.backend.job, self.shims, self.toolchain.compilers.gcc.program("gcc")
            ),
            from_conda=self.from_conda,
        )


def _versions(from_conda: conda_requires.CondaRequirements | None) -> dict[str, str]:
    return {f"conda-forge::{one.name}": one.version for one in from_conda.packages} if from_conda else {}


def fetch_conda_requires(job: Job) -> conda_requires.CondaRequirements | None:
    wanted = conda_requires.request(job.recipe.build.conda_requires_for(job.cell.variant), job.cell)
    return conda_requires.fetch(wanted) if wanted else None


def choose_toolchain(job: Job) -> selection.ToolchainChoice:
    pep517.declared_requirements(job.source.project)  # a broken pyproject.toml fails before any download
    build = job.recipe.build
    return selection.choose(
        job.cell,
        cuda_compilers=build.cuda_compilers,
        sibling_torch=build.sibling_torch,
        cuda_home=job.cuda_home,
    )


def set_up(
    job: Job, choice: selection.ToolchainChoice, work: Path, *, compiles: bool = True
) -> BuildEnvironment:
    from_conda = fetch_conda_requires(job)  # first, since a misspelled name fails here
    toolchain = choice.fetch()
    source = stage.copy_for_build(job.source, work / "source")
    if compiles:
        hard_coded.redirect(job.source, source, work)
    torch_site = work / "torch"
    site, host_site = toolchain.torch.site_packages, None
    if job.cell.platform.is_foreign:
        host_site = toolchain.scripts_torch.site_packages
        site = cross.site_packages(work / "site", site, host_site)
    torch_view.assemble(torch_site, site, hide_cuda=job.cell.cuda is None)
    front, variables = configure(
        job,
        toolchain.compilers,
        from_conda,
        work=work,
        source=source,
        torch_site=torch_site,
        host_site=host_site,
    )
    others = job.cell.torch.environment.site_packages[1:] if job.cell.torch.environment else ()
    project = source / job.source.project.relative_to(job.source.root)
    backend, requires = backend_for(
        job, project, choice.torch, work=work, variables=variables, site_packages=[torch_site, *others]
    )
    return BuildEnvironment(backend, toolchain, choice.torch.version, requires, front, from_conda)


def backend_for(
    job: Job,
    project: Path,
    torch: TorchChoice,
    *,
    work: Path,
    variables: dict[str, str],
    site_packages: Sequence[Path],
) -> tuple[pep517.Backend, layers.Layer]:
    """An environment with the project's build requirements, then the `site_packages` that hold torch."""
    interpreter, environment = layers.python(torch.python), work / "environment"

    def holding(requirements: list[str]) -> tuple[pep517.Backend, layers.Layer]:
        requires = environments.requirements_layer(for_scripts(torch), requirements, job.needs)
        libraries: layers.Layer | None = requires
        if job.cell.platform.is_foreign:
            wanted = nvidia_wheels.among(requirements)
            libraries = environments.requirements_layer(torch, wanted) if wanted else None
        if libraries and "CUDA_HOME" in variables:
            cuda_home.extend(work / "cuda", sorted(libraries.site_packages.glob("nvidia/*")))
        shutil.rmtree(environment, ignore_errors=True)
        python = layers.new_environment(interpreter, environment, [requires.site_packages, *site_packages])
        _add_overrides(interpreter.site_packages(environment))
        path = f"{python.parent}:{requires.folder / 'bin'}:{variables['PATH']}"
        return pep517.Backend(job, project, python, {**variables, "PATH": path, **job.env}), requires

    declared = pep517.requirements(job)
    first = holding(declared)
    further = pep517.further_requirements(first[0])
    return holding([*declared, *further]) if further else first


def _add_overrides(site_packages: Path) -> None:
    for name in ("overrides.py", "cross.py"):
        shutil.copy(shims.STANDALONE / name, site_packages / f"_torchkiln_{name}")
    (site_packages / "torchkiln-overrides.pth").write_text("import _torchkiln_overrides\n")


def configure(
    job: Job,
    tools: selection.Compilers,
    from_conda: conda_requires.CondaRequirements | None,
    *,
    work: Path,
    source: Path,
    torch_site: Path,
    conda_host: Path | None = None,
    host_site: Path | None = None,
) -> tuple[shims.Shims, dict[str, str]]:
    """Lay the compilers out in `work`. Returns their shims, and the variables that lead a build to them.

    conda-build installs the recipe's conda packages by itself, into `conda_host`.
    In a cross-build, `host_site` holds the torch that scripts import.
    """
    gcc, device = tools.gcc, tools.cuda
    nvcc = {"nvcc": device.path / "bin/nvcc"} if device and device.kind == "nvcc" else {}
    link_flags = [f"-L{gcc.prefix / compilers.OLD_RUNTIME}", "-Wl,--exclude-libs,libstdc++.a"]
    if nvcc:
        link_flags += [f"-L{work}/cuda/lib64", f"-L{work}/cuda/lib64/stubs"]
    include_flags = []
    cuda_folders = [torch_site / "nvidia", settings.cache_dir(), *([device.path] if device else [])]
    if from_conda:
        prefix = conda_host or from_conda.prefix
        include_flags = [f"-idirafter{prefix / folder}" for folder in from_conda.include_folders]
        link_flags += [f"-L{prefix}/lib", f"-Wl,-rpath-link,{prefix}/lib"]
    target, for_target = (
        cross.configure(job.cell, work / "cross", torch_site, host_site) if host_site else (None, {})
    )
    conda_site = (conda_host or work) / f"lib/python{job.cell.python}/site-packages"
    real = shims.RealCompilers(
        programs={"gcc": gcc.program("gcc"), "g++": gcc.program("g++"), **nvcc},
        identity=f"{gcc.prefix.name} {gcc.version}",
        cuda_identity=f"{tools.cuda_identity} {device.version}" if device else "",
        torch_headers=(conda_site if conda_host else torch_site) / "torch/include",
        cuda_folders=tuple(cuda_folders),
        link_flags=tuple(link_flags),
        include_flags=tuple(include_flags),
        folders=(torch_site, *([device.path] if device else [])),
        # Otherwise nvcc looks for a toolkit of its host compiler's platform.
        nvcc_flags=(f"--target-directory={Path(platforms.host().cuda_folder).name}",) if target else (),
        cross=target,
    )
    ccache = tools.build_tools.ccache
    front = shims.write(
        job,
        real,
        work=work,
        source=source,
        python=tools.python.executable,
        ccache=ccache,
        withheld=shell.withheld(job),
    )
    _link_tools(work / "tools", tools, job.shell.get("PATH", "").split(":"))
    for folder in ("home", "tmp"):
        (work / folder).mkdir(exist_ok=True)
    jobs = str(shims.max_jobs())
    variables = {
        "PATH": f"{front.bin}:{work / 'tools'}",
        "HOME": str(work / "home"),
        "TMPDIR": str(work / "tmp"),
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",
        "PYTHONNOUSERSITE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "CC": str(front.bin / "gcc"),
        "CXX": str(front.bin / "g++"),
        # Python's own link line would write its folder into the library.
        "LDSHARED": f"{front.bin / 'gcc'} -shared",
        "LDCXXSHARED": f"{front.bin / 'g++'} -shared",
        "AR": str(work / "tools/ar"),
        "MAX_JOBS": jobs,
        "CMAKE_BUILD_PARALLEL_LEVEL": jobs,
        "CMAKE_PREFIX_PATH": str(torch_site / "torch/share/cmake"),
        "SOURCE_DATE_EPOCH": str(SOURCE_DATE_EPOCH),
        "TORCHKILN_BUILD_VARIANT": str(job.cell.variant),
        "TORCHKILN_BUILD_CONFIG": str(front.config),
        **settings.network_environment(),
        **shims.ccache_variables(),
        **for_target,
    }
    if from_conda and not conda_host:
        variables["PATH"] = f"{front.bin}:{from_conda.programs}:{work / 'tools'}"
        variables["CMAKE_PREFIX_PATH"] += f":{prefix}"
        variables["PKG_CONFIG_PATH"] = f"{prefix}/lib/pkgconfig:{prefix}/share/pkgconfig"
    if (own := job.cell.torch.environment) and own.library_path:
        # A container's torch finds its libraries there.
        variables["LD_LIBRARY_PATH"] = ":".join(map(str, own.library_path))
    if device:
        variables["TORCH_CUDA_ARCH_LIST"] = ";".join(job.archs)
    if device and nvcc:
        cuda_home.assemble(work / "cuda", device.path, torch_site, job.cell.platform)
        if target:
            cuda_home.link_all(work / "cuda/lib64/stubs", [driver_stub.fetch(job.cell)])
        if from_conda:
            cuda_home.extend(work / "cuda", [from_conda.prefix / job.cell.platform.cuda_folder])
        if cudnn.is_needed(work / "source", work / "cuda"):
            cuda_home.link_all(work / "cuda/include", cudnn.headers().iterdir())
        # Projects find the toolkit from where nvcc lies.
        (front.bin / "nvcc").replace(work / "cuda/bin/nvcc")
        variables |= _toolkit_variables(work / "cuda", job.archs)
        # Before the recipe's tools, which may have brought an nvcc along.
        variables["PATH"] = variables["PATH"].replace(f"{front.bin}:", f"{front.bin}:{work / 'cuda/bin'}:")
    elif device:
        variables["TORCHKILN_BUILD_NVRTC"] = str(device.path)
    return front, variables | shell.passed_on(job, variables)


def _toolkit_variables(home: Path, arch_list: tuple[str, ...]) -> dict[str, str]:
    for_cmake = (
        archs.bare(arch).replace(".", "") + ("" if arch.endswith(archs.PTX) else "-real")
        for arch in arch_list
    )
    return {
        **dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), str(home)),
        **dict.fromkeys(("CUDA_TOOLKIT_ROOT_DIR", "CUDA_TOOLKIT_ROOT"), str(home)),
        "CUDACXX": str(home / "bin/nvcc"),
        "CUDAARCHS": ";".join(for_cmake),
        "CMAKE_LIBRARY_PATH": f"{home}/lib64:{home}/lib64/stubs",
        "CMAKE_INCLUDE_PATH": str(home / "include"),
    }


def _link_tools(folder: Path, tools: selection.Compilers, path: list[str]) -> None:
    """Our binutils, ninja and make, then the host's ordinary programs without its compilers."""
    folder.mkdir()
    for name in _BINUTILS:
        (folder / name).symlink_to(tools.gcc.program(name))
    parents = [*filter(os.path.isabs, path), "/usr/bin", "/bin"]
    host = (program for parent in parents for program in Path(parent).glob("*"))
    ours = tools.build_tools.programs
    cuda_home.link_all(
        folder, [*ours, *(path for path in host if not HOST_TOOLS_HIDDEN.fullmatch(path.name))]
    )
