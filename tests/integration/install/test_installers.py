"""Real pip and uv against a tree, with tiny wheels and a tiny mock named torch."""

import json
import sys
import tarfile
from types import SimpleNamespace

import pytest

from support import artifacts as tiny
from support.servers import served
from support.users import PYTHON, User, plain_index
from torchkiln import formats
from torchkiln.cli import main
from torchkiln.formats import project_files
from torchkiln.formats.instructions import InstallPlan
from torchkiln.index import tree
from torchkiln.toolchain import layers

both = pytest.mark.parametrize("installer", ["pip", "uv"])


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Our tree, under a prefix, and indexes that tempt with other torches and a stranger's `tiny`."""
    folder = tmp_path_factory.mktemp("world")
    dist = folder / "it's a prefix/dist"
    labels = [("cpu", "2.9.1"), ("cu126", "2.9.1"), ("cu128", "2.9.1"), ("cu128", "2.10.0")]
    tiny.add_tested(dist, *(tiny.wheel(folder, *label) for label in labels))
    torches = [
        tiny.torch_wheel(folder, f"{one}+cu128", label_in_metadata=False) for one in ("2.9.1", "2.10.0")
    ]
    helpers = [
        tiny.write_wheel(
            folder, "helper", version, {"helper.py": f"V = {version!r}"}, [f"Requires-Dist: {pin}"]
        )
        for version, pin in (("1", "torch"), ("2", "torch>=2.10"))
    ]
    plain_index(folder / "pypi", *torches, *helpers)
    plain_index(folder / "pytorch/cu126", tiny.torch_wheel(folder, "2.9.1+cu126"))
    plain_index(
        folder / "stranger", tiny.write_wheel(folder, "tiny", "9.0", {"tiny.py": "LABEL = 'stranger'"})
    )
    with tarfile.open(folder / "stranger/tiny/tiny-0.1.0+cu126.torch2.9.tar.gz", "w:gz") as sdist:
        sdist.add(__file__, "tiny-0.1.0/setup.py")
    with served(folder) as url:
        yield SimpleNamespace(dist=dist, url=url, root=f"{url}/it%27s%20a%20prefix/dist", pypi=f"{url}/pypi")


def printed(world, variant, root):
    [artifact] = [one for one in tree.artifacts(world.dist) if one.label.local == f"{variant}.torch2.9"]
    lines = tiny.install_lines(artifact, str(root))[2:]  # but for the new environment
    commands = [line for line in lines if not line.startswith("#")]
    return [line.replace("https://download.pytorch.org/whl", f"{world.url}/pytorch") for line in commands]


@both
@pytest.mark.parametrize("flag", ["-f", "--extra-index-url"])
def test_the_page_for_a_torch_gives_its_wheel_and_leaves_it_alone(tmp_path, world, installer, flag):
    user = User(tmp_path, world.pypi, "2.9.0+cu128")
    done = user.install(installer, "tiny", flag, f"{world.root}/whl/torch2.9/cu128/")
    assert (user.has(), user.kept_torch()) == ("cu128.torch2.9", True), done.stderr


@both
def test_a_plain_install_from_a_variants_folder_takes_the_newest_torch(tmp_path, world, installer):
    user = User(tmp_path, world.pypi)
    done = user.install(installer, "tiny", "-f", world.dist / "whl/cu128")
    assert (user.has(), user.has("torch.__version__")) == ("cu128.torch2.10", "2.10.0+cu128"), done.stderr


@both
def test_the_printed_lines_bring_the_torch_variant_to_an_empty_environment(tmp_path, world, installer):
    user = User(tmp_path, world.pypi)
    assert [user.type(installer, line).returncode for line in printed(world, "cu126", world.root)] == [0, 0]
    assert (user.has(), user.has("torch.__version__")) == ("cu126.torch2.9", "2.9.1+cu126")


@both
def test_the_printed_lines_for_a_folder_keep_an_older_patch_and_switch_variant(tmp_path, world, installer):
    user = User(tmp_path, world.pypi, "2.9.0+cu128", labelled=False)
    assert [user.type(installer, line).returncode for line in printed(world, "cu128", world.dist)] == [0, 0]
    assert user.has() == "cu128.torch2.9"
    user.type(installer, printed(world, "cpu", world.dist)[-1])
    assert (user.has(), user.kept_torch()) == ("cpu.torch2.9", True)


@both
def test_a_missing_page_fails_at_once_and_takes_no_strangers_wheel_or_sdist(tmp_path, world, installer):
    user = User(tmp_path, f"{world.url}/stranger", "2.9.1+cu126")
    done = user.type(installer, printed(world, "cu126", f"{world.url}/moved")[-1])
    assert done.returncode != 0 and user.has() is None
    assert ".tar.gz" not in done.stdout + done.stderr


@both
def test_a_higher_build_wins_until_it_is_yanked(tmp_path, world, installer):
    first, second = (tiny.wheel(tmp_path, "cpu", "2.9.1", number=number) for number in (0, 1))
    tiny.add_tested(tmp_path / "site", first, second)
    found = []
    with served(tmp_path / "site") as url:
        for name in ("before", "after"):
            user = User(tmp_path / name, world.pypi, "2.9.1+cpu")
            user.type(installer, printed(world, "cpu", url)[-1])
            found.append(user.has("tiny.BUILD"))
            assert main(["yank", str(tmp_path / "site"), second.name]) == 0
    assert found == ["1", "0"]


@pytest.mark.slow
def test_debian_12s_pip_takes_a_name_with_an_underscore(tmp_path, world):
    tiny.add(tmp_path / "site", tiny.wheel(tmp_path, "cpu", "2.9.1", name="my_ops"))
    user = User(tmp_path / "user", world.pypi, "2.9.1+cpu", with_pip=False)
    layers.run_uv(["pip", "install", "--python", user.python, "pip==23.0.1"])
    done = user.install("pip", "my-ops", "-f", tmp_path / "site/whl/torch2.9/cpu/index.html")
    assert user.has("my_ops.LABEL") == "cpu.torch2.9", done.stdout + done.stderr


def install(user, *words):
    return user.run(sys.executable, "-m", "torchkiln", "install", *words)


@both
def test_install_picks_by_the_torch_that_is_there(tmp_path, world, installer):
    user = User(tmp_path, world.pypi, "2.9.0+cu126", with_pip=installer == "pip", labelled=False)
    dry = install(user, "TINY", "--index", f"{world.root}/index.html", "--dry-run", "--json")
    [command] = json.loads(dry.stdout)["commands"]
    assert "tiny==0.1.0+cu126.torch2.9" in command and command[0].endswith("uv") == (installer == "uv")
    assert user.has() is None
    done = install(user, "tiny", "--index", world.dist)
    assert "built for torch 2.9 and cu126" in done.stdout
    assert (user.has(), user.kept_torch()) == ("cu126.torch2.9", True), done.stderr


@both
@pytest.mark.parametrize(("requirement", "helper"), [("helper", "1"), ("helper>=2", None)])
def test_install_lets_no_requirement_replace_torch(tmp_path, world, installer, requirement, helper):
    tiny.add(
        tmp_path / "site", tiny.wheel(tmp_path, "cpu", "2.9.1", headers=[f"Requires-Dist: {requirement}"])
    )
    user = User(tmp_path / "user", world.pypi, "2.9.0+cpu")
    done = install(user, "tiny", "--index", tmp_path / "site", "--installer", installer)
    assert (done.returncode, user.has("helper.V"), user.kept_torch()) == (int(not helper), helper, True), done
    assert user.has() == (helper and "cpu.torch2.9")


@both
def test_torchvision_comes_from_the_index_of_the_users_torch(tmp_path, installer):
    for index, version in (("pypi", "0.24.1"), ("pytorch/cpu", "0.24.1+cpu")):
        files, needs = {"torchvision.py": f"V = {version!r}"}, ["Requires-Dist: torch==2.9.1"]
        plain_index(tmp_path / index, tiny.write_wheel(tmp_path, "torchvision", version, files, needs))
    (tmp_path / "pytorch/cpu/torchaudio").mkdir()
    tiny.add(tmp_path / "site", tiny.wheel(tmp_path, "cpu", "2.9.1", headers=["Requires-Dist: torchvision"]))
    line = tiny.install_lines(tree.artifacts(tmp_path / "site")[0], str(tmp_path / "site"))[-1]
    with served(tmp_path) as url:
        users = [User(tmp_path / name, f"{url}/pypi", "2.9.1+cpu") for name in ("installs", "types")]
        users[0].variables["TORCHKILN_TORCH_INDEX"] = f"{url}/pytorch"
        install(users[0], "tiny", "--index", tmp_path / "site", "--installer", installer)
        users[1].type(installer, line.replace("https://download.pytorch.org/whl", f"{url}/pytorch"))
    assert [user.has("torchvision.V") for user in users] == ["0.24.1+cpu"] * 2


def test_the_lines_promise_no_cu116_torch_for_python_3_11(tmp_path):
    def texts(**wheel):
        tiny.add(site := tmp_path / f"site{len(wheel)}", tiny.wheel(tmp_path, "cu116", "1.13.1", **wheel))
        (artifact,) = tree.artifacts(site)
        plan = InstallPlan((artifact,), "1.13", formats.of(artifact.format).pythons(artifact))
        files = project_files.by_tool(plan, "https://wheels.example").values()
        return "\n".join([*tiny.install_lines(artifact, str(site)), *(step.command for step in files)])

    for_all = texts()
    assert "uv venv --seed --python 3.10 " in for_all and "Python 3.11 may get cu117" in for_all
    assert 'requires-python = ">=3.7,<3.11"' in for_all
    for_one = texts(python="3.11")
    assert "If you lack torch 1.13 (cu117)" in for_one and "download.pytorch.org" not in for_one


@pytest.mark.parametrize("with_pip", [True, False])
def test_install_moves_to_a_newer_build_and_back_when_that_is_yanked(tmp_path, world, with_pip):
    user = User(tmp_path / "user", world.pypi, "2.9.1+cpu", with_pip=with_pip)
    for number in (0, 1):
        wheel = tiny.wheel(tmp_path, "cpu", "2.9.1", number=number, headers=["Requires-Dist: helper"])
        tiny.add(tmp_path / "site", wheel)
        install(user, "tiny", "--index", tmp_path / "site")
        assert user.has("tiny.BUILD") == str(number)
    assert main(["yank", str(tmp_path / "site"), wheel.name]) == 0
    install(user, "tiny", "--index", tmp_path / "site")
    assert user.has("tiny.BUILD") == "0"


def test_when_nothing_fits_install_lists_why_and_changes_nothing(tmp_path, world):
    user = User(tmp_path, world.pypi, "2.10.0+cu130")
    before = sorted(user.site.iterdir())
    done = install(user, "tiny", "--index", world.root)
    assert done.returncode == 1 and sorted(user.site.iterdir()) == before
    assert done.stdout.count("built for torch 2.9, not 2.10") == 3
    assert "built with CUDA 12.8, and torch with 13.0" in done.stdout.splitlines()[1]
    assert "--torch 2.10 --variant cu130" in done.stderr


def test_beside_condas_pytorch_install_names_the_conda_command_for_its_toolkit(tmp_path, world, capsys):
    user = User(tmp_path / "user", world.pypi, "1.11.0+cu112")
    (user.folder / "conda-meta").mkdir()
    for package in ("pytorch-1.11.0-cuda112py39_0", "cudatoolkit-11.3.1-h0_0"):
        (user.folder / f"conda-meta/{package}.json").touch()
    packages = [tiny.conda_package(tmp_path, variant, python=PYTHON) for variant in ("cpu", "cu113", "cu116")]
    tiny.add_tested(tmp_path / "site", *packages)
    assert (
        main(["install", "tiny", "--index", str(tmp_path / "site"), "--interpreter", str(user.python)]) == 1
    )
    fix = capsys.readouterr().err.splitlines()[-1]
    assert "conda install --freeze-installed" in fix and '"tiny=0.1.0=cu113_torch1.11_' in fix


@pytest.mark.parametrize(
    ("name", "below", "status", "message"),
    [
        ("tiny", "", 1, "has no torch"),
        ("tiy", "", 1, "did you mean tiny?"),
        ("tiny", "/whl/cpu/", 2, "is not the root of an index"),
        ("tiny ; rm", "", 2, "is not a package's name"),
    ],
)
def test_install_explains_bad_input_and_hides_passwords(
    tmp_path, world, capsys, name, below, status, message
):
    user = User(tmp_path, world.pypi)
    root = world.root.replace("://", "://me:hunter2@") + below
    assert main(["install", name, "--index", root, "--interpreter", str(user.python)]) == status
    said = capsys.readouterr().err
    assert message in said and "hunter2" not in said
