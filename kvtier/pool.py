"""The bookkeeping of a pool of equal slots, on the device or the host.

free ──take──▶ taken (being written, invisible) ──publish──▶ listed ──evicted by a later take──▶ free
                 └──give_back──▶ free
"""

from collections.abc import Iterable

from kvtier.blocks import Block, Cause, Tier
from kvtier.directory import Directory, Notify
from kvtier.eviction import Entry


class Pool:
    def __init__(self, tier: Tier, slot_count: int, notify: Notify) -> None:
        self.slot_count = slot_count
        self.directory = Directory(tier, notify)
        self.free = list(reversed(range(slot_count)))

    @property
    def available(self) -> int:
        """Slots that `take` can hand out now."""
        return len(self.free) + self.directory.idle_count

    def take(self) -> int:
        if not self.free:
            self.evict()
        return self.free.pop()

    def evict(self) -> None:
        victim = self.directory.victim()
        assert victim is not None, "check `available` first"
        self.directory.remove(victim, Cause.EVICTED)
        self.free.append(victim.place)

    def give_back(self, slots: Iterable[int]) -> None:
        self.free.extend(slots)

    def publish(self, block: Block, slot: int, used_at: float) -> Entry:
        """List a filled slot. If the block is here already, the slot is freed and the older entry returned."""
        if entry := self.directory.get(block.key):
            self.free.append(slot)
            self.directory.touch([block.key], used_at)
        else:
            entry = Entry(block, slot, used_at)
            self.directory.add(entry)
        return entry
