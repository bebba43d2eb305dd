"""Sets of digests of what each owner has sent, bounded in number and in age. Room is taken from the largest."""

import heapq
from collections.abc import Iterable, Sequence

from kvtier_router.explain.digest_set import DigestSet

KEEP_S = 7200.0
SWEEP_S = 30.0
MAX_MARKS = 1 << 19
_LOW_WATER = 0.95
_MAX_NEW = 1 << 16  # of one owner; packing a larger set would stall the router


class Shelf:
    """One owner's marks. At each turn the old ones go and the new ones become old."""

    def __init__(self, now: float) -> None:
        self.new = DigestSet()
        self.old = DigestSet()
        self.turned_at = now
        self.period_s = 0.0

    def __len__(self) -> int:
        return len(self.new) + len(self.old)

    def __contains__(self, mark: int) -> bool:
        return mark in self.new or mark in self.old

    def has_any(self, marks: Sequence[int]) -> bool:
        return self.new.has_any(marks) or self.old.has_any(marks)


class PromptDigests:
    """Call `sweep` every `SWEEP_S` while it is not empty."""

    def __init__(self) -> None:
        self._shelves: dict[str, Shelf] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def of(self, owner: str) -> Shelf:
        return self._shelves.get(owner) or Shelf(0.0)

    def add(self, owner: str, marks: Iterable[int], max_age_s: float, now: float) -> None:
        if (shelf := self._shelves.get(owner)) is None:
            shelf = self._shelves[owner] = Shelf(now)
        shelf.period_s = min(max_age_s, KEEP_S) / 2 - SWEEP_S  # a mark sees two turns, and each may come a sweep late
        self._count -= len(shelf.new)
        shelf.new.update(marks)
        self._count += len(shelf.new)
        if len(shelf.new) > _MAX_NEW:
            self._turn(owner, now)
        if self._count > MAX_MARKS:
            self._make_room(now)

    def sweep(self, now: float) -> None:
        for owner, shelf in list(self._shelves.items()):
            if now - shelf.turned_at >= shelf.period_s:
                self._turn(owner, now)

    def forget(self, owner: str | None) -> None:
        for name in list(self._shelves) if owner is None else [owner]:
            self._count -= len(self._shelves.pop(name, ()))

    def _make_room(self, now: float) -> None:
        largest = [(-len(shelf), owner) for owner, shelf in self._shelves.items()]
        heapq.heapify(largest)
        while self._count > MAX_MARKS * _LOW_WATER:
            self._turn(owner := heapq.heappop(largest)[1], now)
            if shelf := self._shelves.get(owner):
                heapq.heappush(largest, (-len(shelf), owner))

    def _turn(self, owner: str, now: float) -> None:
        shelf = self._shelves[owner]
        self._count -= len(shelf.old)
        shelf.new, shelf.old, shelf.turned_at = DigestSet(), shelf.new, now
        if not shelf.old:
            del self._shelves[owner]
