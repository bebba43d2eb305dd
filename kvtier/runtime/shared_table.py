"""A table in memory that a process shares with its forks."""

import fcntl
import mmap
import os
import struct
import time

import xxhash

Row = tuple[float, float, float]

_NAME_BYTES = 16
_SLOT = struct.Struct(f"{_NAME_BYTES}s4d")  # a name's digest, when it was written, and its row
_WAYS = 32
_SET_BYTES = _WAYS * _SLOT.size


class SharedTable:
    """Rows by name, as in a dict. Use it inside `with table:`, which is a lock that a process's death releases.

    A name has `_WAYS` slots to choose from. If all are taken, it replaces the row that was written longest ago.
    Slots take memory only once they are used.
    """

    def __init__(self, slots: int) -> None:
        self._sets = slots // _WAYS
        self._fd = os.memfd_create("kvtier-router")
        os.ftruncate(self._fd, self._sets * _SET_BYTES)
        self._memory = mmap.mmap(self._fd, 0)

    def __enter__(self) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_EX)  # not flock, whose lock forks would hold together

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def get(self, name: str, default: Row, /) -> Row:
        offset = self._find(_digest(name))
        return default if offset is None else _SLOT.unpack_from(self._memory, offset)[2:]

    def __setitem__(self, name: str, row: Row, /) -> None:
        if (offset := self._find(digest := _digest(name))) is None:
            offset = self._oldest(digest)
        _SLOT.pack_into(self._memory, offset, digest, time.monotonic(), *row)

    def pop(self, name: str, default: None, /) -> None:
        if (offset := self._find(_digest(name))) is not None:
            self._memory[offset : offset + _SLOT.size] = bytes(_SLOT.size)

    def _start(self, digest: bytes) -> int:
        return int.from_bytes(digest) % self._sets * _SET_BYTES

    def _find(self, digest: bytes) -> int | None:
        start = self._start(digest)
        return None if (offset := self._memory.find(digest, start, start + _SET_BYTES)) < 0 else offset

    def _oldest(self, digest: bytes) -> int:
        """A free slot has the time 0."""
        start = self._start(digest)
        times = memoryview(self._memory)[start + _NAME_BYTES : start + _SET_BYTES].cast("d")[:: _SLOT.size // 8]
        return start + _SLOT.size * min(range(_WAYS), key=times.__getitem__)


def _digest(name: str) -> bytes:
    return xxhash.xxh3_128_digest(name.encode())
