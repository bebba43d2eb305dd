"""The blocks that have left workers, and why. Watch names no owner, so all tenants share it.

    entry:  32 bits of the key | seconds since the start, 29 bits | cause, 3 bits          0 is an empty slot

A key has one bucket, which overwrites its oldest entry. So each look-up also says since when its history is complete.
A lost worker's table is kept whole, since copying millions of keys would stall the router.
"""

import contextlib
import math
import mmap
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.core.blocks import RemovalCause
from kvtier.core.keys import KEY_BYTES, Key
from kvtier.core.units import MIB
from kvtier.core.watch_digest import WORD, Words, first_words
from kvtier_router.index.table import Table

BUCKETS = 1 << 19  # this and the next are powers of two
_SLOTS = 16
_BATCH_BYTES = 1024 * KEY_BYTES
_TAG_BITS = 0xFFFF_FFFF << 32
_CAUSE_BITS = 3
_CAUSES = {cause.value: cause for cause in RemovalCause}
_CAUSE_BYTES = {value: bytes([value]) for value in _CAUSES}
_ORPHANED = int(RemovalCause.ORPHANED)
_MAX_LOST = 64
_MAX_LOST_BYTES = 128 * MIB
_KEEP_LOST_S = 86_400.0


class Removal(NamedTuple):
    cause: RemovalCause | None  # None if Watch did not tell
    at: float  # rounded down to a second
    with_worker: bool = False


class BlockHistory(NamedTuple):
    latest: Removal | None
    complete_since: float  # no removal of the block after this has been forgotten


@dataclass(slots=True)
class _LostWorker:
    table: Table
    incarnation: str
    at: float
    returned: bool = False  # the same process is back, so what it lacks now left unseen


class RemovalHistory:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._started_at = clock()
        self._incomplete_until = -math.inf
        # Only addresses, until written. With huge pages the first batch would fault in all of it, and stall the router.
        memory = mmap.mmap(-1, BUCKETS * _SLOTS * WORD.itemsize, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        self._entries = np.frombuffer(memory, WORD).reshape(BUCKETS, _SLOTS)
        self._next_slots = np.zeros(BUCKETS, np.uint8)
        self._keys, self._seconds, self._causes = bytearray(), array("I"), bytearray()  # not yet in the entries
        self._lost: list[_LostWorker] = []

    def removed(self, removals: list[tuple[bytes, int]], cause: int) -> int:
        """An orphan gets the cause of the removal before it. So this takes the previous cause, and returns the last."""
        keys, causes, seconds = self._keys, self._causes, int(self._clock() - self._started_at)
        count = len(causes)
        for joined_keys, given in removals:
            if given != _ORPHANED:
                cause = given
            keys += joined_keys
            causes += _CAUSE_BYTES.get(cause, b"\0") * (len(joined_keys) // KEY_BYTES)
        self._seconds += array("I", [seconds]) * (len(causes) - count)
        if len(keys) >= _BATCH_BYTES:
            self._write()
        return cause

    def lost(self, table: Table, incarnation: str) -> None:
        """A worker's session has ended. The history takes over its table, and clears it later."""
        self._lost.append(_LostWorker(table, incarnation, self._clock()))
        self._trim()

    def returned(self, incarnation: str) -> None:
        for lost in self._lost:
            lost.returned |= bool(incarnation) and lost.incarnation == incarnation

    def missed(self, incarnation: str) -> None:
        """A worker that had already dropped blocks has joined. Unless it only came back, the history has a hole."""
        if not any(lost.returned and lost.incarnation == incarnation for lost in self._lost):
            self._incomplete_until = self._clock()

    def lookup(self, key: Key) -> BlockHistory:
        self._trim()
        word = int.from_bytes(key[: WORD.itemsize], "little")
        bucket, complete_since = word % BUCKETS, self._incomplete_until
        row, first = self._entries[bucket].tolist(), int(self._next_slots[bucket])
        if oldest := row[first]:
            complete_since = max(complete_since, self._removal(oldest).at + 1)
        stamps = [entry for entry in row[first:] + row[:first] if entry and not (entry ^ word) & _TAG_BITS]
        if not (found := self._keys.rfind(key)) % KEY_BYTES:
            stamps.append(self._seconds[found // KEY_BYTES] << _CAUSE_BITS | self._causes[found // KEY_BYTES])
        latest = self._removal(stamps[-1]) if stamps else None
        for lost in self._lost:
            if lost.table.get(key) and not (latest and latest.at + 1 > lost.at):
                latest = Removal(None, lost.at) if lost.returned else Removal(RemovalCause.FAILED, lost.at, True)
        return BlockHistory(latest, complete_since)

    def has_any(self, words: Words) -> NDArray[np.bool_]:
        """For the first 8 bytes of each of many keys, whether `lookup` would find an entry."""
        if self._keys:
            self._write()
        rows = self._entries.take(words.view(np.int64) & BUCKETS - 1, axis=0)
        found: NDArray[np.bool_] = ((rows ^ words[..., None]) & np.uint64(_TAG_BITS) == 0).any(axis=-1)
        return found

    def _removal(self, entry: int) -> Removal:
        seconds, cause = divmod(entry & ~_TAG_BITS, 1 << _CAUSE_BITS)
        return Removal(_CAUSES.get(cause), self._started_at + seconds)

    def _write(self) -> None:
        words, stamps = first_words(bytes(self._keys)), np.array(self._seconds) << _CAUSE_BITS | np.array(self._causes)
        self._keys, self._seconds, self._causes = bytearray(), array("I"), bytearray()
        numbers = np.arange(len(words))
        ordered = np.sort((words.view(np.int64) & BUCKETS - 1) << 32 | numbers)  # by bucket, then by arrival
        buckets, entries = ordered >> 32, (words & np.uint64(_TAG_BITS) | stamps)[ordered & 0xFFFF_FFFF]
        firsts = np.maximum.accumulate(numbers * (np.diff(buckets, prepend=-1) != 0))
        slots = self._next_slots[buckets] + numbers - firsts
        self._entries.put(buckets * _SLOTS + (slots & _SLOTS - 1), entries)
        self._next_slots[buckets] = slots + 1 & _SLOTS - 1  # of repeated places, numpy writes the last

    def _trim(self) -> None:
        while self._lost and (
            len(self._lost) > _MAX_LOST
            or self._lost[0].at < self._clock() - _KEEP_LOST_S
            or sum([lost.table.size_bytes for lost in self._lost]) > _MAX_LOST_BYTES
        ):
            oldest = self._lost.pop(0)
            oldest.table.clear()
            self._incomplete_until = max(self._incomplete_until, oldest.at)
