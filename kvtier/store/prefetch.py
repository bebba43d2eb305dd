"""Bringing a chain into the host pool, with no request that waits for it."""

import bisect
import itertools
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from kvtier.cache.hit_plan import plan_hit
from kvtier.cache.leaves import stem
from kvtier.core.blocks import Owner, Peer, Tier
from kvtier.core.groups import leaf_key, leaves_to_resume, pages_to_resume
from kvtier.core.keys import Key
from kvtier.core.steps import Steps
from kvtier.store.messages import Touch
from kvtier.store.store import Store


@dataclass(frozen=True, slots=True)
class Prefetched:
    found: Counter[Tier]  # each block in the fastest tier that had it; with groups, that had all its pages
    moved_blocks: int


def prefetch_to_host(store: Store, use: Touch, owner: Owner, peer: Peer | None) -> Steps[Prefetched]:
    """With groups of layers it brings the deepest point that can be resumed, and no KV beyond that."""
    host, groups = store.tiers.host, store.tiers.groups
    ends = range(1, len(use.keys) + 1)
    keys = use.keys[
        : bisect.bisect_right(ends, host.slot_count, key=lambda end: end + len(pages_to_resume(groups, end)))
    ]
    if not groups:
        return (yield from _bring(store, use, owner, keys, [], peer))
    spine, leaves = store.tiers.resumable(list(itertools.takewhile(store.has, keys)), store.has)
    if peer and len(spine) < peer.blocks <= len(keys):
        theirs = leaves_to_resume(groups, keys, peer.blocks)
        whole = replace(peer, blocks=peer.blocks + len(theirs))
        if (done := (yield from _bring(store, use, owner, keys[: peer.blocks], theirs, whole))).found.total():
            return done
    return (yield from _bring(store, use, owner, spine, leaves, None))


def _bring(
    store: Store, use: Touch, owner: Owner, spine: list[Key], leaves: list[Key], peer: Peer | None
) -> Steps[Prefetched]:
    host, keys, now = store.tiers.host.directory, spine + leaves, use.used_at
    lacking = [key for key in keys if key not in host]
    store.handle(replace(use, keys=use.keys + leaves), now)
    tiers: list[Tier] = []
    with host.needing(keys):
        on_device = yield from store.flush(keys, now)
        if not store.fence.blocks_chain(owner, keys):
            tiers = yield from store.fetch_to_host(keys, owner, peer, now)
    came_from = dict(zip(keys, tiers, strict=False))
    came_from |= dict.fromkeys([*spine[:on_device], *filter(store.device.get, leaves)], Tier.DEVICE)

    def find_leaf(group: int, depth: int) -> Tier | None:
        return came_from.get(leaf_key(spine[depth], group))

    hit = plan_hit(len(spine) + 1, 1, [(came_from.get(key), 1) for key in spine], (), store.tiers.groups, find_leaf)
    return Prefetched(Counter(hit.blocks), len({stem(key) for key in lacking if key in host}))
