"""The host pool's bytes: a nameless shared file, which the system frees when the worker's last process ends."""

import mmap
import os
import sys
import tempfile

from kvtier.core.units import MIB
from kvtier.runtime.resources import usable_memory

_STEP_BYTES = 64 * MIB


def create_host_file() -> int:
    """An empty file, yet to be sized. On Linux it is memory, and not limited by the size of /dev/shm."""
    if sys.platform == "linux":
        return os.memfd_create("kvtier-host-pool")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def grow_host_file(fd: int, size_bytes: int, block_bytes: int, keep_free_bytes: int) -> int:
    """Add whole blocks up to that size, for as long as so much memory stays free. Returns the size that it reached.

    Memory is taken in steps, with a new look before each, because other workers may be taking theirs at this moment.
    """
    reached_bytes = os.fstat(fd).st_size
    while reached_bytes < size_bytes:
        room_bytes = min(size_bytes - reached_bytes, usable_memory().free_bytes - keep_free_bytes)
        step_bytes = min(room_bytes, max(_STEP_BYTES, block_bytes)) // block_bytes * block_bytes
        if step_bytes <= 0:
            break
        if sys.platform == "linux":
            try:
                os.posix_fallocate(fd, reached_bytes, step_bytes)
            except OSError:  # the system does not overcommit, or limits the size of files
                break
        reached_bytes += step_bytes
        os.ftruncate(fd, reached_bytes)
    return reached_bytes


def map_host_file(fd: int, size_bytes: int) -> mmap.mmap:
    """Map it with every page in place, so that no hit pays for page faults."""
    return mmap.mmap(fd, size_bytes, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))


def discard_host_file(fd: int) -> None:
    """Free its memory now, whoever still maps it. It reads as zeros from then on, so nobody may store or send it."""
    if size_bytes := os.fstat(fd).st_size:
        with mmap.mmap(fd, size_bytes) as pages:
            pages.madvise(mmap.MADV_REMOVE)
    os.close(fd)
