"""The build code's own decisions. Needs neither torch nor a compiler."""

import random
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from diffadam_build.archs import Arch, parse_archs
from diffadam_build.device import Nvrtc
from diffadam_build.errors import BuildError
from diffadam_build.jobs import Job, run_jobs
from diffadam_build.torch_install import Torch
from diffadam_build.variant import choose_variant


@pytest.mark.parametrize("text", ["7.5;8.6+PTX", " 8.6+ptx 7.5;", "sm_75,86+PTX", "7.5;8.6;8.6+PTX"])
def test_spellings_of_an_arch_list(text):
    assert [str(arch) for arch in parse_archs(text)] == ["7.5", "8.6+PTX"]


def test_any_arch_list_survives_printing():
    rng = random.Random(0)
    for _ in range(100):
        majors = sorted(rng.sample(range(3, 14), 3))
        archs = [
            Arch(major, rng.randrange(10), rng.choice(["", "a"]), rng.random() < 0.5) for major in majors
        ]
        assert parse_archs(";".join(map(str, reversed(archs)))) == archs


def test_a_word_that_is_no_arch_is_named():
    with pytest.raises(BuildError, match="'fast'"):
        parse_archs("7.5 fast")


@pytest.mark.parametrize(
    ("cuda", "images"),
    [
        ((10, 2), ["compute_37.ptx", "compute_70.ptx"]),
        ((11, 3), ["sm_37.cubin", "sm_50.cubin", "sm_70.cubin", "compute_70.ptx"]),
    ],
)
def test_nvrtc_covers_every_arch(cuda, images):
    assert Nvrtc(Path(), cuda, "").images(parse_archs("3.7 5.0 7.0+PTX")) == images


@pytest.fixture
def cuda_torch(tmp_path, monkeypatch):
    """torch for CUDA 11.6, beside a toolkit whose nvcc says that it is 12.4."""
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'release 12.4, V12.4.131'\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    for name in ("TORCHKILN_BUILD_VARIANT", "TORCHKILN_BUILD_NVRTC", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    return Torch(tmp_path, "1.13.1", "11.6", tmp_path, tmp_path, cxx11_abi=False)


def test_a_cuda_build_never_becomes_a_cpu_build(cuda_torch):
    with pytest.raises(BuildError, match=r"needs a CUDA 11 compiler; found nvcc 12\.4\.131"):
        choose_variant(cuda_torch)


@pytest.mark.parametrize("name", ["cpu", "cu124"])
def test_the_variant_asked_for_beats_the_installed_torch(cuda_torch, monkeypatch, name):
    monkeypatch.setenv("TORCHKILN_BUILD_VARIANT", name)
    variant = choose_variant(cuda_torch)
    assert (variant.name, bool(variant.archs)) == (name, name != "cpu")


def test_only_stale_jobs_run_again(tmp_path):
    def ran(toolchain="gcc 12"):
        (tmp_path / "log").write_text("")
        steps = [("a", "a.o"), ("b", "b.o"), ("a.o", "lib")]
        jobs = [Job(to, ["sh", "-c", f"cp {of} {to}; echo {to} >> log"], [of], toolchain) for of, to in steps]
        run_jobs(jobs, tmp_path)
        return sorted((tmp_path / "log").read_text().split())

    for name in "ab":
        (tmp_path / name).write_text("old")
    assert ran() == ["a.o", "b.o", "lib"]
    assert ran() == []
    (tmp_path / "a").write_text("new")
    assert ran() == ["a.o", "lib"]
    assert (tmp_path / "lib").read_text() == "new"
    assert ran("gcc 13") == ["a.o", "b.o", "lib"]


def test_a_failed_job_shows_its_output_and_is_tried_again(tmp_path):
    job = Job("out", ["sh", "-c", "touch out; echo $((6 * 7)); exit 1"], [], "")
    for _ in range(2):
        with pytest.raises(BuildError, match="42"):
            run_jobs([job], tmp_path)
