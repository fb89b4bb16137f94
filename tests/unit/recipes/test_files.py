"""Reading recipes, and finding the ones that a command line means."""

import io
import json
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from torchkiln.errors import BadInput
from torchkiln.model.variant import Variant
from torchkiln.recipes.load import find_recipes
from torchkiln.recipes.parse import parse

HASH = "ab" * 32
FULL = f"""schema = 1
name = "my-ops"
[source]
pypi = "my_ops"
version = "1.10"
sha256 = "{HASH}"
[[matrix]]
torch = ["1.13.1", "2.11"]
variants = ["cpu", "cu117"]
python = ["3.10"]
[build]
cuda-archs = "8.0;8.6+PTX"
[build.env]
A = "all"
B = "all"
[build.cuda.env]
A = "cuda"
FORCE_CUDA = 1
[build.cu117.env]
A = "cu117"
[test]
imports = ["my_ops"]
files = ["tests/unit"]
command = ["pytest", "-k", " a or a ", "-v", "-v"]
[audit]
waive = {{ no-ptx = "upstream's choice" }}
"""
MINIMAL = 'name = "x"\n[source]\npath = "."\n'


pytestmark = pytest.mark.usefixtures("scratch")


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def read(content):
    write("recipe.toml", content)
    return find_recipes(["recipe.toml"])[0]


def test_the_most_specific_variables_win_and_commands_stay_as_typed():
    recipe = read(FULL)
    assert recipe.build.env_for(Variant.parse("cpu")) == {"A": "all", "B": "all"}
    assert recipe.build.env_for(Variant.parse("cu130")) == {"A": "cuda", "B": "all", "FORCE_CUDA": "1"}
    assert recipe.build.env_for(Variant.parse("cu117"))["A"] == "cu117"
    assert recipe.test.command == ("pytest", "-k", " a or a ", "-v", "-v")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + FULL,
        FULL.replace("\n", "\r\n"),
        FULL.replace("\n", " \t\n  "),
        FULL.replace('"cu117"]', '" CUDA11.7 ", 11.7]').replace('"my-ops"', '" my-ops "'),
        FULL.replace('"2.11"', "2.11").replace('["3.10"]', '"py310"').replace('"1.10"', "1.10"),
        FULL.replace(HASH, f"sha256:{HASH.upper()}").replace("tests/unit", "./tests\\\\unit/"),
        FULL.replace('"8.0;8.6+PTX"', '["sm_86+ptx", 8.0]').replace("build.cu117", "build.CU117"),
    ],
)
def test_other_ways_of_saving_and_typing_read_as_the_clean_recipe(content):
    assert read(content) == read(FULL)


@pytest.mark.parametrize(
    ("content", "cause", "fix"),
    [
        (FULL.encode("utf-16"), "not UTF-8", "save it as UTF-8"),
        (FULL.replace(" = ", "\xa0=\u2009"), "not valid TOML", "type its spaces again"),
        (FULL.replace("variants =", "variant ="), "unknown key 'matrix.variant'", "'variants'"),
        (FULL.replace("cuda-archs", "cuda_archs"), "build.cuda_archs", "'cuda-archs'"),
        (FULL.replace("no-ptx", "no-pxt"), "audit.waive.no-pxt", "'no-ptx'"),
        (FULL.replace('["3.10"]', "[3.10]"), "TOML reads as 3.1", '"3.10"'),
        (FULL.replace('"2.11"', "2.10"), "TOML reads as 2.1", '"2.10"'),
        (FULL.replace('"cu117"]', '"cu999"]'), "matrix.variants: unknown variant", "cu117"),
        (FULL.replace("schema = 1", "schema = 2\nnew = 1"), "schema 2", "upgrade"),
        (FULL.replace(HASH, "..."), "source.sha256", "sha256sum"),
        (FULL.replace("sha256 =", "# "), "source.sha256 is missing", "pypi source"),
        (FULL.replace("pypi =", 'path = "."\npypi ='), "both pypi and path", "one of"),
        (FULL.replace("tests/unit", "../secrets"), "leaves the source", "below"),
        (MINIMAL + '[test]\ncommand = "pytest -q"', "list of arguments", "pytest"),
        (MINIMAL + '[build]\npython-abi = "false"', "build.python-abi", "without quotes"),
        (MINIMAL + '[build]\nconda-requires = "other::eigen"', "build.conda-requires", "libjpeg-turbo"),
        (MINIMAL + '[build]\nconda-requires = "https://host.invalid/a.conda"', "conda-forge", "libjpeg"),
        (MINIMAL + '[build.config-settings]\n"a b" = "c"', "build.config-settings.a b", "spaces"),
        (MINIMAL + '[build]\ninstall-requires = "a b"', "build.install-requires", "numpy"),
        (MINIMAL + "[build]\nnumber = -1", "build.number", "0 or more"),
        (MINIMAL + '[publish]\nrequire = "kernel"', "publish.require", "'kernels'"),
        ('name = "../x"\n[source]\npath = "."', "name is '../x'", "my-ops"),
        ('name = "x"\n[source]\ngit = "--upload-pack=x"\nrev = "a"', "source.git", "spelling"),
        ("name = ", "not valid TOML", "line"),
        (b"# caf\xe9\n", "not UTF-8", "UTF-8"),
        pytest.param("#" * 1_000_001, "larger than 1 MB", "recipe", id="huge"),
    ],
)
def test_a_broken_recipe_names_the_file_the_cause_and_the_fix(content, cause, fix):
    with pytest.raises(BadInput) as error:
        read(content)
    assert "recipe.toml" in error.value.message
    assert cause in error.value.message
    assert fix in error.value.fix


def test_conda_requirements_are_spelled_one_way_and_scoped():
    listed = '["Eigen>=3, <4", "libjpeg-turbo  3.1.*", "glm == 1.0"]'
    build = read(
        f'{MINIMAL}[build]\nconda-requires = {listed}\n[build.cuda]\nconda-requires = "libnpp-dev"'
    ).build
    everywhere = ("eigen >=3,<4", "libjpeg-turbo 3.1.*", "glm ==1.0")
    assert build.conda_requires_for(Variant.parse("cpu")) == everywhere
    assert build.conda_requires_for(Variant.parse("cu130")) == (*everywhere, "libnpp-dev")


def test_config_settings_take_dotted_keys_lists_and_switches():
    settings = 'cmake.define.A = true\n"cmake.args" = ["-Db=c d", "-v", "-v"]\njobs = 2'
    assert read(f"{MINIMAL}[build.config-settings]\n{settings}").build.config_pairs == [
        "cmake.define.A=true",
        "cmake.args=-Db=c d",
        "cmake.args=-v",
        "cmake.args=-v",
        "jobs=2",
    ]


def test_the_record_of_a_recipe_names_no_place():
    source = '[source]\ngit = "https://me:secret@host.invalid/x"\nrev = "v1"\npatches = ["fixes/a.patch"]\n'
    recipe = read(f'name = "x"\n{source}[build]\nrequires = ["y @ https://me:secret@host.invalid/y.whl"]')
    assert recipe.recorded["source"] == {"rev": "v1", "patches": ["a.patch"], "subdirectory": "."}
    assert "host.invalid" not in json.dumps(recipe.recorded)


KEYS = "source matrix build test audit conda publish path git rev torch python exclude env cuda waive files"
KEYS += " conda-requires config-settings install-requires"
VALUES = st.recursive(
    st.booleans() | st.integers() | st.text(max_size=4) | st.sampled_from(["cpu", "2.11", "."]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=2)
    ),
    max_leaves=5,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYS.split()[:7]), VALUES, max_size=2))
def test_any_tables_give_a_recipe_or_a_message(tables):
    with suppress(BadInput):
        assert parse(tables, "recipe.toml", Path(), name="x", source=Path()).name == "x"


def names(*arguments):
    return [recipe.name for recipe in find_recipes(arguments)]


def test_a_repository_builds_its_own_extensions_by_default():
    write("recipes/my-ops/recipe.toml", FULL)
    assert names() == ["my-ops"]
    write("recipes/x/recipe.toml", MINIMAL)
    assert names() == ["x"]
    assert names("My_Ops", "recipes/x", "recipes/x/recipe.toml") == ["my-ops", "x"]
    write("pyproject.toml", '[project]\nname = "own"\n[tool.torchkiln]\n')
    assert names() == ["own"]
    with pytest.raises(BadInput) as error:
        names("my-opz")
    assert error.value.fix == "did you mean 'my-ops'?"


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("pyproject.toml", '[project]\nname = "Fast_Ops"', "fast-ops"),
        ("setup.py", "setup(\n  name='quick.ops', ext_modules=[])", "quick-ops"),
        ("setup.py", "setup(ext_modules=[Extension(name='_C')], name=NAME)", "my-folder"),
    ],
)
def test_a_bare_folder_needs_no_recipe(file, content, name):
    write(f"my folder/{file}", content)
    [recipe] = find_recipes(["my folder"])
    assert (recipe.name, recipe.source.path, recipe.matrix) == (name, Path("my folder").resolve(), ())


def test_an_sdist_brings_its_own_tables_but_not_its_source():
    content = b'[tool.torchkiln.build]\nnumber = 3\n[tool.torchkiln.source]\npath = "/"'
    with tarfile.open("my_ops-1.0.tar.gz", "w:gz") as tar:
        member = tarfile.TarInfo("my_ops-1.0/pyproject.toml")
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    [recipe] = find_recipes(["my_ops-1.0.tar.gz"])
    assert (recipe.name, recipe.build.number, recipe.source.path.name) == ("my-ops", 3, "my_ops-1.0.tar.gz")


def test_two_recipes_of_one_name_are_refused():
    write("a/recipe.toml", MINIMAL)
    write("b/recipe.toml", MINIMAL)
    with pytest.raises(BadInput, match="two recipes are named x"):
        names("a", "b")
