"""Adaptive eviction: a block's priority is its tenant's clock at its last use, plus a learnt bonus.

A priority never drops, and a parent's is never below its child's. A tier that keeps no copies of the faster tiers
learns as one cache with them: it knows their blocks' priorities too, and plans for their room and its own together.
"""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping

from msgspec import Struct

from kvtier.cache.entry import Entry
from kvtier.cache.eviction.history import UsageHistory
from kvtier.cache.eviction.lifetimes import Plan, plan
from kvtier.cache.eviction.lru import FairLru
from kvtier.cache.eviction.survival import EPOCHS_PER_TURNOVER, HORIZON_EPOCHS, Survival
from kvtier.cache.leaves import Leaves
from kvtier.core.blocks import Block
from kvtier.core.groups import is_leaf
from kvtier.core.keys import Key

_REQUESTS_PER_PLAN = 16  # at least, and at least an epoch
_MAX_LEARNERS = 256  # further tenants get LRU
_HISTORY_BYTES_PER_BLOCK = 128
_MIN_HISTORY_BYTES = 2 << 20  # evidence is in requests, however few blocks the tier has
_TRIM_BYTES_PER_RIVAL = 256  # forgotten ahead, so that ranking the learners is paid for by as many requests
_MAX_EXPECTED = 1 << 16
_SIZE_MEMORY = 256  # blocks


class Learner:
    """What one tier has learnt of one tenant's traffic.

    Time is counted in the tenant's misses: a turnover is as many as fill its room. So the speed of the traffic and the
    size of a block do not matter, and idle hours and other tenants' floods take no time at all.
    """

    def __init__(self, clock: float) -> None:
        self.clock = clock  # in epochs: the priority of a block that is used now and has no bonus
        self._survival = Survival()
        self.history = UsageHistory(self._survival)
        self._plan = Plan()
        self._epochs = 0.0  # as `clock`, without its jumps
        self._planned_in = 0
        self._requests = 0
        self._epoch_times: deque[float] = deque(maxlen=HORIZON_EPOCHS)  # when each ended

    def use(self, keys: list[Key], missed: int, room: float, used_at: float) -> list[float]:
        """Learn from a request, and give each of its blocks a bonus. `missed` and `room` are in blocks."""
        passed = min(missed / room, 1.0) * EPOCHS_PER_TURNOVER
        self.clock += passed
        self._epochs += passed
        self._requests += 1
        runs = self.history.use(keys)
        while self._survival.epoch + 1 <= self._epochs:
            self._survival.end_epoch()
            self._epoch_times.append(used_at)
        if self._requests >= _REQUESTS_PER_PLAN and self._survival.epoch > self._planned_in:
            self._plan = plan(self._survival.forecasts(), room, self._survival.epoch)
            self._survival.fade()
            self._planned_in, self._requests = self._survival.epoch, 0
        bonuses = []
        for run in runs:
            bonuses += [self._plan.bonus(run.kind, run.marks[-1] / 256)] * run.blocks
        return bonuses

    def catch_up(self, least_priority: float) -> None:
        """Jump ahead if the next victim would go much too early, so that an outdated plan cannot keep newcomers out.

        It is due an LRU lifetime after the clock read its priority. Misses come in bursts, so half of that is enough.
        """
        self.clock = max(self.clock, least_priority + self._plan.lru_life / 2)

    @property
    def lru_edge(self) -> float | None:
        """When the block that LRU would evict next was used, as the plan has it. None if the plan is LRU."""
        if not self._plan.last_steps:
            return None
        return self._epoch_times[-min(round(self._plan.lru_life) + 1, len(self._epoch_times))]


class _Expected(Struct, gc=False):
    """A block that a request has named, and that the tier may get."""

    tenant: str
    used_at: float
    priority: float = 0.0
    bonus: float = 0.0
    leaf_of: Key | None = None  # its parent, if it is a leaf


class Adaptive:
    def __init__(self, entries: Mapping[Key, Entry], leaves: Leaves, order: FairLru, entry_size: int) -> None:
        self._entries = entries
        self._leaves = leaves
        self._leaves_above = 0
        self._order = order
        self._entry_size = float(entry_size)  # a running mean
        self._expected: OrderedDict[Key, _Expected] = OrderedDict()
        self._above: dict[Key, _Expected] = {}  # what the faster tiers hold
        self._learners: dict[str, Learner] = {}
        self._maybe_empty: OrderedDict[str, None] = OrderedDict()  # among them, every learner that has no blocks
        self._history_bytes = 0
        self._most_expected = 0
        self._origin = float(HORIZON_EPOCHS)  # no bonus takes a priority below 0, which is that of restored blocks

    def use(self, tenant: str, keys: list[Key], used_at: float, size_above: int, resumed: int) -> None:
        """`size_above` is the room of the faster tiers, if it adds to this one's.

        The first `resumed` blocks are of use only with the leaves at their end, so they get the lifetime of those.
        """
        if not (keys and self._order.capacity and (learner := self._learner(tenant))):
            self.touch(keys, used_at)
            return
        if victim := self._order.first_of(tenant):
            learner.catch_up(victim.priority)
        missed = [key for key in keys if key not in self._entries and key not in self._above]
        blocks = (self._order.capacity + size_above) / self._entry_size
        self._history_bytes -= learner.history.size_bytes
        room = blocks * self._spine_share() * self._room(tenant) / self._order.capacity
        bonuses = learner.use(keys, len(missed), room, used_at)
        if resumed:
            bonuses[:resumed] = [bonuses[resumed - 1]] * resumed
        self._history_bytes += learner.history.size_bytes
        priority = 0.0
        for key, bonus in zip(reversed(keys), reversed(bonuses), strict=True):
            known = self._entries.get(key) or self._above.get(key) or self._expected_for(key, tenant, used_at)
            priority = known.priority = max(priority, known.priority, learner.clock + bonus)
            known.bonus, known.used_at = bonus, max(known.used_at, used_at)
        self._most_expected = min(int(2 * blocks), _MAX_EXPECTED)
        self._trim_expected()
        self._trim_histories(tenant, blocks)

    def touch(self, keys: Iterable[Key], used_at: float) -> None:
        """The keys are a stretch of one chain. Its blocks keep their bonuses."""
        chain = [known for key in keys if (known := self._find(key))]
        if not chain:
            return
        learner = self._learners.get(chain[0].tenant)
        parent = self._find(chain[0].block.parent) if isinstance(chain[0], Entry) else None
        priority, limit = 0.0, parent.priority if parent else math.inf
        for known in reversed(chain):
            if known.used_at < used_at:
                known.used_at = used_at
                if learner:
                    priority = max(priority, min(learner.clock + known.bonus, limit))
            priority = known.priority = max(priority, known.priority)

    def touch_leaves(self, keys: list[Key], used_at: float) -> None:
        """After their spine. They take their parents' priorities, so that state and KV go together."""
        for key in keys:
            if known := self._find(key):
                known.used_at = max(known.used_at, used_at)
                if parent := self._find(known.block.parent if isinstance(known, Entry) else known.leaf_of):
                    known.priority = max(known.priority, parent.priority)

    def expect(self, block: Block, used_at: float) -> None:
        """Fix the priority of a block that is on its way, and that its children may overtake."""
        priority, bonus = self.value(block)
        expected = self._expected_for(block.key, block.owner.tenant, used_at)
        expected.priority, expected.bonus = priority, bonus
        self._trim_expected()

    def add(self, entry: Entry) -> None:
        entry.priority, entry.bonus = self.value(entry.block)
        self._expected.pop(entry.block.key, None)
        self._entry_size += (entry.size - self._entry_size) / _SIZE_MEMORY

    def remove(self, entry: Entry) -> None:
        if above := self._above.get(entry.block.key):
            above.used_at, above.priority, above.bonus = entry.used_at, entry.priority, entry.bonus

    def add_above(self, block: Block, used_at: float) -> None:
        if block.key not in self._above:
            above = self._above[block.key] = _Expected(block.owner.tenant, used_at, *self.value(block))
            if is_leaf(block.key):
                above.leaf_of = block.parent
                self._leaves_above += 1
            self._expected.pop(block.key, None)

    def remove_above(self, key: Key) -> None:
        if self._above.pop(key, None):
            self._leaves_above -= is_leaf(key)

    def value(self, block: Block) -> tuple[float, float]:
        """A newcomer's priority and bonus. One that no request has named, such as a generated one, has its parent's."""
        parent = self._find(block.parent)
        if known := self._above.get(block.key) or self._expected.get(block.key) or parent:
            return min(known.priority, (parent or known).priority), known.bonus
        learner = self._learners.get(block.owner.tenant)
        return learner.clock if learner else 0.0, 0.0

    def as_if_used_at(self, entry: Entry) -> float:
        """Tenants' victims are compared by this, so that each tenant gets the room that LRU would give it."""
        learner = self._learners.get(entry.tenant)
        edge = learner.lru_edge if learner and entry.priority else None
        return entry.used_at if edge is None else edge

    def note_empty(self, tenant: str) -> None:
        if tenant in self._learners:
            self._maybe_empty[tenant] = None

    def _find(self, key: Key | None) -> Entry | _Expected | None:
        return (self._entries.get(key) or self._above.get(key) or self._expected.get(key)) if key else None

    def _expected_for(self, key: Key, tenant: str, used_at: float) -> _Expected:
        expected = self._expected.setdefault(key, _Expected(tenant, used_at))
        self._expected.move_to_end(key)
        return expected

    def _spine_share(self) -> float:
        """Of the room, the part that is left beside leaves. Superseded ones only fill what is free."""
        leaves = self._leaves.count - len(self._leaves.superseded) + self._leaves_above
        spine = len(self._entries) + len(self._above) - self._leaves.count - self._leaves_above
        return (spine + 1) / (spine + leaves + 1)

    def _room(self, tenant: str) -> float:
        return max(self._order.usage(tenant), self._order.share(tenant))

    def _learner(self, tenant: str) -> Learner | None:
        if tenant not in self._learners:
            if len(self._learners) == _MAX_LEARNERS:
                if (gone := self._take_empty()) is None:
                    return None
                learner = self._learners.pop(gone)
                self._history_bytes -= learner.history.size_bytes
                self._origin = max(self._origin, learner.clock)  # in case it comes back
            self._learners[tenant] = Learner(self._origin)
            self._maybe_empty[tenant] = None
        return self._learners[tenant]

    def _take_empty(self) -> str | None:
        while self._maybe_empty:
            if not self._order.usage(tenant := self._maybe_empty.popitem(last=False)[0]):
                return tenant
        return None

    def _trim_expected(self) -> None:
        """Twice the tier, since as much as it holds may be on its way."""
        most = max(self._most_expected, min(int(2 * self._order.capacity / self._entry_size), _MAX_EXPECTED))
        for _ in range(len(self._expected) - most):
            self._expected.popitem(last=False)

    def _trim_histories(self, user: str, blocks: float) -> None:
        """The tenant whose history is largest for the room that it has forgets first."""

        def excess(tenant: str) -> float:
            room = self._room(user) if tenant == user else self._order.usage(tenant) + 1
            return self._learners[tenant].history.size_bytes / room

        if self._history_bytes <= (most_bytes := _MIN_HISTORY_BYTES + _HISTORY_BYTES_PER_BLOCK * blocks):
            return
        largest = [(-excess(tenant), tenant) for tenant in self._learners]
        heapq.heapify(largest)
        while self._history_bytes > most_bytes - _TRIM_BYTES_PER_RIVAL * (len(largest) - 1):
            history = self._learners[tenant := largest[0][1]].history
            self._history_bytes -= history.size_bytes
            history.forget_oldest()
            self._history_bytes += history.size_bytes
            heapq.heapreplace(largest, (-excess(tenant), tenant))
