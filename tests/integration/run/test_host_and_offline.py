"""The machine's own compilers, and machines with no network."""

import json
import os
import shutil
import subprocess
import zipfile

import pytest

from support.command import command
from support.files import write_files
from support.jit import jit_project
from support.namespaces import without_compilers, without_network
from support.projects import tiny_project
from support.servers import QuietHandler, running
from support.toolchains import toolchain_for
from torchkiln import settings

ANSWER = "import torch, tiny; print(tiny.answer())"


@pytest.fixture
def node(user, binaries):
    """The variables of a cluster's node that has gcc and a toolkit, and an empty cache."""
    if not shutil.which("g++", path=os.defpath):
        pytest.skip("this machine has no g++ of its own")
    tools = toolchain_for(("9.0",)).tools
    path = f"/usr/bin:/bin:{tools.build_tools.programs[0].parent}"
    return {"CUDA_HOME": str(tools.device.path), "TORCHKILN_CACHE": str(user.folder / "cache"), "PATH": path}


def fake(folder, name, text):
    write_files(folder, {name: f"#!/bin/sh\n{text}\n"})
    (folder / name).chmod(0o755)
    return str(folder / name)


def test_with_no_network_install_turns_to_the_hosts_compilers(user, node):
    tiny_project(user.folder / "project")
    (user.site / "pip").unlink()
    done = user.start(*without_network(), *command("install", "./project", "--cuda-arch", "9.0"), **node)
    assert "conda-forge cannot be reached, so this machine's own compilers are used" in done.stderr
    assert user.start(user.python, "-c", ANSWER).stdout == "42\n"
    record = json.loads(next(user.site.glob("tiny-*/torchkiln.json")).read_bytes())
    own = subprocess.check_output(["g++", "-dumpfullversion"], text=True, env={"PATH": os.defpath}).strip()
    assert (record["local"], record["compilers"]["gcc"]) == (True, own)

    wheel = user.folder / f"tiny-{record['version']}+cu130.torch2.11-cp311-cp311-linux_x86_64.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for file in filter(os.path.isfile, [*user.site.glob("tiny*"), *user.site.glob("tiny*/*")]):
            archive.write(file, file.relative_to(user.site))
    user.kiln("index", "--add", wheel)
    assert "one machine's own compilers" in user.kiln("publish", "site", "--allow-untested", status=1).stderr


def test_the_hosts_compilers_get_the_cache_without_ccache(user, node):
    jit_project(user.folder)
    words = command("run", "--toolchain", "host", "--cuda-arch", "9.0", "--")
    assert "answer 42 True" in user.start(*words, "python", "jit.py", "kernel.cu", **node).stdout
    stored = {file: file.stat().st_ino for file in user.folder.glob("cache/compiled/*/*")}
    shutil.rmtree(user.folder / "extensions")
    user.start(*words, "python", "jit.py", "kernel.cu", **node)
    assert len(stored) > 2 and stored == {
        file: file.stat().st_ino for file in user.folder.glob("cache/compiled/*/*")
    }
    assert not (user.folder / "cache/entries/conda").exists()


def test_compilers_that_do_not_fit_are_each_explained(user, node):
    macros = "#define __GNUC__ 7\n#define __GNUC_MINOR__ 5\n#define __GNUC_PATCHLEVEL__ 0"
    fake(user.folder, "old/bin/nvcc", "echo release 11.8")
    fake(user.folder, "old/bin/gcc", "")
    old = {"CUDA_HOME": str(user.folder / "old"), "CXX": fake(user.folder, "old/bin/g++", f"echo '{macros}'")}
    words = [*without_compilers(user.headers), *command("run", "--toolchain", "host", "true")]
    said = user.start(*words, status=3, **(node | old)).stderr
    for fault in (
        "is CUDA 11.8, and torch needs CUDA 13",
        "is gcc 7.5.0, and torch's headers need gcc 9",
        "no headers",
    ):
        assert fault in said


def test_a_compute_node_uses_what_the_login_node_fetched_from_a_read_only_cache(user):
    tiny_project(jit_project(user.folder / "project"))
    user.kiln("install", "./project", "--cuda-arch", "8.0")
    user.run("true")
    write_files(user.folder, {"project/answer.h": "#define ANSWER 43\n"})
    compute = [*without_network(read_only=settings.cache_dir()), *without_compilers()]
    own = {"TORCHKILN_CACHE": str(settings.cache_dir()), "XDG_CACHE_HOME": str(user.folder / "own")}
    options = ("--offline", "--cuda-arch", "9.0")
    user.start(*compute, *command("install", "./project", *options), **own)
    assert user.start(user.python, "-c", ANSWER).stdout == "43\n"
    done = user.start(
        *compute, *command("run", *options), "sh", "-c", "cd project; python jit.py kernel.cu", **own
    )
    assert "answer 43" in done.stdout
    # The very toolchain that the login node activated.
    same = [*without_network(read_only=settings.cache_dir()), *command("run", "--offline")]
    user.start(*same, "nvcc", "-c", "project/kernel.cu", "-o", "kernel.o", **own)


@pytest.mark.parametrize(
    "words",
    [
        ("run", "--toolchain", "fetched", "--offline", "true"),
        ("install", "torchsort", "--offline", "--toolchain", "fetched"),
        ("install", "tiny", "--offline", "--index", "{server}"),
        ("install", "git+{server}/a/b", "--offline"),
        ("build", "torchsort", "--variant", "cu130", "--torch", "2.11", "--python", "3.11", "--offline"),
    ],
)
def test_offline_contacts_nothing(user, words):
    asked = []

    class Handler(QuietHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with running(Handler) as server:
        hosts = dict.fromkeys(("PIP_INDEX_URL", "CONDA_CHANNEL_ALIAS", "TORCHKILN_TORCH_INDEX"), server.url)
        given = (word.format(server=server.url) for word in words)
        done = user.kiln(*given, status=3, TORCHKILN_CACHE=str(user.folder / "cache"), **hosts)
    assert asked == [] and "without --offline" in done.stderr
