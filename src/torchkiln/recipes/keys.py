"""Every key of a recipe, as JSON Schema. The parser admits these keys and no others."""

from typing import Any

from torchkiln.model.results import LEVELS

Keys = dict[str, dict[str, Any]]

SCHEMA = 1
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
    "rev": _key(_TEXT, "A commit, tag or branch."),
    "patches": _key(_TEXTS, "Unified diffs, relative to the recipe."),
    "include": _key(_TEXTS, "The paths or globs to copy and hash."),
    "subdirectory": _key(_TEXT, "The folder that holds pyproject.toml or setup.py."),
    "wheels": _key(_TEXTS, "Where the package's authors publish wheels."),
}
EXCLUDE: Keys = dict.fromkeys(("torch", "variant", "python", "format", "platform"), _TEXTS)
MATRIX: Keys = {
    "torch": _key(_TEXTS, "torch versions or ranges."),
    "variants": _key(_TEXTS, "cpu, cu130 and so on."),
    "python": _key(_TEXTS, "Python versions."),
    "formats": _key(_TEXTS, "wheel or conda."),
    "platforms": _key(_TEXTS, "linux-64 or linux-aarch64."),
    "exclude": _key(_one_or_more(_table(EXCLUDE)), "The cells to leave out."),
}
SCOPED: Keys = {
    "env": _key(_TEXT_BY_NAME, "Environment variables for the build."),
    "conda-requires": _key(_TEXTS, "Headers, libraries and tools from conda-forge."),
}
BUILD: Keys = {
    "number": _key(_NUMBER, "Raise it to replace a published build."),
    "requires": _key(_TEXTS, "Build requirements that the project does not declare."),
    "install-requires": _key(_TEXTS, "Run-time requirements that the project does not declare."),
    "config-settings": _key({"type": "object"}, "Settings for the PEP 517 back end."),
    "cuda-archs": _key(_TEXTS, "A list such as 8.0;9.0+PTX, or upstream."),
    "cuda-compilers": _key(_TEXTS, "nvcc, and nvrtc if the project can use that."),
    "cpu-baseline": _key(_TEXT, "What -march=native becomes, such as x86-64-v3."),
    "cpu-minutes": _key(_NUMBER, "About how much CPU time one arch takes."),
    "sibling-torch": _key(_FLAG, "Whether another variant of the same torch release will do."),
    "python-abi": _key(_FLAG, "With false, one wheel serves all Python versions."),
    "torch-abi": _key(_TEXT, "pinned, or stable for one build that serves later torch releases."),
    "fast-compile": _key(_FLAG, "With false, every file is compiled exactly as the project asks."),
    "port": _key(_FLAG, "With false, old code gets no port."),
    "label": _key(_TEXT, "A wheel's local version."),
    **SCOPED,
}
COMMANDS: Keys = {
    "smoke-command": _key(_ARGUMENTS, "What `build` runs in place of a long command."),
    "command": _key(_ARGUMENTS, "The tests that need no GPU."),
    "gpu-command": _key(_ARGUMENTS, "The tests on a GPU."),
    "kernels-command": _key(_ARGUMENTS, "The tests of an artifact whose own torch cannot use the GPU."),
    "bench-command": _key(_ARGUMENTS, "What the speed gate times."),
}
TEST: Keys = {
    "imports": _key(_TEXTS, "The modules to import."),
    "files": _key(_TEXTS, "The paths or globs that the tests need."),
    "requires": _key(_TEXTS, "The packages that the tests need."),
    **COMMANDS,
}
AUDIT: Keys = {
    "waive": _key(_table(dict.fromkeys(FINDING_CODES, _TEXT)), "A reason for each finding to let pass.")
}
CONDA: Keys = {"channels": _key(_TEXTS, "The channels for a conda build.")}
PUBLISH: Keys = {
    "index-url": _key(_TEXT, "The index's public URL."),
    "require": _key(_TEXT, f"The test level that a CUDA artifact needs: {', '.join(LEVELS)}."),
    "extra-pages": _key(_TEXTS, "More pages for pip's -f."),
    "waive-secrets": _key(_TEXT_BY_NAME, "A reason for each file that only looks like a secret."),
}
# [build.cuda] and [build.cu130] hold what applies only there.
_SCOPES = {"patternProperties": {r"^(cpu|cuda|(cu|cuda)?[0-9.]+)$": _table(SCOPED)}}
TOP: Keys = {
    "schema": _key({"const": SCHEMA}, "The version of this format."),
    "name": _key(_TEXT, "The package's name."),
    "summary": _key(_TEXT, "One line for `torchkiln recipes`."),
    "source": _key(_table(SOURCE), "Where the source is."),
    "matrix": _key(_one_or_more(_table(MATRIX)), "The cells to build."),
    "build": _key(_table(BUILD) | _SCOPES, "How to build them."),
    "test": _key(_table(TEST), "How to test an artifact."),
    "audit": _key(_table(AUDIT), "What the audit lets pass."),
    "conda": _key(_table(CONDA), "Settings for conda packages."),
    "publish": _key(_table(PUBLISH), "Where artifacts go, and what they must have passed."),
}


def json_schema() -> dict[str, Any]:
    """Return the schema of a recipe.toml, and of [tool.torchkiln]."""
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "torchkiln recipe", **_table(TOP)}
