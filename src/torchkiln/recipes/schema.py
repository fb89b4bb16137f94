"""A recipe as plain values."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchkiln.errors import BadInput
from torchkiln.model.cpu import ARM_BASELINE, DEFAULT_BASELINE
from torchkiln.model.label import DEFAULT as DEFAULT_LABEL
from torchkiln.model.platforms import LINUX_64, Platform
from torchkiln.model.results import Level
from torchkiln.model.torch import FormatName
from torchkiln.model.variant import Variant

UPSTREAM_ARCHS = ("upstream",)


@dataclass(frozen=True)
class Source:
    """Exactly one of `pypi`, `url`, `git` and `path` (a folder or an sdist) is set."""

    pypi: str | None = None
    version: str | None = None
    url: str | None = None
    sha256: str | None = None
    git: str | None = None
    rev: str | None = None
    path: Path | None = None
    patches: tuple[Path, ...] = ()
    include: tuple[str, ...] = ()
    subdirectory: str = "."
    wheels: tuple[str, ...] = ()  # templates for the URLs of its authors' wheels, or of pages that list them

    @property
    def is_folder(self) -> bool:
        return self.path is not None and self.path.is_dir()


@dataclass(frozen=True)
class MatrixBlock:
    """An empty field means the default."""

    torch: tuple[str, ...] = ()
    variants: tuple[Variant, ...] = ()
    python: tuple[str, ...] = ()
    formats: tuple[FormatName, ...] = (FormatName.WHEEL,)
    exclude: tuple[dict[str, Any], ...] = ()
    platforms: tuple[Platform, ...] = ()


@dataclass(frozen=True)
class Build:
    number: int = 0
    requires: tuple[str, ...] = ()
    cuda_archs: tuple[str, ...] = ()  # an arch list, UPSTREAM_ARCHS, or empty for the default
    cuda_compilers: tuple[str, ...] = ("nvcc",)
    sibling_torch: bool = False
    python_abi: bool = True
    stable_abi: bool = False
    fast_compile: bool = True
    port: bool = True
    cpu_minutes: int = 0
    label: str = DEFAULT_LABEL
    cpu_baseline: str = DEFAULT_BASELINE
    install_requires: tuple[str, ...] = ()
    config_settings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # By scope: "", "cuda" or a variant.
    env: dict[str, dict[str, str]] = field(default_factory=dict)
    conda_requires: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def baseline_for(self, platform: Platform) -> str:
        return self.cpu_baseline if platform == LINUX_64 else ARM_BASELINE

    def env_for(self, variant: Variant) -> dict[str, str]:
        return {name: value for scope in _scopes(variant) for name, value in self.env.get(scope, {}).items()}

    def conda_requires_for(self, variant: Variant) -> tuple[str, ...]:
        return tuple(spec for scope in _scopes(variant) for spec in self.conda_requires.get(scope, ()))

    @property
    def config_pairs(self) -> list[str]:
        """As pip takes them: a key comes once for each of its values."""
        return [f"{key}={value}" for key, values in self.config_settings.items() for value in values]


def _scopes(variant: Variant) -> tuple[str, ...]:
    return tuple(dict.fromkeys(("", variant.backend, str(variant))))


@dataclass(frozen=True)
class Tests:
    imports: tuple[str, ...] = ()  # empty means every top-level module of the artifact
    files: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    smoke_command: tuple[str, ...] = ()  # what `build` runs in place of a long `command`
    command: tuple[str, ...] = ()
    gpu_command: tuple[str, ...] = ()
    kernels_command: tuple[str, ...] = ()
    bench_command: tuple[str, ...] = ()

    @property
    def has_gpu_test(self) -> bool:
        return bool(self.gpu_command or self.kernels_command)


@dataclass(frozen=True)
class Recipe:
    name: str
    folder: Path  # holds the recipe's file, patches and meta.yaml
    source: Source
    matrix: tuple[MatrixBlock, ...] = ()
    build: Build = field(default_factory=Build)
    test: Tests = field(default_factory=Tests)
    waivers: dict[str, str] = field(default_factory=dict)
    conda_channels: tuple[str, ...] = ("conda-forge",)
    index_url: str | None = None
    publish_require: Level = "kernels"
    waived_secrets: tuple[str, ...] = ()  # patterns of paths
    location: Path | None = field(default=None, compare=False)  # the file or project that it was read from
    summary: str = ""
    name_is_stated: bool = True  # else it was guessed from the project
    # The tables as in TOML, less anything that names a path, mirror or credential: for the build record.
    recorded: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class GitHistory:
    """What a build script may ask git about the checkout that its source lies in."""

    top: Path
    objects: Path
    prefix: str  # the source's root, below `top`
    commit: str
    head: str
    refs: str  # a hash and a name on each line
    tags: tuple[str, ...]  # of the commit that is checked out
    changed: tuple[str, ...]  # tracked files that differ from that commit
    remote: str


@dataclass(frozen=True)
class StagedSource:
    """A private copy of the source, patched. Builds copy it again, and never write to it."""

    root: Path
    project: Path  # the folder with pyproject.toml or setup.py
    sha256: str  # of the files in `hashed`
    files: dict[str, str] = field(default_factory=dict)  # by name: its kind, a space, and its hash or target
    hashed: frozenset[str] = frozenset()  # in a folder, those that the build scripts name; else all
    history: GitHistory | None = None  # only for scripts that use git
    left_out: tuple[str, ...] = ()  # not committed, and ignored or a leftover; those in packages come first
    ignored_beside_recipe: frozenset[str] = frozenset()  # by git, where test files are looked up too
    runs_cmake: bool = False
    scripts: frozenset[str] = frozenset()  # the files that the build runs
    variables: frozenset[str] = frozenset()  # that its CMake, make and shell scripts name
    origin: Path | None = None  # the user's folder, if it is built as it is, among its neighbours

    @property
    def prefix(self) -> str:
        """Where a build's copy lies in its folder: as deep as `..` must reach."""
        in_checkout = Path(self.history.prefix).parts if self.history else ()
        among_neighbours = self.origin.parts[1:][-3:] if self.origin else ()
        return "/".join(in_checkout if len(in_checkout) > len(among_neighbours) else among_neighbours)

    @property
    def script_text(self) -> str:
        files = (self.root / name for name in sorted(self.scripts))
        return "\n".join(file.read_text(errors="replace") for file in files if file.is_file())

    @property
    def configures_cibuildwheel(self) -> bool:
        folder, pyproject = self.project.relative_to(self.root), self.project / "pyproject.toml"
        has_file = any(
            str(folder / name) in self.files for name in ("cibuildwheel.toml", ".cibuildwheel.toml")
        )
        return has_file or (pyproject.is_file() and b"[tool.cibuildwheel" in pyproject.read_bytes())


SourceOf = Callable[[Recipe], StagedSource]


def matches(root: Path, pattern: str) -> list[Path]:
    """Return what a path or a glob names below `root`."""
    if os.path.lexists(root / pattern):
        return [root / pattern]
    try:
        return sorted(root.glob(pattern))
    except ValueError as error:
        raise BadInput(f"{pattern!r} is not a usable pattern: {error}", "correct it") from error
