"""Loads, as vLLM wants them: it must know their length before it gives a request its slots.

    Lookup ─▶ Held ─▶ promise ─▶ vLLM allocates ─▶ Fetch ─▶ Found ... ─▶ the ranks copy ─▶ the request runs

A promise is only a hint. Slots that a load does not fill, because it failed or was too slow, are computed instead.
With windows or recurrent layers a part of a load is of no use, so the request then begins again without one.
"""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from kvtier.cache.entry import Entry
from kvtier.cache.hit_plan import HitPlan
from kvtier.core.blocks import Block, Tier
from kvtier.core.groups import is_group_page
from kvtier.core.keys import Key
from kvtier_workers import messages as m
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.bridge.transfers import LeafSlot, Load
from kvtier_workers.vllm.pages import page_number
from kvtier_workers.vllm.scheduler.device_cache import VllmCache
from kvtier_workers.vllm.scheduler.hits import HitSearch
from kvtier_workers.vllm.scheduler.lookups import ANSWER_S, Lookups
from kvtier_workers.vllm.scheduler.request import Admission, Promise, RequestChain
from kvtier_workers.vllm.steps import ConnectorStep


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
    admission: Admission
    load: Load
    table: _Table
    keys: set[Key]
    end_told: bool = False


class Loads:
    def __init__(self, store: StoreClient, send: Callable[[m.Lookup], None]) -> None:
        self._store = store
        self.lookups = Lookups(send)
        self._loading: dict[str, _Loading] = {}
        self._unsettled: dict[str, _Loading] = {}  # they have ended, but others cannot hit their leaves yet
        self._ended: dict[str, list[int]] = {}  # with the slots that they load into, for the next step to tell
        self._unfilled: list[int] = []
        self._failed: set[str] = set()

    @property
    def slot_count(self) -> int:
        """That are being loaded into."""
        return sum(len(one.load.slots) for one in self._loading.values())

    def fetch_wait_s(self, now: float) -> float:
        loads = (one.load for one in self._loading.values())
        return max((load.heard_at + ANSWER_S - now for load in loads if not (load.latest or load.ended)), default=0.0)

    def promise(self, chain: RequestChain, device: VllmCache | None, most_tokens: int, now: float) -> Promise | None:
        """None is "ask again". With `device`, the hit may take pages from there that vLLM's own does not."""
        keys, size, start = chain.reusable_keys, chain.block_size, chain.admission.device_blocks
        nothing = Promise(start * size, [])
        if not (chain.admission.may_load and self.lookups.has_asked(chain)):
            return nothing
        if start >= len(keys) and not chain.layout.has_tails:
            return nothing
        if self._are_loading(keys[start : start + 1]):
            return None  # it will find that block on the device, so the prefix is loaded once
        if not (held := self.lookups.answer(chain)):
            return None if self.lookups.is_awaited(chain, now) else nothing
        search = HitSearch(chain, held, device, most_tokens)
        hit, promise = search.plan(())
        pages = None if chain.layout.is_plain else len(promise.pages)
        end = len(keys) * size if pages is None else hit.tokens
        if skip := self._store.load_policy.tiers_to_skip(start * size, end, now, pages):
            skip += (Tier.PEER,) if Tier.HOST in skip else ()  # a peer's blocks come through the host pool
            self._note_points(chain, hit)
            hit, promise = search.plan(skip)
        chain.report.miss_reason = "recompute_faster" if hit.skipped else None
        self._note_points(chain, hit)
        if not chain.admission.preemptions:
            chain.report.unusable = 0 if hit.skipped else hit.unusable_blocks * size
        if chain.layout.has_tails:
            spine_end = hit.tokens // size + hit.unusable_blocks
            if (tail := self.lookups.tail(chain, spine_end, most_tokens, skip, now)) is None:
                return None
            if tail[0] and search.can_load(longer := search.promise(tail[0]), skip):
                promise = dataclasses.replace(longer, tail=tail[1])
                chain.report.unusable = 0
        if not chain.layout.is_plain and self._are_loading(chain.key(d, part) for part, d in promise.pages[-1:]):
            return None
        return promise if promise.pages or promise.tail else nothing

    def begin(self, chain: RequestChain, tables: Any, tokens: int, now: float, *, store_is_up: bool) -> None:
        """vLLM has given the request its `tables`, for so many tokens."""
        promise, parts, end = chain.admission.promise, chain.layout.parts, tokens // chain.block_size
        assert promise

        def page(number: int, depth: int) -> int:
            group = parts[number].group.number
            return page_number(group, tables[group][parts[number].index(depth)].block_id)

        if tokens != promise.tokens:  # vLLM has cut it short
            promise = HitSearch(chain, m.Held(0, b""), None, tokens).promise(end * chain.block_size)
        if not (store_is_up and (chain.keys or promise.tail) and tokens == promise.tokens):  # as at the promise
            self._end(chain, [], [page(*one) for one in promise.pages] or [0])
            return
        first = next((depth for number, depth in promise.pages[:1] if not number), end)
        slots = [page(0, depth) for depth in range(end)]
        table = _Table(
            chain.tenant, now, slots, [Entry(chain.block(depth), slots[depth], now) for depth in range(first)]
        )
        leaves = [LeafSlot(chain.key(depth, number), page(number, depth)) for number, depth in promise.pages if number]
        leaves += [LeafSlot(key, page(number, end)) for number, key in enumerate(promise.tail)]
        gap = None if parts[0].group.kind == "full" else range(chain.admission.device_blocks, first)
        self._store.load(chain, table, keys := chain.keys[first:end], now, leaves=leaves, gap=gap)
        assert chain.load
        all_keys = {*keys, *(leaf.key for leaf in leaves)}
        self._loading[chain.request_id] = _Loading(chain, chain.admission, chain.load, table, all_keys)

    def settled(self, chain: RequestChain) -> None:
        self._unsettled.pop(chain.request_id, None)

    def forget(self, chain: RequestChain, now: float) -> None:
        """The chain has been admitted, or has gone."""
        self.lookups.forget(chain)
        self.settled(chain)
        if loading := self._loading.pop(chain.request_id, None):
            self._store.abandon_load(chain, now)
            if not loading.end_told:
                self._ended[chain.request_id] = loading.load.slots

    def advance(self, now: float) -> None:
        for loading in list(self._loading.values()):
            load, chain = loading.load, loading.chain
            self._store.check_load(chain, now)
            if load.ended and not loading.end_told:
                loading.end_told = True
                self._end(chain, load.slots, load.slots[load.found :])
            if load.done:
                del self._loading[chain.request_id]
                self._close(loading, now)

    def tell_ends(self, step: ConnectorStep, last_load_into: Callable[[list[int]], int | None]) -> None:
        """The step must have all the copies that are queued."""
        step.loaded = {request_id: last_load_into(slots) for request_id, slots in self._ended.items()}
        step.unfilled_slots, step.failed = self._unfilled, self._failed
        self._ended, self._unfilled, self._failed = {}, [], set()

    def _end(self, chain: RequestChain, slots: list[int], unfilled: list[int]) -> None:
        self._ended[chain.request_id] = slots
        if chain.layout.is_plain:
            self._unfilled += unfilled
        elif unfilled:
            self._failed.add(chain.request_id)
            old = chain.admission
            lost = [old.promise.tokens // chain.block_size] if old.promise else []
            chain.admission = Admission(old.preemptions, may_load=False, points=sorted({*old.points, *lost}))

    def _close(self, loading: _Loading, now: float) -> None:
        chain, load, report = loading.chain, loading.load, loading.chain.report
        hit, miss_reason = self._store.end_load(chain, now)
        loading.admission.loaded = loading.table.arrived
        has_failed = chain.admission is not loading.admission
        if not (chain.layout.is_plain or has_failed):
            self._unsettled[chain.request_id] = loading
        if not chain.admission.preemptions:
            if chain.layout.is_plain:
                report.cached = hit.tokens_by_tier(chain.block_size)
            elif not has_failed:
                report.cached = _tokens_by_tier(chain, load, loading.table.arrived)
            report.miss_reason = miss_reason or report.miss_reason
            report.load_s = now - loading.table.used_at

    def _are_loading(self, keys: Iterable[Key]) -> bool:
        loads = [*self._loading.values(), *self._unsettled.values()]
        return any(key in one.keys and one.chain.keys for key in keys for one in loads)

    @staticmethod
    def _note_points(chain: RequestChain, hit: HitPlan) -> None:
        """Where the spine ends, another prompt has parted from this one."""
        if not chain.layout.is_plain:
            spine_end = hit.tokens // chain.block_size + hit.unusable_blocks
            chain.admission.points = [spine_end, *chain.admission.points[:1]]


def _tokens_by_tier(chain: RequestChain, load: Load, arrived: dict[Key, Block]) -> dict[Tier, int]:
    """A block counts under the slowest tier that a page of it has come from."""
    assert chain.admission.promise
    size, tokens = chain.block_size, chain.admission.promise.tokens
    tiers = [Tier.DEVICE] * load.first_depth + [tier for tier, count in load.loaded if tier for _ in range(count)]
    tiers += [Tier.DEVICE] * bool(tokens % size)
    for key, tier in load.leaves.items():
        depth = arrived[key].depth - is_group_page(key) if key in arrived else len(tiers) - 1
        tiers[depth] = max(tiers[depth], tier)
    counts = {tier: tiers.count(tier) * size for tier in Tier}
    counts[tiers[-1]] -= -tokens % size
    return counts
