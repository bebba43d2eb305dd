"""The memory of an index: one mapping, so that one numpy call can read from all tables, in pages that never move."""

import contextlib
import mmap

import numpy as np

from kvtier.core.units import MIB
from kvtier.core.watch_digest import WORD, Words

BUCKET_SLOTS = 8
BUCKET_BYTES = BUCKET_SLOTS * WORD.itemsize  # a cache line
PAGE_BUCKETS = 256
PAGE_BYTES = PAGE_BUCKETS * BUCKET_BYTES
EMPTY_PAGE = 0  # never written

_STRIDE = PAGE_BUCKETS + 1  # else one key's buckets in all tables would compete for a few sets of the CPU's caches
_FIRST_BYTES = 256 * MIB  # only addresses, until they are written


class Pages:
    """A page is named by the number of its first bucket. `take` may replace `memory`, and outdates every view."""

    def __init__(self) -> None:
        self.memory = _map(_FIRST_BYTES)
        self._end = _STRIDE
        self._free: list[int] = []

    @property
    def used_bytes(self) -> int:
        return (self._end - len(self._free) * _STRIDE) * BUCKET_BYTES

    def buckets(self) -> Words:
        return np.frombuffer(self.memory, WORD).reshape(-1, BUCKET_SLOTS)

    def view(self, page: int) -> Words:
        return self.buckets()[page : page + PAGE_BUCKETS]

    def take(self) -> int:
        """The page may hold anything."""
        if self._free:
            return self._free.pop()
        if (self._end + _STRIDE) * BUCKET_BYTES > len(self.memory):
            self._grow()
        self._end += _STRIDE
        return self._end - _STRIDE

    def give_back(self, pages: list[int]) -> None:
        self._free += pages

    def _grow(self) -> None:
        try:
            self.memory.resize(2 * len(self.memory))  # Linux moves the addresses and copies nothing
        except (SystemError, BufferError, OSError):
            larger = _map(2 * len(self.memory))
            larger.write(self.memory)
            self.memory = larger


def _map(size_bytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # else nearly every probe misses the TLB too
    return memory
