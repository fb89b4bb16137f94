"""What a test environment holds beside torch."""

import zipfile

import pytest

from support import artifacts as tiny
from support.cells import cell_of
from support.servers import served
from support.torch_index import publish_torch, version_py
from support.users import plain_index
from torchkiln.store import cache
from torchkiln.toolchain import environments, torch


def wheel(folder, name, *requires):
    stem = f"{name.replace('-', '_')}-1.0"
    lines = [f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0", *(f"Requires-Dist: {r}" for r in requires)]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{stem}.dist-info/RECORD", "")
    return f"{name} @ {(folder / f'{stem}-py3-none-any.whl').as_uri()}"


def test_only_what_torch_supplies_is_left_out(tmp_path):
    user = wheel(tmp_path, "attention", "torch", "nvidia-cublas", "nvidia-ml-py")
    choice = torch.choose(cell_of("tests", "2.11.0", "cu130", "3.11").torch, "3.11", sibling=False)
    assert set(environments.requirements_layer(choice, [user]).versions()) == {"attention", "nvidia-ml-py"}


@pytest.mark.slow
def test_numpy_suits_the_glibc_that_its_torch_is_built_on():
    choice = torch.choose(cell_of("tests", "2.6.0", "cu124", "3.11").torch, "3.11", sibling=False)
    assert choice.build.glibc == "2.17"
    site = environments.requirements_layer(choice, ["numpy"]).site_packages
    assert "manylinux_2_17" in next(site.glob("numpy-2.*/WHEEL")).read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "wanted"), [("cpu", "0.14.1+cpu"), ("cu117", "0.14.1")])
def test_torchvision_comes_from_the_index_of_its_torch(tmp_path, monkeypatch, variant, wanted):
    def torchvision(version, torch):
        return tiny.write_wheel(
            tmp_path,
            "torchvision",
            version,
            {},
            [f"Requires-Dist: torch=={torch}"],
            tag="cp311-cp311-linux_x86_64",
        )

    torches = [
        tiny.torch_wheel(tmp_path, f"{one}+cu117", label_in_metadata=False) for one in ("1.13.1", "2.0.1")
    ]
    others = [tiny.write_wheel(tmp_path, name, "1", {}) for name in ("numpy", "typing_extensions")]
    user = tiny.write_wheel(tmp_path, "models", "1", {}, ["Requires-Dist: torchvision"])
    plain_index(
        tmp_path / "pypi",
        *torches,
        *others,
        user,
        torchvision("0.14.1", "1.13.1"),
        torchvision("0.15.2", "2.0.1"),
    )
    publish_torch(tmp_path / "whl", "1.13.1+cpu", files=version_py("1.13.1+cpu", None), requires=())
    plain_index(tmp_path / "whl/cpu", torchvision("0.14.1+cpu", "1.13.1"), torchvision("0.15.2+cpu", "2.0.1"))
    monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path / "cache"))
    with served(tmp_path) as url:
        monkeypatch.setenv("PIP_INDEX_URL", f"{url}/pypi")
        monkeypatch.setenv("TORCHKILN_TORCH_INDEX", f"{url}/whl")
        choice = torch.choose(cell_of("tests", "1.13.1", variant, "3.11").torch, "3.11", sibling=False)
        assert environments.requirements_layer(choice, ["models"]).versions()["torchvision"] == wanted
    cache.remove_tree(tmp_path / "cache")
