"""Loads that are all or nothing, because the model has groups of layers. The store's part is scripted."""

import math

import pytest

from kvtier.cache.pool import Pool
from kvtier.core.blocks import Owner, Tier
from kvtier.core.costs import Meters
from kvtier.core.groups import STATE, leaves_to_resume
from kvtier.store import messages as m
from kvtier_workers.bridge.request import CacheRequest
from kvtier_workers.bridge.store_client import StoreClient
from kvtier_workers.bridge.transfers import LeafSlot
from kvtier_workers.engine.device_cache import PoolCache
from kvtier_workers.messages import CacheParams
from tests.chains import chain

BLOCK, BLOCKS, GROUPS = 10, 100, (STATE, STATE)
PREFILL_S = 10.0
ALLOWANCE_S = 0.05 * PREFILL_S


class Request(CacheRequest):
    token_count = BLOCKS * BLOCK + 1


class Engine:
    """It is also the request's table, and a copier whose copies take no time."""

    tenant, used_at, slots = "acme", 0.0, list(range(BLOCKS))

    def __init__(self, retention=()):
        self.now, self.sent, self.sealed = 0.0, [], []
        self.pool = Pool(Tier.DEVICE, 2 * BLOCKS, lambda _: None)
        meters = Meters(0.0)
        meters.add_step(PREFILL_S, [(0, BLOCKS * BLOCK)])
        self.client = StoreClient(PoolCache(self.pool.directory), self, self.sent.append, meters, BLOCK)
        self.request = Request("r", CacheParams(b"", Owner("acme", "g1"), 0.0, retention=retention), BLOCK, GROUPS)
        self.request.keys = [block.key for block in chain("a", BLOCKS)]

    def to_device(self, host_slots, device_slots):
        return self

    def query(self):
        return True

    def seal(self, block):
        """Nothing is shared."""

    def has(self, blocks, snapshot_at):
        spine = [self.request.block(depth) for depth in range(blocks)]
        leaves = [self.request.block(snapshot_at - 1, group) for group in (1, 2)] if snapshot_at else []
        entries = [self.pool.publish(block, self.pool.take("acme"), 0.0) for block in spine + leaves]
        self.sealed = entries[:blocks]

    def load(self, page_s, tier=lambda _: Tier.DISK):
        """`page_s` gives the wait for each page. Returns the time to the first token, over that of a miss."""
        client, request, began_at, first = self.client, self.request, self.now, len(self.sealed)
        leaves = [LeafSlot(key, 0) for key in leaves_to_resume(GROUPS, request.keys, BLOCKS)]
        client.load(request, self, request.keys[first:], self.now, leaves=leaves)
        pages = [request.block(depth) for depth in range(first, BLOCKS)]
        pages += [request.block(BLOCKS - 1, group) for group in (1, 2)]
        fetch_id = request.load.fetch_id
        client.handle(m.Found(fetch_id, None, [], [], [], last=False, waits_for=Tier.DISK), self.now)
        for index, block in enumerate(pages):
            if (left_s := client.load_policy.time_to_deadline_s(self.now)) < page_s(index):
                self.now += left_s + 1e-6
                client.check_load(request, self.now)
                break
            self.now += page_s(index)
            state = (block is pages[-1], {Tier.DISK: self.now - began_at}, Tier.DISK)
            client.handle(m.Found(fetch_id, index, [block], [0], [tier(index)], *state), self.now)
            client.transfers.copy()
            client.transfers.poll()
        hit, self.reason = client.end_load(request, self.now)
        return (self.now - began_at) / PREFILL_S + 1 - hit.tokens / (BLOCKS * BLOCK)


def steady(slowness):
    return lambda _: slowness * PREFILL_S / (BLOCKS + 2)


@pytest.mark.parametrize("slowness", [0.02, 0.5, 0.9, 1.0, 1.04, 1.1, 1.3, 3, 50, math.inf])
def test_a_steady_disk_is_used_if_it_is_faster_and_costs_the_allowance_if_not(slowness):
    assert Engine().load(steady(slowness)) <= min(slowness + 1e-6, 1.06)


@pytest.mark.parametrize("slowness", [10, math.inf])
def test_a_fast_disk_that_turns_slow_midway_costs_little_more_than_two_allowances(slowness):
    engine = Engine()
    assert 1 < engine.load(lambda index: steady(0.02 if index < 50 else slowness)(index)) <= 1.14
    assert engine.reason == "recompute_faster"


def test_a_fast_disk_is_not_given_up_for_a_pause():
    assert Engine().load(lambda index: 1.5 * ALLOWANCE_S if index == 70 else 0.001) < 0.1


def test_pages_from_the_host_earn_a_slow_disk_no_time():
    ratio = Engine().load(lambda index: 0.0 if index < 50 else 0.25, lambda i: Tier.HOST if i < 50 else Tier.DISK)
    assert ratio <= 1.07


def test_a_snapshot_alone_is_worth_the_prefill_since_the_devices_own():
    far, near = Engine(), Engine()
    far.has(BLOCKS, snapshot_at=0)
    near.has(BLOCKS, snapshot_at=BLOCKS - 1)
    for _ in range(3):
        assert far.load(lambda _: 0.4) == pytest.approx(0.08)
        near.load(lambda _: 0.4)
    assert (far.reason, near.reason) == (None, "recompute_faster")
    assert not far.client.load_policy.tiers_to_skip(0, BLOCKS * BLOCK, far.now, pages=2)
    assert near.client.load_policy.tiers_to_skip(990, 1000, near.now, pages=6) == (Tier.DISK,)
    assert not near.client.load_policy.tiers_to_skip(0, 1000, near.now, pages=6)


def test_a_flush_offers_leaves_beyond_a_gap_and_counts_the_spine():
    engine = Engine()
    engine.has(5, snapshot_at=4)
    keys = engine.request.keys
    engine.client.handle(m.Flush(0, keys + leaves_to_resume(GROUPS, keys, 9) + leaves_to_resume(GROUPS, keys, 4), 0), 0)
    offer, done = engine.sent
    assert [block.key for block in offer.blocks] == keys[:5] + leaves_to_resume(GROUPS, keys, 4) and done.blocks == 5


def test_a_request_uses_the_snapshots_at_the_breakpoints_that_it_passes():
    engine = Engine(retention=((7, 300.0), (90, 300.0)))
    keys = engine.request.keys
    engine.client.touch(engine.request, 0.0, resumed := leaves_to_resume(GROUPS, keys, 50))
    assert engine.sent[0].keys == keys + resumed + leaves_to_resume(GROUPS, keys, 7)
