"""The memory of a worker's processes together."""

import re
from pathlib import Path

import psutil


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
