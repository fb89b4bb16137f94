"""A hash of all that decides a local build's wheel, so that an equal build can be kept or shared."""

import re
from collections.abc import Iterable
from pathlib import Path

from torchkiln import __version__, settings
from torchkiln.build.backends import workspace
from torchkiln.build.job import Options
from torchkiln.install import origin
from torchkiln.model.cell import Cell
from torchkiln.packages.installed import Distribution
from torchkiln.recipes.schema import UPSTREAM_ARCHS, Recipe, StagedSource
from torchkiln.store import hashing
from torchkiln.toolchain.own import Host

_LOOKS_ABOVE = re.compile(r"""["'/]\.\.["'/]|\.parent\.parent|\.parents\b|pardir|dirname\(\s*[\w.]*dirname""")


def digest(
    recipe: Recipe, source: StagedSource, cell: Cell, options: Options, installed: Iterable[Distribution]
) -> str:
    """Return the hash, which leaves the archs out, or "" if the build may read what it does not cover."""
    scripts = source.script_text
    linked = {name for name, held in source.files.items() if held.startswith("link /")}
    is_in_a_package = any(
        f"{folder}/__init__.py" in source.files for name in linked for folder in Path(name).parents
    )
    is_named = any(re.search(rf"(?<!\w){re.escape(Path(name).name)}(?!\w)", scripts) for name in linked)
    if is_in_a_package or is_named or (source.origin and _packs_from_above(source)):
        return ""
    shell, history, build, host = settings.environment(), source.history, recipe.build, options.provider
    words = set(re.findall(r"\w+", scripts))
    imported = (one for one in installed if one.name.replace("-", "_") in words)
    parts = {
        "files": {name: held for name, held in source.files.items() if name not in linked},
        "git": history and [history.head, history.refs, history.changed],
        "recipe": [
            recipe.recorded,
            recipe.source.subdirectory,
            build.config_settings,
            build.env,
            recipe.waivers,
        ],
        "options": [options.env, options.port, options.fast_compile, options.cuda_archs == UPSTREAM_ARCHS],
        "shell": {name: shell[name] for name in workspace.steering_variables(source, shell)},
        "torch": [cell.id, cell.torch.version, cell.torch.cxx11_abi, cell.torch.glibc],
        "compilers": [
            __version__,
            str(options.cuda_home),
            isinstance(host, Host) and [host.compiler.version, host.interpreter.glibc, str(host.cuda_home)],
        ],
        "extensions": {
            one.name: [one.version, known.inputs] for one in imported if (known := origin.own(one))
        },
    }
    return hashing.value_sha256(parts)[:32]


def _packs_from_above(source: StagedSource) -> bool:
    """Tell whether a build script names a path above the project's folder.

    What the compilers read there is seen, but not what a script at the project's top copies.
    """
    files = (source.root / name for name in source.scripts)
    own = (file for file in files if file.parent == source.project and file.is_file())
    return any(_LOOKS_ABOVE.search(file.read_text(errors="replace")) for file in own)
