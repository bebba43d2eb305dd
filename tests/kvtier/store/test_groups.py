"""Whatever holds or moves a prefix keeps it resumable, for a model with snapshots or windows."""

import pytest

from kvtier.core.blocks import Owner, Peer, Policy, Tier
from kvtier.core.groups import STATE, is_group_page, is_partial, leaves_to_resume, window
from kvtier.core.modes import CacheMode
from kvtier.core.steps import at_once
from kvtier.store.messages import Touch
from kvtier.store.peers.handover_choice import choose_handovers
from kvtier.store.persist import persist
from kvtier.store.prefetch import prefetch_to_host
from kvtier_workers.engine.groups.paging import Paging
from tests.kvtier.store.peers.test_handover import hand_over, prompt
from tests.kvtier.store.test_pins import pin, unpin, wait
from tests.workers.rig import BLOCK, Rig, keys_of

SMALL = {"device": 30, "host": 70, "disk": 70}
LARGE = {"device": 100, "host": 400, "disk": 1300}


@pytest.fixture(params=[(STATE, STATE), (window(2 * BLOCK, BLOCK),)], ids=["snapshots", "windows"])
def new(request):
    """Makes workers whose resume points take two pages each."""
    return lambda **shape: Rig(paging=Paging(request.param), batch_tokens=64, **shape)


def flood(rig, tenant="t"):
    for _ in range(20):
        rig.ask(prompt(8), salt=len(rig.requests) + 1, tenant=tenant)


def branch(blocks, token, more=3):
    return prompt(blocks, [token] * more * BLOCK)


def hit(rig, tokens, **options):
    """In whole blocks, by tier. It leaves no new page behind."""
    rig.ask(tokens, mode=CacheMode.READ_ONLY, **options)
    cached = rig.reports[str(len(rig.requests) - 1)].cached
    return {tier: count // BLOCK for tier, count in cached.items() if count >= BLOCK}


def blocks_hit(rig, tokens):
    return sum(hit(rig, tokens).values())


def restarted(rig, new):
    after = new(**SMALL | {"disk": 0})
    after.stored, after.retained = rig.stored.copy(), rig.retained.copy()
    after.disk_blocks, after.now = rig.disk_blocks, rig.now
    after.open_disk()
    after.settle()
    return after


def handovers_of(rig, peers=1, blocks=1000):
    return at_once(choose_handovers(rig.store.tiers, rig.store.device, peers, blocks, rig.now))


@pytest.mark.parametrize(("shape", "tier"), [({}, Tier.DISK), ({"disk": 0}, Tier.HOST), ({"staging": True}, Tier.DISK)])
def test_a_pinned_prompt_is_resumed_after_a_flood_and_its_unpin_frees_every_page(new, shape, tier):
    rig = new(**SMALL | shape)
    flood(rig)  # so the tiers below take no copies of the device's blocks
    rig.ask(prompt(5))
    assert pin(rig, prompt(5)).blocks == {tier: 5} and rig.pinner.blocks == 7
    flood(rig)
    assert blocks_hit(rig, branch(5, 2)) == 5
    assert unpin(rig, prompt(5)) == 5
    rig.assert_nothing_lost()


def test_a_pinned_prompt_is_resumed_after_a_restart_and_a_flood(new):
    rig = new(**SMALL)
    rig.ask(prompt(5))
    pin(rig, prompt(5))
    flood(rig := restarted(rig, new))
    assert hit(rig, prompt(5)) == {Tier.DISK: 5}


def test_a_pinned_prompt_of_whole_blocks_serves_itself_and_longer_ones(new):
    rig, whole = new(**SMALL), prompt(5)[:-1]
    rig.ask(whole)
    pin(rig, whole)
    flood(rig)
    assert (blocks_hit(rig, whole), blocks_hit(rig, branch(5, 2))) == (4, 5)


def test_a_pin_ends_at_the_deepest_point_that_is_held_and_fits(new):
    rig = new(**SMALL)
    for blocks in (4, 9, 14):
        rig.ask(prompt(blocks))
    assert not pin(rig, prompt(1)).blocks and not rig.pinner.blocks
    assert pin(rig, prompt(7)).blocks == {Tier.DISK: 4} and unpin(rig) == 4
    pinned = pin(rig, prompt(14))
    assert (pinned.blocks, pinned.full, rig.pinner.blocks) == ({Tier.DISK: 9}, Tier.DISK, 11)


def test_an_unpin_spares_the_pages_of_another_pinned_branch(new):
    rig, (a, b) = new(**SMALL), (branch(3, token) for token in (2, 3))
    for tokens in (a, b):
        rig.ask(tokens)
        pin(rig, tokens)
    assert unpin(rig, a) == 3 and rig.pinner.blocks == 8
    flood(rig)
    assert blocks_hit(rig, b) == 6


def test_a_retained_prefix_stays_resumable_while_requests_pass_through_it(new):
    rig = new(**SMALL)
    rig.ask(branch(4, 2), retention=((4, 10.0),), policy=Policy(retention_quota_blocks=4))
    for _ in range(3):
        wait(rig, 8)
        assert rig.ask(branch(4, 2))[0] >= 7 * BLOCK
    flood(rig)
    assert blocks_hit(rig, branch(4, 3)) == 4
    wait(rig, 11)
    rig.assert_nothing_lost()


def test_a_request_that_hits_past_its_breakpoint_retains_the_pages_there(new):
    rig = new(**SMALL)
    rig.ask(prompt(4))
    rig.ask(branch(4, 2))
    rig.ask(branch(4, 2), retention=((4, 100.0),))
    flood(rig)
    assert blocks_hit(rig, branch(4, 3)) == 4


@pytest.mark.parametrize(("peer", "found"), [(None, {Tier.DISK: 4}), ("dead", {Tier.DISK: 4}), ("source", None)])
def test_a_prefetch_brings_the_deepest_point_that_can_be_resumed(new, peer, found):
    source, rig = new(**LARGE), new(**SMALL | {"disk": 900})
    source.ask(prompt(9))
    rig.ask(prompt(4))
    rig.ask(branch(7, 2))
    flood(rig)
    rig.wire.peers["source"] = source
    use = Touch(keys_of(prompt(11)), rig.now, "t", Policy())
    done = rig.do(prefetch_to_host(rig.store, use, Owner("t", ""), peer and Peer(peer, 9)))
    assert done.found == (found or {Tier.DISK: 7, Tier.PEER: 2})
    assert hit(rig, prompt(11)) == {Tier.HOST: done.found.total()}


def test_a_stop_writes_the_hottest_prompts_with_their_pages_to_a_full_disk(new):
    rig = new(**SMALL)
    flood(rig)
    rig.ask(prompt(6))
    assert not blocks_hit(restarted(rig, new), prompt(6))
    rig.do(persist(rig.store, with_device=True))
    assert hit(restarted(rig, new), prompt(6)) == {Tier.DISK: 6}


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize("below", [{"host": 70, "disk": 0}, {"host": 8, "disk": 70, "staging": True}])
def test_a_small_tier_below_adds_whole_prompts(new, below, eviction):
    """Eleven prompts take 88 pages, or 110 with their partial blocks. The device has 70."""
    rig = new(device=70, eviction=eviction, **below)
    rounds = [[sum(rig.ask(prompt(6), salt=salt)) // BLOCK for salt in range(11)] for _ in range(3)]
    assert rounds[-1] == [6] * 11


def test_a_peer_gets_pages_that_only_the_device_has(new):
    source, rig = new(**SMALL | {"disk": 0}), new(**SMALL)
    flood(source)
    source.ask(prompt(6))
    pages = leaves_to_resume(source.paging.groups, keys_of(prompt(6)), 6)
    assert all(source.store.device.get(key) and not source.store.tiers.tier_of(key) for key in pages)
    rig.wire.peers["source"] = source
    request_id = rig.submit(prompt(6), peer=Peer("source", 6))
    while request_id not in rig.finished:
        rig.turn()
        source.turn()
    assert rig.reports[request_id].cached[Tier.PEER] == 6 * BLOCK


@pytest.mark.parametrize("field", ["parent", "depth"])
def test_a_peers_page_that_a_purge_would_not_find_is_refused(new, field):
    source, rig = new(**LARGE), new(**LARGE)
    source.ask(prompt(6))
    wrong = {"parent": keys_of(prompt(6))[0], "depth": 1}[field]
    rig.wire.peers["source"], rig.wire.forge = source, lambda block: is_group_page(block.key) and {field: wrong}
    assert not hit(rig, prompt(6), peer=Peer("source", 6))
    assert rig.incidents.counts["peer_failed"] == 1 and not any(is_group_page(e.block.key) for e in rig.entries())


def test_each_peer_of_a_handover_can_resume_its_branches_and_the_shared_prefix(new):
    source, branches, resumed = new(**LARGE), [branch(4, token, 10) for token in range(2, 6)], []
    for tokens in branches:
        source.ask(tokens)
    for runs in handovers_of(source, peers=2):
        hand_over(source, rig := new(**LARGE), runs)
        assert blocks_hit(rig, branch(4, 9)) == 4
        resumed += [tokens for tokens in branches if blocks_hit(rig, tokens) == 14]
        rig.assert_nothing_lost()
    assert sorted(resumed) == branches


def test_a_handover_leaves_out_superseded_pages_and_ends_at_a_point_that_fits(new):
    source = new(**LARGE)
    for blocks in (4, 8, 12):
        source.ask(prompt(blocks))
    keys, groups = keys_of(prompt(12)), source.paging.groups
    for most, ends in ((100, (8, 12)), (13, (8,))):
        given = {key for run in handovers_of(source, blocks=most)[0] for key in run.keys if not is_partial(key)}
        assert given == {*keys[: ends[-1]], *(key for end in ends for key in leaves_to_resume(groups, keys, end))}


def test_a_pin_is_handed_over_with_its_pages(new):
    source, rig = new(**LARGE), new(**SMALL)
    source.ask(prompt(5))
    pin(source, prompt(5))
    hand_over(source, rig, handovers_of(source)[0])
    flood(rig)
    assert rig.pinner.blocks == 7 and hit(rig, prompt(5)) == {Tier.DISK: 5}
