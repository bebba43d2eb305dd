"""Which block goes first: the least recently used, and of one chain the tail before the head.

Callers give all blocks of a request the same `used_at`. A parent is then never older than its child, so depth
is the only tie-break needed.
"""

import heapq
import itertools
from dataclasses import dataclass

from kvtier.blocks import Block

Rank = tuple[float, int]


@dataclass(slots=True, eq=False)
class Entry:
    """One block in one tier."""

    block: Block
    place: int  # a slot of a pool, or a disk environment
    used_at: float
    size_bytes: int = 0  # only on disk do sizes differ
    holders: int = 0  # changed by leases alone
    listed: bool = True  # false once the tier has dropped the block
    queued: bool = False


def rank(block: Block, used_at: float) -> Rank:
    """The lower, the sooner evicted."""
    return used_at, -block.depth


class TailFirstLru:
    """A heap with at most one item an entry. Using or holding a block costs O(1): items are mended as they surface."""

    def __init__(self) -> None:
        self._heap: list[tuple[Rank, int, Entry]] = []
        self._serial = itertools.count()

    def add(self, entry: Entry) -> None:
        if not entry.queued:
            entry.queued = True
            heapq.heappush(self._heap, (rank(entry.block, entry.used_at), next(self._serial), entry))

    def first(self) -> Entry | None:
        """The next victim, or None if every block is held."""
        while self._heap:
            (queued_at, _), _, entry = self._heap[0]
            idle = entry.listed and not entry.holders
            if idle and queued_at == entry.used_at:
                return entry
            heapq.heappop(self._heap)
            entry.queued = False
            if idle:
                self.add(entry)
        return None
