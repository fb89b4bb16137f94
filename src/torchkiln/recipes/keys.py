"""Every key of a recipe, as JSON Schema. The parser admits these keys and no others."""

from typing import Any

from torchkiln.model.cpu import BASELINES
from torchkiln.model.results import LEVELS

Keys = dict[str, dict[str, Any]]

SCHEMA = 1
TORCH_ABIS = ("pinned", "stable")
FINDING_CODES = (
    "abi-mismatch",
    "build-path-leak",
    "bundled-library",
    "compile-error",
    "cuda-in-cpu-build",
    "foreign-binary",
    "glibc-too-new",
    "gpu-dependent-build",
    "label-mismatch",
    "loose-torch-pin",
    "missing-arch",
    "needs-cuda-torch",
    "no-device-code",
    "no-ptx",
    "numpy-abi",
    "ptx-only-arch",
    "unresolved-symbol",
    "unstable-symbol",
    "unused-library",
    "wrong-cuda",
)
_TEXT: dict[str, Any] = {"type": ["string", "integer"]}
_NUMBER: dict[str, Any] = {"type": "integer", "minimum": 0}
_FLAG: dict[str, Any] = {"type": "boolean"}
_ARGUMENTS: dict[str, Any] = {"type": "array", "items": _TEXT}
_TEXT_BY_NAME: dict[str, Any] = {"type": "object", "additionalProperties": _TEXT}


def _key(kind: dict[str, Any], description: str) -> dict[str, Any]:
    return {"description": description, **kind}


def _table(keys: Keys) -> dict[str, Any]:
    return {"type": "object", "properties": keys, "additionalProperties": False}


def _one_or_more(kind: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [kind, {"type": "array", "items": kind}]}


_TEXTS = _one_or_more(_TEXT)

SOURCE: Keys = {
    "pypi": _key(_TEXT, "The name of an sdist on pip's indexes."),
    "url": _key(_TEXT, "A tar or zip archive."),
    "git": _key(_TEXT, "A repository."),
    "path": _key(_TEXT, "A folder or an archive, relative to the recipe."),
    "version": _key(_TEXT, "The sdist's version."),
    "sha256": _key(_TEXT, "The archive's hash."),
    "rev": _key(
        _TEXT, "A commit, tag or branch, taken with its submodules. A tag or branch is looked up on each run."
    ),
    "patches": _key(_TEXTS, "Unified diffs, relative to the recipe."),
    "include": _key(_TEXTS, "The paths or globs to copy and hash. The default is everything."),
    "subdirectory": _key(_TEXT, "The folder that holds pyproject.toml or setup.py."),
    "wheels": _key(
        _TEXTS,
        "URLs of the authors' own wheels or `-f` pages, on https or this machine. They may hold a "
        "label's fields, `{version}`, `{python_tag}` and `{machine}`. It needs `version`.",
    ),
}
EXCLUDE: Keys = dict.fromkeys(("torch", "variant", "python", "format", "platform"), _TEXTS)
MATRIX: Keys = {
    "torch": _key(_TEXTS, "torch versions or ranges. The default is the newest that has the variant."),
    "variants": _key(_TEXTS, "`cpu`, `cu130` and so on. The default is PyPI's variant, or `cpu` for conda."),
    "python": _key(_TEXTS, "Such as `3.12` or `3.14t`. The default is 3.11, or the nearest that torch has."),
    "formats": _key(_TEXTS, "`wheel`, the default, or `conda`."),
    "platforms": _key(_TEXTS, "`linux-64` or `linux-aarch64`. The default is the build machine's."),
    "exclude": _key(
        _one_or_more(_table(EXCLUDE)),
        "Rules for cells to leave out, with the keys `torch`, `variant`, `python`, `platform` and `format`.",
    ),
}
SCOPED: Keys = {
    "env": _key(_TEXT_BY_NAME, "Environment variables for the build. The most specific table wins."),
    "conda-requires": _key(_TEXTS, "Headers, libraries and tools from conda-forge."),
}
BUILD: Keys = {
    "number": _key(_NUMBER, "The build number, 0 by default. Raise it to replace a published build."),
    "requires": _key(_TEXTS, "Build requirements that the project does not declare."),
    "install-requires": _key(_TEXTS, "Run-time requirements that the project does not declare."),
    "config-settings": _key(
        {"type": "object"}, "A table for the PEP 517 back end. A list gives a key several values."
    ),
    "cuda-archs": _key(
        _TEXTS,
        "A list such as `8.0;9.0+PTX`, or `upstream` for what the project hard-codes. `install` builds "
        "for the local GPU instead, and takes `9.0a` for it if this lists that.",
    ),
    "cuda-compilers": _key(_TEXTS, "`nvcc`, the default, and `nvrtc` if the project can use that."),
    "cpu-baseline": _key(
        {"enum": list(BASELINES)},
        "What `-march=native` becomes: `x86-64`, the default, or `x86-64-v2` to `-v4`.",
    ),
    "cpu-minutes": _key(_NUMBER, "About how much CPU time one arch takes, for a first build's estimate."),
    "sibling-torch": _key(
        _FLAG,
        "With true, the package may be built against, and run beside, another variant of its torch release "
        "and C++ ABI.",
    ),
    "python-abi": _key(_FLAG, "With false, one `py3-none` wheel serves all Python versions."),
    "torch-abi": _key(
        {"enum": list(TORCH_ABIS)},
        "`pinned`, the default, or `stable` for one build for all later releases.",
    ),
    "fast-compile": _key(_FLAG, "With false, every file is compiled exactly as the project asks."),
    "port": _key(_FLAG, "With false, old code gets no port."),
    "label": _key(_TEXT, "A wheel's local version. The default is `{variant}.torch{torch}`."),
    **SCOPED,
}
COMMANDS: Keys = {
    "smoke-command": _key(
        _ARGUMENTS,
        "What `build` runs in place of a long `command`. It need not write JUnit XML, and `publish` "
        "still asks for `command`.",
    ),
    "command": _key(_ARGUMENTS, "The tests that need no GPU."),
    "gpu-command": _key(_ARGUMENTS, "The tests on a GPU."),
    "kernels-command": _key(_ARGUMENTS, "The tests of an artifact whose own torch cannot use the GPU."),
    "bench-command": _key(_ARGUMENTS, "What the speed gate times."),
}
TEST: Keys = {
    "imports": _key(_TEXTS, "The modules to import, after torch. The default is the top-level ones."),
    "files": _key(
        _TEXTS,
        "The paths or globs that the tests need, from the source's root or else beside the recipe. They "
        "may not include the package's own source. What git ignores counts only if it is named "
        "outright.",
    ),
    "requires": _key(_TEXTS, "The packages that the tests need."),
    **COMMANDS,
}
AUDIT: Keys = {
    "waive": _key(
        _table(dict.fromkeys(FINDING_CODES, _TEXT)), 'The findings to let pass, as `{code = "reason"}`.'
    )
}
CONDA: Keys = {"channels": _key(_TEXTS, "The channels, in order of priority. The default is conda-forge.")}
PUBLISH: Keys = {
    "index-url": _key(_TEXT, "The index's public URL, for install commands and the import guard."),
    "require": _key(
        {"enum": list(LEVELS)},
        f"The level that a CUDA artifact must pass: {', '.join(LEVELS)}. The default is kernels.",
    ),
    "extra-pages": _key(_TEXTS, "More pages for pip's -f."),
    "waive-secrets": _key(_TEXT_BY_NAME, "A reason for each file that only looks like a secret."),
}
# [build.cuda] and [build.cu130] hold what applies only there.
_SCOPES = {"patternProperties": {r"^(cpu|cuda|(cu|cuda)?[0-9.]+)$": _table(SCOPED)}}
TOP: Keys = {
    "schema": _key({"const": SCHEMA}, f"The version of this format, which is {SCHEMA}."),
    "name": _key(_TEXT, "The package's name."),
    "summary": _key(_TEXT, "One line for `torchkiln recipes`."),
    "source": _key(_table(SOURCE), "Where the source is."),
    "matrix": _key(_one_or_more(_table(MATRIX)), "The cells to build. `[[matrix]]` may repeat."),
    "build": _key(
        _table(BUILD) | _SCOPES,
        "How to build them. `[build.cuda]`, `[build.cpu]` or a table such as `[build.cu116]` gives "
        "`env` and `conda-requires` for some cells only.",
    ),
    "test": _key(_table(TEST), "How to test an artifact."),
    "audit": _key(_table(AUDIT), "What the audit lets pass."),
    "conda": _key(_table(CONDA), "Settings for conda packages."),
    "publish": _key(_table(PUBLISH), "Where artifacts go, and what they must have passed."),
}


def json_schema() -> dict[str, Any]:
    """Return the schema of a recipe.toml, and of [tool.torchkiln]."""
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "torchkiln recipe", **_table(TOP)}
