"""What a test environment holds beside torch."""

import sys
import zipfile

import pytest

from support import artifacts as tiny
from support.cells import cell_of
from support.servers import dead_url
from support.torch_index import (
    like_pytorchs,
    link,
    publish_companions,
    publish_nightly,
    publish_torch,
    version_py,
)
from support.users import PYTHON, plain_index
from torchkiln.errors import Unavailable
from torchkiln.model.variant import Variant
from torchkiln.store import cache
from torchkiln.toolchain import environments, layers, torch
from torchkiln.upstream import offers
from torchkiln.upstream.builds import Upstream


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


NIGHTLY = "2.18.0.dev20261220"


@pytest.fixture
def indexes(tmp_path, pauses):
    """Mocks of PyPI and of PyTorch's index, with a cache of their own that borrows the real Python."""
    folder, python = tmp_path, layers.python(PYTHON)
    tag = "{0}-{0}-linux_x86_64".format(f"cp{PYTHON.replace('.', '')}")
    released = {"2.8.0": "cu128", "2.11.0": "cu130", "2.14.1": "cu130", "2.16.0": "cu132"}
    models = [f"Requires-Dist: {name}" for name in ("torch", "torchvision", "torchaudio")]
    plain_index(
        folder / "pypi",
        *(
            tiny.torch_wheel(
                folder, "+".join(one), label_in_metadata=False, requires=["triton==3.8"], tag=tag
            )
            for one in released.items()
        ),
        tiny.write_wheel(folder, "numpy", "1", {}),
        tiny.write_wheel(folder, "triton", "3.8", {}),
        tiny.write_wheel(folder, "models", "1", {}, models),
    )
    publish_companions(folder / "pypi", folder / "whl")
    publish_nightly(folder / "whl", f"{NIGHTLY}+cu132")
    for version in ("2.11.0+cu128", "2.14.1+cpu", "2.16.0+cpu", "2.11.0+cu126", "2.14.1+cu132"):
        link(tiny.torch_wheel(folder / "whl" / version.partition("+")[2], version, tag=tag))
    with like_pytorchs(folder) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(layers, "python", lambda *_: python)
        patch.setenv("TORCHKILN_CACHE", str(folder / "cache"))
        patch.setenv("TORCHKILN_TORCH_INDEX", server.index)
        patch.setenv("PIP_INDEX_URL", f"{server.url}/pypi")
        patch.setenv("PIP_CONFIG_FILE", "/dev/null")
        patch.delenv("PIP_FIND_LINKS", raising=False)
        server.root = folder / "whl"
        yield server
    cache.remove_tree(folder / "cache")


def choice_of(name):
    version, variant = name.split("+")
    return torch.choose(Upstream().require(version, Variant.parse(variant)), PYTHON, sibling=False)


@pytest.mark.parametrize(
    ("name", "vision", "audio"),
    [
        ("2.8.0+cu128", "0.23.0", "2.8.0"),
        ("2.11.0+cu128", "0.26.0+cu128", "2.11.0+cu128"),
        ("2.11.0+cu130", "0.26.0", "2.11.0"),
        ("2.14.1+cu130", "0.29.1", "2.11.0"),
        ("2.16.0+cpu", "0.29.2+cpu", "2.11.1+cpu"),
        (f"{NIGHTLY}+cu132", "0.29.2+cu132", "2.11.1+cu132"),
    ],
)
def test_torchvision_and_torchaudio_are_the_builds_for_the_cells_torch(indexes, name, vision, audio):
    found = environments.requirements_layer(choice_of(name), ["models"]).versions()
    assert found == {"models": "1", "torchvision": vision, "torchaudio": audio}


def test_pypis_build_never_stands_in_for_one_that_the_index_lacks(indexes):
    with pytest.raises(Unavailable, match=r"has no torchaudio 2\.11\.0"):
        environments.requirements_layer(choice_of("2.11.0+cu126"), ["torchaudio"])


def test_a_nightly_gets_the_triton_of_its_own_index(indexes):
    layer = environments.requirements_layer(choice_of(f"{NIGHTLY}+cu132"), ["triton", "models"])
    assert layer.versions()["triton"] == "3.9.0+git1a2b3c4d"


def test_each_release_candidate_and_then_the_release_is_fetched_afresh(indexes):
    def publish(folder, commit):
        (indexes.root / folder / "torch/index.html").unlink(missing_ok=True)
        files = version_py("2.17.0+cu132", "13.2") | {"torch/commit": commit}
        publish_torch(indexes.root, "2.17.0+cu132", PYTHON, files, folder=folder, requires=())

    for folder, commit in (("test/cu132", "rc1"), ("test/cu132", "rc2"), ("cu132", "final")):
        publish(folder, commit)
        if commit == "final":
            tiny.torch_wheel(indexes.root / "../pypi/torch", "2.17.0+cu134", label_in_metadata=False)
        choice = choice_of("2.17.0rc1+cu132")
        assert (torch.fetch(choice).site_packages / "torch/commit").read_text() == commit
        used = [one.used for one in choice.substitutions(choice.build)]
        assert used == ([] if commit == "final" else ["2.17.0+cu132 (release candidate)"])
        assert environments.requirements_layer(choice, ["models"]).versions()["torchvision"] == "0.29.2+cu132"


def test_a_mirror_also_serves_the_files_that_its_pages_link_on_pytorchs_second_host(indexes, monkeypatch):
    monkeypatch.setattr(offers, "PYTORCH_FILES", f"{indexes.files.url}/whl")
    indexes.files.paths.clear()
    layer = environments.requirements_layer(choice_of("2.14.1+cpu"), ["torchvision"])
    assert (layer.versions(), indexes.files.paths) == ({"torchvision": "0.29.1+cpu"}, [])


@pytest.mark.parametrize("setting", ["PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"])
def test_a_dead_source_of_pips_is_passed_over(indexes, monkeypatch, setting):
    monkeypatch.setenv(setting, dead_url())
    solved = layers.run_uv(["pip", "compile", "--python", sys.executable, "-"], stdin="numpy")
    assert "numpy==1" in solved
