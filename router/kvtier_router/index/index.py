"""Which blocks each worker holds, and in which tiers: a mirror of their Watch streams.

A mirror must be given a block only with its ancestors, as workers advertise them. A gap gives a wrong match.
"""

from collections.abc import Iterator, Sequence
from operator import sub

from msgspec import Struct

from kvtier.core.keys import KEY_BYTES, Key
from kvtier_router.index.in_flight import InFlightChains
from kvtier_router.index.pages import Pages
from kvtier_router.index.parents import ParentBits
from kvtier_router.index.removals import RemovalHistory
from kvtier_router.index.search import search
from kvtier_router.index.table import Table


class Match(Struct, frozen=True, gc=False):
    """A prompt's longest cached prefix on one worker, in blocks, each counted in its fastest tier.

    `blocks` is exact. The fields are exact where each tier holds a prefix, and estimates otherwise.
    """

    device: int
    host: int
    disk: int
    settled: int  # how many at its start Watch has announced on the device
    stored: int  # how many at its start are on the host or on disk, from where a peer can fetch them

    @property
    def blocks(self) -> int:
        return self.device + self.host + self.disk


class ExpectedBlocks:
    """Blocks that are about to be on a worker's device. They match until this is released."""

    def __init__(self, flights: "InFlightChains[WorkerIndex] | None") -> None:
        self._flights = flights

    def release(self) -> None:
        """Safe to call twice."""
        if self._flights:
            self._flights.remove(self)
            self._flights = None


class WorkerIndex:
    """One worker's part of the index."""

    def __init__(self, index: "Index") -> None:
        self.incarnation = ""  # of the worker's process, if known
        self._index = index
        self._table = Table(index._pages)
        self.parents = ParentBits(self._table)
        self._flights = index._flights
        self._cause = 0  # of the latest removal
        self._closed = False

    def __len__(self) -> int:
        return self._table.count

    def tiers_of(self, key: Key) -> int:
        return self._table.get(key)

    def apply(self, joined_keys: bytes, tiers: int) -> None:
        self.apply_each(joined_keys, bytes([tiers]) * (len(joined_keys) // KEY_BYTES))

    def apply_each(self, joined_keys: bytes, tiers_each: bytes) -> None:
        if not self._closed:
            self._table.put(joined_keys, tiers_each)

    def note_removals(self, removals: list[tuple[bytes, int]]) -> None:
        """Joined keys, and their cause."""
        if removals and (history := self._index.history):
            self._cause = history.removed(removals, self._cause)

    def note_earlier_removals(self) -> None:
        if history := self._index.history:
            history.missed(self.incarnation)

    def expect(self, keys: list[Key], start: int) -> ExpectedBlocks:
        """`keys` is a whole chain, whose first `start` blocks are settled. It must not change until the release."""
        if self._closed or start >= len(keys):
            return ExpectedBlocks(None)
        expected = ExpectedBlocks(self._flights)
        self._flights.add(expected, self, keys, start)
        return expected

    def digests(self) -> Iterator[int]:
        """Small parts, whose sum is the digest of what it holds. Nothing may be applied between them."""
        return self._table.digests()

    def take_over(self, other: "WorkerIndex") -> None:
        """Hold the blocks of `other` in place of its own, and close that. What is expected stays."""
        if not self._closed:
            self._table, other._table = other._table, self._table
            self.parents, other.parents = other.parents, self.parents
        other.incarnation = self.incarnation
        other.close()
        if (history := self._index.history) and not self._closed:
            history.returned(self.incarnation)

    def close(self) -> None:
        """Give its table to the history, or to other mirrors, and expect nothing more. It stays empty, and usable."""
        self._closed = True
        if self._table.count and (history := self._index.history):
            history.lost(self._table, self.incarnation)
            self._table = Table(self._index._pages)
        self.parents = ParentBits(self._table)
        self._table.clear()
        self._flights.remove_all(self)


class Index:
    def __init__(self) -> None:
        self.history: RemovalHistory | None = None
        self._pages = Pages()
        self._flights: InFlightChains[WorkerIndex] = InFlightChains()

    @property
    def used_bytes(self) -> int:
        return self._pages.used_bytes

    def mirror(self) -> WorkerIndex:
        return WorkerIndex(self)

    def match(self, mirrors: Sequence[WorkerIndex], keys: list[Key]) -> list[Match]:
        """For distinct mirrors of this index. Equal matches are one object."""
        blocks, in_memory, settled, stored = search(self._pages, [mirror._table for mirror in mirrors], keys)
        on_device = settled.copy()
        places = dict(zip(mirrors, range(len(mirrors)), strict=True))
        for mirror, start, end in self._flights.covering(keys):
            if (place := places.get(mirror)) is not None and start <= blocks[place] and end > on_device[place]:
                on_device[place] = end  # the request brings the blocks before `start` there too
                if end > in_memory[place]:
                    in_memory[place] = end
                    if end > blocks[place]:
                        blocks[place] = end
        host, disk = map(sub, in_memory, on_device), map(sub, blocks, in_memory)
        matches = list(map(Match, on_device, host, disk, settled, stored))
        distinct: dict[Match, Match] = {}
        return list(map(distinct.setdefault, matches, matches))
