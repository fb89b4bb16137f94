"""One index for every platform, with wheels that were built elsewhere."""

from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from support import artifacts as tiny
from torchkiln import formats
from torchkiln.cli import main
from torchkiln.host.torch_install import InstalledTorch
from torchkiln.index import tree
from torchkiln.index.describe import describe
from torchkiln.install import choose
from torchkiln.model.variant import Variant

LINUX, ARM = "manylinux_2_28_x86_64", "manylinux_2_28_aarch64"
BUILDS = {
    "cu130.torch2.11": (LINUX, ARM, "win_amd64"),
    "cpu.torch2.11": (LINUX, "macosx_14_0_arm64"),
    "rocm7.1.torch2.11": (LINUX,),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("platforms")
    for label, tags in BUILDS.items():
        for tag in tags:
            tiny.write_wheel(folder / "files", "a", f"1+{label}", {"a.py": ""}, tag=f"cp312-cp312-{tag}")
    dist = ["--dist", str(folder / "dist")]
    assert main(["index", *dist, "--add", str(folder / "files")]) == 0
    assert main(["publish", str(folder / "site"), *dist, "--allow-untested"]) == 0
    return folder / "site"


def test_a_page_lists_every_platform_of_one_variant(site):
    for label, tags in BUILDS.items():
        page = site / "whl/torch2.11" / label.partition(".torch")[0] / "index.html"
        assert all(tag in page.read_text() for tag in tags)
        assert page.read_text().count("sha256=") >= len(tags)
        assert not any(other in page.read_text() for other in BUILDS.keys() - {label})


@pytest.mark.parametrize(
    ("variant", "machine", "expected"),
    [
        ("cu130", "x86_64", [f"a-1+cu130.torch2.11-cp312-cp312-{LINUX}.whl"]),
        ("cu130", "aarch64", [f"a-1+cu130.torch2.11-cp312-cp312-{ARM}.whl"]),
        ("rocm7.1", "x86_64", [f"a-1+rocm7.1.torch2.11-cp312-cp312-{LINUX}.whl"]),
        ("rocm7.0", "x86_64", []),
        ("cpu", "aarch64", []),
        ("cu130", "win_amd64", ["a-1+cu130.torch2.11-cp312-cp312-win_amd64.whl"]),
        ("cu130", "win_arm64", []),
        ("cpu", "win_amd64", []),
        ("cpu", "macosx_14_5_arm64", ["a-1+cpu.torch2.11-cp312-cp312-macosx_14_0_arm64.whl"]),
        ("cpu", "macosx_26_0_arm64", ["a-1+cpu.torch2.11-cp312-cp312-macosx_14_0_arm64.whl"]),
        ("cpu", "macosx_13_6_arm64", []),
        ("cpu", "macosx_14_5_x86_64", []),
    ],
)
def test_install_chooses_by_platform(site, variant, machine, expected):
    torch = InstalledTorch(f"2.11.0+{variant}", "2.11", Variant.parse(variant), True, Path("torch"))
    target = choose.InstallTarget(
        "3.12", "2.36" if machine in ("x86_64", "aarch64") else None, machine, torch
    )
    verdicts = choose.judge(tree.artifacts(site), target, SpecifierSet())
    assert [one.artifact.file for one in verdicts if not one.objections] == expected


def test_a_rocm_wheel_with_no_label_is_adopted_as_stated(tmp_path):
    file = tiny.write_wheel(tmp_path, "a", "1", {"a.py": ""})
    stated = ["--variant", "ROCm6.4", "--torch", "2.9"]
    assert main(["index", "--dist", str(tmp_path / "dist"), "--add", str(file), *stated]) == 0
    assert [one.path for one in tree.artifacts(tmp_path / "dist")] == [f"whl/torch2.9/rocm6.4/{file.name}"]


@pytest.mark.parametrize("machine", ["x86_64", "aarch64", "win_amd64", "macosx_14_5_arm64"])
def test_a_conda_package_fits_only_its_own_platform(tmp_path, machine):
    package = describe(tiny.conda_package(tmp_path))
    objections = list(formats.of(package.format).objections(package, "3.9", None, machine))
    assert objections == ([] if machine == "x86_64" else ["for another platform, linux-64"])


@pytest.mark.parametrize(
    ("tag", "torch"), [(LINUX, "2.5"), (ARM, "2.6"), ("win_amd64", "2.7"), ("macosx_14_0_arm64", "2.8")]
)
def test_a_wheels_torch_is_the_one_that_it_requires_on_its_own_platform(tmp_path, tag, torch):
    markers = {
        "2.5": "platform_machine == 'x86_64'",
        "2.6": "platform_machine == 'aarch64'",
        "2.7": "sys_platform == 'win32' and platform_machine == 'AMD64'",
        "2.8": "platform_system == 'Darwin'",
    }
    pins = [f"Requires-Dist: torch=={release}.*; {marker}" for release, marker in markers.items()]
    assert describe(tiny.write_wheel(tmp_path, "a", "1+cpu", {}, pins, tag=f"py3-none-{tag}")).torch == torch
