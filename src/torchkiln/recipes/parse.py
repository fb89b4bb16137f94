"""From a recipe's tables to a checked `Recipe`."""

import itertools
import math
import re
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

from torchkiln.errors import BadInput
from torchkiln.model import archs, cpu, label, name_template, placement, requirements, spelling, table
from torchkiln.model.platforms import LINUX_64
from torchkiln.model.results import LEVELS, Level
from torchkiln.model.torch import FormatName
from torchkiln.model.variant import CPU
from torchkiln.model.versions import LATEST
from torchkiln.recipes import keys
from torchkiln.recipes.fields import Table, suggestion
from torchkiln.recipes.keys import SCHEMA
from torchkiln.recipes.schema import UPSTREAM_ARCHS, Build, MatrixBlock, Recipe, Source, Tests
from torchkiln.store import mirrors

NAME = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,98}[A-Za-z0-9])?")
# What each kind of source needs beside its own key.
_SOURCE_KINDS = {"pypi": ("version", "sha256"), "url": ("sha256",), "git": ("rev",), "path": ()}
_MOST_RULES = 10_000


def parse(
    values: dict[str, Any], file: str, folder: Path, *, name: str | None = None, source: Path | None = None
) -> Recipe:
    """`name` and `source` are the defaults of a recipe that lies inside its own project."""
    schema = Table(values, file, "", None).count("schema", SCHEMA)
    if schema != SCHEMA:
        fix = "upgrade torchkiln" if schema > SCHEMA else f"write schema = {SCHEMA}"
        raise BadInput(f"{file} has schema {schema}, and this torchkiln reads schema {SCHEMA}", fix)
    top = Table(values, file, "", keys.TOP)
    name = top.text("name") or name
    if not name or not NAME.fullmatch(name):
        raise top.problem(
            "name", f"is {name!r}" if name else "is missing", 'write the package\'s name: name = "my-ops"'
        )
    publish = top.table("publish", keys.PUBLISH)
    origin = _source(top.table("source", keys.SOURCE), folder, source)
    blocks = top.tables("matrix", keys.MATRIX)
    build = _build(top.table("build", None))
    tests = _tests(top.table("test", keys.TEST))
    return Recipe(
        name=name,
        folder=folder,
        source=origin,
        matrix=tuple(map(_block, blocks)),
        build=build,
        test=tests,
        waivers=_waivers(top.table("audit", keys.AUDIT).table("waive", keys.FINDING_CODES)),
        conda_channels=top.table("conda", keys.CONDA).texts("channels") or ("conda-forge",),
        index_url=publish.text("index-url"),
        publish_require=_level(publish),
        waived_secrets=_waived_secrets(publish),
        recorded={**_recorded(name, origin, build), "publish": _recorded_publish(publish)},
        summary=top.text("summary") or "",
        name_is_stated="name" in values,
    )


def _source(fields: Table, folder: Path, default: Path | None) -> Source:
    kinds = [kind for kind in _SOURCE_KINDS if kind in fields.values] or (["path"] if default else [])
    if len(kinds) != 1:
        cause = f"has both {kinds[0]} and {kinds[1]}" if kinds else "does not say where the source is"
        raise fields.problem("", cause, "give one of: pypi + version + sha256; url + sha256; git + rev; path")
    [kind] = kinds
    needed = dict.fromkeys(["version"] if fields.texts("wheels") else [], "source.wheels")
    needed |= dict.fromkeys(_SOURCE_KINDS[kind], f"a {kind} source")
    for key in ("version", "sha256", "rev"):
        if key in needed and key not in fields.values:
            raise fields.problem(key, "is missing", f"{needed[key]} needs it")
        if key in fields.values and key not in needed and (kind, key) != ("path", "sha256"):
            raise fields.problem(key, f"means nothing for a {kind} source", "remove it")
    sha256 = fields.text("sha256")
    if sha256 and not re.fullmatch(r"[0-9a-f]{64}", sha256 := sha256.lower().removeprefix("sha256:")):
        raise fields.problem("sha256", "is not 64 hexadecimal digits", "copy it from `sha256sum FILE`")
    for key in ("pypi", "git", "rev"):
        if (word := fields.text(key)) and (word[0] == "-" or (key == "pypi" and not NAME.fullmatch(word))):
            raise fields.problem(key, f"is {word!r}", "check its spelling")
    path = fields.text("path")
    return Source(
        pypi=fields.text("pypi"),
        version=fields.text("version"),
        url=fields.text("url"),
        sha256=sha256,
        git=fields.text("git"),
        rev=fields.text("rev"),
        path=_beside(folder, path) if path else default if kind == "path" else None,
        patches=tuple(_beside(folder, patch) for patch in fields.texts("patches")),
        include=fields.spelled("include", _inner_path),
        subdirectory=fields.checked("subdirectory", _inner_path, fields.text("subdirectory") or "."),
        wheels=fields.spelled("wheels", _wheels_url),
    )


def _wheels_url(text: str) -> str:
    try:
        name_template.fields_of(text, name_template.WHEEL_FIELDS)
    except ValueError as error:
        raise BadInput(f"the URL {error}", "correct it") from error
    if not mirrors.is_secure(text):
        raise BadInput("a wheel's code would come over an open connection", "write an https:// URL")
    return text


def _beside(folder: Path, text: str) -> Path:
    return (folder / text.replace("\\", "/")).resolve()


def _inner_path(text: str) -> str:
    path = PurePosixPath(text.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise BadInput(f"{text!r} leaves the source's folder", "write a path below the source's root")
    return str(path)


def _block(fields: Table) -> MatrixBlock:
    excluded: list[dict[str, object]] = []
    for rule in fields.tables("exclude", keys.EXCLUDE):
        axes: dict[str, tuple[object, ...]] = {
            "torch": rule.versions("torch", _excluded_torch),
            "variant": rule.spelled("variant", spelling.variant),
            "python": rule.versions("python", spelling.python),
            "format": rule.spelled("format", spelling.format),
            "platform": rule.spelled("platform", spelling.platform),
        }
        named = {axis: words for axis, words in axes.items() if words}
        if not named:
            raise rule.problem("", "has an empty rule", 'write one like {torch = "1.12", variant = "cu102"}')
        if len(excluded) + math.prod(map(len, named.values())) > _MOST_RULES:
            raise rule.problem(
                "", f"stands for more than {_MOST_RULES:,} rules", "use ranges, or shorter lists"
            )
        excluded += [dict(zip(named, words, strict=True)) for words in itertools.product(*named.values())]
    block = MatrixBlock(
        torch=fields.versions("torch", spelling.torch),
        variants=fields.spelled("variants", spelling.variant),
        python=fields.versions("python", spelling.python),
        formats=fields.spelled("formats", spelling.format) or (FormatName.WHEEL,),
        exclude=tuple(excluded),
        platforms=fields.spelled("platforms", spelling.platform),
    )
    if FormatName.CONDA in block.formats and set(block.platforms) - {LINUX_64}:
        raise fields.problem(
            "platforms",
            f"asks for conda packages, which are built only for {LINUX_64}",
            "give conda a block of its own",
        )
    return block


def _build(fields: Table) -> Build:
    env, from_conda = {"": _variables(fields)}, {"": fields.spelled("conda-requires", _conda_spec)}
    for key in fields.values:
        if key not in keys.BUILD:
            scope = _scope(fields, key)
            scoped = fields.table(key, keys.SCOPED)
            env.setdefault(scope, {}).update(_variables(scoped))
            from_conda[scope] = (*from_conda.get(scope, ()), *scoped.spelled("conda-requires", _conda_spec))
    listed = ";".join(fields.texts("cuda-archs"))
    if (listed.lower(),) == UPSTREAM_ARCHS:
        cuda_archs: tuple[str, ...] = UPSTREAM_ARCHS
    else:
        cuda_archs = fields.checked("cuda-archs", archs.parse, listed) if listed else ()
    return Build(
        number=fields.count("number", 0),
        requires=fields.spelled("requires", _requirement),
        cuda_archs=cuda_archs,
        cuda_compilers=fields.spelled("cuda-compilers", _compiler) or ("nvcc",),
        sibling_torch=fields.flag("sibling-torch", False),
        python_abi=fields.flag("python-abi", True),
        fast_compile=fields.flag("fast-compile", True),
        cpu_minutes=fields.count("cpu-minutes", 0),
        port=fields.flag("port", True),
        stable_abi=fields.checked("torch-abi", _is_stable, fields.text("torch-abi") or "pinned"),
        label=fields.checked("label", _label, fields.text("label") or label.DEFAULT),
        cpu_baseline=fields.checked(
            "cpu-baseline", _cpu_baseline, fields.text("cpu-baseline") or cpu.DEFAULT_BASELINE
        ),
        install_requires=fields.spelled("install-requires", _requirement),
        config_settings=_config_settings(fields.table("config-settings", None)),
        env={scope: variables for scope, variables in env.items() if variables},
        conda_requires={scope: specs for scope, specs in from_conda.items() if specs},
    )


def _scope(fields: Table, key: str) -> str:
    try:
        return "cuda" if key.lower() == "cuda" else str(spelling.variant(key))
    except BadInput:
        known = (*keys.BUILD, "cuda", *table.variant_names())
        raise fields.problem(key, "is an unknown key", suggestion(key, known)) from None


def _variables(parent: Table) -> dict[str, str]:
    fields = parent.table("env", None)
    for name in fields.values:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise fields.problem(name, "is not a variable's name", "use letters, digits and underscores")
    return {name: fields.verbatim(name, value) for name, value in fields.values.items()}


def _config_settings(fields: Table, above: str = "") -> dict[str, tuple[str, ...]]:
    """TOML reads the bare key `cmake.args` as a table in a table."""
    found: dict[str, tuple[str, ...]] = {}
    for key, value in fields.values.items():
        if not re.fullmatch(r"[^\s=]+", key):
            raise fields.problem(key, "is not a setting's name", "leave out spaces and =")
        if isinstance(value, dict):
            found |= _config_settings(fields.table(key, None), f"{above}{key}.")
        else:
            found[above + key] = (str(value).lower(),) if isinstance(value, bool) else fields.verbatims(key)
    return found


def _conda_spec(text: str) -> str:
    """As a meta.yaml needs it, with one space after the name."""
    parts = re.fullmatch(
        r"(\w[\w.-]*)\s*((?<=\s)[\d*][\w.*|,<>=!+ ]*|[<>=!~][\w.*|,<>=!~+ ]+)?", text, re.ASCII
    )
    if not parts:
        raise BadInput(f"{text!r} is not a package of conda-forge", 'write it like "libjpeg-turbo >=3"')
    versions = re.sub(r"(?<=[<>=,|]) +| +(?=[,|])", "", parts[2] or "")
    return f"{parts[1].lower()} {versions}".strip()


def _is_stable(text: str) -> bool:
    if text.lower() not in keys.TORCH_ABIS:
        raise BadInput(f"unknown torch ABI {text!r}", 'write "stable", or "pinned" for one torch release')
    return text.lower() == "stable"


def _label(text: str) -> str:
    template, fix = text.removeprefix("+").lower(), f'write it like "{label.DEFAULT}"'
    try:
        name_template.fields_of(template, name_template.LABEL_FIELDS)
    except ValueError as error:
        raise BadInput(f"{text!r} {error}", fix) from error
    example = name_template.expand(template, CPU, "2.0.0", True)
    if len(example) > 64 or not re.fullmatch(r"[a-z0-9]+(?:[._-][a-z0-9]+)*", example):
        raise BadInput(
            f"{text!r} does not give a local version, which is letters and digits between dots", fix
        )
    return template


def _excluded_torch(text: str) -> str:
    if spelling.torch(text) == LATEST:
        raise BadInput(f"{LATEST} cannot be excluded", "name a release or a range")
    return spelling.torch(text)


def _compiler(text: str) -> str:
    if text.lower() not in ("nvcc", "nvrtc"):
        raise BadInput(f"unknown CUDA compiler {text!r}", suggestion(text, ("nvcc", "nvrtc")))
    return text.lower()


def _cpu_baseline(text: str) -> str:
    level = text.lower().replace("_", "-").removesuffix("-v1")
    if level not in cpu.BASELINES:
        raise BadInput(f"unknown CPU baseline {text!r}", f"use one of: {', '.join(cpu.BASELINES)}")
    return level


def _requirement(text: str) -> str:
    requirements.parse(text)
    return text


def _module(text: str) -> str:
    if not all(part.isidentifier() for part in text.split(".")):
        raise BadInput(f"{text!r} is not a module's name", 'write it as after `import`, such as "my_ops._C"')
    return text


def _tests(fields: Table) -> Tests:
    return Tests(
        imports=fields.spelled("imports", _module),
        files=fields.spelled("files", _inner_path),
        requires=fields.spelled("requires", _requirement),
        **{key.replace("-", "_"): fields.command(key) for key in keys.COMMANDS},
    )


def _waivers(fields: Table) -> dict[str, str]:
    return {code: fields.text(code) or "" for code in fields.values}


def _recorded_publish(fields: Table) -> dict[str, Any]:
    """A tree learns of the extra pages from the record."""
    pages = fields.texts("extra-pages")
    for page in pages:
        if problem := placement.template_problem(page):
            raise fields.problem(
                "extra-pages",
                f"holds {page!r}, which {problem}",
                'write it like "whl/torch-{torch_full}+{variant}.html"',
            )
    lists = {"extra-pages": pages, "waive-secrets": _waived_secrets(fields)}
    return {"require": _level(fields), **{key: list(words) for key, words in lists.items() if words}}


def _waived_secrets(publish: Table) -> tuple[str, ...]:
    fields = publish.table("waive-secrets", None)
    return tuple(fields.checked(path, _inner_path, path) for path in _waivers(fields))


def _level(fields: Table) -> Level:
    word = (fields.text("require") or "kernels").lower()
    for level in LEVELS:
        if word == level:
            return level
    raise fields.problem("require", f"is {word!r}", suggestion(word, LEVELS))


def _recorded(name: str, source: Source, build: Build) -> dict[str, Any]:
    """What decides an artifact's bytes. The matrix and tests stay out, so editing them rebuilds nothing."""
    origin = {
        key: value for key, value in asdict(source).items() if key not in ("url", "git", "path", "wheels")
    }
    origin["patches"] = [patch.name for patch in source.patches]
    origin["include"] = list(source.include)
    conda_requires = {scope or "all": list(specs) for scope, specs in build.conda_requires.items()}
    settings: dict[str, Any] = {
        "number": build.number,
        # What follows "@" in a requirement is a URL or a path.
        "requires": [requirement.partition("@")[0].strip() for requirement in build.requires],
        "cuda-archs": list(build.cuda_archs),
        "cuda-compilers": list(build.cuda_compilers),
        "cpu-baseline": build.cpu_baseline,
        "sibling-torch": build.sibling_torch,
        "python-abi": build.python_abi,
        **({"conda-requires": conda_requires} if conda_requires else {}),
        **({"torch-abi": "stable"} if build.stable_abi else {}),
        **({"label": build.label} if build.label != label.DEFAULT else {}),
    }
    return {
        "schema": SCHEMA,
        "name": name,
        "source": {key: value for key, value in origin.items() if value},
        "build": settings,
    }
