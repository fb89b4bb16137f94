"""Cells, labels and pages: for the stable ABI, for a nightly, and as a recipe spells them."""

from pathlib import Path

import pytest

from support import artifacts as tiny
from support.servers import served
from support.users import User, plain_index
from torchkiln.formats import wheel
from torchkiln.model.label import Label
from torchkiln.model.variant import Variant
from torchkiln.model.versions import torch_version

pytestmark = pytest.mark.usefixtures("scratch")
CU130 = Variant.parse("cu130")


@pytest.fixture
def cells(kiln):
    def run(tables, *selectors):
        Path("recipe.toml").write_text(f'name = "x"\nsource.path = "."\n{tables}')
        answer = kiln("matrix", "--json", *selectors).json
        if "error" in answer:
            return f"{answer['error']}; {answer['fix']}"
        return [
            f"{one['torch']} {one['variant']} {one['python']} {one.get('stable_abi')}"
            for one in answer["cells"]
        ]

    return run


def test_a_stable_recipe_has_one_cell_for_each_variant_and_python(cells):
    recipe = """build.torch-abi = "Stable"
        [[matrix]]
        torch = ["2.9", "2.10", "2.12", "2.16"]
        variants = ["cu130", "cu132"]
        python = ["3.11", "3.15"]"""
    assert cells(recipe) == [
        "2.9.1 cu130 3.11 None",
        "2.10.0 cu130 3.11 True",
        "2.12.1 cu132 3.11 True",
        "2.16.0 cu132 3.15 True",
    ]
    assert cells(recipe, "--cell", "x-torch2.13.0-cpu-py3.11-linux-64-wheel") == ["2.13.0 cpu 3.11 True"]


@pytest.mark.parametrize(
    ("template", "version", "stable", "text"),
    [
        ("pt{torch_digits}{variant}", "2.11.0", False, "pt211cu130"),
        ("{cuda_major}torch{torch}cxx11abi{cxx11_abi}", "2.11.0", False, "cu13torch2.11cxx11abitrue"),
        ("{variant}-torch_{torch}", "2.10.0", True, "cu130.torch.2.10.stable"),
        ("pt{torch_digits}{variant}", "2.12.0.dev20260101", False, "pt212cu130.torch2.12.0.dev20260101"),
    ],
)
def test_a_template_gives_the_local_version(template, version, stable, text):
    assert Label.of(CU130, version, stable).spelled(template, True) == text


@pytest.mark.parametrize(
    ("label", "complaint"),
    [
        ("{cuda_major}torch{torch}", "build.label gives both +cu12torch2.10"),
        ("{variant}", "build.label gives both +cu126"),
        ("cu126.{variant}.torch{torch}", "would be untrue"),
        ("{variant}.torch{torch}.stable", "would be untrue"),
        ("{variant}+{torch}", "does not give a local version"),
        ("{variant}.{torch_full}", "unknown field"),
    ],
)
def test_a_label_that_collides_or_lies_is_refused_whichever_cell_is_asked_for(cells, label, complaint):
    recipe = (
        f'build.label = "{label}"\nmatrix = [{{torch = ["2.10", "2.11"], variants = ["cu126", "cu128"]}}]'
    )
    assert complaint in cells(recipe, "--torch", "2.11", "--variant", "cu126")


@pytest.mark.parametrize(
    ("reported", "version"),
    [
        ("2.11.0+cu130", "2.11.0"),
        ("2.5.1.post303", "2.5.1"),
        ("2.1.0+cpu.cxx11.abi", "2.1.0"),
        ("2.12.0.dev20260101+cu130", "2.12.0.dev20260101"),
        ("2.8.0a0+5228986c39.nv25.06", "2.8.0a0+5228986c39.nv25.6"),
        ("2.6.0+debian", "2.6.0+debian"),
    ],
)
def test_only_a_vendors_mark_stays_in_a_version(reported, version):
    assert torch_version(reported) == version


@pytest.fixture
def dist():
    for torch, stable in (
        ("2.10.0", True),
        ("2.10.0", False),
        ("2.12.0", False),
        ("2.13.0.dev20260101", False),
    ):
        tiny.add(Path("dist"), tiny.wheel(Path(), "cu130", torch, stable_abi=stable, cxx11_abi=True))
    return Path("dist").absolute()


@pytest.mark.parametrize(
    ("torch", "page", "label"),
    [
        ("2.10.0", "2.10", "torch2.10"),
        ("2.11.0", "2.11", "torch2.10.stable"),
        ("2.12.1", "2.12", "torch2.12"),
        ("2.13.0", "2.13", "torch2.10.stable"),
        ("2.19.0", "2.19", "torch2.10.stable"),
        ("2.13.0.dev20260101", "2.13.0.dev20260101", "torch2.13.0.dev20260101"),
    ],
)
def test_pip_and_install_take_the_exact_build_first_and_else_the_stable_one(
    dist, kiln, tmp_path, torch, page, label
):
    plain_index(tmp_path / "pypi")
    with served(tmp_path / "pypi") as pypi:
        user = User(tmp_path / "user", pypi, f"{torch}+cu130")
        done = user.install("uv", "tiny", "-f", dist / f"whl/torch{page}/cu130/index.html")
    assert (user.has(), user.kept_torch()) == (f"cu130.{label}", True), done.stderr
    chosen = kiln(
        "install", "tiny", "--index", dist, "--interpreter", user.python, "--dry-run", "--json"
    ).json
    assert chosen["chosen"]["version"] == f"0.1.0+cu130.{label}"


def test_no_page_is_written_for_a_torch_that_has_no_build(dist):
    assert not list(dist.glob("whl/torch2.9")) and not list(dist.glob("whl/*/cu132"))


def test_a_free_threaded_wheel_is_for_that_python_alone(kiln):
    artifact = tiny.add(Path("dist"), tiny.wheel(Path(), "cpu", "2.11.0", python="3.14t"))
    fits = {
        python: not any(wheel.objections(artifact, python, "2.28", "x86_64")) for python in ("3.14", "3.14t")
    }
    assert (fits, wheel.pythons(artifact)) == ({"3.14": False, "3.14t": True}, ("3.14t",))
