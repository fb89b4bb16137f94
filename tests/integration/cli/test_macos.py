"""torchkiln in a Python that says that it runs on macOS. This shows its decisions, and not a real Mac."""

import sys

import pytest

from support.files import write_files
from torchkiln.host import interpreter


@pytest.fixture
def on_macos(monkeypatch, scratch):
    monkeypatch.setattr("torchkiln.model.platforms.sys", type(sys)("sys"))
    monkeypatch.setattr("torchkiln.model.platforms.sys.platform", "darwin", raising=False)


@pytest.mark.parametrize(
    "line",
    [
        "build",
        "test",
        "bench",
        "pypi a",
        "run -- a",
        "env",
        "develop",
        "image",
        "lock",
        "audit a --interpreter b",
    ],
)
def test_a_command_that_needs_linux_says_so(on_macos, kiln, line):
    done = kiln(*line.split())
    assert done.status == 3 and "needs Linux, and this is macOS" in done.err and "WSL" in done.err


def test_a_bundles_results_need_no_linux(on_macos, kiln):
    done = kiln("test", "--results", "missing.json")
    assert done.status == 2 and "missing.json" in done.err


def test_the_platform_is_that_of_the_environments_own_python(on_macos, tmp_path):
    # python.org's build is for two processors and an old macOS, and may run under Rosetta.
    answer = "macosx-10.9-universal2 x86_64 14.5.1"
    script = f'#!/bin/sh\n[ "$1" = -IS ] && exec echo {answer}\nexec {sys.executable} "$@"\n'
    python = write_files(tmp_path, {"python": script}) / "python"
    python.chmod(0o755)
    assert interpreter.examine(python).machine == "macosx_14_5_x86_64"
