"""When the blocks of one tier reach their age. No call does more than a step's work, however many do so at once."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

from msgspec.structs import replace

from kvtier.core.blocks import Block
from kvtier.core.steps import STEP_BLOCKS


class Deadlines:
    """Keys that fall due at given times. Postponing costs O(1): the heap's item is mended when it surfaces."""

    def __init__(self) -> None:
        self._due_at: dict[bytes, float] = {}
        self._heap: list[tuple[float, bytes]] = []

    def set(self, key: bytes, due_at: float) -> None:
        before_at = self._due_at.get(key)
        self._due_at[key] = due_at
        if before_at is None or due_at < before_at:
            heapq.heappush(self._heap, (due_at, key))
        if len(self._heap) > 3 * len(self._due_at) + 64:  # bringing every key forward at once stays below that
            self._heap = list(zip(self._due_at.values(), self._due_at, strict=True))
            heapq.heapify(self._heap)

    def get(self, key: bytes) -> float | None:
        return self._due_at.get(key)

    def discard(self, key: bytes) -> None:
        self._due_at.pop(key, None)

    def is_due(self, wall_now: float) -> bool:
        """Whether `take_due` has work left."""
        return bool(self._heap) and self._heap[0][0] <= wall_now

    def take_due(self, wall_now: float, most: float = math.inf) -> Iterator[bytes]:
        """It looks at `most` keys, of which some may no longer be due."""
        while most > 0 and self.is_due(wall_now):
            most -= 1
            _, key = heapq.heappop(self._heap)
            if (due_at := self._due_at.get(key)) is None:
                continue
            if due_at > wall_now:
                heapq.heappush(self._heap, (due_at, key))
            else:
                del self._due_at[key]
                yield key


class Aging(Protocol):
    block: Block


_T = TypeVar("_T", bound=Aging)


class Expiry(Generic[_T]):
    """Applies each tenant's maximum age to `items`. A limit can bring a block's end forward, and never puts it off.

    A limit that drops reaches the items in a sweep. While it `is_behind`, expired blocks may still be listed: ask
    `has_passed` before using one.
    """

    def __init__(self, items: Mapping[Any, _T], name_of: Callable[[_T], bytes] = lambda item: item.block.key) -> None:
        self.is_behind = False
        self._items = items
        self._name_of = name_of
        self._deadlines = Deadlines()
        self._max_ages_s: dict[str, float] = {}
        self._unswept: list[_T] = []
        self._sweep_ages_s: dict[str, float] = {}  # the limits that this sweep applies
        self._next_sweep_ages_s: dict[str, float] = {}  # those that have dropped since it began
        self._wall_now = -math.inf

    def add(self, item: _T) -> None:
        block = item.block = _limited(item.block, self._max_ages_s.get(item.block.owner.tenant, math.inf))
        if block.expires_at < math.inf:
            self._deadlines.set(self._name_of(item), block.expires_at)

    def add_all(self, items: list[_T]) -> None:
        for item in items if self._max_ages_s else [item for item in items if item.block.expires_at < math.inf]:
            self.add(item)

    def discard(self, name: bytes) -> None:
        self._deadlines.discard(name)

    def limit_age(self, tenant: str, max_age_s: float, *, has_blocks: bool) -> None:
        before_s = self._max_ages_s.pop(tenant, math.inf)
        if max_age_s < math.inf:
            self._max_ages_s[tenant] = max_age_s
        if max_age_s < before_s and has_blocks:
            self._next_sweep_ages_s[tenant] = min(max_age_s, self._next_sweep_ages_s.get(tenant, math.inf))
            self.is_behind = True

    def has_passed(self, item: _T) -> bool:
        self.bring_forward(item)
        return item.block.expires_at <= self._wall_now

    def take_due(self, wall_now: float, most: int = STEP_BLOCKS) -> list[_T]:
        """Items that the caller must now remove, children first."""
        self._wall_now = max(self._wall_now, wall_now) if self.is_behind else wall_now  # no clock step revives a block
        if self._sweep_ages_s or self._next_sweep_ages_s:
            self._sweep()
        due = [self._items[name] for name in self._deadlines.take_due(self._wall_now, most)]
        self.is_behind = bool(self._sweep_ages_s or self._next_sweep_ages_s) or self._deadlines.is_due(self._wall_now)
        return sorted(due, key=lambda item: -item.block.depth)

    def bring_forward(self, item: _T) -> None:
        """Apply the limits that have dropped, ahead of the sweep."""
        tenant = item.block.owner.tenant
        max_age_s = min(self._sweep_ages_s.get(tenant, math.inf), self._next_sweep_ages_s.get(tenant, math.inf))
        block = _limited(item.block, max_age_s)
        if block is not item.block and self._items.get(name := self._name_of(item)) is item:
            item.block = block
            self._deadlines.set(name, block.expires_at)

    def _sweep(self) -> None:
        """One step, the newest items first."""
        if not self._sweep_ages_s:
            self._unswept = list(self._items.values())
            self._sweep_ages_s, self._next_sweep_ages_s = self._next_sweep_ages_s, {}
        for _ in range(min(len(self._unswept), STEP_BLOCKS)):
            self.bring_forward(self._unswept.pop())
        if not self._unswept:
            self._sweep_ages_s.clear()


def _limited(block: Block, max_age_s: float) -> Block:
    expires_at = block.created_at + max_age_s
    return replace(block, expires_at=expires_at) if expires_at < block.expires_at else block
