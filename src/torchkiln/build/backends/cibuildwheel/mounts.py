"""What the container is given: the cell's packages and variables, and the files that those name."""

import json
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchkiln import settings
from torchkiln.build.backends.native import WheelBuild
from torchkiln.build.job import Job
from torchkiln.process import SCRIPTS
from torchkiln.store import mirrors
from torchkiln.toolchain import layers
from torchkiln.toolchain.container.probe import ImageContents

# Python's user folder: it comes before the image's packages, and pip uninstalls nothing outside it.
_USER_BASE = Path("/opt/torchkiln")
# What a project's `environment` cannot change.
_THE_CELLS = re.compile(r"PATH|HOME|TMPDIR|CC|CXX|AR|LD(CXX)?SHARED|(CCACHE_|CUDA).*|TORCHKILN_BUILD_CONFIG")
_ABSOLUTE_PATH = re.compile(r"(?:(?<![\w./:-])|(?<=-[IL])|(?<=[^/]:)(?!//))/[^\s:;,\"']+")
# A mount over these would hide the image's own system, or what cibuildwheel writes.
_IMAGES_OWN = re.compile(
    r"/[^/]*|/usr/local(/(s?bin|lib(64)?)(/.*)?)?|/usr/(?!local/).*"
    r"|/(s?bin|lib(64)?|etc|dev|proc|sys|run|project|opt/(python|torchkiln)|tmp/cibuildwheel)(/.*)?"
)
# cibuildwheel runs before-all with this one, whatever it builds for.
_FOR_BEFORE_ALL = "3.9"
_FRONT_END = ("build", "pip")


def lay_out(build: WheelBuild, image: ImageContents, folder: Path, *, has_hooks: bool) -> list[str]:
    """Fill the private `folder`. Returns the engine's options."""
    job, own = build.backend.job, build.backend.python.parent
    shutil.copy(SCRIPTS / "container_start.py", folder / "_torchkiln_start.py")
    sites = [build.toolchain.tools.python.site_packages(own.parent), folder]
    options = _python_mounts(job.cell.python, image, _USER_BASE, sites, folder)
    (folder / "start.pth").write_text("import _torchkiln_start\n")
    (folder / "which").write_text('#!/bin/sh\ncommand -v "$1"\n')  # for an image that has none
    (folder / "which").chmod(0o755)

    variables = _with_files_copied(build.backend.environment.variables, folder)
    variables["PATH"] = variables["PATH"].replace(str(own), f"{_python_home(job.cell.python)}/bin")
    del variables["PYTHONNOUSERSITE"]
    # cibuildwheel repeats the container's variables in argument lists, so it gets them only for hooks.
    shared = {name: value for name, value in variables.items() if has_hooks and "\n" not in value}
    shared = {name: value for name, value in shared.items() if not _THE_CELLS.fullmatch(name)}
    fixed = {*job.env, "TORCH_CUDA_ARCH_LIST"} | variables.keys() - shared.keys()
    (folder / "variables.json").write_text(json.dumps({n: v for n, v in variables.items() if n in fixed}))
    (folder / "constraints.txt").write_text(f"torch=={job.cell.torch.version}\n")
    shared |= {
        **({"PIP_INDEX_URL": mirrors.pip_mirrors().index_url} if has_hooks else {}),
        "PATH": f"{_USER_BASE}/bin:{image.path}:{folder}",
        "PIP_CONSTRAINT": (folder / "constraints.txt").as_uri(),
        "PIP_USER": "1",
        "PYTHONDONTWRITEBYTECODE": "1",  # into the cache, as root
        "PYTHONNOUSERSITE": "",
        "PYTHONUSERBASE": str(_USER_BASE),
    }
    (folder / "env").write_text("".join(f"{name}={value}\n" for name, value in shared.items()), "utf-8")
    return [*options, f"--env-file={folder / 'env'}", *_mounts(job)]


def host_paths(values: Iterable[str]) -> list[Path]:
    """Return the files and folders that these variables name, where a container can have them."""
    found = {Path(text) for value in values for text in (value, *_ABSOLUTE_PATH.findall(value))}
    return sorted(path for path in found if _can_mount(path))


def _mounts(job: Job) -> list[str]:
    named = [*job.env.values(), *([str(job.options.cuda_home.resolve())] if job.options.cuda_home else [])]
    named += [str(job.source.history.objects)] if job.source.history else []
    remote = settings.get("TORCHKILN_CCACHE_REMOTE") or ""
    stores = [Path(text) for text in re.findall(r"(?<!\S)file:(?://)?(/[^\s|]+)", remote)]
    for store in stores:
        store.mkdir(parents=True, exist_ok=True)
    modes = dict.fromkeys(host_paths(named), "ro") | dict.fromkeys(stores, "rw")
    outside = (path for path in modes if not path.is_relative_to(settings.cache_dir()))
    return [f"--volume={path}:{path}:{modes[path]}" for path in outside]


def _can_mount(path: Path) -> bool:
    plain = path.root == "/" and ".." not in path.parts and ":" not in str(path)
    try:
        return plain and not _IMAGES_OWN.fullmatch(str(path)) and (path.is_dir() or path.is_file())
    except OSError:
        return False


def _with_files_copied(variables: dict[str, str], folder: Path) -> dict[str, str]:
    """Copy the host's certificates and .netrc, which lie where the image has its own, or nothing."""
    files = {
        name: Path(variables[name])
        for name in settings.network_environment()
        if variables[name].startswith("/") and Path(variables[name]).is_file()
    }
    return variables | {name: str(shutil.copyfile(file, folder / name)) for name, file in files.items()}


def _python_home(version: str) -> str:
    abi = f"cp{version.replace('.', '')}"
    return f"/opt/python/{abi.rstrip('t')}-{abi}"


def _python_mounts(
    version: str, image: ImageContents, user_base: Path, sites: Sequence[Path], folder: Path
) -> list[str]:
    """Options that let Python `version` see `sites`, through a file in `folder`."""
    files: dict[str | Path, Path] = {}
    for one in {version, *({_FOR_BEFORE_ALL} if _python_home(_FOR_BEFORE_ALL) not in image.pythons else ())}:
        python = layers.python(one)
        ours, pth = _front_end(python), folder / f"{one}.txt"
        seen = [*(sites if one == version else ()), ours.site_packages]
        pth.write_text("".join(f"import site; site.addsitedir({str(path)!a})\n" for path in seen))
        files[python.site_packages(user_base) / "torchkiln.pth"] = pth
        if _python_home(one) not in image.pythons:
            files[_python_home(one)] = ours.folder
    return [f"--volume={source}:{target}:ro" for target, source in files.items()]


def _front_end(python: layers.Python) -> layers.Layer:
    def install(folder: Path) -> None:
        layers.run_uv(["pip", "install", "--python", folder, *_FRONT_END])
        # A virtual environment would have no user folder.
        (folder / "pyvenv.cfg").unlink()

    return layers.layer(
        "packages", layers.layer_name("front-end", python.version, _FRONT_END), python, install
    )
