"""Which blocks of a table have a child in it. That is a bit in their entries, and changes are written in batches.

A change has 8 bytes, as in `BlockEvent.parents`: the first 7 of the key, then 1 if the block has a child, or else 0.
"""

import numpy as np

from kvtier.core.keys import Key
from kvtier.core.watch_digest import WORD
from kvtier_router.index.table import Table

CHANGE_BYTES = WORD.itemsize
BATCH_BYTES = 1024 * CHANGE_BYTES


class ParentBits:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._changes = bytearray()

    def note(self, changes: bytes | bytearray) -> None:
        self._changes += changes
        if len(self._changes) >= BATCH_BYTES:
            self._table.set_parents(np.frombuffer(self._changes, WORD))
            self._changes = bytearray()

    def __contains__(self, key: Key) -> bool:
        found = self._changes.rfind(key[: CHANGE_BYTES - 1])
        return self._table.is_parent(key) if found % CHANGE_BYTES else bool(self._changes[found + CHANGE_BYTES - 1])
