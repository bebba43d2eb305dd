"""Each tier adds most of its size, and chains that lie across tiers stay right. On the real engine and store."""

import random

import pytest

from kvtier.core.blocks import Peer, Policy, Tier
from kvtier.core.modes import CacheMode
from kvtier.core.purge_target import PurgeTarget
from kvtier.core.steps import at_once
from kvtier.store.peers.handover_choice import choose_handovers
from kvtier.store.peers.messages import ReceiveHandover
from kvtier.store.persist import persist
from tests.workers.rig import BLOCK, Rig, keys_of

DEVICE = 100
BOTH_POLICIES = pytest.mark.parametrize("eviction", ["lru", "adaptive"])
STAGING = {"host": 8, "staging": True}


class CountingRig(Rig):
    writes = 0

    def step_disk(self):
        stored = set(self.stored)
        super().step_disk()
        self.writes += len(self.stored.keys() - stored)


def rig_of(**shape):
    return CountingRig(**{"device": DEVICE, "batch_tokens": 256} | shape)


def prompt(blocks=5):
    return [1] * blocks * BLOCK + [0]


def cached_blocks(rig, salt, blocks=5, **options):
    return sum(rig.ask(prompt(blocks), salt=salt, **options)) // BLOCK


def fill(rig, salts=range(1000, 1060), **options):
    for salt in salts:
        rig.ask(prompt(), salt=salt, **options)


def tiers_of(rig, salt, blocks=5, tenant="t"):
    return [rig.index.tiers_of(key) for key in keys_of(prompt(blocks), salt, tenant)]


@BOTH_POLICIES
@pytest.mark.parametrize(
    "shape",
    [{"host": 50}, STAGING | {"disk": 50}, {"host": 24, "disk": 32}, {"host": 4, "disk": 50}],
    ids=["host", "disk alone", "both", "tiny host"],
)
def test_a_working_set_of_1_3_device_pools_is_served_with_half_a_pool_below(shape, eviction):
    rig, salts = rig_of(eviction=eviction, **shape), range(26)
    fill(rig)
    for _ in range(3):
        fill(rig, salts)
    order = [*salts, *random.Random(0).choices(salts, k=40)]
    assert [cached_blocks(rig, salt) for salt in order] == [5] * len(order)
    rig.assert_nothing_lost()


@BOTH_POLICIES
@pytest.mark.parametrize(("host", "disk"), [(6, 0), (12, 0), (30, 0), (200, 0), (500, 0), (60, 30), (60, 300)])
def test_each_tier_adds_most_of_its_size_to_what_can_be_hit(host, disk, eviction):
    rig = rig_of(host=host, disk=disk, eviction=eviction)
    fill(rig, range((DEVICE + host + disk) // 3))
    keys = {entry.block.key for entry in rig.entries()}
    reachable = [tiers for tiers in map(rig.index.tiers_of, keys) if tiers]
    assert sum(not tiers & Tier.DEVICE and bool(tiers & Tier.HOST) for tiers in reachable) >= host / 2
    assert reachable.count(Tier.DISK) >= disk / 2
    assert len(reachable) >= DEVICE - 1 + 0.5 * (host + disk)


def test_of_chains_that_are_longer_than_a_tier_it_keeps_heads():
    rig = rig_of(host=12, eviction="lru")
    for salt in range(12):
        rig.ask(prompt(33), salt=salt)
    assert sum(rig.index.tiers_of(entry.block.key) == Tier.HOST for entry in rig.host.directory) >= 8


def test_with_room_to_spare_every_block_is_written_through():
    for rig, count in (rig_of(host=50, disk=50), 6), (rig_of(host=400, disk=2000), 100):
        fill(rig, range(count))
        assert tiers_of(rig, count - 1) == [Tier.DEVICE | Tier.HOST | Tier.DISK] * 5


def test_eviction_does_not_wait_for_a_spill():
    rig = rig_of(host=50)
    fill(rig)
    rig.step_copier = lambda: None
    for salt in range(10):
        request_id = rig.submit(prompt(), salt=salt)
        for _ in ("the fetch, which misses", "the prefill"):
            rig.step_engine()
            rig.step_service()
        assert request_id in rig.finished
    assert rig.copies


def test_a_hit_gets_its_first_token_before_the_spills_that_it_causes():
    rig = rig_of(host=50)
    fill(rig, range(60))
    request_id, spills = rig.submit(prompt(), salt=37), []
    to_host = rig.to_host
    rig.to_host = lambda *slots: (spills.append(not rig.engine.scheduler.running), to_host(*slots))[1]
    rig.settle()
    assert rig.reports[request_id].cached[Tier.HOST] == 5 * BLOCK
    assert spills and all(spills)


def test_a_full_disk_gets_no_more_blocks_than_enter_the_device():
    rig = rig_of(host=24, disk=50)
    fill(rig)
    assert rig.writes <= 300
    rig.writes, fresh = 0, 0
    for salt in random.Random(0).choices(range(30), k=100):
        fresh += 5 - rig.ask(prompt(), salt=salt)[0] // BLOCK
    assert 0 < rig.writes <= fresh


def split_chain(**shape):
    """Salt 0 has three blocks on the device alone, and two more that are only below."""
    rig = rig_of(eviction="lru", **shape)
    fill(rig)
    rig.ask(prompt(), salt=0)
    for salt in range(1, 23):
        rig.ask(prompt(3), salt=0)
        rig.ask(prompt(), salt=salt)
    tiers = tiers_of(rig, 0)
    assert tiers[:3] == [Tier.DEVICE] * 3
    assert all(tier and not tier & Tier.DEVICE for tier in tiers[3:])
    return rig


LOWER_TIERS = pytest.mark.parametrize("shape", [{"host": 50}, STAGING | {"disk": 50}], ids=["host", "disk"])


@LOWER_TIERS
def test_a_purge_by_prefix_traces_tails_to_heads_on_the_device(shape):
    rig, by_prefix = split_chain(**shape), {"key_tenants": frozenset(["t"])}
    rig.do(rig.purger.purge(PurgeTarget(keys=frozenset(keys_of(prompt(), 22)[:1]), **by_prefix)))
    assert all(tiers_of(rig, 0))
    rig.do(rig.purger.purge(PurgeTarget(keys=frozenset(keys_of(prompt(), 0)[:1]), **by_prefix)))
    assert not {entry.block.key for entry in rig.entries()} & set(keys_of(prompt(), 0))


@LOWER_TIERS
def test_a_peer_gets_a_chain_whose_head_is_on_the_device_alone(shape):
    source, rig = split_chain(**shape), rig_of()
    rig.wire.peers["source"] = source
    request_id = rig.submit(prompt(), peer=Peer("source", 5))
    while request_id not in rig.finished:
        rig.turn()
        source.turn()
    assert rig.reports[request_id].cached[Tier.PEER] == 5 * BLOCK
    source.settle()
    source.assert_nothing_lost()


def test_a_hand_over_begins_with_what_the_device_alone_holds():
    source, rig = split_chain(host=50), rig_of(host=200)
    rig.wire.peers["source"] = source
    (handovers,) = at_once(choose_handovers(source.store.tiers, source.store.device, 1, 8, source.now))
    rig.store.handle_peer(ReceiveHandover(0, "source", handovers, 60), rig.now)
    while not rig.wire.received:
        rig.turn()
        source.turn()
    assert (cached_blocks(rig, 0), cached_blocks(rig, 22)) == (3, 5)


@LOWER_TIERS
@pytest.mark.parametrize("by_pin", [False, True])
def test_a_full_tier_still_takes_what_is_retained_or_pinned(shape, by_pin):
    rig = split_chain(**shape)
    if by_pin:
        assert rig.do(rig.pinner.pin("t", keys_of(prompt()), rig.now + 600, rig.now)).blocks.total() == 5
    else:
        rig.ask(prompt(), retention=((5, 600.0),))
    fill(rig, range(2000, 2060))
    assert cached_blocks(rig, 0) == 5


def test_no_spill_takes_to_disk_what_must_stay_in_memory():
    source, rig = rig_of(host=400), rig_of(host=24, disk=50)
    source.ask(prompt())
    rig.wire.peers["source"] = source
    rig.ask(prompt(), peer=Peer("source", 5, writes=False), mode=CacheMode.READ_ONLY)
    assert all(tiers_of(rig, 0))
    fill(rig, range(1, 30), tenant="private", policy=Policy(memory_only=True))
    fill(rig, range(1, 30))
    assert rig.stored
    assert {block.owner.tenant for block, _ in rig.stored.values()} == {"t"}
    assert not {key for _, key in rig.stored} & set(keys_of(prompt()))


@BOTH_POLICIES
@pytest.mark.parametrize("shape", [{"host": 24}, STAGING], ids=["host", "no host"])
def test_a_stop_leaves_the_hottest_chains_on_a_small_disk(shape, eviction):
    rig = rig_of(disk=50, eviction=eviction, **shape)
    fill(rig)
    fill(rig, range(20))
    assert not any(tiers & Tier.DISK for tiers in tiers_of(rig, 19))
    rig.do(persist(rig.store, with_device=True))
    rig.assert_nothing_lost()
    restarted = rig_of(disk=0, eviction=eviction, **shape)
    restarted.stored, restarted.disk_blocks = rig.stored, 50
    restarted.open_disk()
    restarted.settle()
    assert [tiers_of(restarted, salt) for salt in range(11, 20)] == [[Tier.DISK] * 5] * 9
    assert cached_blocks(restarted, 19) == 5
