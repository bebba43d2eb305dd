"""One worker's blocks: an extendible hash table, which grows and shrinks a page at a time.

    key:    byte 0    bytes 1 and 2    bytes 3 to 7
            bucket    directory
    entry:  tiers     the key's bytes 1 to 7            0 is an empty slot

A key has one possible bucket, so a probe reads one cache line. A full bucket splits its page. Keys must be as random
as SHA-256 makes them, and those that agree in 8 bytes are one.

Once a page can split no further, a key whose bucket is full is set aside: it counts, also in the digest, but no probe
finds it.
"""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvtier.core.blocks import Tier
from kvtier.core.keys import KEY_BYTES, Key
from kvtier.core.watch_digest import Words, digest_entries
from kvtier_router.index.pages import BUCKET_BYTES, BUCKET_SLOTS, EMPTY_PAGE, PAGE_BYTES, Pages

DEVICE, HOST, DISK = int(Tier.DEVICE), int(Tier.HOST), int(Tier.DISK)
ANY = DEVICE | HOST | DISK
MIDDLE = ANY + 1  # an entry's bit for "on the host, or on both sides of it", which saves lookups one search in four
_PARENT = MIDDLE << 1  # an entry's bit for "has a child here"

_WITH_MIDDLE = bytes(tiers | MIDDLE if tiers & HOST or tiers == DEVICE | DISK else tiers for tiers in range(256))
_SHARED_BITS = (1 << 56) - 256  # of an entry and a change of a parent: the key's bytes 1 to 6
_MAX_PAGES = 1 << 16
_MAX_ASIDE = 1 << 16  # which random keys reach at about 50 million
_SPARSE_ENTRIES = PAGE_BYTES // 85  # with fewer than this to a page, splits are undone
_EMPTY_SLOT = bytes(8)


class TableFull(Exception):
    pass


class _Split(NamedTuple):
    """A page split: of the directory's entries at `first` modulo `step`, every other one went to a new page."""

    first: int
    step: int
    size_before: int


class Table:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self.count = 0
        self.directory = array("I", [EMPTY_PAGE])
        self._steps: dict[int, int] = {}  # for each page, how far apart its entries in the directory are
        self._splits: list[_Split] = []
        self._aside: dict[bytes, int] = {}  # by a key's first 8 bytes, its entry

    @property
    def size_bytes(self) -> int:
        return len(self._steps) * PAGE_BYTES

    def get(self, key: Key, bits: int = ANY) -> int:
        directory, memory = self.directory, self._pages.memory
        start = (directory[(key[1] | key[2] << 8) & len(directory) - 1] + key[0]) * BUCKET_BYTES
        found = memory.find(key[1:8], start, start + BUCKET_BYTES)
        return memory[found - 1] & bits if found & 7 == 1 else 0

    def is_parent(self, key: Key) -> bool:
        return bool(self.get(key, _PARENT))

    def set_parents(self, changes: Words) -> None:
        """Apply changes in the format of `parents.py`. Unknown keys are skipped; of repeats, the last counts."""
        buckets, signed = self._pages.buckets().view(np.int64), changes.view(np.int64)
        rows = np.frombuffer(self.directory, np.uint32)[signed >> 8 & len(self.directory) - 1] + (signed & 0xFF)
        entries = buckets.take(rows, axis=0)
        same = entries & _SHARED_BITS == (signed & _SHARED_BITS)[:, None]
        some, slots = np.divmod(np.flatnonzero(same), BUCKET_SLOTS)
        found = entries[some, slots]
        buckets[rows[some], slots] = found & ~_PARENT | (signed[some] >> 56 & (found != 0)) * _PARENT

    def prefix(self, keys: list[Key], low: int, high: int, tiers: int) -> int:
        """The first of keys[low:high] that is in none of `tiers`, or `high`. Those before it must all be in one."""
        directory, memory = self.directory, self._pages.memory
        mask, find = len(directory) - 1, memory.find
        middle = high - 1
        while low < high:  # `get` is written out, since a call would add a third
            key = keys[middle]
            start = (directory[(key[1] | key[2] << 8) & mask] + key[0]) * BUCKET_BYTES
            found = find(key[1:8], start, start + BUCKET_BYTES)
            if found & 7 == 1 and memory[found - 1] & tiers:
                low = middle + 1
            else:
                high = middle
            middle = (low + high) // 2
        return low

    def put(self, joined_keys: bytes, tiers_each: bytes) -> None:
        """Tiers of 0 remove the key."""
        if not self._steps:
            self.directory[0] = self._pages.take()
            self._pages.view(self.directory[0]).fill(0)
            self._steps[self.directory[0]] = 1
        directory, memory = self.directory, self._pages.memory
        mask, at = len(directory) - 1, -KEY_BYTES
        for tiers in tiers_each.translate(_WITH_MIDDLE):
            at += KEY_BYTES
            short = joined_keys[at + 1 : at + 8]
            start = (directory[(short[0] | short[1] << 8) & mask] + joined_keys[at]) * BUCKET_BYTES
            slot = memory.find(short, start, start + BUCKET_BYTES) - 1
            if not slot & 7 and (before := memory[slot]):
                if tiers:
                    memory[slot] = tiers | before & _PARENT
                else:
                    memory[slot : slot + 8] = _EMPTY_SLOT
                    self.count -= 1
            elif self._aside and joined_keys[at : at + 8] in self._aside:
                self._set_aside(joined_keys[at : at + 8], tiers)
            elif tiers:
                if (slot := memory.find(_EMPTY_SLOT, start, start + BUCKET_BYTES)) < 0:
                    slot = self._make_room(joined_keys[at : at + 8])
                    memory, mask = self._pages.memory, len(directory) - 1
                    if slot < 0:
                        self._set_aside(joined_keys[at : at + 8], tiers)
                        continue
                slot += -slot & 7  # the entry before may end in zeros
                memory[slot] = tiers
                memory[slot + 1 : slot + 8] = short
                self.count += 1
        while 0 in tiers_each and self._splits and self.count < len(self._steps) * _SPARSE_ENTRIES and self._merge():
            pass

    def clear(self) -> None:
        self._pages.give_back(list(self._steps))
        self.count, self.directory, self._steps, self._splits = 0, array("I", [EMPTY_PAGE]), {}, []
        self._aside = {}

    def digests(self) -> Iterator[int]:
        """The digest of each page, from what is really in it."""
        for page in list(self._steps):
            yield digest_entries(self._pages.view(page).ravel() & ~np.uint64(MIDDLE | _PARENT))
        yield digest_entries(np.fromiter(self._aside.values(), np.uint64))

    def _set_aside(self, word: bytes, tiers: int) -> None:
        self.count -= self._aside.pop(word, None) is not None
        if tiers:
            if len(self._aside) == _MAX_ASIDE:
                raise TableFull(f"the index has no place for more than its {self.count:,} blocks")
            self._aside[word] = int.from_bytes(word[1:], "little") << 8 | tiers & ANY
            self.count += 1

    def _make_room(self, word: bytes) -> int:
        """Split until the key's bucket has an empty slot, and return where, as `find` does."""
        while True:
            index = (word[1] | word[2] << 8) & len(self.directory) - 1
            start = (self.directory[index] + word[0]) * BUCKET_BYTES
            slot = self._pages.memory.find(_EMPTY_SLOT, start, start + BUCKET_BYTES)
            if slot >= 0 or self._steps[self.directory[index]] == _MAX_PAGES:
                return slot
            self._split(index)

    def _split(self, index: int) -> None:
        directory, page = self.directory, self.directory[index]
        step = self._steps[page]
        new = self._pages.take()
        self._splits.append(_Split(index % step, step, len(directory)))
        if step == len(directory):
            directory *= 2
        self._steps[page] = self._steps[new] = 2 * step
        self._point(index % step + step, new)
        stay, go = self._pages.view(page), self._pages.view(new)
        go[:] = stay * (stay & np.uint64(step << 8) != 0)
        stay ^= go

    def _merge(self) -> bool:
        """Undo the last split, if its two pages fit in one."""
        index, step, size_before = self._splits[-1]
        page, other = self.directory[index], self.directory[index + step]
        both = np.hstack([self._pages.view(page), self._pages.view(other)])
        both.sort()
        if both[:, BUCKET_SLOTS - 1].any():
            return False
        self._pages.view(page)[:] = both[:, BUCKET_SLOTS:]
        self._pages.give_back([other])
        del self._splits[-1], self._steps[other], self.directory[size_before:]
        self._steps[page] = step
        self._point(index, page)
        return True

    def _point(self, first_index: int, page: int) -> None:
        step = self._steps[page]
        self.directory[first_index::step] = array("I", [page]) * (len(self.directory) // step)
