import json
import tomllib

import pytest
from jsonschema import Draft7Validator

from support.command import REPOSITORY
from torchkiln.errors import BadInput
from torchkiln.recipes import parse

START = 'name = "x"\n[source]\npath = "."\n'


@pytest.fixture
def schema(kiln):
    printed = json.loads(kiln("recipes", "--schema").out)
    Draft7Validator.check_schema(printed)
    return Draft7Validator(printed)


def test_it_accepts_every_recipe_here_and_that_of_a_new_project(schema, kiln, tmp_path, monkeypatch):
    recipes = [tomllib.loads(file.read_text()) for file in REPOSITORY.glob("recipes/*/recipe.toml")]
    assert len(recipes) >= 20
    monkeypatch.chdir(tmp_path)
    assert kiln("init", "my-ops").status == 0
    recipes.append(tomllib.loads((tmp_path / "my-ops/pyproject.toml").read_text())["tool"]["torchkiln"])
    for recipe in recipes:
        schema.validate(recipe)


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ('{} = "a.patch"', "patches", "patch"),
        ("[{}]", "build", "biuld"),
        ('[build]\n{} = "9.0"', "cuda-archs", "cuda_archs"),
        ('[build.{}.env]\nA = "1"', "cu116", "gpu"),
        ('[build.cuda.{}]\nA = "1"', "env", "environment"),
        ('[[matrix]]\n{} = ["cpu"]', "variants", "variant"),
        ('[[matrix]]\nexclude = [{{{} = "cpu"}}]', "variant", "variants"),
        ('[test]\n{} = ["pytest"]', "gpu-command", "gpu-comand"),
        ('[audit.waive]\n{} = "why"', "no-ptx", "no-pxt"),
        ('[publish]\nrequire = "{}"', "full", "all"),
        ("[build]\nport = {}", "false", '"false"'),
        ("[test]\ncommand = {}", '["pytest"]', '"pytest"'),
    ],
)
def test_it_rejects_the_slip_that_the_parser_does(schema, text, right, wrong, tmp_path):
    good, bad = (tomllib.loads(START + text.format(word)) for word in (right, wrong))
    assert schema.is_valid(good) and parse.parse(good, "recipe.toml", tmp_path)
    assert not schema.is_valid(bad)
    with pytest.raises(BadInput):
        parse.parse(bad, "recipe.toml", tmp_path)
