"""Blocks that one tier keeps for a time: pins, and retentions, which each hit renews.

Retention never fills a tier. A tenant may retain three quarters of its share, and all together as much of the tier.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from kvtier.cache.directory import Directory, Lease
from kvtier.cache.entry import Entry
from kvtier.cache.expiry import Deadlines
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS

MAX_PIN_S = 30 * 86_400.0
PINNABLE = 0.2  # of a tier; with all that retention may take, some room is always left to evict from
_RETAINABLE = 0.75
_SAVED_AHEAD = 0.25  # of the time to live: the disk learns a later deadline, so that most hits need no write


class Pins:
    """Pinned blocks: leases until a deadline that no hit renews.

    `on_change` gets each entry that has a new deadline, or that stays in the tier after its pin.
    """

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

    def ends_at(self, key: Key) -> float | None:
        return self._deadlines.get(key)

    def has_room_for(self, entries: Iterable[Entry]) -> bool:
        more = sum(entry.size for entry in entries if entry.block.key not in self._leases)
        return not more or self._size + more <= self._directory.order.capacity * PINNABLE

    def pin(self, entry: Entry, ends_at: float) -> bool:
        """Whether there was room. An earlier deadline changes nothing, since other chains may share the block."""
        if ends_at > (self.ends_at(entry.block.key) or 0.0):
            if not self.restore(entry, ends_at):
                return False
            self._on_change(entry)
        return True

    def restore(self, entry: Entry, ends_at: float) -> bool:
        key = entry.block.key
        if key not in self._leases:
            if not self.has_room_for([entry]):
                return False
            self._leases[key] = Lease(self._directory, [entry])
            self._size += entry.size
        self._deadlines.set(key, ends_at)
        return True

    def unpin(self, key: Key) -> bool:
        if entry := self.drop(key):
            self._on_change(entry)
        return entry is not None

    def expire(self, wall_now: float) -> None:
        for key in self._deadlines.take_due(wall_now, STEP_BLOCKS) if self._leases else ():
            self.unpin(Key(key))

    def drop(self, key: Key) -> Entry | None:
        if not (lease := self._leases.pop(key, None)):
            return None
        (entry,) = lease.entries
        self._size -= entry.size
        self._deadlines.discard(key)
        lease.release()
        return entry


# save(entry, deadline, time to live) makes a retention outlast a restart. A pin is saved with no time to live.
Save = Callable[[Entry, float, float], None]


@dataclass(slots=True)
class Retained:
    lease: Lease
    ttl_s: float
    ends_at: float = 0.0
    saved_ends_at: float = 0.0


class Retentions:
    def __init__(self, directory: Directory, save: Save = lambda *_: None) -> None:
        self._directory = directory
        self._quotas_blocks: dict[str, int] = {}
        self._save = save
        self.pins = Pins(directory, self._save_again)
        self._retained: dict[Key, Retained] = {}
        self._deadlines = Deadlines()
        self._blocks: Counter[str] = Counter()
        self._sizes: Counter[str] = Counter()
        self._total_size = 0
        self._wall_now = 0.0

    def set_quota(self, tenant: str, blocks: int | None) -> None:
        self._quotas_blocks.pop(tenant, None)
        if blocks is not None:
            self._quotas_blocks[tenant] = blocks

    def keep(self, entry: Entry, ttl_s: float) -> None:
        """Retain a block if the quota allows. Asking for a shorter time than it has changes nothing."""
        if ttl_s and (retention := self._retain(entry, ttl_s)):
            retention.ttl_s = max(retention.ttl_s, ttl_s)
            self._extend(retention, self._wall_now + retention.ttl_s)

    def of(self, key: Key) -> Retained | None:
        return self._retained.get(key)

    def take_over(self, entry: Entry, ends_at: float, ttl_s: float) -> None:
        """As `keep`, for a retention that has already run for a while on another worker."""
        if ends_at > self._wall_now and (retention := self._retain(entry, ttl_s)):
            retention.ttl_s = max(retention.ttl_s, ttl_s)
            self._extend(retention, ends_at)

    def restore(self, entry: Entry, ends_at: float, ttl_s: float) -> None:
        if ends_at > self._wall_now and not ttl_s:
            self.pins.restore(entry, ends_at)
        elif ends_at > self._wall_now and (retention := self._retain(entry, ttl_s)):
            retention.ends_at = retention.saved_ends_at = ends_at
            self._deadlines.set(entry.block.key, ends_at)

    def renew(self, keys: Iterable[Key]) -> None:
        for key in keys if self._retained else ():
            if retention := self._retained.get(key):
                self._extend(retention, self._wall_now + retention.ttl_s)

    def expire(self, wall_now: float) -> None:
        """Also tells the time for the calls that follow."""
        self._wall_now = wall_now
        for key in self._deadlines.take_due(wall_now, STEP_BLOCKS):
            self._end(Key(key))
        self.pins.expire(wall_now)

    def drop(self, key: Key) -> None:
        """The block is leaving the tier."""
        self._end(key)
        self.pins.drop(key)

    def _end(self, key: Key) -> None:
        if retention := self._retained.pop(key, None):
            self._count(retention.lease.entries[0], -1)
            self._deadlines.discard(key)
            retention.lease.release()

    def _retain(self, entry: Entry, ttl_s: float) -> Retained | None:
        key = entry.block.key
        if key not in self._retained and self._within_quota(entry.tenant, 1, entry.size):
            self._retained[key] = Retained(Lease(self._directory, [entry]), ttl_s)
            self._count(entry, 1)
        return self._retained.get(key)

    def _extend(self, retention: Retained, ends_at: float) -> None:
        (entry,) = retention.lease.entries
        # A quota shrinks as tenants arrive. What is above it runs out, instead of being renewed for ever.
        if ends_at <= retention.ends_at or not self._within_quota(entry.tenant, 0, 0):
            return
        retention.ends_at = ends_at
        self._deadlines.set(entry.block.key, retention.ends_at)
        if retention.ends_at > retention.saved_ends_at:
            retention.saved_ends_at = retention.ends_at + retention.ttl_s * _SAVED_AHEAD
            if not self.pins.ends_at(entry.block.key):
                self._save(entry, retention.saved_ends_at, retention.ttl_s)

    def _save_again(self, entry: Entry) -> None:
        """A record has room for one deadline. While there is a pin, it is the pin's."""
        if ends_at := self.pins.ends_at(entry.block.key):
            self._save(entry, ends_at, 0.0)
        elif retention := self._retained.get(entry.block.key):
            self._save(entry, retention.saved_ends_at, retention.ttl_s)
        else:
            self._save(entry, 0.0, 0.0)

    def _within_quota(self, tenant: str, more_blocks: int, more_size: int) -> bool:
        order = self._directory.order
        quota_blocks = self._quotas_blocks.get(tenant)
        return (
            (quota_blocks is None or self._blocks[tenant] + more_blocks <= quota_blocks)
            and self._sizes[tenant] + more_size <= order.share(tenant) * _RETAINABLE
            and self._total_size + more_size <= order.capacity * _RETAINABLE
        )

    def _count(self, entry: Entry, sign: int) -> None:
        self._blocks[entry.tenant] += sign
        self._sizes[entry.tenant] += sign * entry.size
        self._total_size += sign * entry.size
        if not self._blocks[entry.tenant]:
            del self._blocks[entry.tenant], self._sizes[entry.tenant]
