"""The manual's first commands for somebody's code, as they are written."""

import sys
from pathlib import Path

import pytest

from support.command import commands_in
from support.files import write_files
from support.jit import SCRIPT, jit_project
from support.projects import tiny_project, without_local_version


@pytest.mark.parametrize(
    ("page", "heading", "start"),
    [("README.md", "I have somebody's code", "."), ("docs/first-install.md", None, "some-paper")],
)
def test_a_paper_with_an_extension_and_code_that_compiles_at_import_runs(user, page, heading, start):
    paper = jit_project(user.folder / "some-paper")
    without_local_version(tiny_project(paper / "ops"))
    script = "import os, tiny\nos.chdir(os.path.dirname(__file__) or '.')\nprint('installed', tiny.answer())"
    (paper / "module.cpp").write_text((paper / "module.cpp").read_text().replace("tiny_native", "late"))
    write_files(paper, {"train.py": script + SCRIPT.replace("tiny_native", "late")})
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    words = ("sh", "-ec", f"cd {start}\n{commands_in(page, heading)}")
    said = user.start(*words, PATH=path, TORCH_CUDA_ARCH_LIST="9.0").stdout
    assert "installed 42" in said and "answer 42 True" in said
