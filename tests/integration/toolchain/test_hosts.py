"""PyTorch's index and NVIDIA's archives, each against a mock on the loopback address."""

import hashlib
import io
import json
import lzma
import os
import re
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.cells import cell_of, cuda_of
from support.command import FOR_CU130, torchkiln
from support.projects import tiny_project
from support.servers import dead_url, flaky, served
from support.torch_index import publish_torch, version_py
from support.wheels import device_code, only_wheel, record_of
from torchkiln import cli, settings
from torchkiln.binary.elf import read_elf
from torchkiln.errors import BadInput, Unavailable
from torchkiln.index import tree
from torchkiln.model import table
from torchkiln.model.records import Substitution
from torchkiln.model.variant import Variant
from torchkiln.store import cache, mirrors
from torchkiln.toolchain import conda, layers, lockfile, tools, torch
from torchkiln.toolchain.cuda import debian, home, sources

CU116 = cell_of("tests", "1.13.1", "cu116", "3.11")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch, pauses):
    """Mocks must never enter the real cache. Call it once anything real has been fetched."""
    monkeypatch.setenv("TORCHKILN_REGISTRIES_ONLY", "1")
    yield lambda: monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path / "cache"))
    cache.remove_tree(tmp_path / "cache")


def test_the_exact_variant_comes_from_pytorchs_index_and_then_from_the_cache(
    tmp_path, monkeypatch, empty_cache
):
    empty_cache()
    publish_torch(tmp_path / "index", "1.13.1+cu116", files=version_py("1.13.1", "11.6"))
    with served(tmp_path / "index") as url:
        monkeypatch.setenv("TORCHKILN_TORCH_INDEX", url)
        choice = torch.choose(CU116.torch, CU116.python, sibling=True)
        assert torch.fetch(choice).versions()["torch"] == "1.13.1+cu116"
    assert choice.substitutions(CU116.torch) == ()
    assert torch.choose(CU116.torch, CU116.python, sibling=True).version == "1.13.1+cu116"


SIBLING = (Substitution("torch", "1.13.1+cu116", "1.13.1+cu117"),)


@pytest.mark.parametrize("status", [403, 429, 503])
def test_an_outage_is_outlasted_or_reported_and_never_remembered(status, tmp_path, monkeypatch, empty_cache):
    empty_cache()
    publish_torch(tmp_path / "index", "1.13.1+cu116")
    with flaky(tmp_path / "index") as server:
        monkeypatch.setenv("TORCHKILN_TORCH_INDEX", server.url)
        server.outage = [status] * 99
        with pytest.raises(Unavailable, match=f"HTTP {status}"):
            torch.choose(CU116.torch, CU116.python, sibling=True)
        server.outage = [status] * 2
        assert torch.choose(CU116.torch, CU116.python, sibling=True).version == "1.13.1+cu116"


def test_an_outage_of_one_of_pips_indexes_gives_no_sibling_either(tmp_path, monkeypatch, empty_cache):
    empty_cache()
    publish_torch(tmp_path / "index", "1.13.1+cu116")
    with flaky(tmp_path / "index") as server:
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{server.url}/cu116")
        server.outage = [503] * 99
        with pytest.raises(Unavailable, match="HTTP 503"):
            torch.choose(CU116.torch, CU116.python, sibling=True)
        server.outage = []
        assert torch.choose(CU116.torch, CU116.python, sibling=True).version == "1.13.1+cu116"


def test_uv_outlasts_an_outage_of_the_host_that_has_the_files(tmp_path, monkeypatch, empty_cache):
    empty_cache()
    publish_torch(tmp_path / "index", "1.13.1+cu116", files=version_py("1.13.1", "11.6"))
    with served(tmp_path / "index") as pages, flaky(tmp_path / "index") as files:
        page = tmp_path / "index/cu116/torch/index.html"
        page.write_text(page.read_text().replace('href="..', f'href="{files.url}/cu116'))
        monkeypatch.setenv("TORCHKILN_TORCH_INDEX", pages)
        files.outage = [403, 503, 503, 503, 503]
        assert (
            torch.fetch(torch.choose(CU116.torch, CU116.python, sibling=True)).versions()["torch"]
            == "1.13.1+cu116"
        )
        assert not files.outage


def test_a_sibling_serves_where_the_index_says_no_and_then_offline(tmp_path, monkeypatch, empty_cache):
    empty_cache()
    # PyTorch may never have built 1.13.1+cu116 for Python 3.11.
    publish_torch(tmp_path / "index", "1.13.1+cu116", "3.10")
    with served(tmp_path / "index") as url:
        monkeypatch.setenv("TORCHKILN_TORCH_INDEX", url)
        assert torch.choose(CU116.torch, CU116.python, sibling=True).substitutions(CU116.torch) == SIBLING
        with pytest.raises(Unavailable, match="does not have it"):
            torch.choose(CU116.torch, CU116.python, sibling=False)
    assert torch.choose(CU116.torch, CU116.python, sibling=True).substitutions(CU116.torch) == SIBLING


def test_only_a_host_that_nobody_vouched_for_may_be_out_of_reach(monkeypatch, empty_cache, capsys):
    empty_cache()
    monkeypatch.setattr(settings, "PYTORCH_INDEX", dead := dead_url())
    monkeypatch.delenv("TORCHKILN_REGISTRIES_ONLY")
    assert torch.choose(CU116.torch, CU116.python, sibling=True).substitutions(CU116.torch) == SIBLING
    assert "going on without that host" in capsys.readouterr().err
    for name, value in (("TORCHKILN_TORCH_INDEX", dead), ("TORCHKILN_REGISTRIES_ONLY", "0")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            with pytest.raises(Unavailable, match="refused"):
                torch.choose(CU116.torch, CU116.python, sibling=True)


def test_a_torch_that_is_not_the_variant_of_its_name_is_refused(tmp_path, monkeypatch, empty_cache):
    empty_cache()
    publish_torch(tmp_path / "index", "1.13.1+cu116", files=version_py("1.13.1", None))
    with served(tmp_path / "index") as url:
        monkeypatch.setenv("TORCHKILN_TORCH_INDEX", url)
        with pytest.raises(Unavailable, match="is a cpu build, not cu116"):
            torch.fetch(torch.choose(CU116.torch, CU116.python, sibling=True))


@pytest.mark.slow
def test_a_whole_build_against_the_exact_variant(tmp_path, empty_cache):
    """The mock serves PyPI's real 1.12.1 under the name of the cpu build."""
    site = torch.fetch(torch.TorchChoice(table.find("1.12.1", Variant.parse("cu102")), "3.10")).site_packages
    assert not read_elf(site / "torch/lib/libtorch_cpu.so", symbols=False).executable_stack
    files = {str(path.relative_to(site)): path for path in site.glob("torch/**/*") if path.is_file()}
    text = files["torch/version.py"].read_text().replace("+cu102", "+cpu")
    publish_torch(
        tmp_path / "index",
        "1.12.1+cpu",
        "3.10",
        {**files, "torch/version.py": re.sub(r"cuda = .*", "cuda = None", text)},
    )
    empty_cache()
    with served(tmp_path / "index") as url:
        selectors = ("--torch", "1.12", "--variant", "cpu", "--builder", "native", "--no-substitutions")
        torchkiln("build", *selectors, "--dist", tmp_path / "dist", TORCHKILN_TORCH_INDEX=url)
    shutil.rmtree(tmp_path / "index")
    record = record_of(only_wheel(tmp_path / "dist"))
    assert (record["torch"], record["substitutions"]) == ("1.12.1+cpu", [])


CUBLAS_AND_CUDNN = """
#include <cublas_v2.h>
#include <cudnn.h>
#undef ANSWER
static long versions() {
  int major = 0;
  cublasGetProperty(MAJOR_VERSION, &major);
  return major * 10000 + cudnnGetVersion() / 1000 * 100 + CUDNN_MAJOR;
}
#define ANSWER versions()
"""


@pytest.fixture
def cu116_torch(monkeypatch):
    """PyPI's 1.13.1 with the libraries of the cu116 wheel, as `build_cuda.sh` in pytorch/builder lists them.

    cuBLAS and cuDNN lie in torch/lib, NVRTC has a private name, and there is no nvidia/. Like the real
    wheel, PyPI's has cuRAND, cuFFT, cuSPARSE and cuSOLVER linked in.
    """
    site = torch.fetch(torch.TorchChoice(table.find("1.13.1", Variant.parse("cu117")), "3.10")).site_packages
    cell = cell_of("tests", "1.13.1", "cu116", "3.10")
    choice = torch.TorchChoice(cell.torch, "3.10", local_version=True)
    # Hard links in a layer of its own, in place of a wheel of 3 GB.
    monkeypatch.setattr(torch.TorchChoice, "entry_name", f"mock-{os.urandom(4).hex()}")

    def lay_out(folder):
        exact = folder / "lib/python3.10/site-packages"
        ignored = shutil.ignore_patterns("nvidia*", "version.py", "__pycache__")
        shutil.copytree(site, exact, copy_function=os.link, ignore=ignored, dirs_exist_ok=True)
        for file in site.glob("*/**/version.py"):
            text = file.read_text().replace("+cu117", "+cu116").replace("'11.7'", "'11.6'")
            (exact / file.relative_to(site)).write_text(text)
        for library in (*site.glob("nvidia/*/lib/libcublas*"), *site.glob("nvidia/*/lib/libcudnn*")):
            os.link(library, exact / "torch/lib" / library.name)
        os.link(
            site / "nvidia/cuda_nvrtc/lib/libnvrtc.so.11.2", exact / "torch/lib/libnvrtc-280a23f6.so.11.2"
        )

    layer = layers.layer("torch", choice.entry_name, layers.python("3.10"), lay_out)
    monkeypatch.setattr(torch, "choose", lambda *cell, sibling: choice)
    yield
    cache.remove_tree(layer.folder)


def build_for_cu116(project):
    """Return the artifact, which has passed its import beside that torch."""
    selectors = ["--torch=1.13", "--variant=cu116", "--python=3.10", "--cuda-arch=8.0", "--builder=native"]
    assert cli.main(["build", str(project), *selectors, f"--dist={project.parent}/dist"]) == 0
    (artifact,) = tree.artifacts(project.parent / "dist")
    assert artifact.record.torch == "1.13.1+cu116"
    assert (artifact.level, artifact.failures) == ("import", ())
    return artifact


CURAND_PROJECT = {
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
project(tiny CXX CUDA)
find_package(Torch REQUIRED)
find_package(Python REQUIRED COMPONENTS Development.Module)
Python_add_library(tiny_native MODULE module.cpp kernel.cu WITH_SOABI)
target_link_libraries(tiny_native PRIVATE ${TORCH_LIBRARIES} curand)
install(TARGETS tiny_native DESTINATION .)
""",
    "answer.h": """
#include <curand.h>
static long major() {
  int found = 0;
  return curandGetProperty(MAJOR_VERSION, &found) == CURAND_STATUS_SUCCESS ? found : -1;
}
#define ANSWER major()
""",
    "tiny/__init__.py": "import torch, tiny_native\nassert tiny_native.answer() == 10\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("has_cudnn", [True, False])
def test_a_cmake_project_that_links_curand_builds_for_cu116(tmp_path, cu116_torch, monkeypatch, has_cudnn):
    if not has_cudnn:
        # torch 1.11 and older have cuBLAS and cuDNN linked in, so a build finds neither.
        monkeypatch.setattr(home, "bundled_libraries", lambda site: [])
    project = tiny_project(tmp_path / "project", files=CURAND_PROJECT)
    (project / "setup.py").unlink()
    assert [line for line in build_for_cu116(project).requires if "nvidia" in line] == ["nvidia-curand-cu11"]


@pytest.mark.slow
def test_a_project_links_the_cublas_and_cudnn_inside_the_exact_torch(tmp_path, cu116_torch):
    project = tiny_project(tmp_path / "project", files={"answer.h": CUBLAS_AND_CUDNN})
    setup = project / "setup.py"
    setup.write_text(
        setup.read_text().replace('"kernel.cu"],', '"kernel.cu"], libraries=["cublas", "cudnn"],')
    )
    (project / "tiny/__init__.py").write_text(
        "import torch, tiny_native\nassert tiny_native.answer() == 110808\n"
    )
    assert not [line for line in build_for_cu116(project).requires if "nvidia" in line]


@pytest.mark.slow
def test_condas_nvcc_has_the_headers_of_the_math_libraries():
    toolkit = sources.choose(cuda_of("cu130"), ["nvcc"], None).fetch().path
    assert {"cufft.h", "curand_kernel.h"} <= {file.name for file in toolkit.glob("targets/*/include/*")}


@pytest.mark.slow
def test_an_arch_that_only_torch_refuses_is_built(tmp_path):
    torchkiln(
        "build",
        tiny_project(tmp_path / "project"),
        *FOR_CU130,
        "--cuda-arch=10.0f",
        "--no-test",
        cwd=tmp_path,
    )
    assert device_code(only_wheel(tmp_path / "dist")) == {"sm_100f"}


def publish_cuda(root, release, components):
    """Archives and their manifest, laid out as NVIDIA's are."""
    manifest = {"release_date": "2022-08-03"}
    for component, members in components.items():
        top = f"{component}-linux-x86_64-{release}-archive"
        archive = root / component / "linux-x86_64" / f"{top}.tar.xz"
        archive.parent.mkdir(parents=True)
        with tarfile.open(archive, "w:xz", preset=0) as tar:
            for name, content in members.items():
                if isinstance(content, Path):
                    tar.add(content, f"{top}/{name}")
                else:
                    info = tarfile.TarInfo(f"{top}/{name}")
                    info.size, info.mode = len(content), 0o755
                    tar.addfile(info, io.BytesIO(content))
        manifest[component] = {
            "linux-x86_64": {
                "relative_path": str(archive.relative_to(root)),
                "sha256": hashlib.sha256(archive.read_bytes()).hexdigest(),
                "size": str(archive.stat().st_size),
            }
        }
    (root / f"redistrib_{release}.json").write_text(json.dumps(manifest))


SMALL_TOOLKIT = {
    "cuda_nvcc": {"bin/nvcc": b"#!/bin/sh\necho 'release 11.7, V11.7.99'\n"},
    "libcublas": {"include/cublas_v2.h": b"", "lib/libcublas.so.11": b"", "lib/stubs/libcublas.so": b""},
    "libcufft": {"include/cufft.h": b""},
    "cuda_nvprof": {"include/cuda_profiler_api.h": b"", "bin/nvprof": b""},
}


def test_nvidias_archives_are_merged_into_one_toolkit(tmp_path, monkeypatch, empty_cache, capsys):
    empty_cache()
    publish_cuda(tmp_path / "redist", "11.7.1", SMALL_TOOLKIT)
    with served(tmp_path / "redist") as url:
        monkeypatch.setenv("TORCHKILN_NVIDIA_MIRROR", url)
        compiler = sources.choose(cuda_of("cu117"), ["nvcc"], None).fetch()
    assert (compiler.version, compiler.substitutions) == ("11.7.99", ())
    headers = sorted(file.name for file in compiler.path.glob("include/*"))
    assert headers == ["cublas_v2.h", "cuda_profiler_api.h", "cufft.h"]
    assert re.search("lists no cuda_cudart, .*libcusparse", capsys.readouterr().err)
    assert list(compiler.path.rglob("libcublas.so*")) == [compiler.path / "lib/stubs/libcublas.so"]


def test_a_wrong_hash_is_refused(tmp_path, monkeypatch, empty_cache):
    empty_cache()
    publish_cuda(tmp_path / "redist", "11.7.1", SMALL_TOOLKIT)
    next(tmp_path.glob("redist/libcublas/*/*.xz")).write_bytes(b"other bytes")
    with served(tmp_path / "redist") as url:
        monkeypatch.setenv("TORCHKILN_NVIDIA_MIRROR", url)
        with pytest.raises(BadInput, match="sha256"):
            sources.choose(cuda_of("cu117"), ["nvcc"], None).fetch()


def test_debian_replaces_a_release_that_nvidia_lacks_but_no_outage(tmp_path, monkeypatch, empty_cache):
    empty_cache()
    with flaky(tmp_path) as server:
        monkeypatch.setenv("TORCHKILN_NVIDIA_MIRROR", server.url)
        assert sources.choose(cuda_of("cu117"), ["nvcc"], None).version == "11.8"
        server.outage = [503] * 99
        with pytest.raises(Unavailable, match="HTTP 503"):
            sources.choose(cuda_of("cu117"), ["nvcc"], None)


def test_a_debian_release_that_has_ended_comes_from_the_archive(tmp_path, monkeypatch, empty_cache):
    empty_cache()
    for area, name in (("main", "libcub-dev"), ("non-free", "libcudart11.0")):
        listing = tmp_path / f"archive/dists/bullseye/{area}/binary-amd64/Packages.xz"
        listing.parent.mkdir(parents=True)
        listing.write_bytes(
            lzma.compress(f"Package: {name}\nFilename: {name}.deb\nSHA256: 0\nSize: 1\n".encode())
        )
    with served(tmp_path) as url:
        monkeypatch.setenv("TORCHKILN_DEBIAN_MIRROR", f"{url}/debian")
        with pytest.raises(Unavailable, match="no longer has") as error:
            debian.toolkit("bullseye", "mock")
        assert "TORCHKILN_DEBIAN_ARCHIVE" in error.value.fix
        monkeypatch.setenv("TORCHKILN_DEBIAN_ARCHIVE", f"{url}/archive")
        assert [one.path for one in debian.current_packages("bullseye")] == [
            "libcudart11.0.deb",
            "libcub-dev.deb",
        ]
        locked = tmp_path / "archive" / debian.packages("bullseye")[0].path
        locked.parent.mkdir(parents=True)
        locked.write_bytes(b"other bytes")
        with pytest.raises(BadInput, match="sha256"):
            debian.toolkit("bullseye", "mock")


@pytest.mark.parametrize(("status", "advice"), [(401, "password"), (403, "password"), (503, "host is back")])
def test_a_channel_that_refuses_has_not_lost_a_package(
    status, advice, tmp_path, monkeypatch, empty_cache, capsys
):
    empty_cache()
    with flaky(tmp_path) as server:
        server.outage = [status] * 9999
        monkeypatch.setattr(mirrors, "conda_channel", lambda: server.url)
        with pytest.raises(Unavailable, match=str(status)) as error:
            conda.prefix(tools.PATCH)
    assert advice in error.value.fix
    assert "is gone" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_whole_build_with_a_real_nvcc_from_the_archives(tmp_path, empty_cache):
    """The mock's 11.7 archives hold Debian's 11.8, which the record must own up to."""
    real = sources.choose(cuda_of("cu118"), ["nvcc"], None).fetch().path
    parts = {"cuda_nvcc": ("bin", "nvvm"), "cuda_cudart": ("include",)}
    components = {component: {name: real / name for name in names} for component, names in parts.items()}
    components["cuda_cudart"]["lib"] = (real / "lib64").resolve()
    publish_cuda(tmp_path / "redist", "11.7.1", components)
    empty_cache()
    with served(tmp_path / "redist") as url:
        selectors = ("--torch", "1.13", "--variant", "cu117", "--cuda-arch", "8.0", "--builder", "native")
        torchkiln(
            "build", tiny_project(tmp_path / "project"), *selectors, cwd=tmp_path, TORCHKILN_NVIDIA_MIRROR=url
        )
    wheel = only_wheel(tmp_path / "dist")
    assert device_code(wheel) == {"sm_80"}
    assert [(one["component"], one["wanted"]) for one in record_of(wheel)["substitutions"]] == [
        ("nvcc", "11.7")
    ]


def test_a_locked_package_that_is_gone_is_a_substitution(monkeypatch, empty_cache):
    empty_cache()
    gone = lockfile.LockedPackage(
        "linux-64/ninja-0.0.1-0.conda", hashlib.sha256(os.urandom(8)).hexdigest(), 1
    )
    monkeypatch.setattr(lockfile, "locked", lambda request: [gone])
    prefix = conda.environment("ninja", ["ninja"])
    assert (prefix.path / "bin/ninja").exists()
    assert [(one.component, one.wanted) for one in prefix.substitutions] == [("ninja", "ninja-0.0.1-0")]


def test_a_full_disk_is_refused_before_the_download(monkeypatch, empty_cache):
    empty_cache()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    with pytest.raises(Unavailable, match=r"not enough disk space .*nvcc13.0 needs"):
        sources.choose(cuda_of("cu130"), ["nvcc"], None).fetch()
