"""Start a new extension from the files under `template/`."""

import json
import keyword
import os
import re
import sys
from importlib import metadata
from pathlib import Path

from torchkiln.errors import BadInput
from torchkiln.model import table
from torchkiln.model.torch import FormatName, TorchBuild
from torchkiln.model.versions import STABLE_ABI, has_stable_abi
from torchkiln.store import cache
from torchkiln.upstream.builds import Upstream

UNKNOWN_REPOSITORY = "OWNER/torchkiln"
_TEMPLATE = Path(__file__).with_name("template")
_STABLE_FILES = Path(__file__).with_name("stable_abi")  # take the place of the template's
_PINNED_WORDS = {"MACROS": '[("WITH_CUDA", None)] if with_cuda else []', "BUILD": ""}
_STABLE_WORDS = {
    "MACROS": """[
        # The compiler then refuses all that the stable ABI of torch 2.10 lacks.
        ("TORCH_TARGET_VERSION", "0x020a000000000000"),
        *([("USE_CUDA", None)] if with_cuda else []),
    ]""",
    "BUILD": '# One wheel also serves every later torch.\ntorch-abi = "stable"\n',
}
# Modules that the extension needs, folders that it has, and namespaces of torch's own operators.
_TAKEN = (
    "aten",
    "csrc",
    "numpy",
    "pip",
    "prim",
    "prims",
    "pytest",
    "setuptools",
    "tests",
    "torch",
    "torchkiln",
)


def create(folder: Path, torch: str | None, *, stable_abi: bool = False) -> TorchBuild:
    """Write the project, named as its folder is. Returns the first CUDA torch that its matrix lists."""
    folder = folder.resolve()
    module = _module_name(folder.name)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} is there already, and is not empty", "choose another name")
    build = _torch(torch, stable_abi)
    repository, revision = github_origin()
    words = {
        "NAME": folder.name,
        "MODULE": module,
        "TORCH": f">={build.release}"
        if stable_abi
        else torch
        if torch and not torch[0].isdigit()
        else build.version,
        "VARIANT": str(build.variant),
        "REPOSITORY": repository,
        "REVISION": revision,
        **(_STABLE_WORDS if stable_abi else _PINNED_WORDS),
    }
    partial = folder.with_name(f".{folder.name}.{os.getpid()}.partial")
    try:
        roots = [_TEMPLATE, _STABLE_FILES] if stable_abi else [_TEMPLATE]
        for root, source in [(top, file) for top in roots for file in top.rglob("*.in")]:
            # Packaging tools drop hidden files, and linters would read the others as code.
            name = source.relative_to(root).as_posix().removesuffix(".in").replace("dot-", ".")
            target = partial / name.replace("MODULE", module)
            target.parent.mkdir(parents=True, exist_ok=True)
            text = re.sub(r"@([A-Z]+)@", lambda word: words[word[1]], source.read_text(encoding="utf-8"))
            target.write_text(text, encoding="utf-8")
        if folder.exists():
            # A shell may be standing in it, so it is filled, not replaced.
            for entry in partial.iterdir():
                entry.rename(folder / entry.name)
        else:
            partial.rename(folder)
    finally:
        cache.remove_tree(partial)
    return build


def _torch(torch: str | None, stable_abi: bool) -> TorchBuild:
    upstream = Upstream()
    versions = upstream.versions(torch, None, FormatName.WHEEL) if torch else [None]
    if not versions:
        raise upstream.lacks(torch, None, FormatName.WHEEL)
    listed = [build for build in table.builds(versions[0]) if build.on_pypi]
    if stable_abi and not torch:
        # The oldest whose wheel also loads beside the newest torch on PyPI.
        return next(build for build in listed if build.variant.cuda_major == listed[-1].variant.cuda_major)
    build = listed[-1] if listed else upstream.look_up(versions[0], None, FormatName.WHEEL)
    if build is None:
        raise upstream.lacks(torch, None, FormatName.WHEEL)
    if stable_abi and not has_stable_abi(build.version):
        raise BadInput(
            f"torch {build.version} has no stable ABI to build on", f"choose torch {STABLE_ABI} or later"
        )
    return build


def github_origin() -> tuple[str, str]:
    """The repository and revision that this torchkiln was installed from, for the workflow to call."""
    try:
        origin = json.loads(metadata.distribution("torchkiln").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    github = re.search(r"[/@]github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?$", origin.get("url", ""))
    if github and "vcs_info" in origin:
        return github[1], origin["vcs_info"]["commit_id"]
    return UNKNOWN_REPOSITORY, "COMMIT"


def _module_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z](?:[A-Za-z0-9._-]{0,62}[A-Za-z0-9])?", name):
        raise BadInput(
            f"{name!r} cannot be a package's name",
            "use up to 64 letters, digits and hyphens, starting with a letter, such as my-ops",
        )
    module = re.sub(r"[-_.]+", "_", name).lower()
    if keyword.iskeyword(module) or module in sys.stdlib_module_names or module in _TAKEN:
        raise BadInput(f"the module name {module!r} is taken", f"choose another, such as {name}-ops")
    return module
