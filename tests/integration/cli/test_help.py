"""--help, --verbose and completion."""

import shlex
import shutil
import subprocess

import pytest

from support.command import FOR_OLD_CPU, torchkiln
from support.projects import plain_project
from torchkiln.cli import commands

TYPED = {
    "reb": ["rebuild"],
    "install --no-f": ["--no-fast-compile"],
    "install --toolchain h": ["host"],
    "build --cuda-arch 9.0 flash": ["flash-attn"],
    "cache pr": ["prune"],
}


@pytest.mark.parametrize("name", commands.COMMANDS)
def test_each_command_is_listed_with_an_example_that_it_takes(name):
    assert f"    {commands.example(name)}\n" in commands.overview()
    assert commands.parser_for(name).parse_args(shlex.split(commands.example(name))[2:]).verbose is False


def test_the_overview_starts_with_what_most_people_need():
    said = torchkiln("--help").stdout
    places = [said.index(text) for text in ("somebody's code", "  install ", "maintain", "  build ")]
    assert places == sorted(places)


@pytest.mark.parametrize("words", [[], ["install"], ["run"]], ids=str)
def test_help_as_a_command_prints_the_help(words):
    assert torchkiln("help", *words).stdout == torchkiln(*words, "--help").stdout


@pytest.mark.parametrize(
    "words", [[], ["instal"], ["help", "instal"], ["-v"], ["--", "install"], ["-v", "-v"]]
)
def test_no_command_is_a_usage_error(words):
    assert "usage: torchkiln" in torchkiln(*words, status=2).stderr


def test_verbose_shows_the_builds_own_lines_without_credentials(tmp_path):
    project = plain_project(tmp_path / "tiny", prelude="print('from https://me:secret@example.org/')")
    words = ("build", project, *FOR_OLD_CPU, "--dist", tmp_path / "dist", "--no-test")
    assert "example.org" not in torchkiln(*words).stderr
    said = torchkiln("-v", *words).stderr
    assert "@example.org" in said and "secret" not in said


@pytest.mark.parametrize("shell", ["bash", "fish"])
def test_a_shell_completes_commands_options_choices_and_recipes(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "script").write_text(torchkiln("completion", shell).stdout)
    for typed, wanted in TYPED.items():
        words = f"COMP_WORDS=(torchkiln {typed}); COMP_CWORD={len(typed.split())}"
        ask = {
            "bash": f'{words}; _torchkiln; printf "%s\\n" "${{COMPREPLY[@]}}"',
            "fish": f"complete -C 'torchkiln {typed}'",
        }
        said = subprocess.check_output(
            [shell, "-c", f"source ./script; {ask[shell]}"], cwd=tmp_path, text=True
        )
        assert [line.split("\t")[0] for line in said.splitlines()] == wanted
