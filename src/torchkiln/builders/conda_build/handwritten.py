"""Which files of a recipe's folder make up its own conda recipe."""

from pathlib import Path

from torchkiln.recipes.load import PROJECT_FILES

_KNOWN_TO_CONDA = ("meta.yaml", "conda_build_config.yaml", "build.sh", "run_test.*", "p*-*link.sh")


def files(folder: Path) -> list[str]:
    """Empty where there is no meta.yaml. conda-build copies every one of them into the package."""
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
