"""A request that asks for memory only: no path takes its blocks to a disk."""

import random

import pytest

from kvtier.core.blocks import Owner, Peer, Policy, Tier
from kvtier.core.modes import CacheMode
from kvtier.core.steps import at_once
from kvtier.store.messages import Touch
from kvtier.store.peers.handover_choice import choose_handovers
from kvtier.store.peers.messages import ReceiveHandover
from kvtier.store.persist import persist
from kvtier.store.prefetch import prefetch_to_host
from tests.workers.rig import BLOCK, Rig, keys_of

HEAD = [1, 2] * 8  # four blocks
PROMPT, LONGER = [*HEAD, 0], [*HEAD, *[2] * 8, 0]
ROOMY = {"device": 12, "host": 60, "disk": 400}


def depths_on_disk(rig):
    return sorted(block.depth for block, _ in rig.stored.values() if block.owner.tenant == "t")


def test_its_prompt_and_answer_are_hit_from_the_device_and_retained_in_the_host_tier():
    rig = Rig(**ROOMY)
    rig.ask(PROMPT, max_tokens=9, memory_only=True, retention=((4, 300.0),))
    assert rig.ask(PROMPT, memory_only=True) == (16, 0, 0)
    for salt in range(1, 30):
        rig.ask([2] * 16, salt=salt, memory_only=True)
    assert (rig.ask(PROMPT, memory_only=True), rig.stored) == ((0, 16, 0), {})


@pytest.mark.parametrize("others", [0, 6], ids=["from the device", "from the host"])
def test_an_ordinary_request_hits_its_blocks_and_takes_just_those_that_it_shares_to_disk(others):
    rig = Rig(**ROOMY)
    rig.ask(LONGER, memory_only=True)
    for salt in range(others):
        rig.ask([2] * 16, salt=salt, memory_only=True)
    assert rig.ask(PROMPT) == ((0, 16, 0) if others else (16, 0, 0))
    assert depths_on_disk(rig) == [0, 1, 2, 3]


def test_a_prefix_that_is_on_disk_stays_there_and_what_it_adds_does_not_follow():
    rig = Rig(**ROOMY)
    rig.ask(PROMPT)
    assert rig.ask(LONGER, memory_only=True) == (16, 0, 0)
    assert depths_on_disk(rig) == [0, 1, 2, 3]


def test_a_pin_holds_its_blocks_in_the_host_tier_also_after_a_handover():
    source, receiver = Rig(**ROOMY), Rig(**ROOMY)
    source.ask(PROMPT, memory_only=True)
    assert source.do(source.pinner.pin("t", keys_of(PROMPT), 500.0, source.now)).blocks == {Tier.HOST: 4}
    receiver.wire.peers["peer"] = source
    hand_over(source, receiver)
    receiver.settle()
    assert len(receiver.store.tiers.retentions[Tier.HOST].pins) == 4
    assert not (source.stored or receiver.stored)


def test_an_ordinary_request_writes_the_blocks_that_it_fetched_from_a_peer_which_may_not():
    source, receiver = Rig(**ROOMY), Rig(**ROOMY)
    source.ask(PROMPT, memory_only=True)
    receiver.wire.peers["peer"] = source
    receiver.ask(PROMPT, peer=Peer("peer", 4))
    assert receiver.reports["0"].cached[Tier.PEER] == 16
    assert (depths_on_disk(source), depths_on_disk(receiver)) == ([], [0, 1, 2, 3])


def hand_over(source, receiver):
    (handovers,) = at_once(choose_handovers(source.store.tiers, source.store.device, 1, 100, source.now))
    receiver.store.handle_peer(ReceiveHandover(receiver.rng.getrandbits(60), "peer", handovers, 1.0), receiver.now)


def act(rig, rng):
    salt, tokens = rng.randrange(3), LONGER[: rng.randrange(1, len(LONGER))]
    keys, peer = keys_of(tokens, salt), Peer("peer", len(tokens) // BLOCK)
    match rng.randrange(8):
        case 0 | 1:
            rig.submit(tokens, rng.randint(1, 6), salt, memory_only=True, peer=peer, retention=((3, 0.2),))
        case 2:
            rig.submit(tokens, 1, salt, mode=CacheMode.READ_ONLY, peer=peer)
        case 3:
            rig.submit(tokens, 1, len(rig.requests), tenant="other")
        case 4:
            rig.begin(rig.pinner.pin("t", keys, rig.now + 0.2, rig.now))
        case 5 if not rig.staging:
            rig.begin(prefetch_to_host(rig.store, Touch(keys, rig.now, "t", Policy()), Owner("t", ""), peer))
        case 6:
            rig.begin(persist(rig.store, with_device=True))
        case 7:
            hand_over(rig.wire.peers["peer"], rig)


@pytest.mark.parametrize("shape", [ROOMY, {"device": 12, "host": 10, "disk": 30}, ROOMY | {"host": 4, "staging": True}])
def test_no_spill_pin_prefetch_stop_fetch_or_handover_writes_its_blocks(shape):
    rng, rigs = random.Random(0), [Rig(**shape), Rig(**shape)]
    rigs[0].wire.peers["peer"], rigs[1].wire.peers["peer"] = rigs[::-1]
    for _ in range(300):
        act(rng.choice(rigs), rng)
        for rig in rigs * rng.randrange(12):
            rig.turn()
            assert not depths_on_disk(rig)
    assert all(rig.stored and rig.wire.fetches for rig in rigs)
