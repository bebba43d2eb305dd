"""The chains of requests in flight, and how far each agrees with a prompt.

The chains are kept sorted, with the length that each shares with the one before. What a prompt shares with any chain
is then the least of those lengths between the two, so one binary search serves for all of them.
"""

import contextlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

from kvtier.core.keys import Key

Holder = TypeVar("Holder")


class Flights(Generic[Holder]):
    def __init__(self) -> None:
        self._tickets: list[object] = []
        self._holders: list[Holder] = []
        self._chains: list[list[Key]] = []
        self._starts = array("q")
        self._shared = array("q", [0])  # [i] is between chains i - 1 and i, and so 0 at both ends

    def add(self, ticket: object, holder: Holder, keys: list[Key], start: int) -> None:
        """`holder` is about to have keys[start:]. The list is kept, and must not change."""
        place, before, after = self._locate(keys)
        self._tickets.insert(place, ticket)
        self._holders.insert(place, holder)
        self._chains.insert(place, keys)
        self._starts.insert(place, start)
        self._shared[place] = after
        self._shared.insert(place, before)

    def remove(self, ticket: object) -> None:
        """It may have gone with its holder."""
        with contextlib.suppress(ValueError):
            self._remove_at(self._tickets.index(ticket))

    def remove_all(self, holder: Holder) -> None:
        for place in reversed(range(len(self._holders))):
            if self._holders[place] is holder:
                self._remove_at(place)

    def _remove_at(self, place: int) -> None:
        del self._tickets[place], self._holders[place], self._chains[place], self._starts[place]
        self._shared[place] = min(self._shared.pop(place), self._shared[place])

    def covering(self, keys: list[Key]) -> Iterator[tuple[Holder, int, int]]:
        """Who is about to have keys[start:end], in order of `start`."""
        place, before, after = self._locate(keys)
        if not (before or after):
            return iter(())
        shared = np.array(self._shared)
        backwards = np.minimum.accumulate(np.concatenate([[before], shared[:place][::-1]]))[-2::-1]
        shared[place] = after
        ends = np.concatenate([backwards, np.minimum.accumulate(shared[place:-1])])
        starts = np.array(self._starts)
        (some,) = (starts < ends).nonzero()
        some = some[starts[some].argsort()]
        holders = map(self._holders.__getitem__, some.tolist())
        return zip(holders, starts[some].tolist(), ends[some].tolist(), strict=True)

    def _locate(self, keys: list[Key]) -> tuple[int, int, int]:
        """Where the chain belongs, and what it shares with the chains before and after that place."""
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


def _shared(one: list[Key], other: list[Key], at_least: int) -> int:
    """Chains that agree in a key agree in all before it."""
    length = min(len(one), len(other))
    if at_least == length or one[at_least] != other[at_least]:
        return at_least
    return bisect_left(range(length), True, at_least + 1, key=lambda depth: one[depth] != other[depth])
