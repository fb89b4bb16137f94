"""Start an image once, to learn whether builds can run in it, and what it holds."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from torchkiln import process, report
from torchkiln.errors import Unavailable
from torchkiln.model import platforms
from torchkiln.store import cache
from torchkiln.toolchain.container import engine
from torchkiln.toolchain.container.engine import Image

_FINDINGS = "findings.txt"
_START_SECONDS = 120
# NVIDIA's CUDA 10 packages keep cuBLAS, whose header torch includes, outside the toolkit.
_SCRIPT = r"""
for program in tar env mkdir mv rm cat; do
    command -v $program >/dev/null || { echo "the image has no $program" >&2; exit 1; }
done
[ -w "$1" ] || { echo "the container cannot see this machine's cache" >&2; exit 1; }
exec >"$1"
echo "path $PATH"
for home in /opt/python/*; do
    [ -x "$home/bin/python" ] && [ -x "$home/bin/pip" ] && cd -P "$home" && echo "python $home $PWD"
done
nvcc=$(command -v nvcc)
for home in "$CUDA_HOME" "$CUDA_PATH" "${nvcc%/bin/nvcc}" /usr/local/cuda; do
    [ -n "$home" ] && [ -x "$home/bin/nvcc" ] && cd -P "$home" && [ "$PWD" != /usr ] || continue
    echo "home $PWD"
    echo "kilobytes $(du -sk .)"
    bin/nvcc --version
    for file in /usr/include/cublas*.h /usr/lib{64,/*-linux-gnu}/libcublas*.so.*; do
        [ -f "$file" ] && [ ! -L "$file" ] && echo "outside $file"
    done
    break
done
exit 0
"""
_failures: dict[str, Unavailable] = {}


@dataclass(frozen=True)
class ImageToolkit:
    """A CUDA toolkit inside an image."""

    home: str
    release: str  # X.Y
    size: int
    outside: tuple[str, ...]  # its headers and libraries that lie elsewhere


@dataclass(frozen=True)
class ImageContents:
    path: str
    pythons: dict[str, str]  # the folders in /opt/python, and where each leads
    toolkit: ImageToolkit | None


def start(image: Image, *, retry: bool) -> ImageContents:
    """Raises if the image cannot be started. With `retry`, a failure of a short while ago is tried again."""
    name = cache.keyed(f"{image.engine}-probe", [image.id, _SCRIPT])
    findings = (
        cache.entry("images", name, lambda folder: _try(image, folder / _FINDINGS, retry)) / _FINDINGS
    ).read_text(errors="replace")
    home = re.search(r"^home (.*)\nkilobytes (\d*)(?s:.*)\bV(\d+\.\d+)\.", findings, re.MULTILINE)
    outside = tuple(re.findall(r"^outside (.*)", findings, re.MULTILINE))
    return ImageContents(
        path=findings.partition("\n")[0].removeprefix("path "),
        pythons=dict(re.findall(r"^python (\S+) (.*)", findings, re.MULTILINE)),
        toolkit=ImageToolkit(home[1], home[3], int(home[2] or 0) * 1024, outside) if home else None,
    )


def cannot_start(image: Image, cause: str) -> Unavailable:
    return Unavailable(
        f"{image.engine} cannot start {image.name}: {cause}",
        f"make `{image.engine} run --rm {image.name} true` work on this machine, or pass --builder native",
    )


def _try(image: Image, findings: Path, retry: bool) -> None:
    failed = ["failed start", image.engine, image.id]
    if image.id in _failures:
        raise _failures[image.id]
    if not retry and cache.noted(failed, within=900):
        raise cannot_start(image, "it failed minutes ago (--builder cibuildwheel tries again, and says why)")
    findings.touch()
    with report.step(f"try {image.name}"), engine.run_options(image.engine) as options:
        command = [
            image.engine,
            "run",
            *options,
            image.id,
            "/bin/bash",
            "-c",
            _SCRIPT,
            "probe",
            str(findings),
        ]
        done = process.run(command, timeout=_START_SECONDS, check=False)
        if done.status:
            cache.note(failed)
            _failures[image.id] = cannot_start(image, engine.complaint(done))
            raise _failures[image.id]


def copy_toolkit(image: Image, toolkit: ImageToolkit) -> Path:
    def fill(folder: Path) -> None:
        cache.require_space(toolkit.size, f"CUDA {toolkit.release}")
        title = f"copy CUDA {toolkit.release} out of {image.name} ({report.size(toolkit.size)})"
        with report.step(title), engine.run_options(image.engine) as options:
            container = process.run([image.engine, "create", *options, image.id, "/bin/bash"]).stdout.strip()
            process.run([image.engine, "cp", f"{container}:{toolkit.home}/.", folder])
            root = next(folder.glob(platforms.host().cuda_folder), folder)
            for file in map(PurePosixPath, toolkit.outside):
                target = root / ("include" if file.suffix == ".h" else "lib")
                target.mkdir(exist_ok=True)
                process.run([image.engine, "cp", f"{container}:{file}", target / file.name])

    return cache.entry("cuda", f"image-{toolkit.release}-{image.id[:12]}", fill)
