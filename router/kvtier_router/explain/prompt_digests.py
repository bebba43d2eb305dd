"""Sets of digests of what each owner has sent, bounded in number and in age. Room is taken from the largest."""

import heapq
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence

import numpy as np

KEEP_S = 7200.0
SWEEP_S = 30.0
MAX_MARKS = 1 << 19
_LOW_WATER = 0.95
_MAX_NEW = 1 << 16  # of one owner; packing a larger set would stall the router
_MIN_LOOSE = 32
_PACKED_PER_LOOSE = 32  # packing copies the whole array, so the larger that is, the more may wait
_FEW = 8  # for so many, calling numpy costs more than it saves


class DigestSet:
    """Most lie in a sorted array, and the latest in a set. No mark is in both."""

    __slots__ = ("_loose", "_packed")

    def __init__(self) -> None:
        self._packed = array("q")
        self._loose: set[int] = set()

    def __len__(self) -> int:
        return len(self._packed) + len(self._loose)

    def __contains__(self, mark: int) -> bool:
        if mark in self._loose:
            return True
        place = bisect_left(self._packed, mark)
        return place < len(self._packed) and self._packed[place] == mark

    def has_any(self, marks: Sequence[int]) -> bool:
        if len(marks) <= _FEW or not self._packed:
            return any(map(self.__contains__, marks)) if self._packed else not self._loose.isdisjoint(marks)
        packed, wanted = np.frombuffer(self._packed, np.int64), np.array(marks, np.int64)
        wanted.sort()
        found = packed.take(packed.searchsorted(wanted), mode="clip") == wanted
        return 1 in found.tobytes() or not self._loose.isdisjoint(marks)

    def update(self, marks: Iterable[int]) -> None:
        self._loose.update([mark for mark in marks if mark not in self])
        if len(self._loose) > max(_MIN_LOOSE, len(self._packed) // _PACKED_PER_LOOSE):
            packed, loose = np.frombuffer(self._packed, np.int64), np.sort(np.fromiter(self._loose, np.int64))
            self._packed, self._loose = (
                array("q", np.insert(packed, packed.searchsorted(loose), loose).tobytes()),
                set(),
            )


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
