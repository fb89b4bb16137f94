"""Every fix that `install`, `rebuild`, `run` and `doctor` can print is one that their user can apply."""

import argparse
import ast
import functools
import importlib
import re
import shlex
from pathlib import Path

import pytest

import torchkiln
from torchkiln.cli.commands import COMMANDS
from torchkiln.toolchain import advice

SOURCE = Path(torchkiln.__file__).parent
READ = ("install", "cli/install.py", "cli/rebuild.py", "doctor", "audit", "build", "toolchain", "inject")
# Only somebody with a recipe, or with `build`'s own options, gets these. Each is a path, or path:function.
# What stands there under `if job.options.as_is` is checked all the same.
FOR_MAINTAINERS = (
    "audit/advice.py:other_build",
    "audit/secrets.py",
    "build/backends/cibuildwheel/",
    "build/backends/conda_build/",
    "build/backends/observed.py:collect",
    "build/delivery.py:_claim_name",
    "build/diagnosis.py:_ignored_file",
    "build/findings.py",
    "build/gpu_dependence.py",
    "build/plan.py",
    "build/sources/",
    "build/stamp/bundling.py",
    "build/stamp/dependencies.py",
    "build/stamp/libraries.py:check_origins",
    "build/stamp/guard.py:add",
    "inject/guard.py",
    "toolchain/conda_requires.py",
    "toolchain/conda_tools.py",
    "toolchain/container/",
    "toolchain/torch.py:choose",
)
# These belong to a compiler, a container engine or a requirements file, and their fixes say so.
OTHERS_FLAGS = {"--as-needed", "--build-option", "--cuda_ext", "--extended-lambda", "--gpus", "--hash"}

COMMAND = re.compile(rf"torchkiln ({'|'.join(COMMANDS)})\b((?: (?!&&)[^\s`;,]+)*)")
OTHERS_COMMAND = re.compile(r"\b(auditwheel|conda|git|patchelf|pip|uv) [^`;]*")
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
RECIPE_KEY = re.compile(
    r"\[(tool\.torchkiln\.)?(audit|build|matrix|publish|source|test)[\w.]*\](?!\n)"  # not a file's own text
    r"|\b(audit|build|source|test)\.[a-z-]{4,}|conda-requires|sibling-torch"
)
# Stands for each value that an f-string fills in. Every option takes it.
VALUE = "auto"


class Parser(argparse.ArgumentParser):
    def error(self, message):
        raise ValueError(message)


@functools.cache
def parser_of(name):
    parser, module = Parser(allow_abbrev=False), importlib.import_module(f"torchkiln.cli.{name}")
    module.add_arguments(parser)
    return parser, getattr(module, "respell", list)


def faults(text, commands, *, has_recipe=False):
    """Return what is wrong with a text that these commands print."""
    found = []
    for name, rest in COMMAND.findall(text):
        parser, respell = parser_of(name)
        words = respell(shlex.split(rest))
        try:
            unknown = parser.parse_known_args(words)[1]  # the rest may be prose
        except ValueError as error:
            unknown, found = [], [*found, f"{name}: {error}"]
        found += [f"{name} lacks {word}" for word in unknown if word.startswith("-")]
    if not has_recipe:
        known = {flag for name in commands for flag in parser_of(name)[0]._option_string_actions}
        bare = FLAG.findall(OTHERS_COMMAND.sub("", COMMAND.sub("", text)))
        found += [f"{commands[0]} lacks {flag}" for flag in bare if flag not in known | OTHERS_FLAGS]
        found += [f"{key[0]} needs a recipe" for key in RECIPE_KEY.finditer(text)]
    return found


def sentences(node, function="", has_recipe=None):
    """Yield each literal text, its function, and what any test around it says of the reader's recipe."""
    if isinstance(node, ast.JoinedStr):
        parts = (part.value if isinstance(part, ast.Constant) else VALUE for part in node.values)
        yield "".join(parts), function, has_recipe
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value, function, has_recipe
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
        return
    guarded = {}
    if isinstance(node, ast.If | ast.IfExp):
        test = ast.unparse(node.test)
        if isinstance(node, ast.IfExp) and test in ("has_recipe", "job.options.as_is"):
            guarded = {node.body: test == "has_recipe", node.orelse: test != "has_recipe"}
        elif isinstance(node, ast.If) and re.fullmatch(r"(.* and )?job.options.as_is", test):
            guarded = dict.fromkeys(node.body, False)
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.JoinedStr) and isinstance(child, ast.Constant)):
            name = node.name if isinstance(node, ast.FunctionDef) else function
            yield from sentences(child, name, guarded.get(child, has_recipe))


def test_the_sources_own_fixes():
    files = [file for part in READ for file in sorted([*SOURCE.glob(f"{part}/**/*.py"), SOURCE / part])]
    wrong, commands = [], set()
    for file in filter(Path.is_file, files):
        path = file.relative_to(SOURCE).as_posix()
        readers = ["doctor"] if path.startswith("doctor/") else ["install", "rebuild", "run", "env"]
        for text, function, has_recipe in sentences(ast.parse(file.read_text())):
            # A text that starts with a flag is a program's arguments, or a part of a longer text.
            if " " in text.strip() and not text.startswith("--"):
                if has_recipe is None:
                    has_recipe = f"{path}:{function}".startswith(FOR_MAINTAINERS)
                text = re.sub(r"(--[\w-]+)$", rf"\1 {VALUE}", text)
                wrong += [(path, function, fault) for fault in faults(text, readers, has_recipe=has_recipe)]
                commands.update(name for name, _ in COMMAND.findall(text))
    assert wrong == []
    assert commands >= {"doctor", "install", "rebuild", "run"}


@pytest.mark.parametrize("platform", ["linux-64", "linux-aarch64"])
@pytest.mark.parametrize("command", ["install", "rebuild", "run", "develop"])
def test_the_known_failures_fixes(platform, command):
    rows = advice.table(platform, ".", has_recipe=False)
    assert len(rows) > 50
    assert [(row.cause, fault) for row in rows for fault in faults(row.fix, [command])] == []


@pytest.mark.parametrize(
    ("fix", "fault"),
    [
        ("run: torchkiln install . --torch 2.1", "install lacks --torch"),
        ("use `torchkiln rebuild x --index URL` for that", "rebuild lacks --index"),
        ("run: torchkiln run --toolchain own -- make", "invalid choice"),
        ("pass --builder native", "install lacks --builder"),
        ("set it under [build.cuda.env]", "needs a recipe"),
        ("change it with source.patches", "needs a recipe"),
    ],
)
def test_a_wrong_fix_is_caught(fix, fault):
    (found,) = faults(fix, ["install"])
    assert fault in found
