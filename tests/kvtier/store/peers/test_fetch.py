import pytest

from kvtier.core.blocks import Owner, Peer, Policy, Tier
from kvtier.core.incidents import Incident
from kvtier.core.modes import CacheMode
from kvtier.store.peers import messages as peer_messages
from kvtier.store.peers.backoff import FIRST_GAP_S, MAX_ADDRESSES, PeerBackoff
from tests.workers.rig import BLOCK, Rig, expected_answer

BLOCKS = 80
PROMPT = [index % 3 for index in range(BLOCKS * BLOCK + 1)]
HINT = Peer("source", BLOCKS)
SHAPE = {"device": 100, "host": 200, "disk": 400, "batch_tokens": 256}


def pair(source=(), receiver=(), held=PROMPT, **options):
    source, receiver = Rig(**SHAPE | dict(source)), Rig(**SHAPE | dict(receiver))
    source.ask(held, **options)
    receiver.wire.peers["source"] = source
    return source, receiver


def fetch(rig, prompt=PROMPT, peer=HINT, **options):
    request_id = rig.submit(prompt, peer=peer, **options)
    rig.settle()
    assert rig.answers[request_id] == expected_answer(prompt, 1, options.get("salt", 0))
    return rig.reports[request_id]


def ages_of(rig):
    return {entry.block.key: rig.now - entry.block.created_at for entry in rig.disk.directory}


def wait(rig, seconds):
    rig.now += seconds
    rig.settle()


@pytest.mark.parametrize("small", [{}, {"host": 3}, {"host": 4, "staging": True}, {"host": 1, "staging": True}])
def test_a_prefix_comes_from_a_peers_host_or_disk_through_any_pool_and_keeps_its_age(small):
    source, receiver = pair(small, small, policy=Policy(max_age_s=500))
    wait(source, 100)
    report = fetch(receiver)
    assert (report.cached[Tier.PEER], report.miss_reason) == (BLOCKS * BLOCK, None)
    assert ages_of(receiver).keys() == ages_of(source).keys()
    assert all(100 < age < 102 for age in ages_of(receiver).values())
    for rig in (source, receiver):
        rig.settle()
        rig.assert_nothing_lost()


def test_only_the_hinted_blocks_that_the_worker_lacks_are_fetched_and_in_long_runs():
    _, receiver = pair()
    receiver.ask(PROMPT[: 5 * BLOCK + 1])
    report = fetch(receiver, peer=Peer("source", 75))
    assert (report.cached[Tier.DEVICE], report.cached[Tier.PEER]) == (5 * BLOCK, 70 * BLOCK)
    assert [len(fetch.keys) for fetch in receiver.wire.fetches] == [32, 32, 6]


def test_a_peer_that_holds_less_than_the_hint_says_has_not_failed():
    _, receiver = pair(held=PROMPT[: 9 * BLOCK + 1])
    report = fetch(receiver)
    assert (report.cached[Tier.PEER], report.miss_reason) == (9 * BLOCK, None)
    assert not any(receiver.incidents.counts.values())
    receiver.assert_nothing_lost()


@pytest.mark.parametrize("forged", [{"key": b"k" * 32}, {"parent": None}, {"depth": 4}, {"owner": Owner("other", "")}])
def test_a_block_that_is_not_the_one_asked_for_ends_the_fetch(forged):
    _, receiver = pair()
    receiver.wire.forge = lambda block: block.depth == 3 and forged
    report = fetch(receiver)
    assert (report.cached[Tier.PEER], report.miss_reason) == (3 * BLOCK, "load_failed")
    assert receiver.incidents.counts[Incident.PEER_FAILED] == 1
    receiver.assert_nothing_lost()


def test_blocks_older_than_the_owners_present_limit_are_not_taken():
    source, receiver = pair()
    wait(source, 100)
    assert fetch(receiver, policy=Policy(max_age_s=50)).cached[Tier.PEER] == 0


@pytest.mark.parametrize("ahead_s", [-3600, 0, 3600])
def test_a_fetched_block_ends_when_it_would_have_whatever_the_two_clocks_say(ahead_s):
    source, receiver = Rig(**SHAPE), Rig(**SHAPE)
    source.now, receiver.now, receiver.wire.peers["source"] = 10_000 + ahead_s, 10_000, source
    source.ask(PROMPT, policy=Policy(max_age_s=100))
    wait(source, 60)
    assert fetch(receiver).cached[Tier.PEER] == BLOCKS * BLOCK
    wait(receiver, 38)
    assert len(receiver.disk.directory) == BLOCKS
    wait(receiver, 2)
    assert not receiver.entries()


@pytest.mark.parametrize(
    "options",
    [{"policy": Policy(memory_only=True)}, {"mode": CacheMode.READ_ONLY, "peer": Peer("source", BLOCKS, False)}],
)
def test_blocks_of_a_memory_only_or_read_only_request_stay_off_the_disk(options):
    _, receiver = pair()
    assert fetch(receiver, **options).cached[Tier.PEER] == BLOCKS * BLOCK
    assert not receiver.stored


def test_with_the_cache_off_no_peer_is_asked():
    _, receiver = pair()
    assert fetch(receiver, mode=CacheMode.OFF).cached[Tier.PEER] == 0
    assert not receiver.wire.fetches


def test_a_peer_that_failed_is_left_alone_and_then_tried_by_one_request():
    rig = Rig(**SHAPE)
    short = PROMPT[: 2 * BLOCK + 1]
    assert [fetch(rig, short, salt=salt).miss_reason for salt in range(3)] == ["load_failed"] * 3
    assert len(rig.wire.fetches) == 1
    rig.now += FIRST_GAP_S
    for salt in range(3, 8):
        rig.submit(short, salt=salt, peer=HINT)
    rig.settle()
    assert len(rig.wire.fetches) == 2


def test_pauses_double_until_a_peer_serves_and_their_table_is_bounded():
    backoff = PeerBackoff()
    for _ in range(3):
        backoff.failed("a", 0.0)
    assert [backoff.refusal("a", now) for now in (0.9, 1.0, 1.1)] == ["failed", None, "failed"]
    backoff.failed("a", 1.1)
    assert backoff.refusal("a", 3.0) == "failed"
    backoff.served("a")
    assert backoff.refusal("a", 3.0) is None
    for address in range(MAX_ADDRESSES + 1):
        backoff.failed(str(address), 0.0)
    assert [backoff.refusal(address, 0.0) for address in "01"] == [None, "failed"]


def test_a_peer_that_hangs_holds_half_of_the_host_pool_at_most():
    source, receiver = pair(receiver={"host": 20})
    receiver.wire.hangs = True
    request_id = receiver.submit(PROMPT, peer=HINT)
    receiver.settle()
    assert receiver.host.available == 10
    receiver.now += 10
    receiver.settle()
    assert receiver.reports[request_id].miss_reason == "load_failed"
    receiver.wire.time_out()
    receiver.settle()
    receiver.assert_nothing_lost()
    assert not source.store.busy


def test_peers_that_do_not_read_pin_a_quarter_of_the_host_pool_at_most():
    source, _ = pair({"host": 40})
    keys = [entry.block.key for entry in sorted(source.disk.directory, key=lambda entry: entry.block.depth)]
    for index in range(8):
        source.store.handle_peer(peer_messages.PeerRead(-index, keys[index * 10 :]), source.now)
    source.settle()
    assert source.host.available == 30
    source.ask(PROMPT, salt=1)
    for index in range(8):
        source.store.handle_peer(peer_messages.EndPeerRead(-index), source.now)
    source.assert_nothing_lost()
