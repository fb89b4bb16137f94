"""CPU-seconds of a first build, beside `pip wheel` with the same compilers. `build_speed.py` runs this."""

import os
import resource
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from torchkiln.build.sources import stage
from torchkiln.model import archs
from torchkiln.toolchain import emulation, environments, layers, selection
from torchkiln.toolchain.cuda import home
from torchkiln.toolchain.torch import fetch as fetch_torch, for_scripts

PYTHONS = ("3.12", "3.10", "3.11", "3.13", "3.14")
# For a project that hard-codes its archs, so that both sides compile the same ones.
NVCC = """#!/bin/sh
for word do
  shift
  case "$word" in
    -gencode) ;;
    arch=*) case " {archs} " in *" ${{word##*_}} "*) set -- "$@" "-gencode=$word" ;; esac ;;
    *) set -- "$@" "$word" ;;
  esac
done
exec {nvcc} "$@"
"""


def cpu_seconds(*words, cwd=None, env=None):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    done = subprocess.run([*map(str, words)], cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return used() - before


def fetch(recipe, cell):
    """The toolchain and a layer of build tools, so that neither side pays for a download."""
    build = recipe.build
    chosen = selection.choose(
        cell.torch, cell.python, cuda_compilers=build.cuda_compilers, sibling_torch=build.sibling_torch
    )
    environments.requirements_layer(for_scripts(chosen.torch), ["setuptools", "wheel", "packaging"])
    if cell.platform.is_foreign:
        layers.python(cell.python, cell.platform)
        emulation.fetch(cell.platform)
    chosen.tools  # noqa: B018 (fetches them)
    return chosen, chosen.torch


def hold_to_archs(script, nvcc, arch_list):
    numbers = " ".join(archs.bare(arch).replace(".", "") for arch in archs.parse(arch_list))
    script.unlink(missing_ok=True)
    script.write_text(NVCC.format(archs=numbers, nvcc=shlex.quote(nvcc)))
    script.chmod(0o755)


def plain_variables(toolchain, cell, arch_list, work, python):
    """What leads `pip wheel` to torchkiln's compilers, with nothing in between."""
    tools = toolchain.tools
    env = {
        **os.environ,
        "PATH": f"{python.parent}:/usr/bin:/bin",
        "TORCHKILN_BUILD_VARIANT": str(cell.variant),
    }
    env |= {"CC": str(tools.gcc.programs["gcc"]), "CXX": str(tools.gcc.programs["g++"])}
    env |= {"TORCH_CUDA_ARCH_LIST": arch_list, "MAX_JOBS": os.environ.get("MAX_JOBS", str(os.cpu_count()))}
    env["LDSHARED"], env["LDCXXSHARED"] = f"{env['CC']} -shared", f"{env['CXX']} -shared"
    if tools.device and tools.device.kind == "nvrtc":
        env["TORCHKILN_BUILD_NVRTC"] = str(tools.device.path)
    elif tools.device:
        home.assemble(
            work / "cuda", tools.device.path, fetch_torch(toolchain.torch).site_packages, cell.platform
        )
        hold_to_archs(work / "cuda/bin/nvcc", f"{tools.device.path}/bin/nvcc", arch_list)
        env |= {"CUDA_HOME": str(work / "cuda"), "PATH": f"{work}/cuda/bin:{env['PATH']}"}
    return env


def plain_environment(recipe, cell, arch_list, work):
    """Return the Python of a new environment that has torch and pip, and the variables to build with."""
    toolchain, torch = fetch(recipe, cell)
    tools = environments.requirements_layer(torch, ["setuptools", "wheel", "packaging", "pip", "ninja"])
    site_packages = [tools.site_packages, fetch_torch(toolchain.torch).site_packages]
    python = layers.new_environment(toolchain.tools.python, work / "env", site_packages)
    env = plain_variables(toolchain, cell, arch_list, work, python) | recipe.build.env_for(cell.variant)
    env["PATH"] += f":{tools.folder}/bin"
    return python, env


def with_pip(recipe, cell, arch_list, work):
    python, env = plain_environment(recipe, cell, arch_list, work)
    with stage.staged(recipe) as source:
        project = stage.copy_for_build(source, work / "source")
        options = ["--no-build-isolation", "--no-deps", "--no-cache-dir", "-w", work]
        seconds = cpu_seconds(python, "-m", "pip", "wheel", *options, project, env=env)
    shutil.rmtree(work)
    return seconds


def with_torchkiln(recipe, cell, arch_list, work: Path):
    """The compiler cache is in `work`."""
    fetch(recipe, cell)
    selectors = ["--torch", cell.torch.version, "--variant", cell.variant, "--python", cell.python]
    selectors += ["--platform", cell.platform]
    options = [
        "--cuda-arch",
        arch_list,
        "--no-test",
        "--builder",
        "native",
        "--env",
        f"CCACHE_DIR={work}/ccache",
    ]
    return cpu_seconds(
        sys.executable, "-m", "torchkiln", "build", recipe.folder, *selectors, *options, cwd=work
    )
