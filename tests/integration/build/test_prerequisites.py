"""Recipes that need each other."""

import io
import json
import subprocess
import tarfile

import pytest

from support import artifacts as tiny
from support.cells import cell_of
from support.command import FOR_CPU, torchkiln
from support.files import write_files
from support.projects import MODULE
from support.torch_index import environment_with_real_torch
from torchkiln.errors import Failed
from torchkiln.toolchain import environments, torch

SETUP = """
from setuptools import Extension, setup
{prelude}
setup(
    name="{name}", version="1.0", packages=["{name}"], install_requires={requires},
    ext_modules=[Extension("{name}_native", ["module.cpp"])],
)
"""


def add_recipe(folder, name, *, requires=(), imports=(), tables="", prelude=""):
    """Its `total()` is 1, plus that of each package that it imports."""
    total = " + ".join(["answer()", *(f"__import__('{other}').total()" for other in imports)])
    files = {
        "recipe.toml": f'name = "{name}"\n{tables}',
        "setup.py": SETUP.format(name=name, requires=list(requires), prelude=prelude),
        "module.cpp": MODULE.replace("tiny_native", f"{name}_native"),
        "answer.h": "#define ANSWER 1\n",
        f"{name}/__init__.py": f"from {name}_native import answer\ntotal = lambda: {total}\ntotal()\n",
    }
    write_files(folder / "recipes" / name, files)


def chain(folder):
    add_recipe(folder, "kilnbase")
    add_recipe(folder, "kilnmid", requires=["kilnbase>=1"], imports=["kilnbase"])
    add_recipe(folder, "kilntop", imports=["kilnmid"], tables='[build]\ninstall-requires = "KilnMid"')


def wheels(folder):
    return sorted(file.name.partition("-")[0] for file in folder.glob("dist/whl/*/*.whl"))


@pytest.mark.slow
def test_requirements_are_built_first_and_reach_every_test(tmp_path):
    chain(tmp_path)
    done = torchkiln("build", "kilntop", *FOR_CPU, cwd=tmp_path)
    assert wheels(tmp_path) == ["kilnbase", "kilnmid", "kilntop"]
    assert done.stdout.count("tests passed:  level import") == 3
    torchkiln("test", "kilntop", *FOR_CPU[:-2], cwd=tmp_path)

    torchkiln("test", "kilntop", *FOR_CPU[:-2], "--bundle", "bundle", cwd=tmp_path)
    host = environment_with_real_torch(tmp_path / "host", "2.11.0+cu130")
    subprocess.run([host, "bundle/run.py", "--out", "results.json"], cwd=tmp_path, check=True)
    assert [one["outcome"] for one in json.loads((tmp_path / "results.json").read_bytes())["results"]] == [
        "passed"
    ]

    torchkiln("build", "kilntop", *FOR_CPU, "--dist", "other", "--no-test", cwd=tmp_path)
    for file in tmp_path.glob("other/whl/*/kilnmid*.whl"):
        file.unlink()
    torchkiln("index", "--dist", "other", cwd=tmp_path)
    done = torchkiln("test", "kilntop", *FOR_CPU[:-2], "--dist", "other", cwd=tmp_path, status=1)
    assert "run `torchkiln build kilnmid`" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_install_brings_the_requirements_along(tmp_path, installer):
    chain(tmp_path)
    python = environment_with_real_torch(tmp_path / "my env", "2.11.0")
    options = ("--interpreter", python, "--variant", "cpu", "--installer", installer)
    done = torchkiln("install", "kilntop", *options, cwd=tmp_path)
    assert "which it requires" in done.stdout
    assert subprocess.check_output([python, "-c", "import kilntop; print(kilntop.total())"]) == b"3\n"


@pytest.mark.slow
def test_a_build_requirement_is_there_for_setup_py_and_its_change_rebuilds(tmp_path):
    add_recipe(tmp_path, "kilnbase")
    prelude = "import kilnbase; open('answer.h', 'w').write(f'#define ANSWER {kilnbase.total() + 10}')"
    add_recipe(tmp_path, "kilntop", prelude=prelude, tables='[build]\nrequires = "kilnbase"')
    for value in (1, 2):
        (tmp_path / "recipes/kilnbase/answer.h").write_text(f"#define ANSWER {value}\n")
        checked = f"import kilntop_native\nassert kilntop_native.answer() == {value + 10}\n"
        (tmp_path / "recipes/kilntop/kilntop/__init__.py").write_text(checked)
        done = torchkiln("build", "kilntop", *FOR_CPU, cwd=tmp_path)
        assert done.stdout.count(" built ") == 2


@pytest.mark.parametrize("named", [["kilna"], ["kilna", "kilnb"]])
def test_a_circle_is_refused_before_any_compile(tmp_path, named):
    add_recipe(tmp_path, "kilna", tables='[build]\nrequires = "kilnb"')
    add_recipe(tmp_path, "kilnb", tables='[build]\ninstall-requires = "kilna"')
    done = torchkiln("build", *named, *FOR_CPU, cwd=tmp_path, status=2)
    assert (
        "need each other: kilnb -> kilna -> kilnb" in done.stderr or "kilna -> kilnb -> kilna" in done.stderr
    )
    assert "compile" not in done.stderr and wheels(tmp_path) == []


def test_a_version_that_the_shipped_recipe_does_not_build_is_refused(tmp_path):
    add_recipe(tmp_path, "kilntop", tables='[build]\ninstall-requires = "torch_scatter>=99"')
    done = torchkiln("build", "kilntop", *FOR_CPU, cwd=tmp_path, status=1)
    assert "requires torch_scatter>=99, and the recipe for that builds 2.1.2" in done.stderr


@pytest.fixture
def choice():
    return torch.choose(cell_of("tests", "2.11.0", "cu130", "3.11").torch, "3.11", sibling=False)


def sdist(folder, script, requires):
    files = {"setup.py": script, "pyproject.toml": f"[build-system]\nrequires = {requires}\n"}
    with tarfile.open(folder / "stranger-1.0.tar.gz", "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"stranger-1.0/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return f"stranger @ {(folder / 'stranger-1.0.tar.gz').as_uri()}"


@pytest.mark.parametrize("requires", [["setuptools"], ["setuptools", "torch"]])
def test_an_extensions_sdist_is_not_compiled_by_accident(tmp_path, choice, requires):
    with pytest.raises(Failed, match="stranger has no wheel, and would have to be compiled against torch"):
        environments.requirements_layer(choice, [sdist(tmp_path, "import torch", requires)])


def test_a_pure_sdist_is_still_built(tmp_path, choice):
    script = "import setuptools; setuptools.setup(name='stranger', version='1.0')"
    layer = environments.requirements_layer(choice, [sdist(tmp_path, script, ["setuptools"])])
    assert layer.versions() == {"stranger": "1.0"}


@pytest.mark.parametrize(("function", "fits"), [("GetCPUAllocator", True), ("added_later", False)])
def test_a_prebuilt_extension_must_fit_the_torch(tmp_path, binaries, choice, function, fits):
    (tmp_path / "a.cpp").write_text(
        f"namespace c10 {{ void* {function}(); }} void* use() {{ return c10::{function}(); }}"
    )
    c10 = torch.fetch(choice).site_packages / "torch/lib/libc10.so"
    subprocess.run(
        [binaries.gxx, "-shared", "-fPIC", "a.cpp", "-Wl,--no-as-needed", c10, "-o", "a.so"],
        cwd=tmp_path,
        check=True,
    )
    file = tiny.write_wheel(
        tmp_path / function, "stranger", "1.0", {"a.so": (tmp_path / "a.so").read_bytes()}
    )
    if fits:
        assert environments.requirements_layer(choice, [f"stranger @ {file.as_uri()}"]).versions()
    else:
        with pytest.raises(
            Failed, match=r"stranger 1\.0 was built for another torch: .* lacks .*added_later"
        ):
            environments.requirements_layer(choice, [f"stranger @ {file.as_uri()}"])
