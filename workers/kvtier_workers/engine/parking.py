"""Preempted sequences whose blocks no cache would keep. They hold their slots until others need them, tail first."""

from kvtier.cache.pool import Pool
from kvtier_workers.engine.block_table import BlockTable
from kvtier_workers.engine.sequence import Sequence


class Parking:
    def __init__(self, pool: Pool, block_size: int) -> None:
        self._pool = pool
        self._block_size = block_size
        self._parked: dict[Sequence, None] = {}

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._parked

    def park(self, sequence: Sequence) -> None:
        self._parked[sequence] = None
        if sequence.table.can_shrink:
            self._shrink(sequence, -(-sequence.computed // self._block_size))
        else:
            sequence.table.give_back_spare(sequence.computed, 0)

    def unpark(self, sequence: Sequence) -> None:
        del self._parked[sequence]

    def drop(self, sequence: Sequence) -> None:
        self.unpark(sequence)
        sequence.table.release()

    def grow(self, table: BlockTable, slot_count: int) -> bool:
        """As `BlockTable.grow_to`, at the cost of parked sequences if that is enough."""
        if self._parked and not self.lacking(table, slot_count):
            for sequence in [each for each in self._parked if each.table is not table]:
                if (missing := slot_count - table.size - self._pool.available) > 0:
                    self._shrink(sequence, sequence.table.size - missing)
        return table.grow_to(slot_count)

    def lacking(self, table: BlockTable, slot_count: int) -> int:
        """The slots that the table would still be short of with all the parked ones."""
        parked = sum(each.table.size for each in self._parked if each.table is not table)
        return max(slot_count - table.size - self._pool.available - parked, 0)

    def _shrink(self, sequence: Sequence, slot_count: int) -> None:
        if slot_count <= len(sequence.table.sealed) or not sequence.table.can_shrink:  # what is sealed is in the cache
            self.drop(sequence)
        else:
            sequence.table.shrink_to(slot_count)
            sequence.computed = min(sequence.computed, slot_count * self._block_size)
