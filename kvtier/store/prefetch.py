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
    moves = _Moves(store, use, owner)
    if not groups:
        return (yield from moves.bring(keys, [], peer))
    spine, leaves = store.tiers.resumable(list(itertools.takewhile(store.has, keys)), store.has)
    if peer and len(spine) < peer.blocks <= len(keys):
        theirs = leaves_to_resume(groups, keys, peer.blocks)
        done = yield from moves.bring(keys[: peer.blocks], theirs, replace(peer, blocks=peer.blocks + len(theirs)))
        if done.found.total() == peer.blocks:
            return done
    return (yield from moves.bring(spine, leaves, None))


class _Moves:
    """Where blocks were before the prefetch, which may take two fetches."""

    def __init__(self, store: Store, use: Touch, owner: Owner) -> None:
        self._store = store
        self._use = use
        self._owner = owner
        self._lacking: set[Key] = set()
        self._came_from: dict[Key, Tier] = {}

    def bring(self, spine: list[Key], leaves: list[Key], peer: Peer | None) -> Steps[Prefetched]:
        store, use, keys = self._store, self._use, spine + leaves
        host, now = store.tiers.host.directory, use.used_at
        self._lacking.update(key for key in keys if key not in host)
        store.handle(replace(use, keys=use.keys + leaves), now)
        tiers: list[Tier] = []
        with host.needing(keys):
            on_device = yield from store.flush(keys, now)
            if not store.fence.blocks_chain(self._owner, keys):
                tiers = yield from store.fetch_to_host(keys, self._owner, peer, now)
        flushed = dict.fromkeys([*spine[:on_device], *filter(store.device.get, leaves)], Tier.DEVICE)
        came_from = self._came_from = dict(zip(keys, tiers, strict=False)) | flushed | self._came_from

        def find_leaf(group: int, depth: int) -> Tier | None:
            return came_from.get(leaf_key(spine[depth], group))

        hit = plan_hit(len(spine) + 1, 1, [(came_from.get(key), 1) for key in spine], (), store.tiers.groups, find_leaf)
        moved = {stem(key) for key in keys if key in self._lacking and key in host}
        return Prefetched(Counter(hit.blocks), len(moved))
