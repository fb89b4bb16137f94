"""Lay out a cell's conda recipe, and the files by which conda-build lets a caller steer one."""

import shutil
from pathlib import Path
from typing import Any

from torchkiln.build.backends.conda_build import activation, generated
from torchkiln.build.job import Job
from torchkiln.recipes.load import PROJECT_FILES
from torchkiln.store import atomic
from torchkiln.toolchain import conda_specs, layers

_KNOWN_TO_CONDA = ("meta.yaml", "conda_build_config.yaml", "build.sh", "run_test.*", "p*-*link.sh")


def write(job: Job, gcc: int, work: Path) -> list[str | Path]:
    """Write the recipe, and return the arguments for conda-build. The source is expected in `work/source`."""
    folder, own = work / "recipe", handwritten_files(job.recipe.folder)
    for name in own:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(job.recipe.folder / name, folder / name)
    if not own:
        atomic.write(folder / "meta.yaml", generated.meta_yaml(job))
    cell, number = job.cell, job.recipe.build.number
    steering: dict[str, dict[str, Any]] = {
        "--variant-config-files": {key: [value] for key, value in variant(job, gcc).items()},
        # A list replaces the recipe's source; a table would be merged with it.
        "--clobber-file": {
            "source": [{"path": "../source"}],
            "build": {"number": number, "string": cell.label.build_string(cell.python, number)},
        },
        "--append-file": {
            "build": {
                "track_features": conda_specs.tracked_features(cell),
                **({"ignore_run_exports_from": ["pytorch", "libtorch"]} if cell.stable_abi else {}),
            },
            "requirements": {
                "build": [activation.package_name(cell)],
                "host": [*conda_specs.host_pins(cell), *job.recipe.build.conda_requires_for(cell.variant)],
                "run": conda_specs.run_pins(cell),
            },
        },
    }
    arguments: list[str | Path] = [folder]
    for option, content in steering.items():
        file = work / f"{option.strip('-')}.yaml"
        atomic.write(file, generated.inert_yaml(content))
        arguments += [option, file]
    return arguments


def variant(job: Job, gcc: int) -> dict[str, str]:
    """Describe the cell under the keys that conda-forge's own recipes use."""
    cell = job.cell
    return {
        "python": layers.python_request(cell.python).specs[0].removeprefix("python "),
        "pytorch": cell.torch.version,
        "pytorch_build": str(cell.torch.conda_build),
        "c_compiler": "gcc",
        "c_compiler_version": str(gcc),
        "cxx_compiler": "gxx",
        "cxx_compiler_version": str(gcc),
        "c_stdlib": "sysroot",
        "c_stdlib_version": cell.torch.glibc,
        "cuda_compiler": activation.COMPILER if cell.cuda else "None",
        "cuda_compiler_version": cell.cuda.version if cell.cuda else "None",
    }


def handwritten_files(folder: Path) -> list[str]:
    """Return the files of a recipe's own conda recipe, if it has a meta.yaml. All go into the package."""
    if not (folder / "meta.yaml").is_file():
        return []
    # A project that holds its own recipe has much else in that folder.
    is_project = any((folder / name).exists() for name in PROJECT_FILES)
    found = (
        path for pattern in (_KNOWN_TO_CONDA if is_project else ("**/*",)) for path in folder.glob(pattern)
    )
    names = (path.relative_to(folder) for path in found if path.is_file())
    return sorted(
        name.as_posix()
        for name in names
        # recipe.toml may name a private mirror.
        if name.name != "recipe.toml"
        and not any(part.startswith((".", "__pycache__")) for part in name.parts)
    )
