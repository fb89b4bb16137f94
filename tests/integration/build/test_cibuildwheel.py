"""Real cibuildwheel in real containers. Registries are mocks on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.command import hear_ctrl_c
from support.containers import IMAGE
from support.git import commit_all
from support.servers import QuietHandler, running
from torchkiln import settings
from torchkiln.toolchain import conda, layers
from torchkiln.toolchain.container import engine, local_image
from torchkiln.toolchain.cuda import sources

CELL = ("--torch", "1.12.1", "--variant", "cpu", "--python", "3.10")
SECRET = "hunter2-of-the-tests"

SETUP = """
import json, os, shutil, sys, time
import torch
from setuptools import Extension, setup

print("SEEN", json.dumps({
    "glibc": os.confstr("CS_GNU_LIBC_VERSION"),
    "torch": torch.__version__,
    "python": sys.executable,
    "prefix": os.path.realpath(sys.prefix),
    "folder": os.getcwd(),
    "token": len(os.environ.get("MY_TOKEN", "")),
    "programs": [name for name in ("git", "nvcc", "podman", "docker") if shutil.which(name)],
}), flush=True)
time.sleep(int(os.environ.get("PAUSE", 0)))
extension = Extension("tiny._C", ["tiny.c"], include_dirs=[os.environ.get("HEADERS", ".")])
setup(name="tiny", version="1.0", packages=["tiny"], ext_modules=[extension])
"""
SOURCE = """#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&module); }
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "tiny"
    (folder / "tiny").mkdir(parents=True)
    (folder / "tiny/__init__.py").write_text("from . import _C\n")
    # Differs each time, so that neither the artifact nor its objects are in the cache.
    (folder / "tiny.c").write_text(f'{SOURCE}const char *run = "{os.urandom(8).hex()}";\n')
    (folder / "setup.py").write_text(SETUP)
    (folder / "pyproject.toml").write_text('[build-system]\nrequires = ["setuptools"]\n')
    return folder


def start(*words, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "torchkiln", *map(str, words)],
        env={**os.environ, "TORCHKILN_REGISTRIES_ONLY": "1", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=hear_ctrl_c,
    )


def kiln(*words, **variables):
    child = start(*words, **variables)
    out, err = child.communicate()
    done = subprocess.CompletedProcess(words, child.returncode, out, err)
    done.log = log_of(child)
    assert "Traceback" not in err, err
    return done


def build(project, *words, dist="dist", **variables):
    variables.setdefault("TORCHKILN_IMAGE", IMAGE)
    cell = () if "--torch" in words else CELL
    return kiln("build", project, *cell, "--dist", project.parent / dist, *words, **variables)


def log_of(child):
    return "".join(log.read_text() for log in settings.cache_dir().glob(f"logs/tiny-*-{child.pid}.log"))


def seen(log):
    return json.loads(log.rpartition("SEEN ")[2].partition("\n")[0])


def contents(dist):
    """A wheel's name, its record and its other members, less the list of their hashes."""
    (wheel,) = dist.glob("whl/*/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        members = {
            member.filename.rpartition(".dist-info/")[2]: (archive.read(member), member.external_attr)
            for member in archive.infolist()
        }
    del members["RECORD"]
    return wheel.name, json.loads(members.pop("torchkiln.json")[0]), members


def configure(project, table):
    with (project / "pyproject.toml").open("a") as file:
        file.write(f"[tool.cibuildwheel]\n{table}\n")


def foreign_files():
    folders = (settings.cache_dir() / name for name in ("ccache", "jobs", "work", "entries/packages"))
    # Another test's workspace may vanish meanwhile.
    search = ["find", *folders, "-ignore_readdir_race", "-not", "-uid", str(os.getuid())]
    return subprocess.run(search, capture_output=True, text=True).stdout.splitlines()


def ask(image, *words):
    return subprocess.run([image.engine, *map(str, words)], check=True, capture_output=True, text=True).stdout


def container_of(image, log):
    owner = log.partition("--label=")[2].partition("'")[0]
    assert owner.startswith(engine.LABEL)
    return ask(image, "ps", "--all", "--quiet", f"--filter=label={owner}").strip()


@contextmanager
def derived(image, name, copies=(), command="true"):
    container = ask(image, "create", "--network=host", image.id, "/bin/bash", "-c", command).strip()
    try:
        for source, target in copies:
            ask(image, "cp", source, f"{container}:{target}")
        ask(image, "start", "--attach", container)
        ask(image, "commit", container, name)
    finally:
        ask(image, "rm", "--force", container)
    try:
        yield name
    finally:
        ask(image, "rmi", name)


def engine_that_fails_at(verb, image, folder):
    """A PATH on which the real engine refuses one command."""
    script = folder / image.engine
    script.write_text(
        f'#!/bin/sh\n[ "$1" = {verb} ] && echo "Error: no cgroups here" >&2 && exit 125\n'
        f'exec {shutil.which(image.engine)} "$@"\n'
    )
    script.chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def test_auto_builds_in_the_container_and_ignores_the_projects_table(image, project, tmp_path):
    (tmp_path / "my headers").mkdir()
    (tmp_path / "my headers/mine.h").write_text("int mine;\n")
    with (project / "tiny.c").open("a") as source:
        source.write('#include "mine.h"\n')
    configure(project, 'before-build = "false"')
    options = ("--env", f"HEADERS={tmp_path / 'my headers'}", "--env", f"MY_TOKEN={SECRET}")
    done = build(project, *options, CIBW_BEFORE_ALL="false")
    assert done.returncode == 0, done.stderr
    assert f"builder: cibuildwheel, since {image.engine} can start {IMAGE}" in done.stderr
    assert "tiny's [tool.cibuildwheel] is ignored" in done.stderr
    assert "tests passed" in done.stdout
    assert contents(tmp_path / "dist")[1]["builder"] == "cibuildwheel"
    inside = seen(done.log)
    assert (inside["glibc"], inside["programs"], inside["token"]) == ("glibc 2.28", ["git"], len(SECRET))
    assert (inside["python"], inside["folder"]) == ("/opt/python/cp310-cp310/bin/python", "/project")
    assert inside["torch"].startswith("1.12.1")
    assert SECRET not in done.log + done.stdout + done.stderr
    assert not container_of(image, done.log)
    assert {file.stat().st_uid for file in (tmp_path / "dist").rglob("*")} == {os.getuid()}


TABLE = """
before-all = ["mkdir -p /usr/include /usr/lib64", "cp system.h /usr/include", "cp $ARCHIVE /usr/lib64"]
before-build = ["pip install torch iniconfig 'setuptools==68.0.0'", "python generate.py"]
environment = { WORD = "$(echo from)-$TORCHKILN_BUILD_VARIANT", CC = "false", MINE = "theirs" }
config-settings = { "--build-option" = "--build-number=7" }
test-command = "false"
build-frontend = "pip"
[tool.cibuildwheel.linux]
repair-wheel-command = "false"
manylinux-x86_64-image = "localhost/absent"
"""
GENERATE = """
import os, iniconfig, torch
open("made.h", "w").write('#define MADE "%s %s"' % (os.environ["WORD"], torch.__version__))
"""


@pytest.mark.slow
def test_the_projects_table_is_applied_on_request(image, project, tmp_path):
    configure(project, TABLE)
    (project / "generate.py").write_text(GENERATE)
    (project / "system.h").write_text("const char *of_system(void);\n")
    (tmp_path / "system.c").write_text('const char *of_system(void) { return "from the system"; }\n')
    subprocess.run(
        "gcc -fPIC -c system.c && ar rc libsystem.a system.o", shell=True, cwd=tmp_path, check=True
    )
    with (project / "tiny.c").open("a") as source:
        source.write('#include <system.h>\n#include "made.h"\n')
        source.write("const char *made = MADE, *(*linked)(void) = of_system;\n")
    report = "import setuptools; print('GOT', setuptools.__version__, os.environ['MINE'], sys.argv)\n"
    (project / "setup.py").write_text(
        SETUP.replace('["tiny.c"],', '["tiny.c"], libraries=["system"],') + report
    )
    done = build(
        project, "--builder", "cibuildwheel", "--env", "MINE=on", "--env", f"ARCHIVE={tmp_path}/libsystem.a"
    )
    assert done.returncode == 0, done.stderr
    assert "is ignored" not in done.stderr
    assert "tests passed" in done.stdout
    assert re.search("GOT 68.0.0 on .*--build-number=7", done.log)
    (library,) = (content for name, (content, _) in contents(tmp_path / "dist")[2].items() if ".so" in name)
    assert b"from-cpu 1.12.1" in library
    assert b"from the system" in library
    assert not foreign_files()

    native = build(project, "--builder", "native")
    assert native.returncode == 1
    assert "tiny's [tool.cibuildwheel] is ignored" in native.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "status", "message"),
    [
        ('before-all = "yum install x"', 1, r"before-all failed:[^:]*sh.*yum: command not found"),
        ('before-build = "pip install torch==1.13.1"', 1, r"before-build failed:.*ResolutionImpossible"),
        ('before-build = "mkdir $(python -m site --user-site)/torch"', 1, "installed another torch"),
        ('before-bild = "true"', 2, "Perhaps you meant 'before-build'"),
    ],
)
def test_a_faulty_table_is_the_projects_fault(image, project, table, status, message):
    configure(project, table)
    done = build(project, "--builder", "cibuildwheel")
    assert done.returncode == status, done.stderr
    assert re.search(message, done.stderr, re.DOTALL), done.stderr


OWN_PYTHON = "/opt/_internal/cpython-3.10"


@pytest.fixture(scope="module")
def like_pypas(image):
    """An image with a link to its own Python, which has packages of its own and no libpython."""
    own, prefix = OWN_PYTHON, layers.python("3.10").prefix
    arrange = (
        f"mkdir -p /opt/python /opt/_internal && mv /opt/new {own} && ln -s {own} /opt/python/cp310-cp310"
        f" && cd {own} && sed -i s#{prefix}#{own}#g lib/python3.10/_sysconfigdata*.py"
        " && find . -name 'libpython*' -delete && bin/python -m ensurepip --default-pip"
    )
    with derived(image, f"{IMAGE}-python", [(prefix, "/opt/new")], arrange) as name:
        yield name


@pytest.mark.slow
def test_a_project_that_asks_for_libpython_makes_auto_go_native(like_pypas, project, tmp_path):
    (project / "setup.py").unlink()
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["scikit-build-core"]\nbuild-backend = "scikit_build_core.build"\n'
        '[project]\nname = "tiny"\nversion = "1.0"\n'
    )
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.26)\nproject(tiny C)\n"
        "find_package(Python REQUIRED COMPONENTS Interpreter Development)\n"
        "Python_add_library(_C MODULE tiny.c WITH_SOABI)\ninstall(TARGETS _C DESTINATION tiny)\n"
    )
    refused = build(project, "--builder", "cibuildwheel", TORCHKILN_IMAGE=like_pypas)
    assert (refused.returncode, "Development.Module" in refused.stderr) == (3, True), refused.stderr
    done = build(project, TORCHKILN_IMAGE=like_pypas)
    assert "builder: native, since the project asks for libpython" in done.stderr
    assert (done.returncode, contents(tmp_path / "dist")[1]["builder"]) == (0, "native"), done.stderr


@pytest.mark.slow
def test_an_images_own_python_builds(like_pypas, project, tmp_path):
    done = build(project, "--builder", "cibuildwheel", TORCHKILN_IMAGE=like_pypas)
    assert done.returncode == 0, done.stderr
    assert seen(done.log)["prefix"] == OWN_PYTHON
    assert re.search("-I/opt/(python|_internal)/", done.log)
    assert "tests passed" in done.stdout
    assert build(project, "--builder", "native", "--no-test", dist="native").returncode == 0
    records = [contents(tmp_path / dist)[1] for dist in ("dist", "native")]
    assert {**records[0], "builder": "native"} == records[1]


def test_insisting_without_an_engine_says_what_to_install(project, tmp_path):
    done = build(project, "--builder", "cibuildwheel", PATH=str(tmp_path))
    assert done.returncode == 3
    assert "podman is not installed; docker is not installed" in done.stderr
    assert "apt install podman" in done.stderr


def test_a_docker_client_without_a_daemon_is_no_engine(project, tmp_path):
    if not shutil.which("docker"):
        pytest.skip("no docker client is installed")
    (tmp_path / "docker").symlink_to(shutil.which("docker"))
    done = build(
        project, "--builder", "cibuildwheel", PATH=str(tmp_path), DOCKER_HOST=f"unix://{tmp_path}/none.sock"
    )
    assert done.returncode == 3
    assert "docker does not answer" in done.stderr
    assert "start Docker" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["cpu", "cu116"])
def test_diffadam_builds(image, variant, tmp_path, request):
    words = (
        "--variant",
        variant,
        "--torch",
        "1.12",
        "--builder",
        "cibuildwheel",
        "--dist",
        tmp_path / "dist",
    )
    done = kiln("build", request.config.rootpath / "recipes/diffadam", *words, TORCHKILN_IMAGE=IMAGE)
    assert done.returncode == 0, done.stderr
    assert "audit:         clean" in done.stdout
    assert "tests passed" in done.stdout
    assert contents(tmp_path / "dist")[1]["builder"] == "cibuildwheel"
    assert not foreign_files()


@pytest.mark.slow
def test_the_toolchain_runs_on_the_glibc_of_manylinux2014(image, project):
    old = local_image.make(f"{IMAGE}-2014", "2.17")
    try:
        done = build(project, "--builder", "cibuildwheel", "--no-test", TORCHKILN_IMAGE=old.name)
    finally:
        ask(image, "rmi", old.name)
    assert done.returncode == 0, done.stderr
    assert seen(done.log)["glibc"] == "glibc 2.17"


@pytest.mark.slow
def test_git_and_outside_headers_work_in_the_container(image, project, tmp_path):
    with (project / "setup.py").open("a") as script:
        script.write("os.system('git log --format=COMMIT=%H')\n")
    commit = commit_all(project)
    (tmp_path / "headers").mkdir()
    words = ("--builder", "cibuildwheel", "--no-test", "--env", f"CFLAGS=-include {tmp_path}/headers/h.h")
    for text in ("first", "second"):
        (tmp_path / "headers/h.h").write_text(f'const char* text = "{text}";')
        assert f"COMMIT={commit}" in build(project, *words).log
        assert any(text.encode() in content for content, _ in contents(tmp_path / "dist")[2].values())


@pytest.mark.slow
def test_a_failed_build_shows_the_compilers_error_and_leaves_no_container(image, project):
    (project / "tiny.c").write_text("int broken = ;\n")
    done = build(project)
    assert done.returncode == 1
    assert "tiny.c:1:14: error: expected expression" in done.stderr
    assert "builder: native" not in done.stderr
    assert not container_of(image, done.log)


@pytest.mark.slow
def test_a_failed_setup_script_shows_its_own_error(image, project):
    (project / "setup.py").write_text("import einops\n")
    done = build(project)
    assert done.returncode == 1
    assert "ModuleNotFoundError: No module named 'einops'" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_leaves_no_container(image, project, blow):
    words = ("--env", "PAUSE=600", "--dist", project.parent / "dist")
    url = f"http://me:{SECRET}@127.0.0.1:9"
    variables = {"TORCHKILN_IMAGE": IMAGE, "TORCHKILN_CCACHE_REMOTE": url, "ftp_proxy": url}
    child = start("build", project, *CELL, *words, **variables)
    try:
        while "SEEN" not in log_of(child):
            assert child.poll() is None, child.communicate()
            time.sleep(0.2)
        arguments = ask(image, "top", container_of(image, log_of(child)))
        assert "build_wheel" in arguments
        assert SECRET not in arguments
    finally:
        child.send_signal(blow)
        child.communicate()
    assert child.returncode == (130 if blow == signal.SIGINT else -blow)
    patience = time.monotonic() + (30 if blow == signal.SIGKILL else 0)
    while container_of(image, log_of(child)):
        assert time.monotonic() < patience
        time.sleep(0.2)


@pytest.mark.slow
def test_an_engine_that_fails_late_makes_auto_go_native(image, project, tmp_path):
    path = engine_that_fails_at("create", image, tmp_path)
    done = build(project, "--no-test", PATH=path)
    assert done.returncode == 0, done.stderr
    assert f"builder: native, since the build cannot run in {IMAGE}: no cgroups here" in done.stderr
    assert contents(tmp_path / "dist")[1]["builder"] == "native"
    assert build(project, "--builder", "cibuildwheel", PATH=path).returncode == 3


@pytest.mark.slow
def test_an_image_that_cannot_start_makes_auto_go_native(image, project, tmp_path):
    with derived(image, f"{IMAGE}-no-shell", command="rm /usr/bin/bash") as name:
        done = build(project, "--no-test", TORCHKILN_IMAGE=name)
        insisted = build(project, "--builder", "cibuildwheel", TORCHKILN_IMAGE=name)
    assert done.returncode == 0, done.stderr
    assert f"builder: native, since {image.engine} cannot start {name}" in done.stderr
    assert insisted.returncode == 3
    assert "/bin/bash" in insisted.stderr


@pytest.mark.slow
def test_a_tool_too_new_for_the_image_makes_auto_go_native(image, project):
    if b"GLIBC_2.34" not in Path("/bin/true").read_bytes():
        pytest.skip("this host's programs run on the image's glibc")
    shutil.copy("/bin/true", project / "tool")
    (project / "setup.py").write_text(f"import subprocess\nsubprocess.check_call('./tool')\n{SETUP}")
    done = build(project, "--no-test")
    assert done.returncode == 0, done.stderr
    assert f"builder: native, since the build cannot run in {IMAGE}: version `GLIBC_2." in done.stderr


@pytest.mark.slow
def test_python_3_8_goes_native(image, project, tmp_path):
    cell = ("--torch", "1.12.1", "--variant", "cpu", "--python", "3.8")
    done = build(project, *cell)
    assert done.returncode == 0, done.stderr
    assert "builder: native, since cibuildwheel cannot build for Python 3.8" in done.stderr
    assert build(project, *cell, "--builder", "cibuildwheel").returncode == 3


@pytest.mark.slow
def test_a_ccache_folder_is_shared_with_the_container(image, project, tmp_path):
    done = build(project, "--no-test", TORCHKILN_CCACHE_REMOTE=f"file:{tmp_path}/shared|umask=002")
    assert done.returncode == 0, done.stderr
    assert "cibuildwheel version" in done.log
    assert {file.stat().st_uid for file in tmp_path.glob("shared/*/*")} == {os.getuid()}


@pytest.mark.slow
def test_an_images_nvcc_compiles_the_kernels(image, project, tmp_path):
    (project / "kernel.cu").write_text("__global__ void twice(float *x) { x[threadIdx.x] *= 2; }\n")
    (project / "setup.py").write_text(
        "import os\nfrom setuptools import setup\nfrom torch.utils import cpp_extension as ext\n"
        "print('HEADER', os.path.realpath(ext.CUDA_HOME + '/include/cublas_apart.h'))\n"
        "setup(name='tiny', version='1.0', packages=['tiny'], cmdclass={'build_ext': ext.BuildExtension},\n"
        "      ext_modules=[ext.CUDAExtension('tiny._C', ['tiny.cpp', 'kernel.cu'])])\n"
    )
    (project / "tiny.c").rename(project / "tiny.cpp")
    nvcc = conda.prefix(sources.nvcc_request("13.0")).path
    # As in NVIDIA's images of CUDA 10: a link to the toolkit, and cuBLAS outside it.
    arrange = (
        "mkdir -p /usr/local /usr/include && ln -s /opt/cuda-13.0 /usr/local/cuda"
        " && touch /usr/include/cublas_apart.h"
    )
    cell = ("--torch", "2.11.0", "--variant", "cu130", "--python", "3.11", "--cuda-arch", "9.0+PTX")
    with derived(image, f"{IMAGE}-nvcc", [(nvcc, "/opt/cuda-13.0")], arrange) as name:
        entry = settings.cache_dir() / f"entries/cuda/image-13.0-{engine.find(image.engine, name).id[:12]}"
        try:
            done = build(project, *cell, "--builder", "cibuildwheel", TORCHKILN_IMAGE=name)
        finally:
            entry.with_name(f"{entry.name}.json").unlink(missing_ok=True)
            shutil.rmtree(entry, ignore_errors=True)
    assert done.returncode == 0, done.stderr
    assert f"nvcc 13.0 comes from {name}" in done.stderr
    assert f"HEADER {entry}/" in done.log
    assert contents(tmp_path / "dist")[1]["compilers"]["nvcc"].startswith("13.0.")


@pytest.mark.slow
def test_a_silent_registry_is_waited_for_once(image, project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        name = f"127.0.0.1:{silent.getsockname()[1]}/image{os.urandom(4).hex()}"
        first, second = (build(project, "--no-test", TORCHKILN_IMAGE=name) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0)
    assert f"native, since {image.engine} cannot pull {name}: its registry does not answer" in first.stderr
    assert f"native, since {image.engine} could not pull {name} within the last hour" in second.stderr


@pytest.mark.slow
def test_a_named_image_is_pulled(image, project, tmp_path):
    if image.engine != "podman":
        pytest.skip("the mock registry serves what only Podman can export")
    with derived(image, f"{IMAGE}-pushed", command="touch /pushed") as name:
        ask(image, "save", "--format=oci-dir", "--uncompressed", f"--output={tmp_path}/oci", name)
    manifest = json.loads((tmp_path / "oci/index.json").read_text())["manifests"][0]

    class Registry(QuietHandler):
        def do_GET(self):
            digest = self.path.rpartition("/")[2] if "/blobs/" in self.path else manifest["digest"]
            body = (tmp_path / "oci/blobs" / digest.replace(":", "/")).read_bytes()
            self.send_response(200)
            self.send_header("Content-Type", manifest["mediaType"])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with running(Registry) as server:
        host = f"127.0.0.1:{server.server_port}"
        config = tmp_path / "registries.conf"
        config.write_text(f'[[registry]]\nlocation = "{host}"\ninsecure = true\n')
        done = build(
            project, "--no-test", TORCHKILN_IMAGE=f"{host}/pushed", CONTAINERS_REGISTRIES_CONF=str(config)
        )
    assert f"builder: cibuildwheel, since podman can start {host}/pushed" in done.stderr
    ask(image, "rmi", f"{host}/pushed")
    assert done.returncode == 0, done.stderr
