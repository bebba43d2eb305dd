"""How much memory and how many cores a process may really use: the machine's, within its container's limits.

Swap does not count. Limits come from cgroup v1 or v2, and a limit of any group above the process holds too.
"""

import contextlib
import itertools
import os
import re
import resource
from dataclasses import dataclass
from pathlib import Path

import psutil

from kvtier.core.errors import SetupError
from kvtier.core.units import format_bytes

PROC = Path("/proc/self")
# The files that hold a quota and its period, in cgroup v2 and v1. No limit is written `max`, or -1.
_LIMIT_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
_ENOUGH_FILES = 1 << 20, 10_240  # the second is what macOS allows


def raise_file_limit() -> None:
    """Each connection is an open file, and the usual soft limit of 1,024 is only there for old programs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for enough in _ENOUGH_FILES:
        wanted = enough if hard == resource.RLIM_INFINITY else min(enough, hard)
        with contextlib.suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def cgroup_folders(controller: str, proc: Path = PROC) -> list[Path]:
    """The folders that may hold the controller's files: the process's own group, then each visible one above it."""
    try:
        groups, mounts = ((proc / name).read_text(errors="surrogateescape") for name in ("cgroup", "mountinfo"))
    except OSError:
        return []
    # ID:CONTROLLERS:PATH. Version 2 has one line, with no controllers, which counts for what version 1 does not have.
    paths = {name: path for names, path in re.findall(r"^\d+:(.*?):(.*)$", groups, re.M) for name in names.split(",")}
    hierarchy = controller if controller in paths else ""
    if hierarchy not in paths:
        return []
    own, folders = Path(paths[hierarchy]), []
    for root, top, kind, options in re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", mounts, re.M):
        if (kind == "cgroup" and controller in options.split(",")) if hierarchy else kind == "cgroup2":
            # A container is often shown only its own part of the hierarchy, which starts at `root`.
            root, top = _unescaped(root), _unescaped(top)
            below = own.relative_to(root) if own.is_relative_to(root) else None
            if below is not None and ".." not in below.parts:
                folders += [top / part for part in (below, *below.parents)]
    return folders


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path))


@dataclass(frozen=True, slots=True)
class Memory:
    total_bytes: int
    free_bytes: int  # with the page cache, which the system gives up on demand
    limited: bool = False  # the total is a container's limit

    def require(self, setting: str, size_bytes: int) -> None:
        if size_bytes > self.free_bytes:
            limit = f" within the container's limit of {format_bytes(self.total_bytes)}" if self.limited else ""
            raise SetupError(
                f"{setting} is {format_bytes(size_bytes)}, "
                f"but only {format_bytes(self.free_bytes)} of memory is free{limit}"
            )


def usable_memory(proc: Path = PROC) -> Memory:
    machine = psutil.virtual_memory()
    total_bytes, free_bytes = machine.total, machine.available
    for folder in cgroup_folders("memory", proc):
        stat = _stat(folder)
        # Above memory.high a group is throttled to a crawl. Version 1 also tells the limit of groups that are hidden.
        limits = _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
        limit_bytes = min([*limits, stat.get("hierarchical_memory_limit", machine.total)])
        if limit_bytes < machine.total:
            used_bytes = sum(_numbers(folder, "memory.current", "memory.usage_in_bytes")) - _reclaimable_bytes(stat)
            total_bytes = min(total_bytes, limit_bytes)
            free_bytes = min(free_bytes, limit_bytes - max(used_bytes, 0))
    return Memory(total_bytes, max(free_bytes, 0), limited=total_bytes < machine.total)


def _reclaimable_bytes(stat: dict[str, int]) -> int:
    """Not `file` or `cache`, which count shared memory too: host pools, and files on tmpfs."""
    names = ("active_file", "inactive_file", "slab_reclaimable")
    return sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in names)


def _numbers(folder: Path, *names: str) -> list[int]:
    """Of the files that exist, and do not say `max`."""
    numbers = []
    for name in names:
        with contextlib.suppress(OSError, ValueError):
            numbers.append(int((folder / name).read_text()))
    return numbers


def _stat(folder: Path) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in map(str.split, (folder / "memory.stat").read_text().splitlines())}
    except (OSError, ValueError):
        return {}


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
