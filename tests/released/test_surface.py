"""A program that was written against a release keeps working."""

import argparse
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support import gpu_host
from support.command import REPOSITORY
from support.users import User
from torchkiln.store import cache

SURFACE = json.loads((Path(__file__).parent / "0.1.0/surface.json").read_text())


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_commands_keep_their_flags_and_need_no_new_one(kiln, command):
    with pytest.raises(SystemExit, match="0"):
        kiln(command, "--help")
    parser = argparse.ArgumentParser()
    importlib.import_module(f"torchkiln.cli.{command}").add_arguments(parser)
    actions = {
        name: one for one in parser._actions for name in one.option_strings or [one.metavar or one.dest]
    }
    released = SURFACE["commands"][command]
    for name, choices in released.items():
        assert set(choices) <= set(actions[name].choices or ())
    assert {name for name, action in actions.items() if action.required} <= released.keys()


def keys(value, above=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, above)}
    items = value.items() if isinstance(value, dict) else ()
    return {key for name, item in items for key in (above + name, *keys(item, f"{above}{name}."))}


@pytest.mark.parametrize("line", SURFACE["json_keys"])
def test_json_keeps_its_keys(kiln, stored, monkeypatch, line):
    monkeypatch.setenv("CUDA_HOME", "/none")
    user = User(stored / "user", "file:///none", "2.11.0+cu130")
    gpu_host.project(stored / "tiny")
    cache.entry("things", "one", Path.touch)
    printed = kiln(*line.replace("PYTHON", str(user.python)).split(), "--json").json
    assert set(SURFACE["json_keys"][line].split()) <= keys(printed)


def test_finding_codes_can_still_be_waived(kiln):
    waivers = "".join(f'{code} = "why"\n' for code in SURFACE["finding_codes"])
    Path("recipe.toml").write_text(f'name = "x"\n[source]\npath = "."\n[audit.waive]\n{waivers}')
    assert kiln("matrix", "recipe.toml").status == 0


def test_the_workflow_keeps_its_inputs_and_needs_no_new_one():
    # YAML reads the key `on` as true.
    workflow = yaml.safe_load((REPOSITORY / ".github/workflows/build-and-publish.yml").read_text())
    inputs, secrets = (workflow[True]["workflow_call"][kind] for kind in ("inputs", "secrets"))
    assert SURFACE["workflow_inputs"].items() <= {name: spec["type"] for name, spec in inputs.items()}.items()
    assert set(SURFACE["workflow_secrets"]) <= secrets.keys()
    assert [name for name, spec in (inputs | secrets).items() if spec.get("required")] == ["torchkiln"]


def test_nox_keeps_its_sessions():
    listing = subprocess.check_output([sys.executable, "-m", "nox", "--list"], cwd=REPOSITORY, text=True)
    assert set(SURFACE["nox_sessions"]) <= set(re.findall(r"^[*-] (\S+)", listing, re.MULTILINE))
