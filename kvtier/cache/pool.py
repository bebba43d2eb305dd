"""The bookkeeping of a pool of equal slots, on the device or the host.

free ──take──▶ taken (being written, invisible) ──publish──▶ listed ──evicted by a later take──▶ free
                 └──give_back──▶ free
"""

from collections.abc import Iterable

from kvtier.cache.directory import Directory, Notify
from kvtier.cache.entry import Entry
from kvtier.cache.eviction.lru import Eviction
from kvtier.core.blocks import Block, RemovalCause, Tier


class Pool:
    def __init__(self, tier: Tier, slot_count: int, notify: Notify, eviction: Eviction = "lru") -> None:
        self.slot_count = slot_count
        self.free = list(reversed(range(slot_count)))
        self.directory = Directory(
            tier, slot_count, notify, lambda entry: self.free.append(entry.slot), eviction=eviction
        )
        self._takers: dict[int, str] = {}

    @property
    def available(self) -> int:
        """Slots that `take` can hand out now."""
        return len(self.free) + self.directory.idle_count

    def has_room_for(self, tenant: str) -> bool:
        """Whether a slot can be had without breaking into another tenant's share."""
        return bool(self.free or self.directory.order.first(tenant))

    def take(self, tenant: str) -> int:
        if not self.free:
            self.evict(tenant)
        slot = self.free.pop()
        self._takers[slot] = tenant
        self.directory.reserve(tenant)
        return slot

    def evict(self, taker: str | None = None) -> None:
        victim = self.directory.order.first(taker) or self.directory.order.first(None)
        assert victim is not None, "check `available` first"
        self.directory.remove(victim, RemovalCause.EVICTED)

    def give_back(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.directory.order.charge(self._takers.pop(slot), -1)
            self.free.append(slot)

    def publish(self, block: Block, slot: int, used_at: float) -> Entry:
        """List a filled slot. If the block is here already, the slot is freed and the older entry returned."""
        if entry := self.directory.get(block.key):
            self.give_back([slot])
            self.directory.touch([block.key], used_at)
        else:
            entry = Entry(block, slot, used_at)
            self.directory.add(entry)
            self.directory.order.charge(self._takers.pop(slot), -1)
        return entry

    def expire(self, wall_now: float) -> None:
        self.directory.expire(wall_now)
