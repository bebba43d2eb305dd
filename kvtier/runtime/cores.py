"""How many cores a process may really use."""

import contextlib
import itertools
import os
from pathlib import Path

import psutil

from kvtier.runtime.cgroups import PROC, cgroup_folders

# The files that hold a quota and its period, in cgroup v2 and v1. No limit is written `max`, or -1.
_LIMIT_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


def usable_cores(proc: Path = PROC) -> int:
    """Physical cores, within this process's affinity and its container's CPU limit."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for folder, names in itertools.product(cgroup_folders("cpu", proc), _LIMIT_FILES):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores
