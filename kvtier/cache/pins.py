"""Pinned blocks of one tier: leases until a deadline that no hit renews."""

from collections.abc import Callable, Iterator

from kvtier.cache.deadlines import Deadlines
from kvtier.cache.directory import Directory, Lease
from kvtier.cache.eviction.lru import Entry
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS

PINNABLE = 0.2  # of a tier; with all that retention may take, some room is always left to evict from


class Pins:
    """`on_change` gets each entry that has a new deadline, or that stays in the tier after its pin."""

    def __init__(self, directory: Directory, on_change: Callable[[Entry], None]) -> None:
        self._directory = directory
        self._on_change = on_change
        self._leases: dict[Key, Lease] = {}
        self._deadlines = Deadlines()
        self._size = 0

    def __len__(self) -> int:
        return len(self._leases)

    def __iter__(self) -> Iterator[Entry]:
        return (lease.entries[0] for lease in self._leases.values())

    def until_s(self, key: Key) -> float | None:
        return self._deadlines.get(key)

    def pin(self, entry: Entry, until_s: float) -> bool:
        """Whether there was room. An earlier deadline changes nothing, since other chains may share the block."""
        if until_s > (self.until_s(entry.block.key) or 0.0):
            if not self.restore(entry, until_s):
                return False
            self._on_change(entry)
        return True

    def restore(self, entry: Entry, until_s: float) -> bool:
        key = entry.block.key
        if key not in self._leases:
            if self._size + entry.size > self._directory.order.capacity * PINNABLE:
                return False
            self._leases[key] = Lease(self._directory, [entry])
            self._size += entry.size
        self._deadlines.set(key, until_s)
        return True

    def unpin(self, key: Key) -> bool:
        if entry := self.drop(key):
            self._on_change(entry)
        return entry is not None

    def expire(self, wall_s: float) -> None:
        for key in self._deadlines.take_due(wall_s, STEP_BLOCKS) if self._leases else ():
            self.unpin(Key(key))

    def drop(self, key: Key) -> Entry | None:
        if not (lease := self._leases.pop(key, None)):
            return None
        (entry,) = lease.entries
        self._size -= entry.size
        self._deadlines.discard(key)
        lease.release()
        return entry
