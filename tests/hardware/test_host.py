import pytest

from ftlaunch.common import cgroup
from ftlaunch.common.cgroup import find_cgroup
from ftlaunch.hardware import host

MIB = 2**20


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root / "proc"


def test_version_2_limits_of_parents_bind_and_page_cache_is_free(tmp_path, monkeypatch):
    process = lay_out(
        tmp_path,
        {
            "proc/cgroup": "0::/job/step",
            "proc/mountinfo": f"30 20 0:26 / {tmp_path}/fs rw shared:4 - cgroup2 cgroup2 rw",
            "fs/job/memory.max": 100 * MIB,
            "fs/job/memory.current": 90 * MIB,
            "fs/job/memory.stat": f"shmem {5 * MIB}\nactive_file {20 * MIB}\ninactive_file {30 * MIB}",
            "fs/job/cpu.max": "250000 100000",
            "fs/job/step/cpu.max": "max 100000",
            "fs/job/step/memory.max": "max",
            "fs/job/step/memory.events": "oom 7\noom_kill 2\noom_group_kill 0",
        },
    )
    for module in (host, cgroup):
        monkeypatch.setattr(module, "memory_cgroup", lambda: find_cgroup("memory", process))
    assert (host.total_memory(), host.available_memory(), cgroup.oom_kill_count()) == (100 * MIB, 60 * MIB, 2)
    assert find_cgroup("cpu", process).cpu_quota() == 2.5


@pytest.mark.parametrize("mounted", ["/docker/abc", "/elsewhere"])
def test_version_1_in_a_container(tmp_path, mounted):
    process = lay_out(
        tmp_path,
        {
            "proc/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
            "proc/mountinfo": f"1 0 0:1 {mounted} {tmp_path}/memory ro - cgroup cgroup rw,memory\n"
            f"2 0 0:2 {mounted} {tmp_path}/cpu ro - cgroup cgroup rw,cpu,cpuacct",
            "memory/memory.limit_in_bytes": 100 * MIB,
            "memory/memory.usage_in_bytes": 50 * MIB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {10 * MIB}",
            "memory/memory.oom_control": "oom_kill_disable 0\noom_kill 3",
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
        },
    )
    memory = find_cgroup("memory", process)
    assert (memory.memory_left(), memory.oom_kills()) == (60 * MIB, 3)
    assert find_cgroup("cpu", process).cpu_quota() is None


def test_no_cgroups_no_limits(tmp_path):
    assert find_cgroup("memory", tmp_path).memory_left() is None


def test_slurm_limits_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_physical_cores", lambda: 64)
    monkeypatch.setattr(host, "find_cgroup", lambda name: find_cgroup(name, tmp_path))
    job = {"SLURM_CPUS_ON_NODE": "16"}
    tasks = job | {"SLURM_CPUS_PER_TASK": "3", "SLURM_TASKS_PER_NODE": "2(x3)"}
    assert [host.usable_cores(each) for each in ({}, job, tasks)] == [64, 16, 6]
