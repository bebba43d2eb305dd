"""The key chains of requests in flight, and the prefix that each shares with a prompt.

The chains are kept sorted, with the length that each shares with the one before. What a prompt shares with any chain
is then the least of those lengths between the two, so one binary search serves for all of them.
"""

import contextlib
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

from kvtier.core.keys import Key

Holder = TypeVar("Holder")


class InFlightChains(Generic[Holder]):
    def __init__(self) -> None:
        self._handles: list[object] = []
        self._holders: list[Holder] = []
        self._chains: list[list[Key]] = []
        self._starts = array("q")
        self._shared = array("q", [0])  # [i] is between chains i - 1 and i, and so 0 at both ends

    def add(self, handle: object, holder: Holder, keys: list[Key], start: int) -> None:
        """`holder` is about to have keys[start:]. The list is kept, and must not change."""
        position, before, after = self._locate(keys)
        self._handles.insert(position, handle)
        self._holders.insert(position, holder)
        self._chains.insert(position, keys)
        self._starts.insert(position, start)
        self._shared[position] = after
        self._shared.insert(position, before)

    def remove(self, handle: object) -> None:
        """Does nothing if `remove_all` has already removed it."""
        with contextlib.suppress(ValueError):
            self._remove_at(self._handles.index(handle))

    def remove_all(self, holder: Holder) -> None:
        for position in reversed(range(len(self._holders))):
            if self._holders[position] is holder:
                self._remove_at(position)

    def _remove_at(self, position: int) -> None:
        del self._handles[position], self._holders[position], self._chains[position], self._starts[position]
        self._shared[position] = min(self._shared.pop(position), self._shared[position])

    def covering(self, keys: list[Key]) -> Iterator[tuple[Holder, int, int]]:
        """Who is about to have keys[start:end], in order of `start`."""
        position, before, after = self._locate(keys)
        if not (before or after):
            return iter(())
        shared = np.array(self._shared)
        backwards = np.minimum.accumulate(np.concatenate([[before], shared[:position][::-1]]))[-2::-1]
        shared[position] = after
        ends = np.concatenate([backwards, np.minimum.accumulate(shared[position:-1])])
        starts = np.array(self._starts)
        (some,) = (starts < ends).nonzero()
        some = some[starts[some].argsort()]
        holders = map(self._holders.__getitem__, some.tolist())
        return zip(holders, starts[some].tolist(), ends[some].tolist(), strict=True)

    def _locate(self, keys: list[Key]) -> tuple[int, int, int]:
        """Where the chain belongs, and what it shares with the chains before and after that position."""
        low, high, before, after = 0, len(self._chains), 0, 0
        while low < high:
            middle = (low + high) // 2
            chain = self._chains[middle]
            shared = _shared(chain, keys, min(before, after))
            if chain[shared : shared + 1] < keys[shared : shared + 1]:
                low, before = middle + 1, shared
            else:
                high, after = middle, shared
        return low, before, after


class InFlightPoints(Generic[Holder]):
    """The points at which requests in flight will keep their snapshots and windows."""

    def __init__(self) -> None:
        self._holders: dict[int, dict[Key, dict[Holder, int]]] = {}  # by point and the key before it: so many requests
        self._added: dict[object, tuple[Holder, list[tuple[int, Key]]]] = {}

    def add(self, handle: object, holder: Holder, keys: list[Key], points: Iterable[int]) -> None:
        places = [(point, keys[point - 1]) for point in points if 0 < point <= len(keys)]
        self._added[handle] = holder, places
        for point, key in places:
            counts = self._holders.setdefault(point, {}).setdefault(key, {})
            counts[holder] = counts.get(holder, 0) + 1

    def remove(self, handle: object) -> None:
        holder, places = self._added.pop(handle)
        for point, key in places:
            counts = self._holders[point][key]
            counts[holder] -= 1
            if not counts[holder]:
                del counts[holder]
            if not counts:
                del self._holders[point][key]
            if not self._holders[point]:
                del self._holders[point]

    def within(self, keys: list[Key]) -> dict[Holder, list[int]]:
        """Each holder's points that lie on this chain."""
        found: dict[Holder, list[int]] = {}
        for point, by_key in self._holders.items():
            for holder in by_key.get(keys[point - 1], ()) if point <= len(keys) else ():
                found.setdefault(holder, []).append(point)
        return found


def _shared(one: list[Key], other: list[Key], at_least: int) -> int:
    """Chains that agree in a key agree in all before it."""
    length = min(len(one), len(other))
    if at_least == length or one[at_least] != other[at_least]:
        return at_least
    return bisect_left(range(length), True, at_least + 1, key=lambda depth: one[depth] != other[depth])
