"""A request as the cache sees it, whichever engine runs it: a chain of keys, and what it may do with their blocks."""

from collections.abc import Callable, Iterable

from kvtier.cache.entry import Entry
from kvtier.cache.hit_plan import HitPlan, Span, plan_hit
from kvtier.cache.resume_points import resume_points
from kvtier.core.blocks import Block, Tier
from kvtier.core.groups import Groups, leaf_key
from kvtier.core.keys import Key, reusable_blocks
from kvtier.core.modes import CacheMode
from kvtier_workers.bridge.transfers import Load
from kvtier_workers.messages import CacheParams, Report


class CacheRequest:
    """An engine's own request extends it, and adds to `keys` as blocks fill."""

    def __init__(self, request_id: str, params: CacheParams, block_size: int, groups: Groups = ()) -> None:
        self.request_id = request_id
        self.params = params
        self.block_size = block_size
        self.groups = groups
        self.tenant = params.owner.tenant
        self.keys: list[Key] = []
        self.writes = params.mode == CacheMode.ON
        self.uses_partials = params.mode != CacheMode.OFF  # no purge that may mean its partial blocks has met it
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

    def plan_hit(
        self,
        present: Iterable[Span],
        skip: tuple[Tier, ...] = (),
        leaf_tier: Callable[[Key], Tier | None] = lambda _: None,
    ) -> HitPlan:
        def find_leaf(group: int, depth: int) -> Tier | None:
            return leaf_tier(self.key(depth, group)) if depth < len(self.keys) else None

        return plan_hit(self.token_count, self.block_size, present, skip, self.groups, find_leaf)

    def resume_points(self, hit: HitPlan) -> list[int]:
        """After how many blocks it is to keep its groups' pages, besides the end of its answer."""
        wanted = [self.params.shared_blocks, *(end for end, _ in self.params.retention)]
        return resume_points(self.token_count, self.block_size, hit, wanted)

    def key(self, depth: int, group: int = 0) -> Key:
        return leaf_key(self.keys[depth], group) if group else self.keys[depth]

    def block(self, depth: int, group: int = 0) -> Block:
        """A group's page for the tokens of the spine block at `depth`."""
        return self.block_of(self.key(depth, group), depth + bool(group))

    def block_of(self, key: Key, depth: int) -> Block:
        """Any page of this request that follows its first `depth` blocks."""
        params = self.params
        expires_at = params.arrived_wall_at + params.policy.max_age_s
        parent = self.keys[depth - 1] if depth else None
        return Block(key, parent, depth, params.owner, params.arrived_wall_at, expires_at, self.memory_only)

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
        self.keys, self.writes, self.uses_partials = [], False, False
