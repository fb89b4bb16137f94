"""The commands that install an artifact, for the terminal and for the landing page."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.specifiers import SpecifierSet

from torchkiln.index import layout
from torchkiln.index.artifact import Artifact
from torchkiln.index.catalogue import Entry, entry_of
from torchkiln.variants import table

_TORCH_INDEX = "https://download.pytorch.org/whl"
_CONDA_PINS = ("pytorch", "cudatoolkit", "cuda-version")
_find_torch = cache(table.find)


@dataclass(frozen=True)
class Step:
    purpose: str
    command: str
    optional: bool = False  # only some users want it


def install_lines(artifact: Artifact | Entry, root: str) -> list[str]:
    """Lines for a shell. `root` is the tree's URL or folder."""
    entry = entry_of(artifact) if isinstance(artifact, Artifact) else artifact
    if entry.format == "conda":
        return [line for step in conda_steps(entry, root) for line in (f"# {step.purpose}:", step.command)]
    environment, torch, package = wheel_steps(entry, root, pythons_of(entry))
    return [
        f"# {environment.purpose}: {environment.command}",
        f"# {torch.purpose}:",
        torch.command,
        f"# {package.purpose} (with uv, write `uv pip` for `pip`):",
        package.command,
    ]


def wheel_steps(entry: Entry, root: str, pythons: tuple[str, ...]) -> list[Step]:
    upstream = _find_torch(entry.torch, entry.variant)
    folder = local_folder(root)
    # On disk, every uv reads a folder of wheels, and only recent ones read a page.
    links = str(folder / layout.variant_folder(entry.variant)) if folder else page_of(entry, root)
    # A range leaves any installed torch of the release alone. Otherwise the local version wins.
    torch = f'pip install "torch=={entry.torch}.*"'
    if not (upstream and upstream.on_pypi):
        torch += f" --extra-index-url {_TORCH_INDEX}/{entry.variant}"
    python = table.nearest_python(pythons) if pythons else table.data()["default-python"]
    folder_name = f"env-{entry.variant}"
    return [
        Step(
            f"For a new environment (Python {python_range(pythons)})",
            f"uv venv --seed --python {python} {folder_name} && . {folder_name}/bin/activate",
            optional=True,
        ),
        Step(f"If you lack torch {entry.torch} ({entry.variant})", torch, optional=True),
        Step(f"Install {entry.name}", f"pip install {_join(pip_arguments(entry, links))}"),
    ]


def page_of(entry: Entry, root: str) -> str:
    """The page is named in full, since not every bucket answers for a folder."""
    folder = local_folder(root)
    url = folder.as_uri() if folder else root.rstrip("/")
    return f"{url}/{layout.release_folder(entry.label)}/{layout.PAGE}"


def pip_arguments(entry: Entry, links: str) -> list[str]:
    """The full local version and no sdist, so that a missing page cannot fall through to another index."""
    return [f"{entry.name}=={entry.version}", "--only-binary", entry.name, "-f", links]


def conda_steps(entry: Entry, root: str) -> list[Step]:
    repodata = entry.repodata or {}
    # Specs on the command line are remembered, so later installs keep this pytorch too.
    pins = [f"python={python}" for python in pythons_of(entry)]
    pins += [spec for spec in repodata.get("depends", ()) if _spec_name(spec) in _CONDA_PINS]
    folder = local_folder(root)
    channel = (folder / layout.CHANNEL).as_uri() if folder else f"{root.rstrip('/')}/{layout.CHANNEL}"
    channels = ["--override-channels", "-c", channel, "-c", "conda-forge"]
    package = f"{entry.name}={entry.version}={repodata.get('build', '*')}"
    cuda = table.cuda_version(entry.variant)
    # conda-forge's CUDA builds of pytorch 2 ask for a driver, which a login node or an image build lacks.
    conda = f"CONDA_OVERRIDE_CUDA={cuda} conda" if cuda and not entry.torch.startswith("1.") else "conda"
    return [
        Step(
            "For a new environment",
            f"{conda} create {_join(['-n', f'{entry.name}-{entry.variant}', *channels, package, *pins])}",
        ),
        Step(
            f"Or beside an installed pytorch {entry.torch} ({entry.variant})",
            f"{conda} install --freeze-installed {_join([*channels, package])}",
        ),
    ]


def pythons_of(entry: Entry) -> tuple[str, ...]:
    """The Pythons that the artifact admits; for a wheel, among those that its torch has."""
    if entry.format == "conda":
        tag = re.search(r"py3(\d{1,2})(?!\d)", str((entry.repodata or {}).get("build", "")))
        return (f"3.{tag[1]}",) if tag else ()
    interpreter, abi = entry.file.split("-")[-3:-1]
    return _wheel_pythons(interpreter, abi, entry.requires_python, entry.torch)


@cache
def _wheel_pythons(interpreter: str, abi: str, requires_python: str, torch: str) -> tuple[str, ...]:
    minors = [int(minor) for minor in re.findall(r"cp3(\d+)", interpreter)]
    if minors and abi != "abi3":
        return tuple(f"3.{minor}" for minor in minors)
    upstream = table.find(torch, table.CPU)
    admitted = SpecifierSet(requires_python)
    return tuple(
        python
        for python in (upstream.pythons if upstream else ())
        if table.numbers(python)[1] >= min(minors, default=0) and f"{python}.99" in admitted
    )


def python_range(pythons: tuple[str, ...]) -> str:
    minors = [table.numbers(python)[1] for python in pythons]
    if len(minors) > 2 and minors == list(range(minors[0], minors[-1] + 1)):
        return f"{pythons[0]} to {pythons[-1]}"
    return ", ".join(pythons) or "3"


def local_folder(root: str) -> Path | None:
    """The folder that a path or a file URL names; None for any other URL."""
    if root.lower().startswith("file:"):
        return Path(unquote(urlsplit(root).path))
    return None if "://" in root else Path(root).expanduser().absolute()


def _spec_name(spec: str) -> str:
    return re.split(r"[\s=<>!~\[]", spec, maxsplit=1)[0]


def _join(words: list[str]) -> str:
    # zsh and fish read some bare specs as patterns, and people know requirements in double quotes.
    return " ".join(
        f'"{word}"' if "=" in word and re.fullmatch(r"[\w.,+*=<> -]+", word) else shlex.quote(word)
        for word in words
    )
