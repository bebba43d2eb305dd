"""What a draining worker gives, and what its peers take."""

import pytest

from kvtier.core.blocks import Policy
from kvtier.core.steps import at_once
from kvtier.store.peers.handover_choice import choose_handovers
from kvtier.store.peers.messages import ReceiveHandover
from tests.workers.rig import BLOCK, Rig

SHAPE = {"device": 100, "host": 200, "disk": 400, "batch_tokens": 256}


def prompt(blocks, tail=()):
    return [1] * blocks * BLOCK + [*tail, 0]


def steps_of(rig, peers=1, blocks=1000):
    tiers = [rig.host.directory, rig.disk.directory]
    return choose_handovers(tiers, rig.store.tiers.rules.policies, peers, blocks, rig.now)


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
