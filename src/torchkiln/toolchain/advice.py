"""The table of known failures, with the fixes that suit its reader."""

import shlex
import tomllib
from pathlib import Path

from torchkiln.inject.compiler.advice import KnownFailure
from torchkiln.model import table as known
from torchkiln.model.versions import numbers

_FAILURES = Path(__file__).with_name("known_failures.toml")
_HEADERS = Path(__file__).with_name("known_headers.toml")


def table(platform: str, source: str, *, has_recipe: bool) -> list[KnownFailure]:
    """Without a recipe, a fix names only what somebody with a checkout can do. `build` takes `source`."""
    headers = [
        KnownFailure(
            f"<{{}}> is in neither the source nor the toolchain, and conda-forge's {package} has it",
            f'add "{package}" to `conda-requires` under [build]'
            if has_recipe
            else f"install {package} with its headers, and name their folder with --env CPATH=DIR",
            rf'error: ({name}): No such file|cannot open source file "({name})"',
            lacks="library",
        )
        for name, package in tomllib.loads(_HEADERS.read_text(encoding="utf-8")).items()
    ]
    rows = (row for row in stated() if row.get("platform", platform) == platform)
    return headers + [described(row, source, has_recipe=has_recipe) for row in rows]


def stated() -> list[dict[str, str]]:
    return list(tomllib.loads(_FAILURES.read_text(encoding="utf-8"))["failure"])


def described(row: dict[str, str], source: str, *, has_recipe: bool) -> KnownFailure:
    return KnownFailure(
        row["cause"],
        (row["fix"] if has_recipe else row.get("local-fix", row["fix"])) + _older_build(row, source),
        row["pattern"],
        "anywhere" in row,
        "last-torch" in row or "last-cuda" in row,
        row.get("lacks", ""),
    )


def _older_build(row: dict[str, str], source: str) -> str:
    """Name the newest torch and CUDA that still have what the row is about, and the command for them."""
    if "last-torch" not in row and "last-cuda" not in row:
        return ""
    torch, cuda = (numbers(row.get(key, "99.0")) for key in ("last-torch", "last-cuda"))
    fitting = [
        build
        for build in known.builds()
        if build.variant.is_cuda and numbers(build.release) <= torch and numbers(build.variant.dotted) <= cuda
    ]
    command = f"torchkiln build {shlex.quote(source)} --torch"
    if not fitting:
        return f". The newest torch that has it is {row['last-torch']}: {command} {row['last-torch']}"
    newest = max(fitting, key=lambda build: build.order)
    return (
        f". The newest that have it are torch {newest.release} and CUDA {newest.variant.dotted}: "
        f"{command} {newest.release} --variant {newest.variant} {row.get('last-options', '')}".strip()
    )
