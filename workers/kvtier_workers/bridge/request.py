"""A request as the cache sees it, whichever engine runs it: a chain of keys, and what it may do with their blocks."""

from collections.abc import Iterable

from kvtier.cache.entry import Entry
from kvtier.cache.hit_plan import HitPlan, Span, plan_hit
from kvtier.core.blocks import Block, Tier
from kvtier.core.keys import Key, reusable_blocks
from kvtier.core.modes import CacheMode
from kvtier_workers.bridge.transfers import Load
from kvtier_workers.messages import CacheParams, Report


class CacheRequest:
    """An engine's own request extends it, and adds to `keys` as blocks fill."""

    def __init__(self, request_id: str, params: CacheParams, block_size: int) -> None:
        self.request_id = request_id
        self.params = params
        self.block_size = block_size
        self.tenant = params.owner.tenant
        self.keys: list[Key] = []
        self.writes = params.mode == CacheMode.ON
        self.memory_only = params.memory_only or params.policy.memory_only
        self.purged_keys: frozenset[Key] = frozenset()  # in its lifetime; its answer may yet reach one
        self.load: Load | None = None
        self.admitted_at: float | None = None  # the first time; it may be preempted and admitted again
        self.report = Report()

    @property
    def token_count(self) -> int:
        """Of its prompt and its answer so far."""
        raise NotImplementedError

    @property
    def reusable_keys(self) -> list[Key]:
        return self.keys[: reusable_blocks(self.token_count, self.block_size)]

    def plan_hit(self, present: Iterable[Span], skip: tuple[Tier, ...] = ()) -> HitPlan:
        return plan_hit(self.token_count, self.block_size, present, skip)

    def block(self, depth: int) -> Block:
        params, parent = self.params, self.keys[depth - 1] if depth else None
        expires_at = params.arrived_wall_at + params.policy.max_age_s
        return Block(
            self.keys[depth], parent, depth, params.owner, params.arrived_wall_at, expires_at, self.memory_only
        )

    def allow_disk(self, entries: Iterable[Entry]) -> None:
        """Before it saves blocks that it has hit. Had it missed them, it would have computed them without a mark."""
        for entry in () if self.memory_only else entries:
            entry.allow_disk()

    def add_keys(self, keys: list[Key]) -> None:
        self.keys += keys
        if self.purged_keys and not self.purged_keys.isdisjoint(keys):
            self.leave_cache()

    def leave_cache(self) -> None:
        """From now on it is as with the cache off. It keeps the KV that it has."""
        self.keys, self.writes = [], False
