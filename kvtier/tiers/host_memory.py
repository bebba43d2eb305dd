"""The host pool's bytes: a nameless shared file, which the system frees when the worker's last process ends."""

import mmap
import os
import sys
import tempfile


def create_host_file() -> int:
    """An empty file, to be sized by `os.ftruncate`. On Linux it is memory, and not limited by the size of /dev/shm."""
    if sys.platform == "linux":
        return os.memfd_create("kvtier-host-pool")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_host_file(fd: int, size_bytes: int) -> mmap.mmap:
    """Map it with every page in place, so that no hit pays for page faults."""
    return mmap.mmap(fd, size_bytes, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))


class HostSlots:
    """Slots for a process that only passes bytes on. Mapping the pool would cost it a fault for every page."""

    def __init__(self, fd: int, block_bytes: int) -> None:
        self._fd = fd
        self.block_bytes = block_bytes

    def read(self, slot: int) -> bytes:
        data = os.pread(self._fd, self.block_bytes, slot * self.block_bytes)
        self._check(len(data))
        return data

    def write(self, slot: int, data: bytes | memoryview) -> None:
        self._check(os.pwrite(self._fd, data, slot * self.block_bytes))

    def _check(self, moved_bytes: int) -> None:
        if moved_bytes != self.block_bytes:
            raise OSError(f"moved {moved_bytes} of a block's {self.block_bytes} bytes")
