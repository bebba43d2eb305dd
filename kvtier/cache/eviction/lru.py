"""Which block goes first: of a tenant above its share the one of least priority, then the least recently used.

Callers give all blocks of a request the same `used_at`. A parent is then never older than its child, so depth
is the only tie-break needed for a chain's tail to go before its head. Only `adaptive` gives blocks a priority.

Two kinds of block go sooner. A *leaving* one was chosen ahead, and spilled to the tier below: it goes before any other.
A *spare* one is a copy of what a faster tier holds: it goes before the other blocks of its tenant.
"""

import heapq
import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Literal

from kvtier.cache.entry import Entry
from kvtier.cache.eviction.ranking import Ranking
from kvtier.core.blocks import Block
from kvtier.core.steps import STEP_BLOCKS

Eviction = Literal["lru", "adaptive"]
Rank = tuple[float, float, int]

DEFAULT_EVICTION: Eviction = "adaptive"
_PROTECTED_FOR_S = 86_400.0  # a tenant that has left does not keep its share for ever
_PROMOTIONS_AT_ONCE = 2  # a share that drops may leave all tenants above it; they are noticed a few at a time


def rank(block: Block, used_at: float, priority: float = 0.0) -> Rank:
    """The lower, the sooner evicted."""
    return priority, used_at, -block.depth


class TailFirstLru:
    """A heap with at most one item an entry. Using or holding a block costs O(1): items are mended as they surface."""

    __slots__ = ("_bit", "_forgotten", "_heap", "_serial", "_spare")

    def __init__(self, *, spare: bool) -> None:
        self._spare = spare
        self._bit = 1 << spare
        self._heap: list[tuple[float, float, int, int, Entry]] = []
        self._serial = itertools.count()
        self._forgotten = 0

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, entry: Entry) -> None:
        if not entry.queued & self._bit:
            entry.queued |= self._bit
            heapq.heappush(self._heap, (*rank(entry.block, entry.used_at, entry.priority), next(self._serial), entry))

    def add_new(self, entries: list[Entry]) -> None:
        """As `add` for each, without its calls."""
        heap, push, bit = self._heap, heapq.heappush, self._bit
        for entry, serial in zip(entries, self._serial, strict=False):
            entry.queued = bit
            push(heap, (entry.priority, entry.used_at, -entry.block.depth, serial, entry))

    def first(self) -> Entry | None:
        """The next victim, or None if every block is held."""
        while self._heap:
            priority, queued_at, _, _, entry = self._heap[0]
            idle = entry.listed and not (entry.holders or entry.leaving) and entry.spare == self._spare
            if idle and queued_at == entry.used_at and priority == entry.priority:
                return entry
            heapq.heappop(self._heap)
            entry.queued &= ~self._bit
            if idle:
                self.add(entry)
        return None

    def forget(self, entry: Entry) -> None:
        """It was removed out of turn. Its item may never surface, so such items are swept once they are many."""
        self._forgotten += bool(entry.queued & self._bit)
        if 2 * self._forgotten > len(self._heap) + 64:
            self._heap, self._forgotten = [item for item in self._heap if item[-1].listed], 0
            heapq.heapify(self._heap)

    def tidy(self, most: int) -> int:
        """Drop up to so many removed blocks from the front, and return how many."""
        count = 0
        while count < most and self._heap and not self._heap[0][-1].listed:
            heapq.heappop(self._heap)
            count += 1
        return count

    def shrink(self, count: int) -> None:
        """Drop so many items, whichever they are."""
        del self._heap[-count:]


class _Tenant:
    __slots__ = ("leaving", "others", "spares", "usage")

    def __init__(self) -> None:
        self.usage = 0
        self.leaving = 0  # the part of its usage that no longer counts against its share
        self.spares = TailFirstLru(spare=True)
        self.others = TailFirstLru(spare=False)

    def first(self) -> Entry | None:
        return self.spares.first() or self.others.first()


class FairLru:
    """An LRU for each tenant. Free room is anyone's; under pressure, those above an equal share give way first.

    Choosing a victim looks at a few tenants, however many there are: they are ranked by their next victims, and only
    those whose blocks have changed are ranked again.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.as_if_used_at: Callable[[Entry], float] = lambda entry: entry.used_at
        self.on_empty: Callable[[str], None] = lambda _: None  # gets each tenant that has ceased to hold anything
        self.total_usage = 0
        self.leaving_size = 0
        self._tenants: dict[str, _Tenant] = {}
        self._leaving: OrderedDict[Entry, None] = OrderedDict()
        self._changed: dict[str, None] = {}
        self._everyone: Ranking[tuple[float, int]] = Ranking()
        self._above_share: Ranking[tuple[float, int]] = Ranking()
        self._within_share: Ranking[int] = Ranking()  # the largest first
        self._newest = -math.inf
        self._remains: list[TailFirstLru] = []  # of tenants that hold nothing; freeing a large one at once would stall

    @property
    def has_remains(self) -> bool:
        return bool(self._remains)

    def free_remains(self) -> None:
        """A step's worth."""
        if self._remains:
            self._remains[-1].shrink(8 * STEP_BLOCKS)
            if not self._remains[-1]:
                self._remains.pop()

    def usage(self, tenant: str) -> int:
        return own.usage if (own := self._tenants.get(tenant)) else 0

    def share(self, tenant: str | None) -> float:
        return self.capacity / max(1, len(self._tenants) + (tenant is not None and tenant not in self._tenants))

    def charge(self, tenant: str, size: int) -> None:
        """Count room that a tenant takes or, if negative, returns: listed blocks and those on their way alike."""
        if (own := self._tenants.get(tenant)) is None:
            own = self._tenants[tenant] = _Tenant()
        own.usage += size
        self.total_usage += size
        self._changed[tenant] = None
        if not own.usage:
            del self._tenants[tenant], self._changed[tenant]
            self._unrank(tenant)
            self._remains += [lru for lru in (own.spares, own.others) if len(lru) > STEP_BLOCKS]
            self.on_empty(tenant)

    def add(self, entry: Entry) -> None:
        """The entry is idle, or has become spare or ceased to be."""
        self._newest = max(self._newest, entry.used_at)
        if entry.leaving:
            self._leaving[entry] = None
        else:
            own = self._tenants[tenant := entry.block.owner.tenant]
            (own.spares if entry.spare else own.others).add(entry)
            self._changed[tenant] = None

    def add_new(self, entries: list[Entry]) -> None:
        """As `charge` and `add` for each."""
        by_tenant: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            by_tenant[entry.block.owner.tenant].append(entry)
        for tenant, own in by_tenant.items():
            self.charge(tenant, sum([entry.size for entry in own]))
            self._newest = max(self._newest, max([entry.used_at for entry in own]))
            self._tenants[tenant].others.add_new(own)

    def set_leaving(self, entry: Entry, *, leaving: bool) -> None:
        size = entry.size if leaving else -entry.size
        entry.leaving = leaving
        self._tenants[entry.tenant].leaving += size
        self.leaving_size += size
        self._changed[entry.tenant] = None
        self._leaving.pop(entry, None)
        if entry.listed and not entry.holders:
            self.add(entry)

    def forget_spare(self, entry: Entry) -> None:
        """It is being evicted, and may have been among its tenant's other blocks before it became spare."""
        self._tenants[entry.tenant].others.forget(entry)

    def tidy(self, tenant: str, most: int) -> int:
        """Forget up to so many removed blocks, which the next eviction would else go through. Returns how many."""
        if (own := self._tenants.get(tenant)) is None:
            return 0
        count = own.spares.tidy(most)
        return count + own.others.tidy(most - count)

    def first_of(self, tenant: str) -> Entry | None:
        """Its next victim that is neither spare nor leaving. None too while a long run of removed blocks hides it."""
        own = self._tenants.get(tenant)
        return own.others.first() if own and own.others.tidy(STEP_BLOCKS) < STEP_BLOCKS else None

    def first(self, taker: str | None) -> Entry | None:
        """The block that should make room for `taker`. One that has its share never gets room from within another's."""
        while self._leaving:
            if not (entry := next(iter(self._leaving))).holders:
                return entry
            del self._leaving[entry]
        if len(self._tenants) == 1:  # there is nobody to rank it against
            return next(iter(self._tenants.values())).first()
        share = self.share(taker)
        victim = self._first_unprotected(share)
        if taker is None or self.usage(taker) < share:
            return victim or self._first_in(self._everyone)
        return self._sooner(victim, self._own_first(taker))

    def next_to_leave(self, taker: str) -> Entry | None:
        """The victim after those that are leaving, if `taker` goes on taking. It is never within another's share."""
        return self._first_unprotected(self.share(None)) or self._own_first(taker)

    def _own_first(self, tenant: str) -> Entry | None:
        return own.first() if (own := self._tenants.get(tenant)) else None

    def _first_unprotected(self, share: float) -> Entry | None:
        while self._changed:
            self._rank(self._changed.popitem()[0], share)
        for _ in range(_PROMOTIONS_AT_ONCE):
            if not (largest := self._within_share.first()) or -largest[0] <= share:
                break
            self._rank(largest[1], share)
        while (victim := self._first_in(self._above_share)) and self._kept(victim.tenant) <= share:
            self._rank(victim.tenant, share)
        while not victim and (largest := self._within_share.first()) and -largest[0] > share:
            self._rank(largest[1], share)
            victim = self._first_in(self._above_share)
        oldest = self._first_in(self._everyone)
        return self._sooner(victim, oldest) if oldest and oldest.used_at < self._newest - _PROTECTED_FOR_S else victim

    def _first_in(self, ranking: Ranking[tuple[float, int]]) -> Entry | None:
        """A tenant's victim may have been used or held since it was ranked."""
        while item := ranking.first():
            key, tenant = item
            if (entry := self._tenants[tenant].first()) is None:
                self._unrank(tenant)
            elif (now := self._key(entry, ranking)) == key:
                return entry
            else:
                ranking.set(tenant, now)
        return None

    def _rank(self, tenant: str, share: float) -> None:
        if (entry := self._tenants[tenant].first()) is None:
            self._unrank(tenant)
            return
        self._everyone.set(tenant, self._key(entry, self._everyone))
        if (kept := self._kept(tenant)) > share:
            self._within_share.discard(tenant)
            self._above_share.set(tenant, self._key(entry))
        else:
            self._above_share.discard(tenant)
            self._within_share.set(tenant, -kept)

    def _unrank(self, tenant: str) -> None:
        self._everyone.discard(tenant)
        self._above_share.discard(tenant)
        self._within_share.discard(tenant)

    def _kept(self, tenant: str) -> int:
        own = self._tenants[tenant]
        return own.usage - own.leaving

    def _key(self, entry: Entry, ranking: object = None) -> tuple[float, int]:
        """Among everyone a spare counts by its age, or it would hide the tenants that have left."""
        soonest = entry.spare and ranking is not self._everyone
        return -math.inf if soonest else self.as_if_used_at(entry), -entry.block.depth

    def _sooner(self, one: Entry | None, other: Entry | None) -> Entry | None:
        if one is None or other is None or one is other:
            return one or other
        return min(one, other, key=self._key)
