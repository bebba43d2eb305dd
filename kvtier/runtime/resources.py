"""How much memory a process may really use: the machine's, within its container's limit. Swap does not count."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import psutil

from kvtier.config.sizes import format_bytes
from kvtier.core.errors import SetupError
from kvtier.runtime.cgroups import PROC, cgroup_folders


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
