"""What is on disk, in which environment, and what must go to make room. Decisions only, no bytes."""

import math
from collections.abc import Callable

from kvtier.blocks import Block, Cause, Policy, Tier
from kvtier.deadlines import Deadlines
from kvtier.directory import Directory, Notify
from kvtier.eviction import Entry
from kvtier.keys import Key
from kvtier.tiers.disk_messages import Delete, Retain, Shrink, Stored, ToDisk
from kvtier.tiers.retention import Retentions


class DiskSpace:
    """Each environment applies writes and deletes in order, so room made here is there when the write arrives."""

    def __init__(self, namespace: bytes, record_bytes: int, send: Callable[[ToDisk], None], notify: Notify) -> None:
        self.directory = Directory(Tier.DISK, 0, notify)
        self.policies: dict[str, Policy] = {}
        self.retentions = Retentions(self.directory, self.policies, self._save_retention)
        self._namespace = namespace
        self._record_bytes = record_bytes  # an upper bound, reserved until a record's size is known
        self._send = send
        self._room_bytes: list[int] = []  # by environment; empty while the disk is away
        # Records of other models and layouts, by namespace and key. The last, which is the deepest, goes first.
        self._foreign: dict[bytes, tuple[int, Stored]] = {}
        self._foreign_expiry = Deadlines()

    @property
    def is_open(self) -> bool:
        return bool(self._room_bytes)

    def open(self, capacities_bytes: list[int], found: list[tuple[int, Stored]]) -> None:
        self._room_bytes = list(capacities_bytes)
        self.directory.order.capacity = sum(capacities_bytes)
        found.sort(key=lambda item: item[1].block.depth)
        stamps = _stamps([record.block for _, record in found])
        for environment, record in found:
            self._room_bytes[environment] -= record.size_bytes
            key, name = record.block.key, record.namespace + record.block.key
            if name in self._foreign or (record.namespace == self._namespace and key in self.directory):
                # A crash came between the block's deletion in one environment and its writing in another.
                self._delete(environment, record.namespace, key, record.size_bytes)
            elif record.namespace == self._namespace:
                self.directory.add(Entry(record.block, environment, stamps[key], record.size_bytes))
            else:
                self._foreign[name] = environment, record
                if record.block.expires_s < math.inf:
                    self._foreign_expiry.set(name, record.block.expires_s)
        for _, record in found:
            if record.retain_until_s and (entry := self.directory.get(record.block.key)):
                self.retentions.restore(entry, record.retain_until_s, record.retain_for_s)
        while min(self._room_bytes) < 0 and self._evict(None):
            pass
        for environment in range(len(capacities_bytes)):
            self._send(Shrink(environment))

    def close(self) -> None:
        """The disk is gone."""
        for entry in list(self.directory):
            self._unlist(entry, Cause.FAILED)
        self._room_bytes = []
        self._foreign.clear()
        self._foreign_expiry = Deadlines()

    def expire(self, wall_s: float) -> None:
        self.retentions.expire(wall_s)
        for entry in self.directory.take_expired(wall_s):
            self.remove(entry, Cause.EXPIRED)
        for name in self._foreign_expiry.take_due(wall_s):
            self._delete_foreign(name)

    def reserve(self, block: Block, used_at: float) -> int | None:
        """Make room for a record and name its environment, or None if everything here is worth more."""
        if not self.is_open:
            return None
        while max(self._room_bytes) < self._record_bytes:
            if (not self._foreign and self.directory.outranks(block, used_at)) or not self._evict(block.owner.tenant):
                return None
        environment = self._room_bytes.index(max(self._room_bytes))
        self._room_bytes[environment] -= self._record_bytes
        self.directory.order.charge(block.owner.tenant, self._record_bytes)
        return environment

    def unreserve(self, block: Block, environment: int) -> None:
        self._room_bytes[environment] += self._record_bytes
        self.directory.order.charge(block.owner.tenant, -self._record_bytes)

    def add(self, entry: Entry) -> None:
        self._room_bytes[entry.place] -= entry.size
        self.directory.add(entry)

    def relieve(self, environment: int, tenant: str) -> None:
        """An environment was fuller than counted, as when its free pages are scattered: free a record there."""
        for _ in range(4 * len(self._room_bytes)):
            before = self._room_bytes[environment]
            if not self._evict(tenant) or self._room_bytes[environment] > before:
                return

    def remove(self, entry: Entry, cause: Cause) -> None:
        """A read that is under way is not disturbed: it was queued first, and reads go before deletes."""
        self._unlist(entry, cause)
        self._delete(entry.place, self._namespace, entry.block.key, entry.size)

    def _unlist(self, entry: Entry, cause: Cause) -> None:
        self.retentions.drop(entry.block.key)
        self.directory.remove(entry, cause)

    def _evict(self, taker: str | None) -> bool:
        if self._foreign:
            self._delete_foreign(next(reversed(self._foreign)))
        elif victim := self.directory.order.first(taker):
            self.remove(victim, Cause.EVICTED)
        else:
            return False
        return True

    def _delete_foreign(self, name: bytes) -> None:
        environment, record = self._foreign.pop(name)
        self._foreign_expiry.discard(name)
        self._delete(environment, record.namespace, record.block.key, record.size_bytes)

    def _delete(self, environment: int, namespace: bytes, key: Key, size_bytes: int) -> None:
        self._room_bytes[environment] += size_bytes
        self._send(Delete(environment, namespace, key))

    def _save_retention(self, entry: Entry, until_s: float, ttl_s: float) -> None:
        self._send(Retain(entry.place, entry.block.key, until_s, ttl_s))


def _stamps(blocks: list[Block]) -> dict[Key | None, float]:
    """A block, of a list sorted by depth, is as new as its newest descendant. All are older than any later use."""
    newest_s = max((block.created_s for block in blocks), default=0.0)
    stamps: dict[Key | None, float] = {}
    for block in reversed(blocks):
        stamp = stamps[block.key] = max(block.created_s - newest_s - 1, stamps.get(block.key, -math.inf))
        stamps[block.parent] = max(stamp, stamps.get(block.parent, stamp))
    return stamps
