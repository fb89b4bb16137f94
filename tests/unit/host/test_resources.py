import pytest

from torchkiln.inject import resources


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
