"""Under `run`, everything but the compilers is the command's own."""

import functools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import command, hear_ctrl_c, soon
from support.files import write_files


def variables_under(user, *words, **more):
    return dict(
        line.split("=", 1) for line in user.start(*words, "env", "-0", **more).stdout.split("\0") if line
    )


def test_streams_folder_and_exit_code_are_the_commands(user):
    done = user.run("sh", "-c", "cat; pwd; echo said >&2; exit 7", stdin="piped\n", status=7)
    assert done.stdout == f"piped\n{user.folder}\n" and done.stderr.endswith("said\n")


def test_words_after_the_command_are_not_ours(user):
    done = user.kiln("run", "printf", "%s|", "--json", "--offline", "a b", "--", "$HOME")
    assert done.stdout == "--json|--offline|a b|--|$HOME|"


def test_a_command_that_cannot_start_ends_as_in_a_shell(user):
    write_files(user.folder, {"make it.sh": "echo made\n"})
    assert "cannot run 'no-such'" in user.run("no-such", "--json", status=127).stderr
    assert user.run("./make it.sh", status=126).stdout == ""
    (user.folder / "make it.sh").chmod(0o755)
    assert user.run("./make it.sh").stdout == "made\n"
    assert "torchkiln run -- python" in user.kiln("run", status=2).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE])
def test_a_signal_reaches_the_command_and_shows_in_its_status(user, number):
    words = command("run", "--", "sh", "-c", "echo ready; exec sleep 60")
    hear = functools.partial(signal.signal, number, signal.SIG_DFL)  # nohup, for one, ignores a signal
    with subprocess.Popen(words, env=user.variables, stdout=subprocess.PIPE, preexec_fn=hear) as child:
        assert child.stdout.readline() == b"ready\n"
        child.send_signal(number)
        assert child.wait(20) == -number


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the script", "to its group"])
@pytest.mark.parametrize("ninja", [True, False], ids=["ninja", "no ninja"])
def test_ctrl_c_ends_the_compiles_of_extensions_that_are_built_side_by_side(user, send, ninja):
    setup = f"""from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
build = BuildExtension.with_options(use_ninja={ninja})
setup(name="two", ext_modules=[CppExtension(one, ["a.cpp"]) for one in "ab"], cmdclass={{"build_ext": build}})
"""
    waits = f"""#!/bin/sh
    case " $* " in *" -c "*) ;; *) exec g++ "$@" ;; esac
    sh -c 'touch {user.folder}/compile-$$; exec sleep 120' || exit
    """
    write_files(user.folder, {"setup.py": setup, "a.cpp": "", "waits-g++": waits})
    (user.folder / "waits-g++").chmod(0o755)
    compilers = [f"{name}={user.folder}/waits-g++" for name in ("CC", "CXX")]
    words = command("run", "--", "env", *compilers, "MAX_JOBS=2", "python", "setup.py", "build_ext")
    with subprocess.Popen(
        words, cwd=user.folder, env=user.variables, start_new_session=True, preexec_fn=hear_ctrl_c
    ) as child:
        while not soon(lambda: len(list(user.folder.glob("compile-*"))) == 2):
            assert child.poll() is None
        send(child.pid, signal.SIGINT)
    compiles = [Path("/proc", one.name.partition("-")[2], "cwd") for one in user.folder.glob("compile-*")]
    assert soon(lambda: not any(map(os.path.exists, compiles)))


def test_only_the_toolchains_variables_change(user):
    given = {
        "MINE": "a\nb",
        "CXX": "clang++",
        "CFLAGS": "-O1",
        "PYTHONPATH": "/mine",
        "LC_ALL": "",
        "LANG": "C",
    }
    found = variables_under(user, *command("run", "--env", "EXTRA=1", "--"), **given)
    assert (found["MINE"], found["CFLAGS"], found["EXTRA"]) == ("a\nb", "-O1", "1")
    assert found["CXX"] != "clang++" and found["PYTHONPATH"].endswith(":/mine")
    assert found["PATH"].startswith(f"{user.python.parent}:") and found["PATH"].endswith(":/usr/bin:/bin")
    assert (
        variables_under(user, *command("run", "--env", "PYTHONPATH=/mine", "--"))["PYTHONPATH"]
        == found["PYTHONPATH"]
    )
    for name in ("HOME", "TMPDIR", "MAX_JOBS", "CUDA_VISIBLE_DEVICES", "LC_CTYPE", "CCACHE_DIR"):
        assert found.get(name) == user.variables.get(name)


def test_a_nested_run_replaces_the_outer_one(user):
    outer = command("run", "--cuda-arch", "8.6", "--")
    once = variables_under(user, *outer)
    assert variables_under(user, *outer, *command("run", "--")) == once
    guessed = variables_under(user, *command("run", "--"), *command("run", "--cuda-arch", "upstream", "--"))
    assert guessed == variables_under(user, *command("run", "--"), *command("run", "--"))
    assert guessed["TORCHKILN_ACTIVE"] == variables_under(user, *command("run", "--"))["TORCHKILN_ACTIVE"]
    inner = variables_under(user, *outer, *command("run", "--variant", "cpu", "--"))
    assert "CUDA_HOME" not in inner and once["TORCHKILN_ACTIVE"] not in str(inner)


@pytest.mark.parametrize("shell", ["sh", "fish"])
def test_env_gives_a_shell_what_run_gives(user, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    options = ("--env", "ODD=it's \\ $a `b` https://me:pw@host/\n")
    line = shlex.join(command("env", "--shell", shell, *options))
    script = f'eval "$({line})"; exec "$@"' if shell == "sh" else f"{line} | source; exec $argv"
    found = variables_under(user, shell, "-c", script, *(["sh"] if shell == "sh" else []), NVCC_CCBIN="icc")
    wanted = variables_under(user, *command("run", *options, "--"))
    printed = json.loads(user.kiln("env", "--shell", "json", *options).stdout)
    assert {name: found[name] for name in printed} == {name: wanted[name] for name in printed} == printed
    assert "NVCC_CCBIN" not in found and "HOME" not in printed


def test_only_a_build_script_is_told_of_a_gpu(user):
    ask = "import torch; print(torch.cuda.is_available())"
    write_files(user.folder, {"setup.py": ask, "train.py": ask})
    said = [user.run("python", name, CUDA_VISIBLE_DEVICES="").stdout for name in ("setup.py", "train.py")]
    assert said == ["True\n", "False\n"]


def test_the_users_own_sitecustomize_still_runs(user):
    write_files(user.site, {"sitecustomize.py": "MINE = 1\n"})
    assert user.run("python", "-c", "import sitecustomize as s; print(s.MINE)").stdout == "1\n"


def test_a_warm_run_loads_nothing_slow(user):
    user.run("true")
    done = user.start(sys.executable, "-X", "importtime", *command("run", "true")[1:])
    assert "torchkiln.toolchain.shell" in done.stderr
    assert not [name for name in ("requests", "rattler", "rich") if f" {name}\n" in done.stderr]
