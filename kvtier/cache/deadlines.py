"""Keys that fall due at given times."""

import heapq
import math
from collections.abc import Iterator


class Deadlines:
    """Postponing costs O(1): the heap's item is mended when it surfaces."""

    def __init__(self) -> None:
        self._due_s: dict[bytes, float] = {}
        self._heap: list[tuple[float, bytes]] = []

    def set(self, key: bytes, due_s: float) -> None:
        before_s = self._due_s.get(key)
        self._due_s[key] = due_s
        if before_s is None or due_s < before_s:
            heapq.heappush(self._heap, (due_s, key))
        if len(self._heap) > 3 * len(self._due_s) + 64:  # bringing every key forward at once stays below that
            self._heap = list(zip(self._due_s.values(), self._due_s, strict=True))
            heapq.heapify(self._heap)

    def get(self, key: bytes) -> float | None:
        return self._due_s.get(key)

    def discard(self, key: bytes) -> None:
        self._due_s.pop(key, None)

    def is_due(self, wall_s: float) -> bool:
        """Whether `take_due` has work left."""
        return bool(self._heap) and self._heap[0][0] <= wall_s

    def take_due(self, wall_s: float, most: float = math.inf) -> Iterator[bytes]:
        """It looks at `most` keys, of which some may no longer be due."""
        while most > 0 and self.is_due(wall_s):
            most -= 1
            _, key = heapq.heappop(self._heap)
            if (due_s := self._due_s.get(key)) is None:
                continue
            if due_s > wall_s:
                heapq.heappush(self._heap, (due_s, key))
            else:
                del self._due_s[key]
                yield key
