"""pip and uv must take the torchvision and torchaudio that were built for the installed torch."""

from types import SimpleNamespace

import pytest

from support import artifacts as tiny
from support.torch_index import like_pytorchs, publish_companions
from support.users import User, plain_index
from torchkiln import settings
from torchkiln.formats import torches
from torchkiln.index import tree
from torchkiln.model import platforms
from torchkiln.model.platforms import LINUX_64, LINUX_AARCH64
from torchkiln.model.variant import Variant


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    publish_companions(folder / "pypi", folder / "whl")
    plain_index(folder / "pypi", tiny.torch_wheel(folder, "2.9.1+cu128", label_in_metadata=False))
    with like_pytorchs(folder) as server:
        yield SimpleNamespace(pypi=f"{server.url}/pypi", pytorch=server.index)


def builds(user):
    return [user.has(f"{name}.__version__") for name in ("torchvision", "torchaudio")]


@pytest.mark.parametrize(
    ("torch", "installer", "wanted"),
    [
        ("2.11.0+cu128", "pip", ["0.26.0+cu128", "2.11.0+cu128"]),
        ("2.11.0+cu128", "uv", ["0.26.0+cu128", "2.11.0+cu128"]),
        ("2.11.0+cu130", "pip", ["0.26.0+cu130", "2.11.0+cu130"]),
        ("2.8.0+cu128", "uv", ["0.23.0+cu128", "2.8.0+cu128"]),
        ("2.9.0+cpu", "uv", ["0.24.0+cpu", "2.9.0+cpu"]),
        ("2.14.1+cu130", "uv", ["0.29.1+cu130", "2.11.0+cu130"]),
        ("2.14.1+cu132", "uv", ["0.29.1+cu132", "2.11.1+cu132"]),
        ("2.16.0+cpu", "uv", ["0.29.2+cpu", "2.11.1+cpu"]),
    ],
)
def test_the_arguments_bring_the_builds_for_that_torch(
    world, tmp_path, monkeypatch, torch, installer, wanted
):
    monkeypatch.setenv("TORCHKILN_TORCH_INDEX", world.pytorch)
    version, variant = torch.split("+")
    names = ["TorchVision", "numpy", "torchaudio"]
    pins, pages = torches.companion_arguments(names, version, Variant.parse(variant), LINUX_64)
    user = User(tmp_path, world.pypi, torch)
    done = user.install(installer, *pins, *(word for page in pages for word in ("-f", page)))
    assert (builds(user), user.kept_torch()) == (wanted, True), done.stderr


def test_no_other_build_stands_in_while_the_index_is_off(world, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHKILN_REGISTRIES_ONLY", "1")
    pins, pages = torches.companion_arguments(["torchaudio"], "2.11.0", Variant.parse("cu128"), LINUX_64)
    assert pages == []
    assert (
        "torchaudio==2.11.0+cu128" in User(tmp_path, world.pypi, "2.11.0+cu128").install("uv", *pins).stderr
    )


@pytest.mark.parametrize(
    ("torch", "installer", "wanted"),
    [
        ("2.11.0+cu128", "pip", ["0.26.0+cu128", "2.11.0+cu128"]),
        ("2.11.0+cu130", "uv", ["0.26.0+cu130", "2.11.0+cu130"]),
        ("2.9.0+cpu", "pip", ["0.24.0+cpu", "2.9.0+cpu"]),
        ("2.9.0+cpu", "uv", ["0.24.0+cpu", "2.9.0+cpu"]),
    ],
)
def test_so_does_the_printed_command(world, tmp_path, torch, installer, wanted):
    version, variant = torch.split("+")
    needs = ["Requires-Dist: torchvision", "Requires-Dist: torchaudio"]
    tiny.add(tmp_path / "site", tiny.wheel(tmp_path, variant, version, headers=needs))
    line = tiny.install_lines(tree.artifacts(tmp_path / "site")[0], str(tmp_path / "site"))[-1]
    user = User(tmp_path / "user", world.pypi, torch)
    done = user.type(installer, line.replace(settings.PYTORCH_INDEX, world.pytorch))
    assert (builds(user), user.kept_torch()) == (wanted, True), done.stderr


@pytest.mark.parametrize(
    ("torch", "platform", "pin", "has_page"),
    [
        ("2.9.1+cu130", LINUX_AARCH64, "==0.24.1", True),
        ("2.10.0+cu130", LINUX_AARCH64, "==0.25.0+cu130", True),
        ("2.11.0+cu130", "Windows or macOS", "==0.26.0+cu130", True),
        ("2.11.0+cpu", "Windows or macOS", "===0.26.0", False),
    ],
)
def test_other_platforms_have_other_names(monkeypatch, torch, platform, pin, has_page):
    monkeypatch.setenv("TORCHKILN_TORCH_INDEX", "file:///whl")
    monkeypatch.setattr(platforms, "is_linux", lambda: platform == LINUX_AARCH64)
    version, variant = torch.split("+")
    row = LINUX_AARCH64 if platform == LINUX_AARCH64 else LINUX_64
    pins, pages = torches.companion_arguments(["torchvision"], version, Variant.parse(variant), row)
    assert (pins, bool(pages)) == ([f"torchvision{pin}"], has_page)
