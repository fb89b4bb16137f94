"""The ways in which builds of other people's extensions go wrong, each on a small real project."""

import os
import shutil
import signal
import subprocess
import time
import zipfile
from pathlib import Path
from urllib.parse import quote

import pytest

from support.command import FOR_CPU, FOR_CU130, FOR_OLD_CPU, OLD_TORCH, command, torchkiln
from support.files import contents, write_files
from support.projects import KERNEL, tiny_project
from support.servers import served
from support.wheels import device_code, member, only_wheel, record_of, run_installed
from torchkiln import settings
from torchkiln.binary.elf import read_elf

ONE_ARCH = ("--cuda-arch", "8.0+PTX")
HARD_CODED = ["-gencode", "arch=compute_75,code=sm_75", "-gencode=arch=compute_90,code=sm_90"]


@pytest.fixture(scope="module")
def careless(tmp_path_factory):
    """One project with many bad habits, built on a host that is set up against it."""
    folder = tmp_path_factory.mktemp("careless")
    project = tiny_project(
        folder / "project",
        with_cuda="torch.cuda.is_available() and torch.cuda.get_device_capability() == (8, 6)",
        # Any flag with "arch" in it makes torch drop its own arch flags.
        nvcc_flags=["-DLINEAR_search"],
        prelude="assert torch.__version__.startswith('2.11.') and 'HOST_ONLY' not in os.environ",
        files={
            "pyproject.toml": '[build-system]\nrequires = ["setuptools", "torch"]\n',
            "build/lib.linux-x86_64-cpython-311/tiny/stale.py": "",
            "MANIFEST.in": "recursive-include tiny *.so\n",
        },
    )
    shutil.copy("/bin/true", project / "tiny/left_over.so")
    before = contents(project)
    host = {"CUDA_HOME": "/nowhere", "CC": "false", "CXX": "false", "CFLAGS": "-DANSWER=1", "HOST_ONLY": "1"}
    (folder / "constraints.txt").write_text("setuptools==0.1\n")
    host["PIP_CONSTRAINT"] = host["UV_CONSTRAINT"] = folder / "constraints.txt"
    secret = ("--env", "HUB_TOKEN=hunter2", "--env", f"EXTRA_INCLUDE={folder}")
    done = torchkiln(
        "build", project, *FOR_CU130, "--cuda-arch", "sm_80, 86+PTX;", *secret, cwd=folder, **host
    )
    assert contents(project) == before
    return only_wheel(folder / "dist"), done


def test_a_host_without_a_gpu_gives_the_cells_archs(careless):
    assert device_code(careless[0]) == {"sm_80", "sm_86", "compute_86"}


def test_the_projects_own_label_and_torch_requirement_are_replaced(careless):
    assert careless[0].name.startswith("tiny-1.0+cu130.torch2.11-cp311-cp311-manylinux_2_")
    assert member(careless[0], "/METADATA").count(b"Requires-Dist: torch") == 1
    assert b"Requires-Dist: torch==2.11.*\n" in member(careless[0], "/METADATA")


def test_nothing_of_the_host_or_of_earlier_builds_gets_in(careless, tmp_path):
    wheel, done = careless
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if "stale" in name or "left_over" in name]
    assert (
        run_installed(wheel, tmp_path, "import tiny; print(tiny.answer(), tiny.__doc__)").stdout
        == "42 Tiny.\n"
    )
    assert record_of(wheel)["flags"] == {"EXTRA_INCLUDE": "****", "HUB_TOKEN": "****"}
    assert "hunter2" not in done.stdout + done.stderr


def test_unused_links_and_search_paths_are_dropped(careless, tmp_path):
    (tmp_path / "library").write_bytes(member(careless[0], ".so"))
    library = read_elf(tmp_path / "library")
    assert "libcudart.so.13" in library.needed
    assert "libtorch_cuda.so" not in library.needed
    assert library.rpath == ()
    assert bytes(settings.cache_dir()) not in (tmp_path / "library").read_bytes()


def test_a_top_level_extension_module_is_guarded(careless, tmp_path):
    code = "import tiny_native; print(tiny_native.answer())"
    assert run_installed(careless[0], tmp_path / "right", code).stdout == "42\n"
    wrong = run_installed(careless[0], tmp_path / "wrong", code, **OLD_TORCH)
    assert "was built for torch 2.11, but torch 1.12.1+cu102 is installed" in wrong.stderr


def test_a_cpu_cell_finds_no_cuda_whatever_the_host_has(tmp_path):
    any_sign = "CUDA_HOME or shutil.which('nvcc') or torch.version.cuda or torch.cuda.is_available()"
    project = tiny_project(tmp_path / "project", with_cuda=any_sign)
    (tmp_path / "cuda/bin").mkdir(parents=True)
    shutil.copy("/bin/true", tmp_path / "cuda/bin/nvcc")
    host = {"CUDA_HOME": tmp_path / "cuda", "PATH": f"{tmp_path}/cuda/bin:{os.environ['PATH']}"}
    torchkiln("build", project, *FOR_CPU, "--no-test", cwd=tmp_path, **host)
    assert device_code(only_wheel(tmp_path / "dist")) == set()


def test_a_project_that_needs_new_setuptools_builds_for_an_old_torch(tmp_path):
    files = {"pyproject.toml": '[build-system]\nrequires = ["setuptools>=77"]\n'}
    project = tiny_project(tmp_path / "project", files=files)
    torchkiln("build", project, *FOR_OLD_CPU, "--no-test", cwd=tmp_path)
    assert int(record_of(only_wheel(tmp_path / "dist"))["requires"]["setuptools"].split(".")[0]) >= 77


def test_a_project_that_links_the_driver_and_imports_pkg_resources_passes_without_a_gpu(tmp_path):
    prelude = """
import functools, pkg_resources
CUDAExtension = functools.partial(CUDAExtension, libraries=["cuda"])
"""
    kernel = "#include <cuda.h>\nint start() { return cuInit(0); }\n" + KERNEL
    project = tiny_project(tmp_path / "project", prelude=prelude, files={"kernel.cu": kernel})
    assert "tests passed" in torchkiln("build", project, *FOR_CU130, *ONE_ARCH, cwd=tmp_path).stdout
    assert b"libcuda.so.1" in member(only_wheel(tmp_path / "dist"), ".so")


def test_a_cuda_cell_that_quietly_builds_no_kernels_fails(tmp_path):
    project = tiny_project(tmp_path / "project", with_cuda="os.getenv('FORCE_CUDA')")
    error = torchkiln("build", project, *FOR_CU130, status=1, cwd=tmp_path).stderr
    assert "no-device-code" in error
    assert "FORCE_CUDA=1" in error
    assert not (tmp_path / "dist").exists()


def test_hard_coded_archs_fail_the_audit_unless_accepted(tmp_path):
    project = tiny_project(tmp_path / "project", nvcc_flags=HARD_CODED)
    error = torchkiln("build", project, *FOR_CU130, "--no-test", status=1, cwd=tmp_path).stderr
    assert "missing-arch" in error
    assert "--cuda-arch upstream" in error
    torchkiln("build", project, *FOR_CU130, "--no-test", "--cuda-arch", "upstream", cwd=tmp_path)
    assert device_code(only_wheel(tmp_path / "dist")) == {"sm_75", "sm_90"}


def test_a_downloaded_prebuilt_wheel_never_gets_our_label(careless, tmp_path):
    fetch = """
from setuptools.command.bdist_wheel import bdist_wheel
import urllib.request
def download(self):
    os.makedirs(self.dist_dir, exist_ok=True)
    urllib.request.urlretrieve("{url}", self.dist_dir + "/{name}")
bdist_wheel.run = download
"""
    with served(careless[0].parent) as url:
        prelude = fetch.format(url=f"{url}/{quote(careless[0].name)}", name=careless[0].name)
        project = tiny_project(tmp_path / "project", prelude=prelude)
        error = torchkiln("build", project, *FOR_CU130, *ONE_ARCH, status=1, cwd=tmp_path).stderr
    assert "foreign-binary" in error
    assert not (tmp_path / "dist").exists()


def test_a_compile_error_is_shown_and_other_cells_go_on(tmp_path):
    project = tiny_project(tmp_path / "project", files={"kernel.cu": KERNEL + "int broken = undeclared;\n"})
    done = torchkiln(
        "build", project, *FOR_CU130, "--variant", "cpu", *ONE_ARCH, "--no-test", status=1, cwd=tmp_path
    )
    assert 'kernel.cu(4): error: identifier "undeclared" is undefined' in done.stderr
    assert "undeclared" in Path(done.stderr.partition("full log: ")[2].splitlines()[0]).read_text()
    assert only_wheel(tmp_path / "dist").parent.name == "cpu"


def test_a_wheel_that_fails_its_smoke_test_never_reaches_dist(tmp_path):
    project = tiny_project(tmp_path / "project", files={"tiny/__init__.py": "import not_declared\n"})
    done = subprocess.run(command("build", project, *FOR_CPU), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "not_declared" in done.stderr
    assert not (tmp_path / "dist").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--variant", "cu102", "--torch", "1.12", "--cuda-arch", "8.6"), 2, "build it with cu111"),
        (("--variant", "cu130", "--cuda-arch", "3.7"), 2, "cu116"),
        (("--variant", "cu999"), 2, "unknown variant"),
        (("--variant", "cu116", "--torch", "2.11"), 2, "cu116"),
        (("--variant", "cu102", "--torch", "1.12"), 3, "--cuda-home DIR, or set TORCHKILN_IMAGE"),
        (("--variant", "cu126", "--torch", "2.11"), 3, "sibling-torch"),
        (("--variant", "cpu", "--torch", "2.11", "--no-substitutions"), 3, "substitution"),
        (("--variant", "cu130", "--cuda-home", "nowhere"), 2, "no bin/nvcc"),
        (("--env", "hunter2"), 2, "NAME=VALUE"),
    ],
)
def test_what_can_be_known_is_refused_before_any_download(tmp_path, arguments, status, message):
    variables = {
        "TORCHKILN_CACHE": tmp_path / "cache",
        "TORCHKILN_REGISTRIES_ONLY": 1,
        "PIP_CONFIG_FILE": os.devnull,
    }
    project = tiny_project(tmp_path / "project")
    done = torchkiln(
        "build", project, *arguments, "--builder", "native", status=status, cwd=tmp_path, **variables
    )
    assert message in done.stderr
    assert done.stderr.count("error: ") == 1
    assert not (tmp_path / "cache/entries").exists()


def test_no_network_is_exit_3_and_one_message(tmp_path):
    with served(tmp_path) as gone:
        pass
    (tmp_path / "condarc").write_text(f"channel_alias: {gone}\n")
    variables = {
        "TORCHKILN_CACHE": tmp_path / "cache",
        "CONDARC": tmp_path / "condarc",
        "PIP_INDEX_URL": gone,
    }
    project = tiny_project(tmp_path / "project")
    done = torchkiln("build", project, *FOR_CU130, status=3, cwd=tmp_path, **variables)
    assert done.stderr.count("error: ") == 1
    assert "check the network" in done.stderr
    assert not list((tmp_path / "cache/entries").glob("*/*/"))


def test_a_full_cache_works_offline(careless, tmp_path):
    with served(tmp_path) as gone:
        pass
    project = tiny_project(tmp_path / "project", files={"answer.h": f"#define ANSWER 7 // {tmp_path}\n"})
    proxies = dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY", "https_proxy", "http_proxy"), gone)
    assert (
        "tests passed" in torchkiln("build", project, *FOR_CU130, *ONE_ARCH, cwd=tmp_path, **proxies).stdout
    )


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_build_leaves_nothing_and_two_at_once_then_work(tmp_path, signal_number):
    started, hold = tmp_path / "started", tmp_path / "hold"
    prelude = f"""
import time
os.symlink(f"/proc/{{os.getpid()}}/cwd", "{started}.new")
os.replace("{started}.new", "{started}")
while os.path.exists("{hold}"):
    time.sleep(0.05)
"""
    words = command("build", tiny_project(tmp_path / "project", prelude=prelude), *FOR_CPU, "--no-test")
    hold.touch()
    with subprocess.Popen(
        words, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as victim:
        while not started.exists():
            assert victim.poll() is None
            time.sleep(0.05)
        victim.send_signal(signal_number)
    # The link leads into the build script's process, which must end with torchkiln.
    for _ in range(600):
        time.sleep(0.05 * started.exists())
    assert not started.exists()
    hold.unlink()
    assert not (tmp_path / "dist").exists()
    twins = [subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    results = sorted(twin.communicate()[0].split()[6] for twin in twins)
    assert results in (["built", "built"], ["built", "unchanged"])
    assert zipfile.ZipFile(only_wheel(tmp_path / "dist")).testzip() is None


CMAKE_PROJECT = {
    "pyproject.toml": """
[build-system]
requires = ["scikit-build-core", "torch"]
build-backend = "scikit_build_core.build"
[project]
name = "tiny"
version = "1.0"
""",
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.26)
project(tiny CXX)
find_package(Torch REQUIRED)
add_library(ops SHARED ops.cpp)
if(DEFINED ENV{CUDA_HOME})
  enable_language(CUDA)
  target_sources(ops PRIVATE kernel.cu)
endif()
target_link_libraries(ops PRIVATE ${TORCH_LIBRARIES})
set_target_properties(ops PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS ops DESTINATION tiny)
""",
    "ops.cpp": """#include <torch/library.h>
TORCH_LIBRARY(tiny, m) { m.def("answer", [] { return int64_t{42}; }); }
""",
    "kernel.cu": KERNEL,
    "tiny/__init__.py": "import torch\ntorch.ops.load_library(__path__[0] + '/libops.so')\n",
}


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "images"), [(FOR_CPU, set()), (FOR_CU130, {"sm_80", "compute_80"})])
def test_a_cmake_project_builds(tmp_path, cell, images):
    torchkiln("build", write_files(tmp_path / "project", CMAKE_PROJECT), *cell, *ONE_ARCH, cwd=tmp_path)
    wheel = only_wheel(tmp_path / "dist")
    assert device_code(wheel) == images
    assert (
        run_installed(wheel, tmp_path / "env", "import tiny, torch; print(torch.ops.tiny.answer())").stdout
        == "42\n"
    )
