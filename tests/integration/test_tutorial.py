"""The tutorial's commands, as written, outside this repository and with an installed torchkiln."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from support.cells import cell_of
from support.command import REPOSITORY, commands_in
from torchkiln import settings
from torchkiln.toolchain import environments, layers

pytestmark = pytest.mark.slow


def shell(script, folder, *programs):
    path = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
    variables = {**os.environ, "PATH": path, "TORCHKILN_CACHE": str(settings.cache_dir())}
    variables.pop("PYTHONPATH", None)
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def walked(tmp_path_factory):
    """The folder that the reader ends in, the commands' output, and the programs that they had."""
    home = tmp_path_factory.mktemp("tutorial")
    layers.run_uv(["venv", "--python", sys.executable, home / "kiln"])
    layers.run_uv(["pip", "install", "--python", home / "kiln", "--reinstall-package=torchkiln", REPOSITORY])
    user = environments.test_environment(cell_of("my-ops", "2.11.0", "cu130", "3.11"), [], home / "user")
    programs = (user.python.parent, home / "kiln/bin")
    return home / "my-ops", shell(commands_in("docs/tutorial.md"), home, *programs), programs


def test_the_readmes_way_in_for_a_maintainer_ends_with_an_index(walked, tmp_path):
    shell(commands_in("README.md", "I maintain an extension"), tmp_path, *walked[2])
    assert {wheel.parent.name for wheel in tmp_path.glob("index/whl/*/*.whl")} == {"cpu", "cu130"}


def test_the_tutorial_ends_with_a_working_install(walked):
    _, output, _ = walked
    assert "Successfully installed my-ops-0.1.0+cu130.torch2.11" in output
    assert output.endswith("tensor([1., 2.])\n")


def test_its_bundle_installs_beside_a_real_torch_and_times_the_operator(walked):
    project, _, programs = walked
    shell("python ../gpu-bundle/run.py bench --rounds 1 --out ../timed.json", project, *programs)
    [timing] = json.loads((project.parent / "timed.json").read_text())["timings"]
    [case] = timing["rounds"][0]["cases"]
    assert any("squareplus" in kernel["name"] for kernel in case["kernels"])


def test_a_script_that_is_slow_under_one_variant_is_stopped_and_its_operator_named(walked):
    project, _, programs = walked
    (project.parent / "work.py").write_text(
        "import importlib.metadata, torch, my_ops\n"
        "x = my_ops.squareplus(torch.ones(1000, 1000))\n"
        "for _ in range(100 if 'cu130' in importlib.metadata.version('my-ops') else 0):\n"
        "    x @ x\n"
    )
    script = "CUDA_VISIBLE_DEVICES= torchkiln bench --script ../work.py --rounds 1 || echo exit $?"
    output = shell(script, project, *programs)
    # The cache keeps a failure for these bytes, which the next walk through the tutorial builds again.
    for wheel in project.glob("dist/whl/cu130/*.whl"):
        shutil.rmtree(settings.cache_dir() / "failures" / hashlib.sha256(wheel.read_bytes()).hexdigest())
    assert re.search(r"\+cu130\S+ is too slow", output)
    assert re.search(r"kernels of cpu\.torch2\.11.*\n +aten::mm ", output)
    assert output.endswith("exit 1\n")
