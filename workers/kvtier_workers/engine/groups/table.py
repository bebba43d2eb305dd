"""The device pages of one sequence: a block table for each group of layers, and a stock that they draw on.

    spine    ■ ■ ■ ■ ■ ■ ■ □ □        ■ shared: others may hit it
    window   · · · · · ■ ■ □ □        □ its own: from the stock, as a chunk is scheduled
    state    · · · · · · ■ · □        · no page

A table's place that has no page holds some other slot of the pool, which no step may read.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvtier.cache.directory import Lease
from kvtier.cache.entry import Entry
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Block
from kvtier.core.groups import Group
from kvtier.core.keys import Key
from kvtier_workers.engine.block_table import BlockTable
from kvtier_workers.engine.groups.paging import Paging

Page = tuple[int, int]  # a group's number, and the depth of a block


@dataclass(slots=True)
class _Recent:
    """The table of a group that lets go of old pages. It has none before `first`."""

    group: Group
    slots: list[int]
    first: int = 0
    own: set[int] = field(default_factory=set)  # depths
    shared: dict[int, Lease] = field(default_factory=dict)


class GroupedTable(BlockTable):
    """If the spine is a window too, it is kept like any other, and `sealed` stays empty."""

    can_shrink = False  # the windows of an earlier point are gone

    def __init__(self, pool: Pool, tenant: str, used_at: float, paging: Paging, block_size: int) -> None:
        super().__init__(pool, tenant, [], used_at)
        self._block_size = block_size
        self._recent = {number: _Recent(group, [] if number else self.slots) for number, group in paging.recent.items()}
        self._has_full_spine = 0 not in self._recent
        self._states = sum(group.kind == "state" for group in paging.groups)
        self._stock: list[int] = []
        self._size = 0
        self._blocks = 0  # that its tables reach
        self._expected: dict[Key, Page] = {}
        self.group_slots = tuple(recent.slots for number, recent in self._recent.items() if number)

    @property
    def size(self) -> int:
        return self._size

    @property
    def held_slots(self) -> list[int]:
        slots = self._stock + self.slots if self._has_full_spine else self._stock.copy()
        for recent in self._recent.values():
            slots += [recent.slots[depth] for depth in (*recent.own, *recent.shared)]
        return slots

    def grow_to(self, slot_count: int) -> bool:
        if (missing := slot_count - self._size) > self._pool.available:
            return False
        self._stock += [self._pool.take(self.tenant) for _ in range(missing)]
        self._size = max(self._size, slot_count)
        return True

    def resume(self, prefix: list[Entry], pages: dict[Page, Entry], blocks: int) -> None:
        """Hold these in place of all that it has, to go on after so many blocks. Its own pages return to the stock."""
        spine = Lease(self._pool.directory, prefix)
        leases = {page: Lease(self._pool.directory, [entry]) for page, entry in pages.items()}
        self._drop_all()
        self._lease, self._blocks, self._size = spine, blocks, self._size + len(prefix) + len(pages)
        self.slots[:] = [entry.slot for entry in prefix]
        for recent in self._recent.values():
            recent.slots[:], recent.first = [0] * blocks, recent.group.first_needed(blocks)
        for (number, depth), lease in leases.items():
            self._recent[number].shared[depth] = lease
            self._recent[number].slots[depth] = lease.entries[0].slot

    def expect(self, pages: dict[Key, Page]) -> list[int]:
        """Give slots to what a load will bring: the rest of the spine, and these pages. Returns the pages' slots."""
        self._expected = pages
        self._extend_spine()
        for number, depth in pages.values():
            self._drop(self._recent[number], [depth])
            self._assign(self._recent[number], depth)
        return [self._recent[number].slots[depth] for number, depth in pages.values()]

    def seal(self, block: Block) -> None:
        if not (page := self._expected.pop(block.key, None)):
            super().seal(block)
            return
        self._share(*page, block)

    def keep(self, number: int, depth: int, block: Block) -> Entry:
        """Share a complete page. If the pool has it already, the own copy stays, since a launched step may read it."""
        if lease := self._recent[number].shared.get(depth):
            return lease.entries[0]
        return self._pool.directory.get(block.key) or self._share(number, depth, block)

    def cover(self, start: int, end: int) -> int:
        """Give pages to tokens [start, end), as far as there are any, and return where they end.

        A group with state gets one page, for the state after the last of them.
        """
        first, blocks = self._blocks_for(start), self._blocks_for(end)
        if blocks == self._blocks:
            return end
        self._retract(first)
        each_block = self._has_full_spine + len(self._recent) - self._states
        blocks = min(blocks, first + (len(self._stock) + self._pool.available - self._states) // each_block)
        if blocks > first:
            self._blocks = blocks
            self._extend_spine()
            for recent in self._recent.values():
                recent.slots += [0] * (blocks - first)
                for depth in range(blocks - 1 if recent.group.kind == "state" else first, blocks):
                    self._assign(recent, depth)
        return min(end, self._blocks * self._block_size)

    def slide(self, computed: int, slot_count: int) -> None:
        """Let go of the pages that are not needed to resume at its last full block, and of stock beyond that size."""
        for recent in self._recent.values():
            if (first := recent.group.first_needed(computed // self._block_size)) > recent.first:
                self._drop(recent, range(recent.first, first))
                recent.first = first
        self._trim(slot_count)

    def give_back_spare(self, tokens: int, slot_count: int) -> bool:
        size = self._size
        self._retract(self._blocks_for(tokens))
        self._trim(slot_count)
        return self._size < size

    def hand_over(self, depth: int) -> list[int]:
        self._retract(depth + 1)
        pages = self.pages(depth)
        self._retract(depth)
        self._stock = [slot for slot in self._stock if slot not in pages]
        self._size -= len(pages)
        return pages

    def release(self) -> None:
        self._drop_all()
        self._trim(0)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _take(self) -> int:
        if self._stock:
            return self._stock.pop()
        self._size += 1
        return self._pool.take(self.tenant)

    def _assign(self, recent: _Recent, depth: int) -> None:
        recent.slots[depth] = self._take()
        recent.own.add(depth)

    def _extend_spine(self) -> None:
        self.slots += [self._take() for _ in range(self._blocks - len(self.slots)) if self._has_full_spine]

    def _share(self, number: int, depth: int, block: Block) -> Entry:
        recent = self._recent[number]
        recent.own.remove(depth)
        entry = self._pool.publish(block, recent.slots[depth], self.used_at)
        recent.shared[depth], recent.slots[depth] = Lease(self._pool.directory, [entry]), entry.slot
        return entry

    def _retract(self, blocks: int) -> None:
        """Undo what was planned beyond so many blocks, and never ran."""
        if blocks < self._blocks:
            for recent in self._recent.values():
                self._drop(recent, range(blocks, self._blocks))
                del recent.slots[blocks:]
            self._stock += self.slots[blocks:]
            del self.slots[blocks:]
            self._blocks = blocks

    def _drop(self, recent: _Recent, depths: Iterable[int]) -> None:
        for depth in depths:
            if depth in recent.own:
                recent.own.remove(depth)
                self._stock.append(recent.slots[depth])
            elif lease := recent.shared.pop(depth, None):
                lease.release()
                self._size -= 1

    def _drop_all(self) -> None:
        for recent in self._recent.values():
            self._drop(recent, sorted([*recent.own, *recent.shared], reverse=True))
            recent.slots.clear()
        self._stock += self.slots[len(self.sealed) :]
        self._size -= len(self.sealed)
        self._lease.release()
        self.slots.clear()
        self._blocks, self._expected = 0, {}

    def _trim(self, slot_count: int) -> None:
        if (spare := min(self._size - slot_count, len(self._stock))) > 0:
            self._pool.give_back(self._stock[-spare:])
            del self._stock[-spare:]
            self._size -= spare
