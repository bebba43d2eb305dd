"""Blocks on their way down from the device. An offer that finds no slot in time is declined."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvtier.cache.entry import Entry
from kvtier.core.blocks import Block
from kvtier.core.groups import is_group_page
from kvtier.core.keys import Key
from kvtier.core.steps import Steps, outlast
from kvtier.store import messages as m
from kvtier.store.local_tiers import LocalTiers
from kvtier.store.overlap import TierOverlap

OFFER_WAIT_S = 2.0


class SlotLeases:
    """Host slots that are with the engine, and what to do on their return."""

    def __init__(self) -> None:
        self._on_return: dict[int, Callable[[], None]] = {}
        self._ids = itertools.count()

    def __len__(self) -> int:
        return len(self._on_return)

    def grant(self, on_return: Callable[[], None]) -> int:
        lease_id = next(self._ids)
        self._on_return[lease_id] = on_return
        return lease_id

    def release(self, lease_id: int) -> None:
        self._on_return.pop(lease_id)()


@dataclass(slots=True)
class _Offered:
    offer: m.Offer
    deadline: float
    next_index: int = 0


class Offers:
    def __init__(
        self, tiers: LocalTiers, overlap: TierOverlap, leases: SlotLeases, send: Callable[[m.Grant], None]
    ) -> None:
        self._tiers = tiers
        self._host = tiers.host
        self._disk = tiers.disk
        self._overlap = overlap
        self._leases = leases
        self._send = send
        self._offers: dict[int, _Offered] = {}
        self._filling: dict[Key, float] = {}  # blocks that the engine is copying in, and for how long to retain each

    def __len__(self) -> int:
        return len(self._offers)

    def begin(self, offer: m.Offer, now: float) -> None:
        self._offers[offer.offer_id] = _Offered(offer, now + OFFER_WAIT_S)
        if self._tiers.groups and any(offer.ttls_s):
            self._tiers.retain_leaves([block.key for block in offer.blocks], offer.ttls_s)

    def hurry(self, offer_id: int) -> None:
        if offered := self._offers.get(offer_id):
            offered.deadline = -math.inf

    def outlast(self) -> Steps[None]:
        yield from outlast(self._offers.keys)
        yield from outlast(self._filling.keys)

    def advance(self, now: float) -> None:
        """In order, so that a chain's head gets a slot before its tail. Only an offer that is due passes another."""
        blocked = False
        for offer_id, offered in list(self._offers.items()):
            if blocked and now <= offered.deadline:
                continue
            if self._advance(offered, now):
                del self._offers[offer_id]
            else:
                blocked = True

    def _advance(self, offered: _Offered, now: float) -> bool:
        """Grant what can be granted, and say whether the offer is settled."""
        offer = offered.offer
        indexes, slots = [], []
        last = True
        for index in range(offered.next_index, len(offer.blocks)):
            block, ttl_s = offer.blocks[index], offer.ttls_s[index]
            if entry := self._host.directory.get(block.key):
                self._tiers.write_through(entry, ttl_s)
            elif not offer.spill and (entry := self._disk.directory.get(block.key)):
                self._disk.retentions.keep(entry, ttl_s)
            elif block.key in self._filling:
                self._filling[block.key] = max(self._filling[block.key], ttl_s)
            elif self._wants(block, offer.used_at, retained=bool(ttl_s)):
                tenant, is_due = block.owner.tenant, now > offered.deadline
                if (not is_due and self._overlap.is_host_spilling(tenant)) or not self._host.has_room_for(tenant):
                    offered.next_index, last = index, is_due
                    break
                if offer.spill:  # the device may evict it before the store hears that it has arrived
                    self._host.directory.expect(block, offer.used_at)
                indexes.append(index)
                slots.append(self._host.take(tenant))
                self._filling[block.key] = ttl_s
        if indexes or last:
            blocks = [offer.blocks[index] for index in indexes]
            sources = [self._overlap.device.get(block.key) for block in blocks]  # they may be gone by the release
            lease_id = self._leases.grant(partial(self._filled, blocks, sources, slots, offer)) if indexes else None
            self._send(m.Grant(offer.offer_id, lease_id, indexes, slots, last, self._overlap.device_spill_blocks))
        return last

    def _wants(self, block: Block, used_at: float, *, retained: bool) -> bool:
        disk, host = self._disk, self._host
        for_disk = not block.memory_only and disk.takes(block.owner.tenant) and block.key not in disk.directory
        if for_disk and not disk.space.declines(block, used_at, retained=retained):
            return True  # the way there leads through the host pool
        if self._tiers.staging:
            return host.directory.is_needed(block.key)
        return bool(host.free) or not host.directory.declines(block, used_at, retained=retained)

    def _filled(self, blocks: list[Block], sources: list[Entry | None], slots: list[int], offer: m.Offer) -> None:
        for block, source, slot in zip(blocks, sources, slots, strict=True):
            entry = self._host.publish(block, slot, offer.used_at)
            if source:
                entry.hits = max(entry.hits, source.hits)
                if not source.block.memory_only:  # a later offer may have lifted the mark
                    entry.allow_disk()
            if is_group_page(block.key) and block.parent and (parent := self._overlap.device.get(block.parent)):
                entry.hits = max(entry.hits, parent.hits)  # KV that is worth a place on disk is so only with its state
            self._tiers.write_through(entry, self._filling.pop(block.key))
