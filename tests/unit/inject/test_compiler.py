import threading
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings, strategies as st

from support.cells import cuda_of
from support.files import write_files
from support.toolchains import config_in
from torchkiln.build.backends.progress import Progress
from torchkiln.inject import costs, pool, reports, resources
from torchkiln.inject.compiler import archs, flags
from torchkiln.inject.compiler.toolkits import Toolkits
from torchkiln.inject.config import Cpu, Cuda, Pool, Project
from torchkiln.inject.hooks import parallel
from torchkiln.toolchain import activation

SM60, SM75, SM80, SM86, SM90, SM90A = (
    f"-gencode=arch=compute_{n},code=sm_{n}" for n in (60, 75, 80, 86, 90, "90a")
)
PTX75, PTX90 = (f"-gencode=arch=compute_{n},code=compute_{n}" for n in (75, 90))
CELL = [SM80, SM90, PTX90]


def for_nvcc(given, cell="8.0 9.0+PTX", keep=False, detected=None):
    config = Cuda(archs=cell.split(), keep_archs=keep, compiler_archs=cuda_of("cu130").compiler_archs)
    return archs.with_archs(given, config, detected)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    ("given", "detected"),
    [
        (["-arch=native"], None),
        (["--gpu-architecture", "native"], None),
        ([SM60, SM75], None),
        (["-gencode", "arch=compute_70,code=[sm_70,compute_70]"], None),
        (["-arch=compute_35", "-code=sm_35"], None),
        (["-arch=sm_130"], None),
        (["-arch=sm_90"], "9.0"),
        ([SM90, PTX90], "9.0"),
        ([SM75, SM90], "9.0"),
    ],
)
def test_archs_of_the_host_or_of_another_nvcc_become_the_cells_even_under_upstream(given, detected, keep):
    call = for_nvcc(["-c", *given], keep=keep, detected=detected)
    assert call.arguments == ["-c", *CELL]
    assert "became" in call.adjustment


@pytest.mark.parametrize(
    ("given", "cell", "expected"),
    [
        (["-DSEARCH_arch"], "7.5+PTX", ["-DSEARCH_arch", SM75, PTX75]),
        (["-arch=all-major"], "8.0", [SM80]),
        (["-arch", "sm_80"], "7.5 8.6 9.0", [SM86, SM90]),
        (["-arch=sm_80", "-DMIN_ARCH=80"], "8.0 9.0", None),
        (["-arch=sm_80", "-cubin"], "8.0 9.0", None),
        ([SM90], "8.0", None),
        ([SM90A], "8.0 9.0 10.0", None),
        ([SM60, SM90A], "8.0 9.0", [SM80, SM90A]),
        (["-gencode", "arch=compute_80,code=sm_80", SM90], "8.6", [SM80]),
        ([PTX75, SM75, SM90], "9.0", [PTX75, SM90]),
        ([SM80, SM90], "8.0 9.0+PTX", CELL),
    ],
)
def test_the_projects_own_archs_are_widened_only_where_that_is_safe(given, cell, expected):
    assert for_nvcc(given, cell).arguments == (expected or given)


@pytest.mark.parametrize("given", [[SM80, SM90], ["-arch=sm_75"]])
def test_upstream_keeps_archs_that_are_the_projects_own_choice(given):
    assert for_nvcc(given, "8.0", keep=True).arguments == given


WORDS = st.sampled_from([SM60, SM75, SM90, SM90A, PTX90, "-arch=native", "-arch=sm_86", "-O3", "-DA=1"])


@settings(derandomize=True, deadline=None)
@given(st.lists(WORDS, max_size=5), st.booleans(), st.sampled_from([None, "9.0"]))
def test_nvcc_always_gets_an_arch_that_it_has_and_every_other_flag(words, keep, detected):
    result = for_nvcc(words, keep=keep, detected=detected).arguments
    assert [word for word in result if "arch" not in word] == [word for word in words if "arch" not in word]
    assert any("arch" in word for word in result)
    assert not {SM60, "-arch=native"} & set(result)


def test_native_is_found_however_it_reaches_the_compiler(tmp_path, monkeypatch):
    (tmp_path / "flags").write_text("-O2 -mcpu=native")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-Xcompiler -march=native")
    words = flags.expanded(["-Xcompiler=-O3,-march=native,-mtune=native", f"@{tmp_path}/flags"], "nvcc")
    assert flags.without_native(SimpleNamespace(cpu=Cpu("x86-64-v2")), words) == [
        "-Xcompiler=-O3,-march=x86-64-v2,-mtune=generic",
        *("-O2", "-mtune=generic", "-Xcompiler", "-march=x86-64-v2"),
    ]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-I/usr/local/cuda/include", "-I{home}/include"),
        ("-isystem /usr/local/cuda-11.3/targets/x86_64-linux/include/", "-isystem {home}/include"),
        ("-Xcompiler=-O2,-I/opt/cuda//include", "-Xcompiler=-O2,-I{home}/include"),
        ("/usr/local/cuda/lib64/libcudart.so.10.2", "{home}/lib64/libcudart.so"),
        ("-L{site}/toolkit/lib64 -I{site}/toolkit/include", "-L{home}/lib64 -I{home}/include"),
        ("-I{site}/conda/include", "-I{home}/include -I{site}/conda/include"),
        ('-DHOME="{work}/hard-coded/usr/local/cuda"', '-DHOME="/usr/local/cuda"'),
        ("-I/usr/local/cuda_samples -I/usr/local/cuda/samples/inc -I{source}/cuda/include", None),
    ],
)
def test_another_toolkits_folder_means_the_cells(given, expected, tmp_path):
    headers = (f"{name}/include/cuda_runtime_api.h" for name in ("site/toolkit", "site/conda", "source/cuda"))
    write_files(tmp_path, dict.fromkeys([*headers, "site/conda/conda-meta/history"], ""))
    folders = {name: str(tmp_path / name) for name in ("site", "source", "work")}
    words, wanted = (
        text.format(home=tmp_path / "work/cuda", **folders).split() for text in (given, expected or given)
    )
    config = config_in(tmp_path / "work", project=Project(folders["source"]))
    assert Toolkits(config).redirect(words) == (wanted, bool(expected))


def test_progress_counts_files_and_says_when_nothing_runs(tmp_path):
    def call(name, state, counts=True):
        report = reports.Compile(name, str(tmp_path), not counts, state)
        reports.write(config.layout.compiles / name, report)

    edges = "".join(f"build {n}.o: CXX_COMPILER__ops_Release {n}.cpp\n" for n in range(4))
    write_files(tmp_path, {"build.ninja": edges + "build ops.so: CXX_SHARED_LIBRARY_LINKER__ops 0.o\n"})
    config, status = config_in(tmp_path), Progress(tmp_path)
    call("trial", "done", counts=False)
    call("a", "done")
    call("b", "slot")
    assert status().text == "1 of 4 files, waiting for a job slot, which other builds hold"
    call("c", "running")
    assert (status().text, status().share) == ("1 of 4 files", 0.25)


def test_a_build_whose_files_are_not_listed_counts_down_from_the_recipes_time(tmp_path):
    config = config_in(tmp_path, project=Project(str(tmp_path), "ops", cpu_minutes=40), pool=Pool("", 2, 1))
    status = Progress(tmp_path)
    assert status().text == "about 20 min left"
    report = reports.Compile("a.cu", str(tmp_path), False, "done", "a.cu", seconds=600)
    reports.write(config.layout.compiles / "a", report)
    assert status().text == "1 files so far, about 15 min left"


def test_the_time_left_comes_from_the_recipe_then_from_earlier_and_finished_files(tmp_path):
    project = Project(str(tmp_path), "ops", cpu_minutes=40)
    config = config_in(tmp_path, project=project, cuda=Cuda(archs=["8.0", "9.0"]), pool=Pool("", 2, 1))
    sources, status = [f"{tmp_path}/{n}.cu" for n in range(4)], Progress(tmp_path)
    (config.layout.asked / "sources").write_text("".join(f"{name}\0" for name in sources))
    assert status().text == "about 40 min left"
    for name in sources[:2]:
        report = reports.Compile(name, str(tmp_path), False, "done", name, seconds=240)
        reports.write(config.layout.compiles / name[-4], report)
    assert status().text == "2 of 4 files, about 12 min left"
    for name in sources[2:]:
        costs.record(config, name, costs.Cost(180, 0))
    assert status().text == "2 of 4 files, about 3 min left"


def test_a_file_reserves_the_memory_that_it_or_its_neighbours_used(tmp_path):
    config = config_in(tmp_path, project=Project("/first", "ops"))
    later = config._replace(project=Project("/second", "ops"))

    def units(name, config=later):
        return costs.memory_to_reserve(config, f"/second/{name}", "nvcc")

    assert units("light.cu") == 6
    costs.record(config, "/first/light.cu", costs.Cost(1, 800 << 20))
    assert (units("light.cu"), units("new.cu")) == (2, 4)
    for peak in (9000, 100):
        costs.record(config, "/first/heavy.cu", costs.Cost(1, peak << 20))
    assert (units("light.cu"), units("heavy.cu"), units("new.cu"), units("other/new.cu")) == (2, 20, 20, 6)
    assert units("heavy.cu", later._replace(project=Project("/second", "another"))) == 6


@pytest.mark.parametrize(("library", "order"), [(None, "dcba"), ("ops.so", "abcd")])
def test_ninja_starts_with_the_longest_files_unless_their_order_is_the_links(library, order, tmp_path):
    config, names = config_in(tmp_path), ["/a.cu", "/b.cpp", "/c.cpp", "/d.cu"]
    costs.record(config, "/a.cu", costs.Cost(5, 0))
    costs.record(config, "/b.cpp", costs.Cost(50, 0))
    torch = SimpleNamespace(_write_ninja_file=lambda **options: options)
    parallel._start_with_the_longest(config, torch)
    written = torch._write_ninja_file(sources=names, objects=list("abcd"), library_target=library)
    assert [name[1] for name in written["sources"]] == written["objects"] == list(order)


def test_the_pool_holds_heavy_jobs_to_the_memory_there_is(tmp_path):
    limits = Pool(str(tmp_path), cores=4, memory=7)
    running, most = [], []

    def job():
        held = pool.wait_for_room(limits, 3, "ops")
        running.append(held)
        time.sleep(0.2)
        most.append(len(running))
        running.remove(held)
        for file in held:
            file.close()

    threads = [threading.Thread(target=job) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(most) == 4
    assert max(most) <= 2


def test_a_small_build_does_not_wait_for_every_job_of_a_large_one(tmp_path):
    limits, served = Pool(str(tmp_path), cores=1, memory=7), []

    def job(build):
        held = pool.wait_for_room(limits, 1, build)
        served.append(build)
        time.sleep(0.05)
        for file in held:
            file.close()

    first = pool.wait_for_room(limits, 1, "large")
    threads = [threading.Thread(target=job, args=[build]) for build in [*["large"] * 20, "small"]]
    for thread in threads:
        thread.start()
        time.sleep(0.02)
    for file in first:
        file.close()
    for thread in threads:
        thread.join()
    assert served.index("small") < 10


def test_jobs_follow_memory_unless_the_user_says(monkeypatch):
    monkeypatch.setattr(resources, "cores", lambda: 64)
    monkeypatch.setattr(resources, "free_memory", lambda: 4 << 30)
    monkeypatch.delenv("MAX_JOBS", raising=False)
    assert activation.max_jobs() == 4
    monkeypatch.setenv("MAX_JOBS", "5")
    assert activation.max_jobs() == 5
