"""When the blocks of one tier reach their age. No call does more than a step's work, however many do so at once."""

import math
from collections.abc import Mapping

from kvtier.cache.deadlines import Deadlines
from kvtier.cache.eviction.lru import Entry
from kvtier.cache.max_ages import AgeSweep, MaxAges
from kvtier.core.keys import Key
from kvtier.core.steps import STEP_BLOCKS


class Expiry:
    """While it `is_behind`, expired blocks may still be listed: ask `has_passed` before using one."""

    def __init__(self, entries: Mapping[Key, Entry]) -> None:
        self.is_behind = False
        self._entries = entries
        self._deadlines = Deadlines()
        self._max_ages = MaxAges()
        self._sweep = AgeSweep(lambda: list(entries.values()))
        self._wall_s = -math.inf

    def add(self, entry: Entry) -> None:
        block = entry.block = self._max_ages.limited(entry.block)
        if block.expires_s < math.inf:
            self._deadlines.set(block.key, block.expires_s)

    def add_all(self, entries: list[Entry]) -> None:
        for entry in entries if self._max_ages else [entry for entry in entries if entry.block.expires_s < math.inf]:
            self.add(entry)

    def discard(self, key: Key) -> None:
        self._deadlines.discard(key)

    def limit_age(self, tenant: str, max_age_s: float, *, has_blocks: bool) -> None:
        if self._max_ages.set(tenant, max_age_s) and has_blocks:
            self._sweep.begin(tenant, max_age_s)
            self.is_behind = True

    def has_passed(self, entry: Entry) -> bool:
        self.bring_forward(entry)
        return entry.block.expires_s <= self._wall_s

    def take_due(self, wall_s: float) -> list[Entry]:
        """Entries that the caller must now remove, children first."""
        self._wall_s = max(self._wall_s, wall_s) if self.is_behind else wall_s  # no step of the clock revives a block
        for entry in self._sweep.step() if self._sweep else ():
            self.bring_forward(entry)
        due = [self._entries[Key(key)] for key in self._deadlines.take_due(self._wall_s, STEP_BLOCKS)]
        self.is_behind = bool(self._sweep) or self._deadlines.is_due(self._wall_s)
        return sorted(due, key=lambda entry: -entry.block.depth)

    def bring_forward(self, entry: Entry) -> None:
        if entry.listed and (block := self._sweep.limited(entry.block)) is not entry.block:
            entry.block = block
            self._deadlines.set(block.key, block.expires_s)
