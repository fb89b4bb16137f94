"""`install` and `develop` build what pip would, and then that is what the environment has."""

import itertools
import os
import subprocess
import threading
import time
from pathlib import Path

import pytest

from support.command import torchkiln
from support.files import write_files
from support.git import commit_all
from support.kernels import kernels_in
from support.projects import MODULE, plain_project, tiny_project
from support.torch_index import environment_with_real_torch


@pytest.fixture
def python(tmp_path):
    return environment_with_real_torch(tmp_path / "env", "2.11.0+cu130")


def kiln(command, project, python, **options):
    return torchkiln(command, project, "--interpreter", python, "--variant", "cpu", **options)


def printed(python, expression="tiny.answer()"):
    return subprocess.check_output([python, "-c", f"import tiny; print({expression})"], text=True).strip()


def test_an_edit_is_installed_although_the_version_stays(tmp_path, python):
    project = plain_project(tmp_path / "p", install_requires=["torch", "packaging"])
    for answer in ("1", "2"):
        kiln("install", write_files(project, {"answer.h": f"#define ANSWER {answer}\n"}), python)
        assert printed(python) == answer


@pytest.mark.parametrize("command", ["install", "develop"])
def test_the_shells_variables_are_passed_on_and_its_secrets_reach_no_log(tmp_path, python, command):
    prelude = """
import subprocess
print(os.environ)
options["define_macros"] = [("ANSWER", os.environ.get("WITH_X", "0") + subprocess.getoutput("own-tool"))]
"""
    project = plain_project(tmp_path / "p", prelude=prelude, files={"answer.h": ""})
    write_files(tmp_path, {"bin/own-tool": "#!/bin/sh\necho 7\n"})
    (tmp_path / "bin/own-tool").chmod(0o755)
    shell = {
        "WITH_X": "1",
        "API_TOKEN": "sesame",
        "CXX": "/bin/false",
        "PATH": f"{tmp_path}/bin:/usr/bin:/bin",
    }
    assert "whatever CXX may name" in kiln(command, project, python, **shell).stderr
    assert printed(python) == "17"
    failed = kiln(command, project, python, status=1, **shell | {"WITH_X": "typo"})
    log = Path(failed.stderr.partition("full log: ")[2].splitlines()[0]).read_text()
    assert "API_TOKEN" in log and "sesame" not in log


def test_install_packs_what_git_ignores_and_compiles_its_own_module_afresh(tmp_path, python):
    files = {".gitignore": "*.pt\n*.so\n", "tiny/weights.pt": "w", "answer.h": '#include "../beside.h"\n'}
    project = plain_project(tmp_path / "p", files=files, package_data={"tiny": ["*.pt", "*.so"]})
    write_files(tmp_path, {"beside.h": "#define ANSWER 5\n"})
    commit_all(project)
    for name in ("tiny/libvendor.so", "tiny_native.cpython-311-x86_64-linux-gnu.so"):
        subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", name], cwd=project, check=True)
    kiln("install", project, python)
    folder = Path(printed(python, "tiny.__path__[0]"))
    assert (printed(python), (folder / "weights.pt").read_text()) == ("5", "w")
    assert (folder / "libvendor.so").exists()


@pytest.mark.parametrize("command", ["install", "develop"])
def test_a_swallowed_error_installs_nothing(tmp_path, python, command):
    files = {"answer.h": "", "tiny/__init__.py": ""}
    project = plain_project(tmp_path / "p", prelude="options['optional'] = True", files=files)
    said = kiln(command, project, python, status=1).stderr
    assert "compile-error: module.cpp" in said and "was not declared" in said
    assert not list(tmp_path.glob("env/lib/*/site-packages/tiny*"))


def test_develop_takes_its_archs_from_torchs_variable(tmp_path, python):
    project = tiny_project(tmp_path / "p")
    torchkiln("develop", project, "--interpreter", python, TORCH_CUDA_ARCH_LIST="9.0")
    (library,) = project.glob("*.so")
    assert {arch for arch, _, _ in kernels_in(library.read_bytes())} == {"90"}


def test_an_edit_in_the_middle_of_develops_compile_poisons_no_cache(tmp_path, python):
    first, second = (f"#define ANSWER {time.time_ns() % 10**9 + more}\n" for more in (0, 1))
    module = MODULE.replace('"answer.h"', '"answer.h"\n#include "pipe"')
    project = plain_project(tmp_path / "p", files={"module.cpp": module, "answer.h": first})
    os.mkfifo(project / "pipe")

    def edit_once():
        """A compiler opens the pipe when it has just read the header."""
        for count in itertools.count():
            with (project / "pipe").open("w"):
                if count == 0:
                    write_files(project, {"answer.h": second})
            time.sleep(0.05)

    threading.Thread(target=edit_once, daemon=True).start()
    kiln("develop", project, python)
    assert (project / "answer.h").read_text() == second
    kiln("develop", write_files(project, {"answer.h": first}), python)
    assert printed(python) == first.split()[-1]
