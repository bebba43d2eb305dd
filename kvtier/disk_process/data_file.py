"""An environment's file, read beside LMDB: from the page cache if the bytes are there, else straight from the drive."""

import contextlib
import mmap
import os
import sys
import weakref
from pathlib import Path

from kvtier.format.record import ALIGNMENT


class DataFile:
    """It stays open for as long as anyone refers to it, so a read survives the file's replacement."""

    def __init__(self, path: Path) -> None:
        self.fd = self._open(path, 0)
        self._direct_fd = self.fd
        if sys.platform == "linux":
            os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_RANDOM)
            with contextlib.suppress(OSError):  # not every file system can
                direct_fd = self._open(path, os.O_DIRECT)
                os.preadv(direct_fd, [aligned_buffer(ALIGNMENT)], 0)
                self._direct_fd = direct_fd

    def _open(self, path: Path, flags: int) -> int:
        fd = os.open(path, os.O_RDONLY | flags)
        weakref.finalize(self, os.close, fd)
        return fd

    def is_cached(self, offset: int) -> bool:
        if self._direct_fd == self.fd:
            return True
        try:
            return os.preadv(self.fd, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
        except OSError:
            return False

    def read(self, buffers: list[memoryview], offset: int, *, direct: bool) -> int:
        """The offset, and the buffers' addresses and lengths, must be multiples of ALIGNMENT."""
        return os.preadv(self._direct_fd if direct else self.fd, buffers, offset)

    def uncache(self) -> None:
        """Free what a commit left in the page cache. Pages that LMDB has read through its map stay.

        The host pool has those blocks already, and the next commit is faster on these pages than on new ones.
        """
        if sys.platform == "linux":
            os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_DONTNEED)


def aligned_buffer(size_bytes: int) -> memoryview:
    return memoryview(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE))
