"""Which blocks reach the disk when not all can: because it is slow, or because the day's writes are running out.

A block is precious if it is retained or has been hit. Among the others, a chain's head is worth more than its tail.
"""

import heapq
import itertools
import math

from kvtier.cache.entry import Entry

_DAY_S = 86_400
_KEPT_FOR_PRECIOUS = 0.25  # of a day's bytes


def is_precious(entry: Entry, ttl_s: float) -> bool:
    return bool(ttl_s or entry.hits)


class DailyWrites:
    """Days are those of UTC."""

    def __init__(self) -> None:
        self.limit_bytes = math.inf
        self.day = 0
        self.written_bytes = 0

    def advance(self, wall_now: float) -> None:
        if (day := int(wall_now // _DAY_S)) != self.day:
            self.day, self.written_bytes = day, 0

    def allows(self, size_bytes: int, *, precious: bool) -> bool:
        return self.written_bytes + size_bytes <= self.limit_bytes * (1 if precious else 1 - _KEPT_FOR_PRECIOUS)


class WriteBacklog:
    """Blocks of the host pool that wait for the disk. It does not hold them: one that is evicted first is skipped."""

    def __init__(self) -> None:
        self._ttls_s: dict[Entry, float] = {}
        self._heap: list[tuple[bool, int, float, int, Entry]] = []
        self._serial = itertools.count()

    def __len__(self) -> int:
        return len(self._ttls_s)

    def __contains__(self, entry: Entry | None) -> bool:
        return entry in self._ttls_s

    def add(self, entry: Entry, ttl_s: float) -> None:
        ttl_s = self._ttls_s[entry] = max(ttl_s, self._ttls_s.get(entry, 0.0))
        heapq.heappush(self._heap, self._item(entry, ttl_s))
        if len(self._heap) > 2 * len(self._ttls_s) + 64:
            self._heap = sorted(itertools.starmap(self._item, self._ttls_s.items()))

    def take(self) -> tuple[Entry, float]:
        """The most valuable block, which may have been evicted, and for how long to retain it."""
        while (entry := heapq.heappop(self._heap)[-1]) not in self._ttls_s:
            pass
        return entry, self._ttls_s.pop(entry)

    def discard(self, entry: Entry) -> None:
        self._ttls_s.pop(entry, None)

    def drop_evicted(self) -> int:
        before = len(self._ttls_s)
        self._ttls_s = {entry: ttl_s for entry, ttl_s in self._ttls_s.items() if entry.listed}
        return before - len(self._ttls_s)

    def _item(self, entry: Entry, ttl_s: float) -> tuple[bool, int, float, int, Entry]:
        return not is_precious(entry, ttl_s), entry.block.depth, -entry.used_at, next(self._serial), entry
