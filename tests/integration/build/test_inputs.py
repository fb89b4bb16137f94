"""What a build reads decides its bytes, and nothing else does."""

import fcntl
import json
import re
import subprocess
import time
import zipfile
from pathlib import Path

import pytest

from support.command import FOR_OLD_CPU, OLD_TORCH, command, torchkiln
from support.files import contents, write_files
from support.git import commit_all, git
from support.projects import MODULE, plain_project
from support.wheels import member, only_wheel, record_of, run_installed
from torchkiln import settings
from torchkiln.index import tree
from torchkiln.inject import resources

QUICK = (*FOR_OLD_CPU, "--no-test")


def build(project, *words, status=0, **variables):
    dist = ("--dist", project.parent / "dist")
    return torchkiln("build", project, *QUICK, *dist, *words, status=status, **variables)


def holds(folder, text):
    return text.encode() in member(only_wheel(folder / "dist"), ".so")


def build_id(folder):
    (artifact,) = tree.artifacts(folder / "dist")
    return artifact.build_id


def test_stray_files_change_neither_the_bytes_nor_what_is_published(tmp_path):
    project = plain_project(tmp_path / "project", files={"tiny/unique.py": f"# {tmp_path}\n"})
    torchkiln("build", *FOR_OLD_CPU, cwd=project)
    torchkiln("publish", tmp_path / "site", cwd=project)
    before = only_wheel(project / "dist").read_bytes()

    write_files(project, dict.fromkeys(("results.json", "build.log", "tiny/.DS_Store", "setup.py~"), "x"))
    assert " unchanged " in torchkiln("build", *FOR_OLD_CPU, cwd=project).stdout

    strays = ("NOTES.md", "scratch.py", "old.cu", "plots/a.csv", "tiny/debug.txt", "tests/test_new.py")
    write_files(project, dict.fromkeys(strays, "x = 1"))
    done = torchkiln("build", *FOR_OLD_CPU, cwd=project)
    assert " unchanged " in done.stdout
    assert only_wheel(project / "dist").read_bytes() == before
    torchkiln("publish", tmp_path / "site", cwd=project)
    left = torchkiln("matrix", *FOR_OLD_CPU[:6], "--skip-published", tmp_path / "site", "--json", cwd=project)
    assert json.loads(left.stdout)["cells"] == []

    said = torchkiln("build", *FOR_OLD_CPU, "--rebuild", "--timings", cwd=project).stdout
    assert " unchanged " in said and "of which 0 came from ccache" in said


def test_a_file_that_no_script_names_still_counts_once_it_is_used(tmp_path):
    module = f"#define IN(name) #name\n#include IN(deep/text.def)\n{MODULE}"
    files = {"module.cpp": module, "deep/text.def": 'const char* t = "first";', "tiny/table.bin": "1"}
    project = plain_project(tmp_path / "project", files=files, package_data={"tiny": ["*.bin"]})
    seen = set()
    for change in ({}, {"tiny/table.bin": "2"}, {"deep/text.def": 'const char* t = "second";'}):
        build(write_files(project, change))
        seen.add(build_id(tmp_path))
    assert holds(tmp_path, "second")
    assert member(only_wheel(tmp_path / "dist"), "table.bin") == b"2"
    assert len(seen) == 3


def test_files_outside_the_source_are_inputs(tmp_path):
    def archive(text):
        write_files(outside, {"part.c": f'const char* part = "{text}";'})
        subprocess.run("cc -c -fPIC part.c && ar rc libpart.a part.o", shell=True, cwd=outside, check=True)

    outside = write_files(
        tmp_path / "outside",
        {
            "forced.h": '#include "inner.h"\n',
            "inner.h": 'const char* inner = "inner-1";',
            "late/found.h": 'const char* found = "found-1";',
            "setting": "setting-1",
        },
    )
    archive("part-1")
    module = "#include <found.h>\nextern const char* part;\nconst char* uses[] = {part, SETTING};\n" + MODULE
    prelude = f"""options["define_macros"] = [("SETTING", '"%s"' % open("{outside}/setting").read())]
options["libraries"] = ["part"]"""
    project = plain_project(tmp_path / "project", prelude=prelude, files={"module.cpp": module})
    flags = f"CPPFLAGS=-include {outside}/forced.h -I{outside}/early -isystem {outside}/late"
    words = ("--env", flags, "--env", f"LDFLAGS=-L{outside}")
    build(project, *words)
    first = build_id(tmp_path)
    (outside / "inner.h").touch()
    write_files(outside, {"late/unread.h": ""})
    assert " unchanged " in build(project, *words).stdout
    for name, text, change in (
        ("inner.h", "inner-2", 'const char* inner = "inner-2";'),
        ("early/found.h", "found-2", 'const char* found = "found-2";'),
        ("setting", "setting-2", "setting-2"),
        ("libpart.a", "part-2", None),
    ):
        write_files(outside, {name: change}) if change else archive(text)
        build(project, *words)
        assert holds(tmp_path, text)
    assert build_id(tmp_path) != first
    assert str(outside) not in json.dumps(record_of(only_wheel(tmp_path / "dist")))


GIT_PRELUDE = """
import subprocess
def ask(*words):
    return subprocess.check_output(["git", *words], text=True).strip()
version = ask("describe", "--tags", "--abbrev=0")[1:]
facts = [ask("describe", "--tags", "--dirty"), ask("rev-parse", "HEAD"), ask("config", "--list", "--local")]
open("tiny/facts.py", "w").write(repr(facts))
"""


def test_a_script_sees_gits_history_and_none_of_its_credentials(tmp_path):
    files = {".gitignore": "local_*\n", "tiny/local_keys.py": "", "tracked.so": ""}
    project = plain_project(tmp_path / "top/python", prelude=GIT_PRELUDE, files=files)
    commit = commit_all(project.parent)
    git(project, "tag", "v2.5")
    git(project, "remote", "add", "origin", "https://me:hunter/2@host.invalid/tiny.git")
    git(project, "config", "http.extraheader", "Authorization: hunter3")
    before = contents(project.parent / ".git")
    assert "left out: tiny/local_keys.py" in build(project).stdout
    wheel = only_wheel(project.parent / "dist")
    assert wheel.name.startswith("tiny-2.5+")
    facts = member(wheel, "facts.py").decode()
    assert facts.startswith(f"['v2.5', '{commit}'")
    assert "https://host.invalid/tiny.git" in facts
    assert "hunter" not in facts
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if "local_keys" in name]
    assert contents(project.parent / ".git") == before

    assert " unchanged " in build(write_files(project, {"tiny/local_more.py": ""})).stdout
    git(project, "tag", "-a", "v2.6", "-m", "next")
    build(write_files(project, {"answer.h": "#define ANSWER 1\n"}))
    (wheel,) = project.parent.glob("dist/whl/cpu/tiny-2.6+*.whl")
    assert b"'v2.6-dirty'" in member(wheel, "facts.py")


@pytest.mark.parametrize("cloned", [False, True])
def test_setuptools_scm_finds_the_version_and_the_data_files(tmp_path, cloned):
    pyproject = """
[build-system]
requires = ["setuptools>=64", "setuptools-scm"]
[project]
name = "tiny"
dynamic = ["version"]
[tool.setuptools_scm]
"""
    files = {"pyproject.toml": pyproject, "tiny/table.txt": "rows"}
    project = plain_project(tmp_path / "project", prelude="version = None", files=files)
    commit_all(project)
    git(project, "tag", "v3.0")
    commit_all(project)
    recipe = f'name = "tiny"\n[source]\ngit = "{project.as_uri()}"\nrev = "main"\n'
    build(write_files(tmp_path / "recipe", {"recipe.toml": recipe}) if cloned else project)
    assert only_wheel(tmp_path / "dist").name.startswith("tiny-3.1.dev1+cpu")
    assert member(only_wheel(tmp_path / "dist"), "table.txt") == b"rows"


def test_masked_values_reach_no_record_log_or_error(tmp_path):
    module = "#ifdef BREAK\nint key = LICENSE_KEY;\n#endif\n" + MODULE
    project = plain_project(tmp_path / "project", prelude="print(os.environ)", files={"module.cpp": module})
    flags = "CPPFLAGS=-O2 -DLICENSE_KEY=sesame_opens"
    words = ("--env", "DB_PASS=tr0ub4dor", "--env", "FORCE_CUDA=0", "--env")
    failed = build(project, *words, f"{flags} -DBREAK", status=1)
    log = Path(failed.stderr.partition("full log: ")[2].splitlines()[0]).read_text()
    assert "was not declared" in failed.stderr
    assert "-DLICENSE_KEY=****" in log
    done = build(project, *words, flags)
    assert record_of(only_wheel(tmp_path / "dist"))["flags"] == {
        "CPPFLAGS": "-O2 -DLICENSE_KEY=****",
        "DB_PASS": "****",
        "FORCE_CUDA": "0",
    }
    stored = b"".join(contents(tmp_path / "dist").values()).decode("latin-1")
    assert not re.search("sesame|tr0ub4dor", log + failed.stderr + done.stdout + done.stderr + stored)


def test_a_build_says_how_far_it_is_and_when_it_only_waits(tmp_path):
    project = plain_project(tmp_path / "project", files={"answer.h": f"#define ANSWER {time.time_ns()}\n"})
    line = settings.cache_dir() / "jobs" / resources.boot() / "core-line97"
    line.parent.mkdir(parents=True, exist_ok=True)
    with line.open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        words = ["env", "MAX_JOBS=97", *command("build", project, *QUICK)]
        with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as child:
            said = next((text for text in child.stderr if " files" in text), "")
            fcntl.flock(turn, fcntl.LOCK_UN)
            child.stderr.read()
    assert "0 of 1 files, waiting for a job slot" in said
    assert child.returncode == 0


def test_an_odd_or_computed_name_gives_no_warning(tmp_path):
    project = plain_project(tmp_path / "checkout")
    setup = (project / "setup.py").read_text().replace('name="tiny"', 'name="My." + "Odd_Name"')
    (project / "setup.py").write_text(setup.replace('name="My."', 'license="MIT", name="My."'))
    assert "warning" not in build(project).stderr
    write_files(project, {"recipe.toml": 'name = "My.Odd_Name"'})
    assert "warning" not in build(project).stderr
    write_files(project, {"recipe.toml": 'name = "other"'})
    assert "the recipe is named other" in build(project).stderr


@pytest.mark.parametrize("name", ["my cache", "a%20b", "a#b", "a:b"])
@pytest.mark.parametrize("words", [QUICK, ("--format", "conda", *FOR_OLD_CPU)])
def test_a_cache_that_compilers_cannot_use_is_refused_before_any_download(tmp_path, name, words):
    project = plain_project(tmp_path / "project")
    done = torchkiln("build", project, *words, status=2, cwd=tmp_path, TORCHKILN_CACHE=tmp_path / name)
    assert "TORCHKILN_CACHE" in done.stderr
    assert not (tmp_path / name / "entries").exists()


def test_code_for_numpy_1_is_kept_from_numpy_2(tmp_path):
    module = MODULE.replace("{ return PyModule_Create", "{ import_array(); return PyModule_Create")
    files = {"module.cpp": "#include <Python.h>\n#include <numpy/arrayobject.h>\n" + module}
    prelude = "import numpy; options['include_dirs'] = [numpy.get_include()]"
    project = plain_project(tmp_path / "project", prelude=prelude, files=files, install_requires=["numpy"])
    assert "so it requires numpy<2" in build(project).stdout
    wheel = only_wheel(tmp_path / "dist")
    assert b"Requires-Dist: numpy<2\n" in member(wheel, "/METADATA")
    assert run_installed(wheel, tmp_path / "env", "import tiny", **OLD_TORCH).returncode == 0


@pytest.mark.parametrize(("setuptools", "is_there"), [(">=70,<82", True), (">=82", False)])
def test_an_old_torch_hides_neither_pkg_resources_nor_its_absence(tmp_path, setuptools, is_there):
    prelude = f"""
import torch.utils.cpp_extension
try:
    import pkg_resources
except ImportError:
    assert not {is_there}
else:
    assert {is_there} and pkg_resources.get_distribution("torch").version.startswith("1.12")
"""
    files = {"pyproject.toml": f'[build-system]\nrequires = ["setuptools{setuptools}"]\n'}
    assert " built " in build(plain_project(tmp_path / "project", prelude=prelude, files=files)).stdout


@pytest.mark.parametrize(
    ("prelude", "files", "said"),
    [
        ("open('../README.md')", {}, 'subdirectory = "FOLDER"'),
        ("import pathlib; (pathlib.Path(__file__).resolve().parents[1] / 'A').read_text()", {}, "reads ../A"),
        ("import subprocess; subprocess.run(['protogen'])", {}, '"protogen" to `requires`'),
        ("import subprocess; subprocess.run('protogen', shell=True, check=True)", {}, "runs protogen"),
        ("import subprocess; subprocess.run(['nvidia-smi'])", {}, "runs nvidia-smi, which a CPU build lacks"),
        ("import subprocess; subprocess.check_call(['git', 'describe'])", {}, "the source is no checkout"),
        ("", {".gitignore": "answer.h\n"}, 'include = [".", "answer.h"]'),
        ("options['libraries'] = ['absent']", {}, "the library absent is in neither"),
    ],
)
def test_a_script_that_needs_more_than_its_source_is_told_what_to_do(tmp_path, prelude, files, said):
    project = plain_project(tmp_path / "project", prelude=prelude, files=files)
    if files:
        commit_all(project)
    assert said in build(project, status=1).stderr
