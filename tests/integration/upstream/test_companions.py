"""pip and uv must take the torchvision and torchaudio that were built for the installed torch."""

from types import SimpleNamespace

import pytest

from support import artifacts as tiny
from support.servers import served
from support.torch_index import like_pytorchs, publish_companions
from support.users import User, plain_index
from torchkiln import settings
from torchkiln.cli import main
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
    tiny.write_wheel(folder / "pypi/torch-helper", "torch-helper", "1", {"helper.py": ""})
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
def test_so_does_the_printed_command_if_only_a_requirement_brings_them(
    world, tmp_path, torch, installer, wanted
):
    user = User(tmp_path / "user", world.pypi, torch)
    done = user.type(installer, printed(tmp_path, torch, "timm", world.pytorch))
    assert (builds(user), user.kept_torch()) == (wanted, True), done.stderr


def printed(folder, torch, requirement, pytorch):
    version, variant = torch.split("+")
    site = folder / "it's a site"
    tiny.add(site, tiny.wheel(folder, variant, version, headers=[f"Requires-Dist: {requirement}"]))
    line = tiny.install_lines(tree.artifacts(site)[0], str(site))[-1]
    return line.replace(settings.PYTORCH_INDEX, pytorch)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_pypis_build_does_not_meet_the_command_for_another_variant(world, tmp_path, installer):
    line = printed(tmp_path, "2.9.1+cpu", "timm", world.pytorch)
    user = User(tmp_path / "user", world.pypi, "2.9.1+cpu")
    cut_off = user.type(installer, line.replace(world.pytorch, f"{world.pytorch}/forbidden"))
    assert cut_off.returncode and builds(user) == [None, None]
    user.install(installer, "timm")
    assert builds(user)[0] == "0.24.1+cu128"
    done = user.type(installer, line)
    assert (builds(user), user.kept_torch()) == (["0.24.1+cpu", "2.9.1+cpu"], True), done.stderr


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize(("requirement", "label"), [("timm", None), ("torch-helper", "cpu.torch2.9")])
def test_another_patch_stays_and_stops_only_what_needs_them(world, tmp_path, installer, requirement, label):
    user = User(tmp_path / "user", world.pypi, "2.9.0+cpu")
    done = user.type(installer, printed(tmp_path, "2.9.1+cpu", requirement, world.pytorch))
    assert (user.has(), builds(user), user.kept_torch()) == (label, [None, None], True), done.stderr


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_published_index_serves_the_constraints(world, tmp_path, installer):
    tiny.add_tested(tmp_path / "dist", tiny.wheel(tmp_path, "cpu", "2.9.1", headers=["Requires-Dist: timm"]))
    for _ in range(2):
        assert main(["publish", str(tmp_path / "site"), "--dist", str(tmp_path / "dist")]) == 0
    user = User(tmp_path / "user", world.pypi, "2.9.1+cpu")
    with served(tmp_path / "site") as url:
        line = tiny.install_lines(tree.artifacts(tmp_path / "dist")[0], url)[-1]
        done = user.type(installer, line.replace(settings.PYTORCH_INDEX, world.pytorch))
    assert builds(user) == ["0.24.1+cpu", "2.9.1+cpu"], done.stderr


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
