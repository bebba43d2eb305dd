"""The device slots of one sequence: a sealed prefix that others may share, then slots of its own."""

from kvtier.cache.directory import Lease
from kvtier.cache.entry import Entry
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Block
from kvtier.core.keys import Key


class BlockTable:
    can_shrink = True
    group_slots: tuple[list[int], ...] = ()  # the tables of the model's other groups of layers

    def __init__(self, pool: Pool, tenant: str, prefix: list[Entry], used_at: float) -> None:
        self._pool = pool
        self.tenant = tenant
        self._lease = Lease(pool.directory, prefix)
        self.slots = [entry.slot for entry in prefix]
        self.used_at = used_at
        self.private: dict[Key, Block | None] = {}  # what a load is to put in own slots, and what has come

    @property
    def sealed(self) -> list[Entry]:
        return self._lease.entries

    @property
    def size(self) -> int:
        return len(self.slots)

    @property
    def held_slots(self) -> list[int]:
        return self.slots

    def grow_to(self, slot_count: int) -> bool:
        """Take all the slots that are missing, or none."""
        missing = slot_count - len(self.slots)
        if missing > self._pool.available:
            return False
        self.slots += [self._pool.take(self.tenant) for _ in range(missing)]
        return True

    def shrink_to(self, slot_count: int) -> None:
        """Give back own slots from the tail."""
        assert slot_count >= len(self.sealed)
        self._pool.give_back(self.slots[slot_count:])
        del self.slots[slot_count:]

    def seal(self, block: Block) -> None:
        """The first own slot is complete: share it. If the pool has that block already, use the older copy."""
        if block.key in self.private:
            self.private[block.key] = block
            return
        assert block.depth == len(self.sealed)
        entry = self._pool.publish(block, self.slots[block.depth], self.used_at)
        self._lease.add(entry)
        self.slots[block.depth] = entry.slot

    def share(self, entry: Entry) -> int:
        """As `seal` for a block that the pool has already, but the own slot stays taken. The caller gives it back."""
        depth = len(self.sealed)
        self._pool.directory.touch([entry.block.key], self.used_at)
        self._lease.add(entry)
        slot, self.slots[depth] = self.slots[depth], entry.slot
        return slot

    def pages(self, depth: int) -> list[int]:
        """That block's slot in each group, the spine's first."""
        return [self.slots[depth], *(slots[depth] for slots in self.group_slots)]

    def hand_over(self, depth: int) -> list[int]:
        """End before that block, and leave its pages, which are its own, to the caller."""
        self.shrink_to(depth + 1)
        return [self.slots.pop()]

    def cover(self, start: int, end: int) -> int:
        """Up to where a step can compute tokens [start, end). Here every token has its slot already."""
        return end

    def give_back_spare(self, tokens: int, slot_count: int) -> bool:
        """Whether it had slots beyond that count which so many tokens do not use."""
        return False

    def release(self) -> None:
        self._pool.give_back(self.slots[len(self.sealed) :])
        self._lease.release()
        self.slots = []
