"""Detection of the available cores and memory."""

import pytest

from siupan_core.runtime import resources

CGROUP_V2 = {
    "cgroup": "0::/job/step\n",
    "job/step/memory.max": "max\n",
    "job/step/memory.stat": "anon 1000\nfile 9\n",
    "job/memory.max": "5000\n",
    "job/memory.stat": "anon 2000\nfile 2500\n",
    "job/cpu.max": "50000 100000\n",
    "job/step/cpu.max": "max 100000\n",
}
CGROUP_V1 = {  # in a container, whose cgroup is mounted as the root
    "cgroup": "4:memory:/docker/1a\n2:cpu,cpuacct:/docker/1a\n",
    "memory/memory.limit_in_bytes": "5000\n",
    "memory/memory.stat": "cache 2500\ntotal_rss 2000\n",
    "cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [CGROUP_V1, CGROUP_V2])
def test_resource_limits_follow_cgroups(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    assert (resources.get_available_memory(), resources.get_core_count()) == (3000, 1)


def test_get_worker_count_is_capped_at_core_count():
    assert (
        resources.get_worker_count(999)
        == resources.get_worker_count(None)
        == resources.get_core_count()
    )
