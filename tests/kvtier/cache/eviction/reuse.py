"""Seeded traffic with known patterns of reuse, and a tier that serves it. A request is a chain of blocks."""

import heapq
import itertools
import random

from kvtier.cache.directory import Lease
from kvtier.cache.pool import Pool
from kvtier.core.blocks import Block, Owner, Tier


def extended(rng, chain, length, tenant="acme"):
    chain, owner = list(chain), Owner(tenant, "g1")
    for _ in range(length):
        chain.append(Block(rng.randbytes(32), chain[-1].key if chain else None, len(chain), owner))
    return chain


def sessions(count, draw, seed=0, tenant="acme"):
    """A session begins at each tick. `draw(rng)` gives its requests, each as (ticks since the last, new blocks)."""
    rng, due, serial = random.Random(seed), [], itertools.count()
    for tick in range(count):
        chain, at = [], tick
        for gap, length in draw(rng):
            heapq.heappush(due, (at := at + gap, next(serial), chain := extended(rng, chain, length, tenant)))
        while due and due[0][0] <= tick:
            yield heapq.heappop(due)[-1]


def returning(length, scan_length, gap):
    """Half of the sessions come back once, after about `gap` ticks. The others are scans."""
    return lambda rng: [(0, length), (gap * rng.uniform(0.5, 1.5), 0)] if rng.random() < 0.5 else [(0, scan_length)]


def memoryless(gap):
    """Conversations whose past says nothing about their future, and that grow less likely to return as they wait."""

    def draw(rng):
        turns = [(0, rng.randint(1, 12))]
        while rng.random() < 0.5:
            turns.append((rng.expovariate(1 / gap), rng.randint(1, 3)))
        return turns

    return draw


class Cache:
    """As a host tier, which may decline blocks."""

    def __init__(self, slot_count, eviction="adaptive", tick_s=1.0):
        self.pool = Pool(Tier.HOST, slot_count, lambda _: None, eviction)
        self.directory = self.pool.directory
        self.now = 0.0
        self._tick_s = tick_s

    def serve(self, chain):
        """The blocks that were hit."""
        self.now += self._tick_s
        tenant, keys = chain[0].owner.tenant, [block.key for block in chain]
        self.directory.use(tenant, keys, self.now)
        lease = Lease(self.directory, self.directory.match(keys))
        hits = len(lease.entries)
        for block in chain[hits:]:
            if not self.pool.has_room_for(tenant) or (not self.pool.free and self.directory.declines(block, self.now)):
                break
            lease.add(self.pool.publish(block, self.pool.take(tenant), self.now))
        lease.release()
        return hits

    def hit_rate(self, chains):
        chains = list(chains)
        return sum(map(self.serve, chains)) / sum(map(len, chains))
