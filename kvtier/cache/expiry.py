"""When the blocks of one tier reach their age. No call does more than a step's work, however many do so at once."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

from msgspec.structs import replace

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Block
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS


class Deadlines:
    """Keys that fall due at given times. Postponing costs O(1): the heap's item is mended when it surfaces."""

    def __init__(self) -> None:
        self._due_at: dict[bytes, float] = {}
        self._heap: list[tuple[float, bytes]] = []

    def set(self, key: bytes, due_at: float) -> None:
        before_s = self._due_at.get(key)
        self._due_at[key] = due_at
        if before_s is None or due_at < before_s:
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


_T = TypeVar("_T")


class MaxAges:
    """Each tenant's maximum age. A limit can bring the end of a block forward, and never puts it off."""

    def __init__(self) -> None:
        self._limits_s: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self._limits_s)

    def set(self, tenant: str, max_age_s: float) -> bool:
        """Whether the limit has dropped, so that the tenant's blocks need `limited` again."""
        before_s = self._limits_s.pop(tenant, math.inf)
        if max_age_s < math.inf:
            self._limits_s[tenant] = max_age_s
        return max_age_s < before_s

    def limited(self, block: Block) -> Block:
        return _limited(block, self._limits_s.get(block.owner.tenant, math.inf))


class AgeSweep(Generic[_T]):
    """Goes through a tier in steps, for limits that have dropped. Those that drop meanwhile share the next pass."""

    def __init__(self, list_items: Callable[[], list[_T]]) -> None:
        self._list_items = list_items
        self._items: list[_T] = []
        self._limits_s: dict[str, float] = {}  # of this pass
        self._next_limits_s: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self._limits_s or self._next_limits_s)

    def begin(self, tenant: str, max_age_s: float) -> None:
        self._next_limits_s[tenant] = min(max_age_s, self._next_limits_s.get(tenant, math.inf))

    def step(self) -> Iterator[_T]:
        """The next items to apply `limited` to, the newest first."""
        if self._next_limits_s and not self._limits_s:
            self._items, self._limits_s, self._next_limits_s = self._list_items(), self._next_limits_s, {}
        for _ in range(min(len(self._items), STEP_BLOCKS)):
            yield self._items.pop()
        if not self._items:
            self._limits_s.clear()

    def limited(self, block: Block) -> Block:
        tenant = block.owner.tenant
        return _limited(block, min(self._limits_s.get(tenant, math.inf), self._next_limits_s.get(tenant, math.inf)))


def _limited(block: Block, max_age_s: float) -> Block:
    expires_at = block.created_at + max_age_s
    return replace(block, expires_at=expires_at) if expires_at < block.expires_at else block


class Expiry:
    """While it `is_behind`, expired blocks may still be listed: ask `has_passed` before using one."""

    def __init__(self, entries: Mapping[Key, Entry]) -> None:
        self.is_behind = False
        self._entries = entries
        self._deadlines = Deadlines()
        self._max_ages = MaxAges()
        self._sweep = AgeSweep(lambda: list(entries.values()))
        self._wall_now = -math.inf

    def add(self, entry: Entry) -> None:
        block = entry.block = self._max_ages.limited(entry.block)
        if block.expires_at < math.inf:
            self._deadlines.set(block.key, block.expires_at)

    def add_all(self, entries: list[Entry]) -> None:
        for entry in entries if self._max_ages else [entry for entry in entries if entry.block.expires_at < math.inf]:
            self.add(entry)

    def discard(self, key: Key) -> None:
        self._deadlines.discard(key)

    def limit_age(self, tenant: str, max_age_s: float, *, has_blocks: bool) -> None:
        if self._max_ages.set(tenant, max_age_s) and has_blocks:
            self._sweep.begin(tenant, max_age_s)
            self.is_behind = True

    def has_passed(self, entry: Entry) -> bool:
        self.bring_forward(entry)
        return entry.block.expires_at <= self._wall_now

    def take_due(self, wall_now: float) -> list[Entry]:
        """Entries that the caller must now remove, children first."""
        self._wall_now = (
            max(self._wall_now, wall_now) if self.is_behind else wall_now
        )  # no step of the clock revives a block
        for entry in self._sweep.step() if self._sweep else ():
            self.bring_forward(entry)
        due = [self._entries[Key(key)] for key in self._deadlines.take_due(self._wall_now, STEP_BLOCKS)]
        self.is_behind = bool(self._sweep) or self._deadlines.is_due(self._wall_now)
        return sorted(due, key=lambda entry: -entry.block.depth)

    def bring_forward(self, entry: Entry) -> None:
        if entry.listed and (block := self._sweep.limited(entry.block)) is not entry.block:
            entry.block = block
            self._deadlines.set(block.key, block.expires_at)
