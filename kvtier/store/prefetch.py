"""Bringing a chain into the host pool, with no request that waits for it."""

from collections import Counter
from dataclasses import dataclass

from kvtier.cache.pool import Pool
from kvtier.core.blocks import Owner, Tier
from kvtier.core.steps import Steps
from kvtier.store import messages as m
from kvtier.store.store import Store


@dataclass(frozen=True, slots=True)
class Prefetched:
    found: Counter[Tier]  # each block in the fastest tier that had it
    moved_blocks: int


def prefetch_to_host(store: Store, host: Pool, use: m.Touch, owner: Owner, peer: m.Peer | None) -> Steps[Prefetched]:
    keys, now = use.keys[: host.slot_count], use.used_at
    lacking = [key for key in keys if key not in host.directory]
    store.handle(use, now)
    tiers: list[Tier] = []
    with host.directory.needing(keys):
        on_device = yield from store.flush(keys, now)
        if not store.bars.bar_chain(owner, keys):
            tiers = yield from store.gather(keys, owner, peer, now)
    found = Counter([Tier.DEVICE] * on_device + tiers[on_device:])
    return Prefetched(found, sum(key in host.directory for key in lacking))
