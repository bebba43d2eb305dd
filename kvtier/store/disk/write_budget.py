"""Which blocks reach the disk when not all can: because it is slow, or because the day's writes are running out.

A block is precious if it is retained or has been hit. Among the others, a chain's head is worth more than its tail.
But with groups of layers KV is of no use without the pages to resume from. So a slow disk takes one whole prefix after
another, the shortest first, and not the heads of all.
"""

import heapq
import itertools
import math

from kvtier.cache.directory import Directory
from kvtier.cache.entry import Entry
from kvtier.core.groups import is_group_page

_DAY_S = 86_400
_KEPT_FOR_PRECIOUS = 0.25  # of a day's bytes

_Item = tuple[bool, bool, int, float, int, Entry]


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

    def __init__(self, host: Directory) -> None:
        self._host = host
        self._ttls_s: dict[Entry, float] = {}
        self._heap: list[_Item] = []
        self._prefix: list[Entry] = []  # what is left of the one that is being taken, its head last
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
        while not self._prefix or self._prefix[-1] not in self._ttls_s:
            if self._prefix:
                self._prefix.pop()
            else:
                self._prefix = self._with_ancestors(heapq.heappop(self._heap)[-1])
        entry = self._prefix.pop()
        return entry, self._ttls_s.pop(entry)

    def discard(self, entry: Entry) -> None:
        self._ttls_s.pop(entry, None)

    def drop_evicted(self) -> int:
        before = len(self._ttls_s)
        self._ttls_s = {entry: ttl_s for entry, ttl_s in self._ttls_s.items() if entry.listed}
        return before - len(self._ttls_s)

    def _with_ancestors(self, entry: Entry) -> list[Entry]:
        """Those that wait too, if it is a group's page."""
        prefix = [entry]
        if is_group_page(entry.block.key) and entry in self._ttls_s:
            while (key := prefix[-1].block.parent) and (parent := self._host.get(key)) and parent in self._ttls_s:
                prefix.append(parent)
        return prefix

    def _item(self, entry: Entry, ttl_s: float) -> _Item:
        worth = not is_precious(entry, ttl_s), not is_group_page(entry.block.key)
        return *worth, entry.block.depth, -entry.used_at, next(self._serial), entry
