"""Names in the order of keys that change."""

import heapq
from typing import Generic, TypeVar

_K = TypeVar("_K", int, tuple[float, int])


class Ranking(Generic[_K]):
    """A heap whose outdated items are dropped as they surface."""

    def __init__(self) -> None:
        self._items: dict[str, tuple[_K, str]] = {}
        self._heap: list[tuple[_K, str]] = []

    def set(self, name: str, key: _K) -> None:
        if self._items.get(name) != (item := (key, name)):
            self._items[name] = item
            heapq.heappush(self._heap, item)
            if len(self._heap) > 2 * len(self._items) + 64:
                self._heap = list(self._items.values())
                heapq.heapify(self._heap)

    def discard(self, name: str) -> None:
        self._items.pop(name, None)

    def first(self) -> tuple[_K, str] | None:
        """The least key, and its name."""
        while self._heap:
            if self._items.get((item := self._heap[0])[1]) is item:
                return item
            heapq.heappop(self._heap)
        return None
