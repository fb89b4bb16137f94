"""Each file that the landing page offers, run by the tool that it is for.

The torches are tiny mocks, on loopback indexes that are laid out like PyPI's and PyTorch's.
"""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml

from support import artifacts as tiny
from support.pages import paste, pick
from support.tools import conda_tool
from support.torch_index import like_pytorchs, link, publish_companions, publish_nightly
from support.users import PYTHON, User, plain_index
from torchkiln import settings
from torchkiln.store import mirrors
from torchkiln.toolchain import tools

# PyPI serves torch 2.11 for cu130, and a newer release tempts on every index.
VARIANTS = ("cpu", "cu128", "cu130")
NIGHTLY = "2.17.0.dev20261220"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    needs = [f"Requires-Dist: {name}" for name in ("helper", "certifi")]
    wheels = [tiny.wheel(folder, variant, "2.11.0", headers=needs) for variant in VARIANTS]
    wheels += [tiny.wheel(folder, "cu132", NIGHTLY, headers=needs)]
    wheels += [
        tiny.wheel(folder, "cu128", "2.11.0", name="zed", python=python) for python in (PYTHON, "3.15")
    ]
    packages = [tiny.conda_package(folder, variant) for variant in ("cpu", "cu113", "cu116")]
    packages += [tiny.conda_package(folder, variant, "2.5.1", python="3.11") for variant in ("cpu", "cu126")]
    tiny.add_tested(folder / "dist", *wheels, *packages)
    plain_index(
        folder / "pypi",
        *(tiny.torch_wheel(folder, f"{one}+cu130", label_in_metadata=False) for one in ("2.11.0", "2.12.0")),
        tiny.write_wheel(folder, "helper", "1", {"helper.py": ""}, ["Requires-Dist: torchaudio"]),
        tiny.write_wheel(folder, "certifi", "2026.10.18", {"certifi.py": "YEAR = 2026"}),
        tiny.write_wheel(folder, "triton", "3.9.0", {"triton.py": "NIGHTLY = False"}),
        tiny.write_wheel(folder, "tiny", "9.0", {"tiny.py": "LABEL = 'stranger'"}),
    )
    for variant in VARIANTS:
        for version in ("2.11.0", "2.12.0"):
            link(tiny.torch_wheel(folder / "whl" / variant, f"{version}+{variant}"))
    publish_companions(folder / "pypi", folder / "whl")
    publish_nightly(folder / "whl", f"{NIGHTLY}+cu132")
    with like_pytorchs(folder) as server:
        url = server.url
        yield SimpleNamespace(url=url, page=f"{url}/dist/", pypi=f"{url}/pypi", dist=folder / "dist")


@pytest.fixture
def save(world, visit, tmp_path):
    """Writes the file that the page shows for a torch, with PyTorch's index swapped for the mock."""

    def save(name, torch, *captions, page=world.page):
        shown = visit(page)
        paste(shown, torch)
        [text] = pick(shown, *captions)
        assert f"Save as {name}" in shown.inner_text("#answer")
        (tmp_path / "project").mkdir(exist_ok=True)
        file = tmp_path / "project" / name
        file.write_text(text.replace(settings.PYTORCH_INDEX, f"{world.url}/whl"))
        return file

    return save


REPORT = """import certifi, tiny, torch, torchaudio
print(torch.__version__, tiny.LABEL, torchaudio.__version__, certifi.YEAR)"""


def installed(user):
    return user.run(user.python, "-c", REPORT).stdout.split()


def wanted(torch):
    """PyTorch's index has an old certifi, and PyPI's newest torchaudio is for cu132."""
    version, variant = torch.split("+")
    label, audio = (NIGHTLY, "2.11.1") if version == NIGHTLY else ("2.11", "2.11.0")
    return [torch, f"{variant}.torch{label}", f"{audio}+{variant}", "2026"]


@pytest.mark.parametrize(
    ("torch", "before"), [("2.11.0+cu128", "cu130"), ("2.11.0+cu130", "cpu"), (f"{NIGHTLY}+cu132", "cpu")]
)
def test_requirements_txt_brings_the_variant_and_replaces_another(world, save, tmp_path, torch, before):
    page = (world.dist / "index.html").as_uri() if before == "cu130" else world.page
    file = save("requirements.txt", torch, "requirements.txt", page=page)
    for installer in ("pip", "uv"):
        user = User(tmp_path / installer, world.pypi, f"2.11.0+{before}", labelled=before != "cu130")
        done = user.install(installer, "-r", file)
        assert installed(user) == wanted(torch), done.stderr


@pytest.mark.parametrize("variant", ["cpu", "cu128"])
@pytest.mark.parametrize(
    ("pasted", "versions"), [("2.9.0", ("2.9.0", "0.24.0", "2.9.0")), ("2.9", ("2.9.1", "0.24.1", "2.9.1"))]
)
def test_each_patch_gets_its_own_torchvision_and_torchaudio(visit, tmp_path, variant, pasted, versions):
    """PyPI serves torch 2.9 for cu128."""
    needs = ["Requires-Dist: timm"]
    tiny.add_tested(tmp_path / "dist", tiny.wheel(tmp_path, variant, "2.9.1", headers=needs))
    publish_companions(tmp_path / "pypi", tmp_path / "whl")
    for version in ("2.9.0", "2.9.1"):
        plain_index(
            tmp_path / "pypi", tiny.torch_wheel(tmp_path, f"{version}+cu128", label_in_metadata=False)
        )
        link(tiny.torch_wheel(tmp_path / "whl/cpu", f"{version}+cpu"))
    with like_pytorchs(tmp_path) as server:
        page, file = visit(f"{server.url}/dist/"), tmp_path / "requirements.txt"
        paste(page, f"{pasted}+{variant}")
        said = page.inner_text("#answer")
        assert f"beside torch {versions[0]}" in said and ("paste its version" in said) == (pasted == "2.9")
        command, _, get_torch = page.locator("#answer pre").all_text_contents()
        file.write_text(pick(page, "requirements.txt")[0].replace(settings.PYTORCH_INDEX, server.index))
        for number, lines in enumerate([[f"pip install -r {file}"], [get_torch, command]]):
            user = User(tmp_path / str(number), f"{server.url}/pypi")
            done = [user.type("uv", line.replace(settings.PYTORCH_INDEX, server.index)) for line in lines]
            found = [user.has(f"{name}.__version__") for name in ("torch", "torchvision", "torchaudio")]
            assert found == [f"{one}+{variant}" for one in versions], done


@pytest.mark.parametrize(
    ("torch", "package", "place"),
    [
        ("2.11.0+cu128", "All", "server"),
        ("2.11.0+cu130", "tiny", "server"),
        ("2.11.0+cpu", "tiny", "disk"),
        (f"{NIGHTLY}+cu132", "tiny", "server"),
    ],
)
def test_uv_locks_and_installs_the_variant(world, save, tmp_path, torch, package, place):
    page = (world.dist / "index.html").as_uri() if place == "disk" else world.page
    file = save("pyproject.toml", torch, package, "pyproject.toml", page=page)
    user = User(tmp_path / "user", world.pypi, with_pip=False)
    # uv must read the project's settings, and not this machine's.
    (tmp_path / "uv").mkdir()
    (tmp_path / "uv/uv.toml").touch()
    del user.variables["UV_NO_CONFIG"]
    user.variables |= {"XDG_CONFIG_DIRS": str(tmp_path), "UV_PYTHON_DOWNLOADS": "never"}
    done = user.run(tools.uv(), "sync", "--active", "--python", sys.executable, "--project", file.parent)
    assert installed(user) == wanted(torch), done.stderr
    assert user.has("zed.LABEL") == ("cu128.torch2.11" if package == "All" else None)
    assert file.with_name("uv.lock").read_text().count('[[package]]\nname = "torch"') == 1


@pytest.fixture(scope="module")
def pixi(world, tmp_path_factory):
    home = tmp_path_factory.mktemp("pixi")
    (home / "no-names.json").write_text("{}")
    (home / "config.toml").write_text(
        f'[mirrors]\n"https://conda.anaconda.org/conda-forge" = [{json.dumps(mirrors.conda_channel())}]\n'
    )
    variables = {
        **settings.network_environment(),
        "HOME": str(home),
        "PIXI_HOME": str(home),
        "PATH": "/usr/bin:/bin",
    }

    def run(manifest, *words):
        # Otherwise pixi asks its maker's site for the PyPI names of conda packages.
        names = f'[workspace]\nconda-pypi-map = {{ conda-forge = "{home}/no-names.json" }}'
        text = manifest.read_text().replace("[workspace]", names)
        before, _, after = text.partition("[pypi-options]")
        manifest.write_text(f'{before}\n[pypi-options]\nindex-url = "{world.pypi}"\n{after}')
        command = [conda_tool("pixi"), *words]
        done = subprocess.run(command, cwd=manifest.parent, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.slow
@pytest.mark.parametrize("torch", [*(f"2.11.0+{variant}" for variant in VARIANTS), f"{NIGHTLY}+cu132"])
def test_pixi_installs_the_variant_from_wheels(save, pixi, torch):
    assert pixi(save("pixi.toml", torch, "pixi"), "run", "python", "-c", REPORT).split() == wanted(torch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("torch", "variant", "expected"),
    [
        ("1.11.0", "CUDA 11.3", ("tiny-0.1.0-cu113_torch1.11", "pytorch-1.11.0-cuda112", "cudatoolkit-11.3")),
        ("2.5.1", "CUDA 12.6", ("tiny-0.1.0-cu126_torch2.5", "pytorch-2.5.1-cuda126")),
        ("2.5.1", "CPU", ("tiny-0.1.0-cpu_torch2.5", "pytorch-2.5.1-cpu")),
    ],
)
def test_pixi_locks_the_variant_from_conda_forge(save, pixi, torch, variant, expected):
    """conda-forge's records are the real ones. Its gigabytes are not fetched."""
    manifest = save("pixi.toml", torch, "pixi (conda)", variant)
    pixi(manifest, "lock")
    locked = yaml.safe_load(manifest.with_name("pixi.lock").read_text())["packages"]
    files = [package["conda"].rpartition("/")[2] for package in locked]
    assert all(any(file.startswith(start) for file in files) for start in expected), files
