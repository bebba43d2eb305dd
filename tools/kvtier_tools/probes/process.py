"""The CPU time and the memory of other processes."""

import re
import sys
import time
from pathlib import Path

import psutil


def cpu_s(process: psutil.Process) -> float:
    """User and system time so far, of all its threads."""
    if sys.platform == "linux":  # the clock of clock_getcpuclockid(3); /proc counts in steps of 10 ms
        return time.clock_gettime(~process.pid << 3 | 2)
    times = process.cpu_times()
    return times.user + times.system


def worker_memory_bytes(pid: int) -> int | None:
    """Anonymous and shared memory, each page once; file pages are page cache. None where Linux does not tell."""
    service = psutil.Process(pid)
    total_kib = 0
    for process in (service, *service.children(recursive=True)):
        rollup = Path(f"/proc/{process.pid}/smaps_rollup")
        if not rollup.exists():
            return None
        total_kib += sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+) kB", rollup.read_text(), re.MULTILINE)))
    return total_kib * 1024 or None
