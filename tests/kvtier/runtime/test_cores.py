import os

import psutil
import pytest

from kvtier.runtime.resources import usable_cores
from tests.containers import V1, V2, container


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000\n"}, 12),
        ({"cpu.max": "450000 100000\n"}, 4),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 12),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 12),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu.max": "500000 100000\n", "own/cpu.max": "max 100000\n"}, 5),
        ({"cpu.max": "500000 100000\n", "own/cpu.max": "200000 100000\n"}, 2),
    ],
)
def test_cores_stay_within_the_affinity_and_the_containers_limit(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    groups = "1:cpu:/own\n0::/" if "cpu/cpu.cfs_quota_us" in files else "0::/own"
    assert usable_cores(container(tmp_path, groups, [(V2, "/", "."), (V1, "/", "cpu")], files)) == cores
