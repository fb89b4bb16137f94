"""The table of known failures, with the fixes that suit its reader."""

import tomllib
from pathlib import Path

from torchkiln.inject.compiler.advice import KnownFailure

_FAILURES = Path(__file__).with_name("known_failures.toml")
_HEADERS = Path(__file__).with_name("known_headers.toml")


def table(platform: str, *, has_recipe: bool) -> list[KnownFailure]:
    """Without a recipe, a fix names only what somebody with a checkout can do."""
    headers = [
        KnownFailure(
            f"<{{}}> is in neither the source nor the toolchain, and conda-forge's {package} has it",
            f'add "{package}" to `conda-requires` under [build]'
            if has_recipe
            else f"install {package} with its headers, and name their folder with --env CPATH=DIR",
            rf'error: ({name}): No such file|cannot open source file "({name})"',
        )
        for name, package in tomllib.loads(_HEADERS.read_text(encoding="utf-8")).items()
    ]
    rows = tomllib.loads(_FAILURES.read_text(encoding="utf-8"))["failure"]
    return headers + [
        KnownFailure(
            row["cause"],
            row["fix"] if has_recipe else row.get("local-fix", row["fix"]),
            row["pattern"],
            "anywhere" in row,
        )
        for row in rows
        if row.get("platform", platform) == platform
    ]
