"""What a draining worker gives, and what its peers take."""

import pytest

from kvtier.core.blocks import Policy, Tier
from kvtier.core.groups import is_partial
from kvtier.core.steps import at_once
from kvtier.store.overlap import DeviceView
from kvtier.store.peers.handover_choice import choose_handovers
from kvtier.store.peers.messages import ReceiveHandover
from tests.workers.rig import BLOCK, Rig, keys_of

SHAPE = {"device": 100, "host": 200, "disk": 400, "batch_tokens": 256}


def prompt(blocks, tail=()):
    return [1] * blocks * BLOCK + [*tail, 0]


def steps_of(rig, peers=1, blocks=1000):
    return choose_handovers(rig.store.tiers, DeviceView(), peers, blocks, rig.now)


def handovers_of(rig, **options):
    return at_once(steps_of(rig, **options))


def hand_over(source, receiver, handovers=None):
    receiver.wire.peers["source"] = source
    receiver.store.handle_peer(ReceiveHandover(0, "source", handovers or handovers_of(source)[0], 60), receiver.now)
    receiver.step_service()
    receiver.settle()
    return receiver.wire.received.pop().blocks


def test_retained_chains_go_first_then_those_that_were_hit_then_the_recent_and_the_last_keeps_its_head():
    rig = Rig(**SHAPE)
    rig.ask(prompt(4), tenant="retained", retention=((4, 600.0),))
    for tenant in ("hit", "hit", "old", "recent"):
        rig.ask(prompt(4), tenant=tenant)
    (handovers,) = handovers_of(rig, blocks=10)
    assert [(g.tenant, g.depth, len(g.keys)) for g in handovers] == [
        ("retained", 0, 4),
        ("hit", 0, 4),
        ("recent", 0, 2),
    ]


def test_chains_with_a_shared_head_are_spread_and_each_peer_can_hit_its_own():
    source, tails = Rig(**SHAPE), [[token] * 10 * BLOCK for token in range(2, 6)]
    for tail in tails:
        source.ask(prompt(2, tail))
    hit = []
    for handovers in handovers_of(source, peers=2):
        receiver = Rig(**SHAPE)
        assert hand_over(source, receiver, handovers) == 22
        hit += [tail for tail in tails if sum(receiver.ask(prompt(2, tail))) == 12 * BLOCK]
        receiver.assert_nothing_lost()
    assert sorted(hit) == tails


def test_the_partial_blocks_of_earlier_turns_join_their_chain_and_take_no_run():
    source, turns = Rig(**SHAPE), [prompt(blocks, [2, 2]) for blocks in (3, 5, 7)]
    for tokens in turns:
        source.ask(tokens)
    (runs,) = handovers_of(source)
    assert not any(is_partial(run.keys[0]) for run in runs)
    hand_over(source, receiver := Rig(**SHAPE), runs)
    assert [sum(receiver.ask(tokens)) for tokens in turns] == [len(tokens) - 1 for tokens in turns]


def test_the_choice_is_made_in_steps_between_which_blocks_come_and_go(monkeypatch):
    monkeypatch.setattr("kvtier.store.peers.handover_choice.STEP_BLOCKS", 4)
    rig = Rig(**SHAPE | {"disk": 0, "host": 24})
    for tenant in ("gone", "kept"):
        rig.ask(prompt(10), tenant=tenant)
    steps = steps_of(rig)
    assert next(steps) is next(steps) is None
    for entry in [entry for entry in rig.host.directory if entry.tenant == "gone"]:
        rig.host.directory.remove(entry, 1)
    rig.ask(prompt(3), tenant="new")
    assert [(handover.tenant, len(handover.keys)) for handover in at_once(steps)[0]] == [("kept", 10)]


def test_blocks_whose_ancestor_is_gone_are_not_given():
    rig = Rig(**SHAPE | {"disk": 0, "host": 6})
    rig.ask(prompt(6))
    (head,) = [entry for entry in rig.host.directory if entry.block.depth == 2]
    rig.host.directory.remove(head, 1)
    assert [len(handover.keys) for handover in handovers_of(rig)[0]] == [2]


@pytest.mark.parametrize("shape", [{}, {"host": 2, "staging": True}])
def test_a_receiver_skips_what_it_holds(shape):
    source, receiver = Rig(**SHAPE | shape), Rig(**SHAPE | shape)
    source.ask(prompt(50))
    receiver.ask(prompt(10))
    assert hand_over(source, receiver) == 40
    assert sum(receiver.ask(prompt(50))) == 50 * BLOCK
    receiver.assert_nothing_lost()


@pytest.mark.parametrize("shape", [{"host": 40, "disk": 0}, {"host": 4, "disk": 40, "staging": True}])
def test_a_full_receiver_gives_up_a_quarter_of_its_cache_at_most(shape):
    source, receiver = Rig(**SHAPE), Rig(**SHAPE | shape)
    source.ask(prompt(80))
    receiver.ask(prompt(40), salt=1)
    tier = receiver.disk.directory if shape["disk"] else receiver.host.directory
    own = {entry.block.key for entry in tier}
    assert hand_over(source, receiver) == 10
    assert sum(key in tier for key in own) >= 30


def test_memory_only_blocks_stay_off_the_disk_of_a_receiver_that_has_not_met_their_owner():
    source, receiver = Rig(**SHAPE), Rig(**SHAPE)
    source.ask(prompt(5), policy=Policy(memory_only=True))
    assert hand_over(source, receiver) == 5 and not receiver.stored


def test_a_receiver_stops_at_a_failure_and_takes_nothing_while_it_drains():
    source, receiver = Rig(**SHAPE), Rig(**SHAPE)
    source.ask(prompt(90))
    receiver.wire.failure_rate = 1.0
    assert hand_over(source, receiver) == 0 and len(receiver.wire.fetches) == 2
    receiver.wire.failure_rate = 0.0
    receiver.store.refuse_handovers()
    assert hand_over(source, receiver) == 0
    receiver.assert_nothing_lost()


def wait(rig, seconds):
    rig.now += seconds
    rig.settle()


def pin(rig, blocks, seconds):
    rig.do(rig.pinner.pin("t", keys_of(prompt(blocks)), rig.now + seconds, rig.now))


def held_depths(directory):
    return sorted(entry.block.depth for entry in directory if entry.holders)


def test_pinned_chains_go_before_retained_ones():
    rig = Rig(**SHAPE)
    rig.ask(prompt(4))
    pin(rig, 4, 600)
    rig.ask(prompt(4), tenant="retained", retention=((4, 600.0),))
    assert [handover.tenant for handover in handovers_of(rig, blocks=4)[0]] == ["t"]


@pytest.mark.parametrize("has_blocks", [0, 20, 50])
@pytest.mark.parametrize("shape", [{}, {"disk": 0}, {"host": 2, "staging": True}])
def test_pins_and_retentions_run_on_for_what_is_left_of_them_on_a_receiver_with_another_clock(shape, has_blocks):
    source, receiver = Rig(**SHAPE), Rig(**SHAPE | shape)
    source.ask(prompt(50), retention=((40, 300.0),))
    pin(source, 35, 1000)
    wait(source, 100)
    wait(receiver, 50_000)
    receiver.ask(prompt(has_blocks))
    assert hand_over(source, receiver) == 50 - has_blocks
    if receiver.disk_blocks:
        assert len(receiver.retained) == 40  # so they outlast a restart
    tier = receiver.disk.directory if receiver.disk_blocks else receiver.host.directory
    for seconds, blocks in ((190, 40), (20, 35), (680, 35), (20, 0)):
        wait(receiver, seconds)
        assert held_depths(tier) == list(range(blocks))
    receiver.assert_nothing_lost()


def test_a_hit_renews_a_retention_that_was_handed_over_to_its_whole_time():
    source, receiver = Rig(**SHAPE), Rig(**SHAPE)
    source.ask(prompt(5), retention=((5, 300.0),))
    wait(source, 250)
    hand_over(source, receiver)
    receiver.ask(prompt(5))
    wait(receiver, 290)
    assert len(held_depths(receiver.disk.directory)) == 5


def test_a_receiver_holds_the_heads_of_chains_as_far_as_its_own_quotas_allow():
    source, receiver = Rig(**SHAPE), Rig(**SHAPE | {"disk": 50})
    source.ask(prompt(30), retention=((30, 3000.0),))
    pin(source, 30, 100)
    receiver.store.apply_rules({"t": Policy(retention_quota_blocks=4)})
    hand_over(source, receiver)
    assert held_depths(receiver.disk.directory) == list(range(10))
    wait(receiver, 101)
    assert held_depths(receiver.disk.directory) == list(range(4))


def test_a_full_exclusive_disk_takes_a_pinned_chain_however_long_it_was_idle():
    source, receiver = Rig(**SHAPE), Rig(device=20, host=20, disk=60)
    source.ask(prompt(10))
    pin(source, 10, 5000)
    wait(source, 1000)
    for salt in range(1, 15):
        receiver.ask(prompt(10), salt=salt)
    hand_over(source, receiver)
    assert held_depths(receiver.disk.directory) == list(range(10))


def test_a_handover_to_a_worker_whose_disk_hangs_ends_with_its_pins_in_the_host_tier():
    source, receiver = Rig(**SHAPE), Rig(**SHAPE)
    source.ask(prompt(5))
    pin(source, 5, 5000)
    receiver.disk_hangs, receiver.wire.peers["source"] = True, source
    receiver.store.handle_peer(ReceiveHandover(0, "source", handovers_of(source)[0], 10), receiver.now)
    wait(receiver, 0)
    wait(receiver, 11)
    assert (receiver.wire.received[0].blocks, len(receiver.store.tiers.retentions[Tier.HOST].pins)) == (5, 5)
