"""What is on disk, in which environment, and what must go to make room. Decisions only, no bytes."""

from collections import deque
from collections.abc import Callable

from kvtier.blocks import Block, Cause, Tier
from kvtier.directory import Directory, Notify
from kvtier.eviction import Entry
from kvtier.keys import Key
from kvtier.tiers.messages import Delete, Shrink, Stored, ToDisk


class DiskSpace:
    """Each environment applies writes and deletes in order, so room made here is there when the write arrives."""

    def __init__(self, namespace: bytes, record_bytes: int, send: Callable[[ToDisk], None], notify: Notify) -> None:
        self.directory = Directory(Tier.DISK, notify)
        self._namespace = namespace
        self._record_bytes = record_bytes  # an upper bound, reserved until a record's size is known
        self._send = send
        self._room_bytes: list[int] = []  # by environment; empty while the disk is away
        self._foreign: deque[tuple[int, Stored]] = deque()  # of other models and layouts, in the order of eviction

    @property
    def is_open(self) -> bool:
        return bool(self._room_bytes)

    def open(self, capacities_bytes: list[int], found: list[tuple[int, Stored]]) -> None:
        self._room_bytes = list(capacities_bytes)
        # Stamps are negative, so whatever is used from now on is newer. A block is as new as its newest descendant.
        newest_s = max((record.created_s for _, record in found), default=0.0)
        stamps: dict[Key | None, float] = {}
        own = []
        for environment, record in sorted(found, key=lambda item: -item[1].block.depth):
            self._room_bytes[environment] -= record.size_bytes
            if record.namespace != self._namespace:
                self._foreign.append((environment, record))
                continue
            stamp = record.created_s - newest_s - 1
            stamp = max(stamp, stamps.get(record.block.key, stamp))
            stamps[record.block.parent] = max(stamp, stamps.get(record.block.parent, stamp))
            own.append(Entry(record.block, environment, stamp, record.size_bytes))
        for entry in reversed(own):
            if entry.block.key in self.directory:  # a crash came between a block's move and its deletion
                self._delete(entry.place, self._namespace, entry.block.key, entry.size_bytes)
            else:
                self.directory.add(entry)
        while min(self._room_bytes) < 0 and self._evict():
            pass
        for environment in range(len(capacities_bytes)):
            self._send(Shrink(environment))

    def close(self) -> None:
        """The disk is gone. Nothing may be held."""
        for entry in list(self.directory):
            self.directory.remove(entry, Cause.FAILED)
        self._room_bytes = []
        self._foreign.clear()

    def reserve(self, block: Block, used_at: float) -> int | None:
        """Make room for a record and name its environment, or None if everything here is worth more."""
        if not self.is_open:
            return None
        while max(self._room_bytes) < self._record_bytes:
            if (not self._foreign and self.directory.outranks(block, used_at)) or not self._evict():
                return None
        environment = self._room_bytes.index(max(self._room_bytes))
        self._room_bytes[environment] -= self._record_bytes
        return environment

    def commit(self, block: Block, environment: int, size_bytes: int, used_at: float) -> None:
        self._room_bytes[environment] += self._record_bytes - size_bytes
        self.directory.add(Entry(block, environment, used_at, size_bytes))

    def abandon(self, environment: int) -> None:
        self._room_bytes[environment] += self._record_bytes

    def relieve(self, environment: int) -> None:
        """An environment was fuller than counted, as when its free pages are scattered: free a record there."""
        for _ in range(4 * len(self._room_bytes)):
            before = self._room_bytes[environment]
            if not self._evict() or self._room_bytes[environment] > before:
                return

    def remove(self, entry: Entry, cause: Cause) -> None:
        self.directory.remove(entry, cause)
        self._delete(entry.place, self._namespace, entry.block.key, entry.size_bytes)

    def _evict(self) -> bool:
        if self._foreign:
            environment, record = self._foreign.popleft()
            self._delete(environment, record.namespace, record.block.key, record.size_bytes)
        elif victim := self.directory.victim():
            self.remove(victim, Cause.EVICTED)
        else:
            return False
        return True

    def _delete(self, environment: int, namespace: bytes, key: Key, size_bytes: int) -> None:
        self._room_bytes[environment] += size_bytes
        self._send(Delete(environment, namespace, key))
