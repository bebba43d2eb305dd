"""A pool's runway: its next victims, chosen ahead and spilled to the tier below, so that no eviction waits for a copy.

    in use │ idle, by rank ──extend──▶ │ leaving: being copied, then in both tiers ──take──▶ evicted

Blocks on the runway take room in two tiers, so it is only as long as the pool's bursts of evictions.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from kvtier.cache.directory import Directory
from kvtier.cache.entry import Entry
from kvtier.core.groups import is_leaf
from kvtier.core.steps import STEP_BLOCKS

_LEAST = 0.125  # of the limit: a margin for bursts that are larger than any so far
_FADING = 0.125  # of each slot taken; so in the long run at most this share of slots is taken beyond the peak


class Bursts:
    """The most slots that a pool has lately handed out while it waited for one spill.

    The peak fades: room for a rare large burst would cost more blocks than that burst loses.
    """

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._peak = 0.0
        self._burst = 0

    def caught_up(self, taken_since: int = 0) -> None:
        """All slots but the last `taken_since` have been made up for."""
        self._burst = taken_since

    def runway(self, taken: int, limit: int) -> int:
        """Count the slots taken since the last call, and say how many should be free or spilled."""
        self._burst += taken
        self._peak = max(self._peak - taken * _FADING, min(self._burst, self._slot_count))
        return min(limit, math.ceil(self._peak) + int(limit * _LEAST))


@dataclass(slots=True)
class _Spill:
    """Victims that go down together, in the order in which they were chosen: tail first."""

    last: Entry
    spine: list[Entry] = field(default_factory=list)
    leaves: list[Entry] = field(default_factory=list)

    def takes(self, victim: Entry) -> bool:
        if self.spine and not is_leaf(victim.block.key):
            return _continues(self.spine[-1], victim)
        return (victim.used_at, victim.tenant) == (self.last.used_at, self.last.tenant)

    def add(self, victim: Entry) -> None:
        self.last = victim
        (self.leaves if is_leaf(victim.block.key) else self.spine).append(victim)

    def listed(self) -> list[Entry]:
        """Lookups may have expired some."""
        return [entry for entry in reversed(self.leaves + self.spine) if entry.listed]


class Runway:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._bursts = Bursts(directory.order.capacity)
        self._reserved = directory.reserved_count
        self._spills: deque[tuple[int, Entry]] = deque()  # the count of slots that each began from, and its last block
        self._stretch: list[Entry] = []  # what is left of the chain that is leaving, head first
        self._whole_stretch = False

    def extend(self, limit: int) -> list[list[Entry]]:
        """Choose further victims, a step's worth at most, and return those to spill: stretches of chains, head first,
        each followed by leaves.

        A runway at its `limit` may be shorter than a burst, and a tail is of no use without its head. So then a stretch
        leaves as a whole, and of one that is longer than the limit only the head is spilled.
        """
        order, reserved = self._directory.order, self._reserved
        length = self._length(limit)
        spills: list[_Spill] = []
        for _ in range(STEP_BLOCKS if length else 0):
            is_short = order.capacity - order.total_usage + order.leaving_size < length
            if not (is_short or (self._whole_stretch and self._stretch)):
                break
            if not (victim := order.next_to_leave(self._directory.last_taker)):
                break
            # A leaf is as deep as its parent's child, so either of them may come first.
            parent = self._follower_of(victim) if is_leaf(victim.block.key) else None
            if not (parent in self._stretch[-2:] if parent else self._stretch[-1:] == [victim]):
                self._stretch = self._stretch_to(parent or victim) if is_short else []
                self._whole_stretch = length == limit
                if not is_short:
                    break
            self._directory.leave(victim if parent else self._stretch.pop())
            if len(self._stretch) < limit and victim.block.key not in self._directory.leaves.superseded:
                if not (spills and spills[-1].takes(victim)):
                    spills.append(_Spill(victim))
                spills[-1].add(victim)
        if spills:
            self._spills.append((reserved, spills[-1].last))
        return list(filter(None, (spill.listed() for spill in spills)))

    def _length(self, limit: int) -> int:
        while self._spills and not (self._spills[0][1].leaving and self._spills[0][1].holders):
            self._spills.popleft()
        self._bursts.caught_up(self._reserved - self._spills[0][0] if self._spills else 0)
        taken, self._reserved = self._directory.reserved_count - self._reserved, self._directory.reserved_count
        return self._bursts.runway(taken, limit)

    def _stretch_to(self, victim: Entry) -> list[Entry]:
        """The victim, after the ancestors that will follow it at once."""
        stretch = [victim]
        while parent := self._follower_of(stretch[-1]):
            stretch.append(parent)
        return stretch[::-1]

    def _follower_of(self, child: Entry) -> Entry | None:
        """Its parent, if that will leave right after it."""
        parent = self._directory.get(child.block.parent) if child.block.parent else None
        return parent if parent and not (parent.holders or parent.leaving) and _continues(child, parent) else None


def _continues(child: Entry, parent: Entry) -> bool:
    alike = (child.used_at, child.priority, child.spare) == (parent.used_at, parent.priority, parent.spare)
    return alike and child.block.parent == parent.block.key
