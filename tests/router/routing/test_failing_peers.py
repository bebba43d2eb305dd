from types import SimpleNamespace

from kvtier.core.blocks import Peer, Tier
from kvtier_router.fleet.failing_peers import FIRST_PAUSE_S, MAX_PAUSE_S, MAX_PEERS, FailingPeers
from kvtier_router.routing.policy import choose
from tests.router.routing.test_policy import INDEX, KEYS, TOKENS, worker


def fail(peers, address, now, times=1):
    for _ in range(times):
        peers.failed(address, now, now + 0.001)


def test_three_failures_in_a_row_pause_a_peer_and_a_fetch_that_works_clears_them():
    peers = FailingPeers()
    fail(peers, "a", 0, 2)
    peers.worked("a")
    fail(peers, "a", 0, 2)
    assert not peers.is_paused("a", 1) and not peers.is_failing("a", 1)
    fail(peers, "a", 0)
    assert peers.is_paused("a", 1) and not peers.is_paused("b", 1)
    assert peers.is_failing("a", 60) and not peers.is_failing("a", 600)
    peers.worked("a")
    assert not peers.is_paused("a", 1) and not peers.is_failing("a", 1)


def test_one_request_probes_after_a_pause_that_doubles_and_a_burst_of_failures_counts_once():
    peers, probes = FailingPeers(), []
    fail(peers, "a", 0, 50)
    for now in range(1, 1000):
        if not peers.is_paused("a", now + 0.5):
            probes.append(now)
            peers.asked("a", now + 0.5)
            assert peers.is_paused("a", now + 0.5)
            fail(peers, "a", now)
    gaps = [later - earlier for earlier, later in zip([0, *probes], probes, strict=False)]
    assert gaps == [FIRST_PAUSE_S, 10, 20, 40, 80, 160, MAX_PAUSE_S, MAX_PAUSE_S]


def test_a_worker_that_reaches_no_peer_is_not_tried_with_each_and_its_record_is_bounded():
    peers = FailingPeers()
    for number in range(4):
        assert not peers.is_paused("other", 1)
        fail(peers, str(number), 0)
    assert peers.is_paused("other", 1) and not peers.is_paused("other", 6)
    for number in range(3 * MAX_PEERS):
        fail(peers, str(number), 0)
    assert len(peers._pauses) == MAX_PEERS
    peers.worked("other")
    assert not peers.is_paused("another", 1)


def test_a_paused_peer_gives_way_to_the_next_best_for_that_worker_alone():
    long, short = worker("long", 100, Tier.HOST, peers=True), worker("short", 50, Tier.HOST, peers=True)
    cut_off, other = worker("cut off", peers=True), worker("other", peers=True)

    def choice(*workers):
        result = choose(INDEX, workers, KEYS, TOKENS, 32, sources=[long, short])
        return result.worker, result.cached_tokens, result.peer

    fail(cut_off.failing_peers, "long:1", 0, 3)
    assert choice(cut_off) == (cut_off, 1600, Peer("short:1", 50))
    assert choice(cut_off, other) == choice(other, cut_off) == (other, 3200, Peer("long:1", 100))
    fail(cut_off.failing_peers, "short:1", 0, 3)
    assert choice(cut_off) == (cut_off, 0, None)
    cut_off.chosen_at = 6.0
    assert choice(cut_off) == (cut_off, 3200, Peer("long:1", 100))


def test_a_worker_that_may_have_missed_a_purge_is_named_to_no_one():
    long, short = worker("long", 100, Tier.HOST, peers=True), worker("short", 50, Tier.HOST, peers=True)
    long.purges.reply = SimpleNamespace(is_withholding=True)
    assert choose(INDEX, [worker("w", peers=True)], KEYS, TOKENS, 32, sources=[long, short]).peer == Peer("short:1", 50)
