"""What `install` leaves to pip and uv, beside a mock torch that must stay as it is."""

import hashlib
import json
import os
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest

from support import artifacts as tiny, repositories
from support.command import command, hear_ctrl_c
from support.files import write_files
from support.servers import dead_url, flaky, served
from support.users import User, plain_index
from torchkiln.host import gpu

both = pytest.mark.parametrize("with_pip", [True, False], ids=["pip", "uv"])
OLD_PAGE = "whl/torch-1.12.0%2Bcu113.html"


def package(folder, name, version, *requires):
    files = {f"{name.replace('-', '_')}.py": f"V = {version!r}"}
    extras = ["Provides-Extra: more"] if any("extra" in line for line in requires) else []
    wheel = tiny.write_wheel(
        folder, name, version, files, [*extras, *(f"Requires-Dist: {one}" for one in requires)]
    )
    (folder / name).mkdir(exist_ok=True)
    return wheel.rename(folder / name / wheel.name)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    pypi = folder / "pypi"
    for version in ("1", "2"):
        package(pypi, "plain", version)
        package(pypi, "nvidia-nccl-cu12", f"2.{version}")
    package(pypi, "top", "1", "plain", "leaf; extra == 'more'")
    package(pypi, "leaf", "1")
    package(pypi, "held", "1")
    package(pypi, "dated", "1", "torch<2.10")
    package(pypi, "models", "1", "torch", "torchvision")
    for version, torch in (("0.13.1", "1.12.1"), ("0.24.1", "2.9.1"), ("0.25.0", "2.10.0")):
        package(pypi, "torchvision", version, f"torch=={torch}")
    torches = [
        tiny.torch_wheel(folder, f"{one}+cu128", label_in_metadata=False) for one in ("2.9.1", "2.10.0")
    ]
    plain_index(pypi, *torches)
    plain_index(folder / "pytorch/cu126", tiny.torch_wheel(folder, "2.9.1+cu126"))
    trap = write_files(folder / "trap", {"setup.py": f"open({str(folder / 'was-run')!r}, 'w')\nimport torch"})
    repositories.sdist(pypi, trap, "trap", "1")
    links = "".join(f'<a href="{name}-1%2Bpt112cu113-py3-none-any.whl"></a>' for name in ("held", "trap"))
    write_files(folder, {OLD_PAGE.replace("%2B", "+"): links})
    with served(folder) as url:
        yield SimpleNamespace(folder=folder, url=url, pypi=f"{url}/pypi")


def user_with(tmp_path, world, torch="2.9.1+cu128", **options):
    user = User(tmp_path / "my env", world.pypi, torch, labelled=False, **options)
    user.variables["TORCHKILN_REGISTRIES_ONLY"] = "1"
    return user


def install(user, text, *words, status=0):
    (file := user.folder / "requirements.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    done = user.run(*command("install", "-r", file, *words))
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def installed(user):
    return sorted(info.stem for info in user.site.glob("*.dist-info"))


def sha256(world, name, version):
    return hashlib.sha256(
        next((world.folder / "pypi" / name).glob(f"*-{version}-*")).read_bytes()
    ).hexdigest()


@both
def test_a_file_as_windows_saves_it_gives_what_pip_gives(tmp_path, world, with_pip):
    text = "\ufeff# a\r\ntop[more] \\\r\n >=1  # b\r\nheld; os_name=='nt'\r\n-c limits.txt\r\n".encode()
    ours, pips = user_with(tmp_path / "a", world, with_pip=with_pip), user_with(tmp_path / "b", world)
    for user in (ours, pips):
        write_files(user.folder, {"limits.txt": "plain<2"})
    install(ours, text)
    pips.install("pip", "-r", write_files(pips.folder, {"r.txt": text.decode()}) / "r.txt")
    assert installed(ours) == installed(pips) == ["leaf-1", "plain-1", "top-1", "torch-2.9.1"]
    assert "all that is asked for is installed" in install(ours, text).stdout
    assert not list(ours.site.glob("*/direct_url.json"))


@both
def test_hashes_are_checked_as_by_pip(tmp_path, world, with_pip):
    user, top = (
        user_with(tmp_path, world, with_pip=with_pip),
        f"top==1 --hash=sha256:{sha256(world, 'top', 1)}\n",
    )
    assert "has no --hash" in install(user, top, status=2).stderr
    said = install(user, f"{top}plain==1 --hash=sha256:{'0' * 64}", status=3).stderr
    assert (
        "does not have the hash" in said
        and "another torch" not in said
        and installed(user) == ["torch-2.9.1"]
    )
    install(
        user,
        f"{top}plain==1 \\\n --hash=sha256:{sha256(world, 'plain', 1)}\n"
        f"torch==1.12.1 --hash=sha256:{'0' * 64}",
    )
    assert (user.has("plain.V"), user.kept_torch()) == ("1", True)


@both
def test_another_torch_and_its_pages_are_set_aside(tmp_path, world, with_pip):
    user = user_with(tmp_path, world, with_pip=with_pip)
    pins = "torch==1.12.1+cu113\ntorchvision==0.13.1+cu113\nnvidia-nccl-cu11==2.1\nplain\n"
    done = install(user, f"{pins}-f {world.url}/{OLD_PAGE}\n-i https://download.pytorch.org/whl/cu113")
    assert installed(user) == ["plain-2", "torch-2.9.1", "torchvision-0.24.1"] and user.kept_torch()
    assert done.stderr.count("is set aside") == 3


@both
def test_a_torchvision_of_another_variant_gives_way(tmp_path, world, with_pip):
    user = user_with(tmp_path, world, with_pip=with_pip)
    user.install("uv", package(tmp_path, "torchvision", "0.24.1+cpu"))
    install(user, "torchvision")
    assert installed(user) == ["torch-2.9.1", "torchvision-0.24.1"]


def test_an_ordinary_project_that_pins_another_torch_gets_this_one(tmp_path, world):
    user = user_with(tmp_path, world, with_pip=False)
    backend = "import shutil\ndef build_wheel(to, *_, **__): return shutil.copy(W, to).split('/')[-1]"
    wheel = package(tmp_path, "paper", "1", "torch==1.12.1", "torchvision==0.13.1")
    table = (
        '[project]\nname = "paper"\nversion = "1"\ndependencies = ["torch==1.12.1", "torchvision==0.13.1"]\n'
    )
    system = '[build-system]\nrequires = []\nbuild-backend = "back"\nbackend-path = ["."]'
    write_files(
        tmp_path / "p", {"pyproject.toml": table + system, "back.py": f"W = {str(wheel)!r}\n{backend}"}
    )
    assert "is set aside" in install(user, str(tmp_path / "p")).stderr
    assert installed(user) == ["paper-1", "torch-2.9.1", "torchvision-0.24.1"] and user.kept_torch()


@pytest.mark.parametrize(
    "text",
    [
        "trap==1+pt112cu113",
        "trap==1+cu128.torch2.9",
        "held==1+pt112cu113",
        "trap\n--only-binary trap",
        "trap\n-f {url}/" + OLD_PAGE,
        "held\n-f {url}/" + OLD_PAGE,
        "trap\n-f {dead}/" + OLD_PAGE,
        "trap\n--extra-index-url {dead}/private",
        "{url}/whl/trap-1%2Bcu113torch1.12-py3-none-any.whl",
    ],
)
def test_a_name_that_may_be_meant_for_another_page_is_not_taken_from_pypi(tmp_path, world, text):
    user = user_with(tmp_path, world, with_pip=False)
    said = install(user, text.format(url=world.url, dead=dead_url()) + "\nleaf", status=2).stderr
    assert "add --build" in said and installed(user) == ["leaf-1", "torch-2.9.1"]
    assert not (world.folder / "was-run").exists()


def test_names_on_the_command_line_are_taken_as_wheels_and_never_alone(tmp_path, world):
    user = user_with(tmp_path, world, with_pip=False)
    for words in (["plain"], ["plain", "trap"]):
        done = user.run(*command("install", *words))
        assert (done.returncode, "add --build" in done.stderr, installed(user)) == (2, True, ["torch-2.9.1"])
    assert user.run(*command("install", "plain<2", "top[more]", "held; os_name == 'nt'")).returncode == 0
    assert installed(user) == ["leaf-1", "plain-1", "top-1", "torch-2.9.1"]
    assert not (world.folder / "was-run").exists()


@both
def test_what_torch_brought_stays_and_any_other_downgrade_is_shown_first(tmp_path, world, with_pip):
    user = user_with(tmp_path, world, with_pip=with_pip)
    user.install("uv", "nvidia-nccl-cu12==2.2", "plain==2", package(tmp_path, "mine", "1", "plain>=2"))
    with next(user.site.glob("torch-*/METADATA")).open("a") as metadata:
        metadata.write("Requires-Dist: nvidia-nccl-cu12==2.1\n")
    before = installed(user)
    plan = json.loads(install(user, "models\nplain==1", "--dry-run", "--json").stdout)["plan"]
    assert "downgrade plain 2 to 1" in plan and "the installed mine 1 requires plain>=2" in plan[-1]
    assert installed(user) == before and "nccl" not in str(plan)
    install(user, "models\nplain==1")
    assert (user.has("nvidia_nccl_cu12.V"), user.has("torchvision.V"), user.kept_torch()) == (
        "2.2",
        "0.24.1",
        True,
    )


@pytest.mark.parametrize(
    ("text", "driver", "torch"),
    [
        ("torch==2.9.1\ntorchvision", None, "2.9.1+cu128"),
        ("torch==2.9.1+cu126", None, "2.9.1+cu126"),
        ("torchvision==0.24.1", None, "2.9.1+cu128"),
        ("models", None, "2.10.0+cu128"),
        ("torch==2.9.1+cu130", ("12.8", "8.0"), "2.9.1+cu128"),
        ("torch==2.9.1", ("12.8", "6.1"), "2.9.1+cu126"),
        ("dated", None, "2.9.1+cu128"),
        ("plain", None, None),
    ],
)
def test_with_no_torch_the_files_own_is_taken_in_a_variant_that_runs(
    tmp_path, world, kiln, monkeypatch, text, driver, torch
):
    user = user_with(tmp_path, world, None, with_pip=False)
    for name in ("PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {**user.variables, "TORCHKILN_TORCH_INDEX": f"{world.url}/pytorch"}.items():
        monkeypatch.setenv(name, value)
    found = (
        gpu.Survey(gpu.Driver("570.1", driver[0]), (gpu.Gpu("GPU", driver[1]),)) if driver else gpu.Survey()
    )
    monkeypatch.setattr(gpu, "survey", lambda: found)
    done = kiln("install", "-r", write_files(tmp_path, {"r.txt": text}) / "r.txt")
    assert (done.status, user.has("torch.__version__")) == (0, torch), done.err


def test_a_freeze_of_a_conda_environment_gives_wheels(tmp_path, world):
    user = user_with(tmp_path, world, with_pip=False)
    install(user, "plain @ file:///croot/plain_1672387866054/work")
    assert user.has("plain.V") == "2"


def test_condas_entries_are_named_and_not_installed(tmp_path, world):
    user = user_with(tmp_path, world, with_pip=False)
    entries = "dependencies: [python=3.7, pytorch=1.12, cudatoolkit=11.6, torchvision, plain, {pip: [leaf]}]"
    done = user.run(*command("install", write_files(tmp_path / "paper", {"environment.yml": entries})))
    assert installed(user) == ["leaf-1", "torch-2.9.1"], done.stderr
    *_, first, second = done.stderr.splitlines()
    assert first.split() == ["torchkiln", "install", "torchvision"] and second.endswith("python' plain")
    assert (
        user.run(*command("install", "torchvision")).returncode == 0 and user.has("torchvision.V") == "0.24.1"
    )


def test_a_torchvision_that_only_the_code_asks_for_is_named(tmp_path, world):
    user = user_with(tmp_path, world, with_pip=False)
    root = write_files(
        tmp_path / "paper", {"requirements.txt": "leaf", "a/b.py": "from torchvision import ops"}
    )
    assert "run: torchkiln install torchvision\n" in user.run(*command("install", root)).stderr


def test_a_failure_that_is_not_torchs_gets_its_own_cause(tmp_path, world):
    user = user_with(tmp_path, world)
    tiny.add(tmp_path / "site", tiny.wheel(tmp_path, "cu128", "2.9.1"))
    words = command("install", "tiny", "--index")
    user.variables["PIP_TARGET"] = str(tmp_path / "elsewhere")
    assert "PIP_TARGET" in user.run(*words, tmp_path / "site").stderr
    user.variables |= {"PIP_TARGET": "", "PIP_RETRIES": "0"}
    with flaky(tmp_path / "site") as server:
        send = server.RequestHandlerClass.func.send_head
        server.RequestHandlerClass.func.send_head = lambda one: (
            one.send_error(503) if ".whl" in one.path else send(one)
        )
        assert "when the host is back" in user.run(*words, server.url).stderr
    with next(tmp_path.glob("site/whl/*/*.whl")).open("r+b") as wheel:
        wheel.write(b"damage")
    with served(tmp_path / "site") as url:
        assert "does not have the hash" in user.run(*words, url).stderr
    assert installed(user) == ["torch-2.9.1"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("moment", ["begun", "old one gone"])
def test_a_stop_in_the_middle_of_an_upgrade_leaves_the_package_whole(tmp_path, world, stop, moment):
    user, names = user_with(tmp_path, world), [f"big/m{number}.py" for number in range(400)]
    for version in ("1", "2"):
        tiny.write_wheel(tmp_path / "wheels", "big", version, dict.fromkeys(names, f"V = {version}"))
    user.install("uv", "big==1", "-f", tmp_path / "wheels")
    file = write_files(tmp_path, {"r.txt": "big==2\n-f wheels"}) / "r.txt"
    options = {"env": user.variables, "start_new_session": True, "preexec_fn": hear_ctrl_c}
    with subprocess.Popen(command("install", "-r", file), stderr=subprocess.PIPE, **options) as child:
        if moment == "begun":
            next(line for line in child.stderr if line.startswith(b"fetch big"))
        while moment == "old one gone" and (user.site / "big-1.dist-info").exists():
            assert child.poll() is None
            time.sleep(0.002)
        os.killpg(child.pid, stop)
    # It waits for an installer that is still at work.
    install(user, "", "--dry-run")
    version = "1" if moment == "begun" else "2"
    assert installed(user) == [f"big-{version}", "torch-2.9.1"]
    assert {(user.site / name).read_text() for name in names} == {f"V = {version}"}
