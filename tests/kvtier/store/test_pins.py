"""Pins and prefetches."""

import pytest

from kvtier.core.blocks import Owner, Peer, Policy, Tier
from kvtier.core.modes import CacheMode
from kvtier.store.messages import Touch
from kvtier.store.prefetch import prefetch_to_host
from tests.kvtier.store.peers.test_handover import SHAPE, prompt
from tests.workers.rig import BLOCK, Rig, keys_of

SMALL = {"device": 12, "host": 20, "disk": 20, "batch_tokens": 64}


def pin(rig, tokens, ttl_s=100.0, tenant="t"):
    return rig.do(rig.pinner.pin(tenant, keys_of(tokens), rig.now + ttl_s, rig.now))


def unpin(rig, tokens=()):
    return rig.do(rig.pinner.unpin("t", keys_of(tokens))).blocks.total()


def flood(rig):
    for salt in range(1, 9):
        rig.ask(prompt(8), salt=salt)


def wait(rig, seconds):
    rig.now += seconds
    rig.settle()


@pytest.mark.parametrize(("shape", "tier"), [({}, Tier.DISK), ({"disk": 0}, Tier.HOST), ({"staging": True}, Tier.DISK)])
def test_a_pin_holds_through_a_flood_until_a_deadline_that_hits_do_not_renew(shape, tier):
    rig = Rig(**SMALL | shape)
    rig.submit(prompt(3))
    while not rig.entries():  # until its blocks are on the device, and only there
        rig.turn()
    assert pin(rig, prompt(4)).blocks == {tier: 3}
    assert pin(rig, prompt(3), ttl_s=1).blocks == {tier: 3} and not pin(rig, prompt(3), tenant="other").blocks
    wait(rig, 90)
    flood(rig)
    assert sum(rig.ask(prompt(3))) == 3 * BLOCK
    wait(rig, 11)
    rig.assert_nothing_lost()


def test_a_pin_outlasts_a_restart_of_the_disk_and_so_does_its_end():
    rig = Rig(**SMALL)
    rig.ask(prompt(3), retention=((3, 10.0),))
    pin(rig, prompt(3))
    wait(rig, 9)
    rig.ask(prompt(3))
    rig.crash_disk()
    wait(rig, 50)
    assert rig.pinner.blocks == unpin(rig) == 3
    rig.crash_disk()
    rig.assert_nothing_lost()


def test_pins_take_a_fifth_of_a_tier_and_the_maximum_age_ends_them():
    rig = Rig(**SMALL)
    rig.ask(prompt(6), policy=Policy(max_age_s=10))
    pinned = pin(rig, prompt(6))
    assert (pinned.blocks, pinned.full) == ({Tier.DISK: 4}, Tier.DISK)
    wait(rig, 11)
    assert not (rig.pinner.blocks or rig.entries())


def test_unpinning_spares_the_start_that_another_pinned_prompt_needs():
    rig, (a, b) = Rig(**SHAPE), (prompt(2, [token] * 3 * BLOCK) for token in (2, 3))
    for tokens in (a, b):
        rig.ask(tokens)
        pin(rig, tokens)
    assert [unpin(rig, a), unpin(rig, a), unpin(rig, b)] == [3, 0, 5]


def test_a_memory_only_tenant_is_pinned_on_the_host_or_not_at_all():
    rig, staged = Rig(**SMALL), Rig(**SMALL, staging=True)
    for worker in (rig, staged):
        worker.ask(prompt(3), policy=Policy(memory_only=True))
    assert pin(rig, prompt(3)).blocks == {Tier.HOST: 3} and not rig.stored
    assert not staged.pinner.can_hold("t")


@pytest.mark.parametrize("tier", ["host", "device"])
def test_a_prefetch_takes_from_the_disk_and_a_peer_and_computes_nothing(tier):
    source, rig = Rig(**SHAPE), Rig(**SMALL | {"disk": 200})
    source.ask(prompt(5))
    rig.ask(prompt(2))
    flood(rig)
    rig.wire.peers["source"], peer, steps = source, Peer("source", 5), len(rig.batches)
    if tier == "host":
        use = Touch(keys_of(prompt(7)), rig.now, "t", Policy())
        done = rig.do(prefetch_to_host(rig.store, use, Owner("t", ""), peer))
        assert (done.found, done.moved_blocks) == ({Tier.DISK: 2, Tier.PEER: 3}, 5)
    else:
        rig.submit(prompt(7), load_only=True, mode=CacheMode.READ_ONLY, peer=peer)
        rig.settle()
    assert len(rig.batches) == steps
    assert rig.ask(prompt(7)) == ((0, 5 * BLOCK, 0) if tier == "host" else (5 * BLOCK, 0, 0))
    rig.assert_nothing_lost()
