import re
import threading
import time

import pytest

from torchkiln.builders import diagnosis, shims
from torchkiln.builders.standalone import compiler_shim
from torchkiln.host import resources
from torchkiln.store import mirrors
from torchkiln.toolchain import lockfile

SM75, SM80, SM90 = (f"-gencode=arch=compute_{n},code=sm_{n}" for n in (75, 80, 90))
PTX75 = "-gencode=arch=compute_75,code=compute_75"


@pytest.mark.parametrize(
    ("given", "archs", "keep", "expected"),
    [
        (["-DSEARCH_arch"], ["7.5+PTX"], False, ["-DSEARCH_arch", SM75, PTX75]),
        (["-arch", "sm_75"], ["9.0"], False, ["-arch", "sm_75"]),
        (["-gencode", "arch=compute_80,code=sm_80", SM90], ["8.6"], False, [SM80]),
        ([PTX75, SM75, SM90], ["9.0"], False, [PTX75, SM90]),
        ([SM90], ["8.0"], False, [SM90]),
        ([SM80, SM90], ["8.0"], True, [SM80, SM90]),
    ],
)
def test_nvcc_gets_the_cells_archs(given, archs, keep, expected):
    assert compiler_shim.with_archs(given, archs, keep) == expected


def test_the_pool_holds_heavy_jobs_to_the_memory_there_is(tmp_path):
    pool = {"folder": str(tmp_path), "cores": 4, "memory": 7}
    running, most = [], []

    def job():
        held = compiler_shim._wait_for_room(pool, 3)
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


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/ci/job\n",
            "sys/fs/cgroup/ci/job/memory.max": "max\n",
            "sys/fs/cgroup/ci/memory.max": "4000\n",
            "sys/fs/cgroup/ci/memory.stat": "anon 1000\nfile 2900\n",
            "sys/fs/cgroup/ci/cpu.max": "50000 100000\n",
        },
        {
            "proc/self/cgroup": "5:memory:/job\n3:cpu,cpuacct:/job\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_rss 1000\n",
            "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_bind(tmp_path, files):
    for name, text in {**files, "proc/meminfo": "MemAvailable: 9000000 kB\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (resources.cores(tmp_path), resources.free_memory(tmp_path)) == (1, 3000)


def test_jobs_follow_memory_unless_the_user_says(monkeypatch):
    monkeypatch.setattr(resources, "cores", lambda: 64)
    monkeypatch.setattr(resources, "free_memory", lambda: 4 << 30)
    monkeypatch.delenv("MAX_JOBS", raising=False)
    assert shims.max_jobs() == 2
    monkeypatch.setenv("MAX_JOBS", "5")
    assert shims.max_jobs() == 5


def test_the_compilers_error_beats_the_traceback_that_follows_it(tmp_path):
    output = "a.cpp:1:2: warning: x\nb.cpp:3:4: error: first\nb.cpp:9:1: error: second\nRuntimeError: ninja\n"
    assert diagnosis.first_error(output).startswith("  b.cpp:3:4: error: first")
    missing = diagnosis.failure("Traceback\nModuleNotFoundError: No module named 'Cython'\n", tmp_path)
    assert '"Cython" to `requires`' in missing.fix


def test_pips_and_condas_mirrors_are_followed(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_bytes(b"\xef\xbb\xbf[global]\r\nindex_url = https://a.example/simple/\r\n")
    (tmp_path / "condarc").write_text("custom_channels:\n  conda-forge: https://b.example/conda\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("CONDARC", str(tmp_path / "condarc"))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://c.example https://d.example")
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    assert mirrors.pip_mirrors().index_url == "https://a.example/simple"
    assert mirrors.pip_mirrors().extra_index_urls == ("https://c.example", "https://d.example")
    assert mirrors.conda_channel() == "https://b.example/conda/conda-forge"


def test_the_lock_covers_the_table_and_holds_no_url():
    from torchkiln.toolchain import relock

    assert "://" not in lockfile.PATH.read_text()
    for request in relock._requests():
        packages = lockfile.locked(request.lock_key)
        assert packages, f"run `torchkiln lock`: {request.label} is not locked"
        assert all(re.fullmatch("[0-9a-f]{64}", package.sha256) for package in packages)
