"""Put torchkiln's shims in front of conda's compilers, whatever the recipe's build script is.

They arrive as conda's own compilers do: in a package of the build environment, with an activation script.
"""

import shlex
import shutil
from pathlib import Path

from torchkiln.builders import shims
from torchkiln.builders.job import Job
from torchkiln.model.cell import Cell
from torchkiln.toolchain import conda_tools

# Named so that `{{ compiler('cuda') }}` in a recipe resolves to it.
COMPILER = "torchkiln-shims"
# A link to conda-build's host environment, whose own name is known only once the build runs.
HOST = "host"
_LEFT_TO_CONDA = ("PATH", "CMAKE_PREFIX_PATH")

_AFTER_CONDA = """
# The compiler cache must tell apart the compilers that the solver may choose.
export CCACHE_NAMESPACE="$(cd "$BUILD_PREFIX/conda-meta" && echo g??_impl* binutils_impl* sysroot*)"
export GCC="$CC" GXX="$CXX"
export CMAKE_PREFIX_PATH="$SP_DIR/torch/share/cmake:$PREFIX:$CMAKE_PREFIX_PATH"
# conda-forge's gcc writes its own folder into every library.
for specs in "$BUILD_PREFIX"/lib/gcc/*/*/specs; do
    if [ -f "$specs" ]; then sed -i "s|-rpath $BUILD_PREFIX/lib||" "$specs"; fi
done
"""


def package_name(cell: Cell) -> str:
    return f"{COMPILER}_{cell.platform.subdir}"


def offer(job: Job, front: shims.Shims, variables: dict[str, str], work: Path, channel: Path) -> None:
    """Add the package to conda-build's local `channel`. `variables` are those of a wheel's build."""
    for name, shim in {"gcc": "gcc", "cc": "gcc", "g++": "g++", "c++": "g++"}.items():
        (front.bin / f"{job.cell.platform.triple}-{name}").symlink_to(shim)
    # A .pth file in the host environment would end up in the package.
    (work / "overrides").mkdir()
    shutil.copy(shims.STANDALONE / "overrides.py", work / "overrides/sitecustomize.py")

    lines = [f'export PATH={shlex.quote(_before_conda(front, variables))}:"$PATH"']
    for name, value in {**variables, "PYTHONPATH": str(work / "overrides")}.items():
        if name not in _LEFT_TO_CONDA:
            lines.append(f"export {name}={shlex.quote(value)}")
    lines.append(_AFTER_CONDA)
    lines.append(f'ln -sfn "$PREFIX" {shlex.quote(str(work / HOST))}')
    lines += [f"export {shlex.quote(f'{name}={value}')}" for name, value in job.env.items()]

    version = job.cell.cuda.version if job.cell.cuda else "0"
    script = "\n".join([*lines, conda_tools.stack_repair(job.cell)])
    conda_tools.offer_activation(package_name(job.cell), version, script, channel, work / "activation")


def _before_conda(front: shims.Shims, variables: dict[str, str]) -> str:
    home = variables.get("CUDA_HOME")
    return f"{front.bin}:{home}/bin" if home else str(front.bin)
