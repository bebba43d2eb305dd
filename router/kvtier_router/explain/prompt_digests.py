"""Digests of each owner's earlier prompts, bounded in number and age. The owner with the most loses them first."""

import heapq
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence

import numpy as np

KEEP_S = 7200.0
SWEEP_S = 30.0
MAX_DIGESTS = 1 << 19
_LOW_WATER = 0.95
_MAX_NEW = 1 << 16  # of one owner; packing a larger set would stall the router
_MIN_LOOSE = 32
_PACKED_PER_LOOSE = 32  # packing copies the whole array, so the larger that is, the more may wait
_FEW = 8  # for so many, calling numpy costs more than it saves


class DigestSet:
    """A set of int64 in about 12 bytes each, not Python's 80. The latest are in a set, the others in a sorted array."""

    __slots__ = ("_loose", "_packed")

    def __init__(self) -> None:
        self._packed = array("q")
        self._loose: set[int] = set()

    def __len__(self) -> int:
        return len(self._packed) + len(self._loose)

    def __contains__(self, digest: int) -> bool:
        if digest in self._loose:
            return True
        position = bisect_left(self._packed, digest)
        return position < len(self._packed) and self._packed[position] == digest

    def has_any(self, digests: Sequence[int]) -> bool:
        if len(digests) <= _FEW or not self._packed:
            return any(map(self.__contains__, digests)) if self._packed else not self._loose.isdisjoint(digests)
        packed, wanted = np.frombuffer(self._packed, np.int64), np.array(digests, np.int64)
        wanted.sort()
        found = packed.take(packed.searchsorted(wanted), mode="clip") == wanted
        return 1 in found.tobytes() or not self._loose.isdisjoint(digests)

    def update(self, digests: Iterable[int]) -> None:
        self._loose.update([digest for digest in digests if digest not in self])
        if len(self._loose) > max(_MIN_LOOSE, len(self._packed) // _PACKED_PER_LOOSE):
            packed, loose = np.frombuffer(self._packed, np.int64), np.sort(np.fromiter(self._loose, np.int64))
            self._packed = array("q", np.insert(packed, packed.searchsorted(loose), loose).tobytes())
            self._loose = set()


class OwnerDigests:
    """One owner's digests, in two generations. A rotation drops `old`, and makes `new` the old one."""

    def __init__(self, now: float) -> None:
        self.new = DigestSet()
        self.old = DigestSet()
        self.rotated_at = now
        self.period_s = 0.0

    def __len__(self) -> int:
        return len(self.new) + len(self.old)

    def __contains__(self, digest: int) -> bool:
        return digest in self.new or digest in self.old

    def has_any(self, digests: Sequence[int]) -> bool:
        return self.new.has_any(digests) or self.old.has_any(digests)


class PromptDigests:
    """The digests of all owners. Call `sweep` every `SWEEP_S` while it is not empty."""

    def __init__(self) -> None:
        self._owners: dict[str, OwnerDigests] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def of(self, owner: str) -> OwnerDigests:
        return self._owners.get(owner) or OwnerDigests(0.0)

    def add(self, owner: str, digests: Iterable[int], max_age_s: float, now: float) -> None:
        if (seen := self._owners.get(owner)) is None:
            seen = self._owners[owner] = OwnerDigests(now)
        seen.period_s = min(max_age_s, KEEP_S) / 2 - SWEEP_S  # a digest lasts two rotations, each up to a sweep late
        self._count -= len(seen.new)
        seen.new.update(digests)
        self._count += len(seen.new)
        if len(seen.new) > _MAX_NEW:
            self._rotate(owner, now)
        if self._count > MAX_DIGESTS:
            self._make_room(now)

    def sweep(self, now: float) -> None:
        for owner, seen in list(self._owners.items()):
            if now - seen.rotated_at >= seen.period_s:
                self._rotate(owner, now)

    def forget(self, owner: str | None) -> None:
        for name in list(self._owners) if owner is None else [owner]:
            self._count -= len(self._owners.pop(name, ()))

    def _make_room(self, now: float) -> None:
        largest = [(-len(seen), owner) for owner, seen in self._owners.items()]
        heapq.heapify(largest)
        while self._count > MAX_DIGESTS * _LOW_WATER:
            self._rotate(owner := heapq.heappop(largest)[1], now)
            if seen := self._owners.get(owner):
                heapq.heappush(largest, (-len(seen), owner))

    def _rotate(self, owner: str, now: float) -> None:
        seen = self._owners[owner]
        self._count -= len(seen.old)
        seen.new, seen.old, seen.rotated_at = DigestSet(), seen.new, now
        if not seen.old:
            del self._owners[owner]
