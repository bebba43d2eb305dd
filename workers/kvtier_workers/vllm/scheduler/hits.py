"""What to load for a request, given what is on the device and what the store has said.

vLLM's own hit ends where all groups are on the device. But it evicts a snapshot long before the spine, and an
exclusive host does not take what the device has. So a hit may also take pages from the device past that end:

    spine       device ─ device ─ device ─ host ─ host ─ host
    snapshots      device                        disk
                     ▲ vLLM's own hit              ▲ ours
"""

import itertools
from collections.abc import Iterator
from typing import Any

from kvtier.cache.hit_plan import HitPlan, Span, plan_hit
from kvtier.core.blocks import Tier
from kvtier_workers import messages as m
from kvtier_workers.vllm.pages import group_and_slot
from kvtier_workers.vllm.scheduler.device_cache import VllmCache
from kvtier_workers.vllm.scheduler.request import Promise, RequestChain


class HitSearch:
    """For one request at one moment. Without `device`, only vLLM's own hit comes from there."""

    def __init__(self, chain: RequestChain, held: m.Held, device: VllmCache | None, most_tokens: int) -> None:
        self._chain, self._layout = chain, chain.layout
        self._held = held
        self._device = device
        self._most_tokens = most_tokens
        self._start = chain.admission.device_blocks
        self._at_peer = chain.params.peer.blocks if chain.params.peer else 0

    def plan(self, skip: tuple[Tier, ...]) -> tuple[HitPlan, Promise]:
        """vLLM takes only the start of a group's table from the device, so a page there past a gap is of no use."""
        promise = self.promise((hit := self._plan(skip, len(self._chain.keys), recent=True)).tokens)
        if self._device and not self.can_load(promise, skip):
            promise = self.promise((hit := self._plan(skip, self._device_run(), recent=False)).tokens)
        return hit, promise

    def can_load(self, promise: Promise, skip: tuple[Tier, ...]) -> bool:
        return all((tier := self._below(*page)) and tier not in skip for page in promise.pages)

    def promise(self, tokens: int) -> Promise:
        parts, (end, rest) = self._layout.parts, divmod(tokens, self._layout.block_size)
        needed = [
            (number, depth)
            for number, part in enumerate(parts)
            if not (rest and part.group.kind == "state")  # the partial block has that
            for depth in range(max(self._layout.first_held(number, end), self._start), end)
        ]
        on_device, gaps = {}, set()
        for number, depth in sorted(needed, key=lambda page: parts[page[0]].index(page[1])) if self._device else ():
            if (group := parts[number].group.number) not in gaps and (slot := self._slot(number, depth)):
                on_device[number, depth] = slot
            else:
                gaps.add(group)
        return Promise(tokens, [page for page in needed if page not in on_device], on_device)

    def _plan(self, skip: tuple[Tier, ...], device_end: int, *, recent: bool) -> HitPlan:
        """It counts on the device's pages up to `device_end`; and only if `recent`, on those of windows and states."""
        chain = self._chain

        def find(number: int, depth: int) -> Tier | None:
            counts = self._device and depth < device_end and (recent or chain.layout.parts[number].group.kind == "full")
            return (
                Tier.DEVICE
                if depth < self._start or (counts and self._slot(number, depth))
                else self._below(number, depth)
            )

        spine: Iterator[Span] = ((find(0, depth), 1) for depth in range(self._start, len(chain.reusable_keys)))
        present = itertools.chain([(Tier.DEVICE, self._start)], spine)
        return plan_hit(self._most_tokens + 1, chain.block_size, present, skip, chain.groups, find)

    def _device_run(self) -> int:
        """Where the device first lacks a page of full attention."""
        full = [number for number, part in enumerate(self._layout.parts) if part.group.kind == "full"]
        depths = range(self._start, len(self._chain.keys))
        return next((depth for depth in depths if not all(self._slot(number, depth) for number in full)), depths.stop)

    def _slot(self, number: int, depth: int) -> int:
        """0, which is vLLM's null block, if the page is not on the device."""
        found = self._device.match([self._chain.key(depth, number)]) if self._device else []
        return group_and_slot(found[0].slot)[1] if found else 0

    def _below(self, number: int, depth: int) -> Tier | None:
        """A peer is thought to have what it takes to resume where the router said."""
        if number:
            tier = self._held.leaves.get(self._chain.key(depth, number))
        else:
            tier = Tier(bits) if depth < len(self._held.tiers) and (bits := self._held.tiers[depth]) else None
        if not tier and self._layout.parts[number].rule.first_needed(self._at_peer) <= depth < self._at_peer:
            return Tier.PEER
        return tier


def device_tables(chain: RequestChain, promise: Promise, own: Any, pool: Any) -> tuple[list[Any], ...]:
    """For each vLLM group, the start of the request's table: that of vLLM's `own` hit, and our pages after it."""
    layout = chain.layout
    start_tokens = chain.admission.device_blocks * layout.block_size
    tables = [
        list(table[: start_tokens // group.page_tokens]) for table, group in zip(own, layout.vllm_groups, strict=True)
    ]
    for (number, depth), slot in promise.on_device.items():
        part = layout.parts[number]
        table = tables[part.group.number]
        table += [pool.null_block] * (part.index(depth) - len(table))
        table.append(pool.blocks[slot])
    return tuple(tables)
