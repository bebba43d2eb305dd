"""Loads, as vLLM wants them: it must know their length before it gives a request its slots.

    Lookup ─▶ Held ─▶ promise ─▶ vLLM allocates ─▶ Fetch ─▶ Found ... ─▶ the ranks copy ─▶ the request runs

A promise is only a hint. Slots that a load does not fill, because it failed or was too slow, are computed instead.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Block, Tier
from kvtier.core.keys import Key
from kvtier_workers import messages as m
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.bridge.transfers import Load
from kvtier_workers.vllm.scheduler.request import RequestChain
from kvtier_workers.vllm.steps import ConnectorStep

ANSWER_S = 0.004  # the store answers sooner, from what it knows; waiting so long saves a whole step
_LOOKUP_LIMIT_S = 1.0
_FRESH_S = 0.5


@dataclass(slots=True)
class _Lookup:
    lookup_id: int
    asked_at: float
    answered: bool = False
    tiers: bytes | None = None  # the last answer, which may be to an earlier question


@dataclass(slots=True)
class _Table:
    tenant: str
    used_at: float
    slots: list[int]
    sealed: list[Entry]
    arrived: dict[Key, Block] = field(default_factory=dict)

    def seal(self, block: Block) -> None:
        """Only noted: vLLM shares the block when the request goes on."""
        self.arrived[block.key] = block

    def release(self) -> None:
        """The slots are vLLM's, which keeps them until the ranks report the load's end."""


@dataclass(slots=True)
class _Loading:
    chain: RequestChain
    load: Load
    table: _Table
    end_told: bool = False


class Loads:
    def __init__(self, store: StoreClient, send: Callable[[m.Lookup], None]) -> None:
        self._store = store
        self._send = send
        self._ids = itertools.count()
        self._lookups: dict[str, _Lookup] = {}
        self._asked: dict[int, _Lookup] = {}
        self._loading: dict[str, _Loading] = {}
        self._ended: dict[str, list[int]] = {}  # with the slots that they load into, for the next step to tell
        self._unfilled: list[int] = []

    @property
    def slot_count(self) -> int:
        """That are being loaded into."""
        return sum(len(one.table.slots) - len(one.table.sealed) for one in self._loading.values())

    def look_up(self, chain: RequestChain, now: float) -> None:
        """Unless there is a fresh answer, or one is on its way."""
        old = self._lookups.get(chain.request_id)
        if (keys := chain.reusable_keys) and (not old or (old.answered and now - old.asked_at > _FRESH_S)):
            lookup = _Lookup(next(self._ids), now, tiers=old.tiers if old else None)
            self._lookups[chain.request_id] = self._asked[lookup.lookup_id] = lookup
            self._send(m.Lookup(lookup.lookup_id, keys))

    def hear(self, held: m.Held) -> None:
        if lookup := self._asked.pop(held.lookup_id, None):
            lookup.answered, lookup.tiers = True, held.tiers

    def lookup_wait_s(self, chain: RequestChain, now: float) -> float:
        lookup = self._lookups.get(chain.request_id)
        return lookup.asked_at + ANSWER_S - now if lookup and not lookup.answered else 0.0

    def fetch_wait_s(self, now: float) -> float:
        loads = (one.load for one in self._loading.values())
        return max((load.heard_at + ANSWER_S - now for load in loads if not (load.latest or load.ended)), default=0.0)

    def promise(self, chain: RequestChain, now: float) -> int | None:
        """How many blocks to load after those on the device. None is "ask again"."""
        keys, start = chain.reusable_keys, chain.admission.device_blocks
        if start >= len(keys) or not (lookup := self._lookups.get(chain.request_id)):
            return 0
        if any(self._is_loading(one, keys[start], start) for one in self._loading.values()):
            return None  # it will find that block on the device, so the prefix is loaded once
        if lookup.tiers is None:
            return None if now - lookup.asked_at < _LOOKUP_LIMIT_S else 0
        size = chain.block_size
        skip = self._store.load_policy.tiers_to_skip(start * size, len(keys) * size, now)
        at_peer = chain.params.peer.blocks if chain.params.peer else 0
        below = (
            (Tier(tier) if tier else Tier.PEER if depth < at_peer else None, 1)
            for depth, tier in enumerate(lookup.tiers[start : len(keys)], start)
        )
        skip += (Tier.PEER,) if Tier.HOST in skip else ()  # a peer's blocks come through the host pool
        hit = chain.plan_hit(itertools.chain([(Tier.DEVICE, start)], below), skip)
        chain.report.miss_reason = "recompute_faster" if hit.skipped else None
        return hit.tokens // size - start

    def begin(self, chain: RequestChain, slots: list[int], blocks: int, now: float, *, store_is_up: bool) -> None:
        start = chain.admission.device_blocks
        if not (store_is_up and (keys := chain.keys[start : start + blocks])):  # as they were at the promise
            self._ended[chain.request_id] = []
            self._unfilled += slots[start : start + blocks]
            return
        prefix = [Entry(chain.block(depth), slots[depth], now) for depth in range(start)]
        table = _Table(chain.tenant, now, slots[: start + blocks], prefix)
        self._store.load(chain, table, keys, now)
        assert chain.load
        self._loading[chain.request_id] = _Loading(chain, chain.load, table)

    def forget(self, chain: RequestChain, now: float) -> None:
        """The chain has been admitted, or has gone."""
        if lookup := self._lookups.pop(chain.request_id, None):
            self._asked.pop(lookup.lookup_id, None)
        if loading := self._loading.pop(chain.request_id, None):
            self._store.abandon_load(chain, now)
            if not loading.end_told:
                self._ended[chain.request_id] = loading.table.slots

    def advance(self, now: float) -> None:
        for loading in list(self._loading.values()):
            load, chain = loading.load, loading.chain
            self._store.check_load(chain, now)
            if load.ended and not loading.end_told:
                loading.end_told = True
                self._ended[chain.request_id] = loading.table.slots
                self._unfilled += loading.table.slots[load.next_depth :]
            if load.done:
                del self._loading[chain.request_id]
                self._close(loading, now)

    def tell_ends(self, step: ConnectorStep, last_load_into: Callable[[list[int]], int | None]) -> None:
        """The step must have all the copies that are queued."""
        step.loaded = {request_id: last_load_into(slots) for request_id, slots in self._ended.items()}
        step.unfilled_slots, self._ended, self._unfilled = self._unfilled, {}, []

    def _close(self, loading: _Loading, now: float) -> None:
        chain = loading.chain
        hit, miss_reason = self._store.end_load(chain, now)
        chain.admission.loaded = loading.table.arrived
        if not chain.admission.preemptions:
            report = chain.report
            report.cached = hit.tokens_by_tier(chain.block_size)
            report.miss_reason = miss_reason or report.miss_reason
            report.load_s = now - loading.table.used_at

    @staticmethod
    def _is_loading(loading: _Loading, key: Key, depth: int) -> bool:
        return depth < len(loading.table.slots) and loading.chain.keys[depth : depth + 1] == [key]
