"""Put torchkiln's wrappers in front of conda's compilers, whatever the recipe's build script is.

They arrive as conda's own compilers do: in a package of the build environment, with an activation script.
"""

import shlex
from pathlib import Path

from torchkiln.build.job import Job
from torchkiln.model.cell import Cell
from torchkiln.toolchain import conda_tools
from torchkiln.toolchain.activation import Environment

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


def offer(job: Job, environment: Environment, channel: Path) -> None:
    """Add the package to conda-build's local `channel`."""
    work, layout = Path(environment.config.work), environment.config.layout
    for name, wrapper in {"gcc": "gcc", "cc": "gcc", "g++": "g++", "c++": "g++"}.items():
        (layout.wrappers / f"{job.cell.platform.triple}-{name}").symlink_to(wrapper)

    before_conda = shlex.quote(f"{layout.wrappers}:{layout.cuda_home}/bin")
    lines = [f'export PATH={before_conda}:"$PATH"']
    # The hooks come by PYTHONPATH, since a .pth file in the host environment would end up in the package.
    for name, value in {**environment.variables, "PYTHONPATH": str(layout.code)}.items():
        if name not in _LEFT_TO_CONDA:
            lines.append(f"export {name}={shlex.quote(value)}")
    lines.append(_AFTER_CONDA)
    lines.append(f'ln -sfn "$PREFIX" {shlex.quote(str(work / HOST))}')
    lines += [f"export {shlex.quote(f'{name}={value}')}" for name, value in job.env.items()]

    version = job.cell.cuda.version if job.cell.cuda else "0"
    script = "\n".join([*lines, conda_tools.stack_repair(job.cell)])
    conda_tools.offer_activation(package_name(job.cell), version, script, channel, work / "activation")
