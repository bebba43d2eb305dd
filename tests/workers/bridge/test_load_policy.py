"""Loading against recomputing, on a fake clock."""

import pytest

from kvtier.core.blocks import Peer, Tier
from kvtier.core.costs import Meters
from kvtier.core.groups import STATE
from kvtier.core.modes import CacheMode
from kvtier.disk_process import messages as disk_messages
from kvtier.store.fetches import FETCH_STALL_S
from kvtier_workers.bridge.load_policy import MAX_PROBE_GAP_S, MIN_ALLOWANCE_S
from kvtier_workers.engine.groups.paging import Paging
from tests.workers.rig import BLOCK
from tests.workers.timed_rig import BATCH_TOKENS, BLOCK_S, STEP_S, TOKEN_S, TimedRig

CACHED = 600
PROMPT = [1, 2] * (CACHED // 2) + [0]
COLD_S = 3 * STEP_S + len(PROMPT) * TOKEN_S
HUNG_S = 1e9
HINT = Peer("peer", CACHED // BLOCK)


def cached(salts=1, *, keep_host=False, **shape):
    rig = TimedRig(**shape)
    rig.cache(PROMPT, salts=range(salts), keep_host=keep_host)
    return rig


def ask(rig, salt=0, **options):
    request_id = rig.submit(PROMPT, salt=salt, **options)
    return rig.ttft_s(request_id), rig.reports[request_id]


def queued_reads(rig):
    return sum(isinstance(message, disk_messages.Read) for message in rig.to_disk)


@pytest.mark.parametrize("host", [4, 700])
@pytest.mark.parametrize("slowness", [0.02, 0.5, 0.95, 1.05, 1.2, 3, 50, HUNG_S])
def test_the_first_hit_after_the_disk_turns_slow_is_within_a_tenth_of_a_miss(slowness, host):
    rig = cached(2, host=host)
    ask(rig, salt=1)
    rig.rest()
    rig.disk_s = slowness * BLOCK_S
    ttft_s, report = ask(rig)
    assert ttft_s <= 1.1 * COLD_S
    if slowness < 1:
        assert (report.cached[Tier.DISK], report.miss_reason) == (CACHED, None)
    elif slowness > 1.1:
        assert report.miss_reason == "recompute_faster"
    rig.disk_s = 0.0
    rig.rest()
    rig.assert_nothing_lost()


@pytest.mark.parametrize("slowness", [0.02, 3, HUNG_S])
def test_the_bound_holds_beside_a_decode_that_never_lets_the_engine_idle(slowness):
    times_s = {}
    for mode in (CacheMode.OFF, CacheMode.ON):
        rig = cached()
        rig.start_decode()
        rig.disk_s = slowness * BLOCK_S
        times_s[mode], _ = ask(rig, mode=mode)
    assert times_s[CacheMode.ON] <= (0.1 if slowness < 1 else 1.1) * times_s[CacheMode.OFF]


@pytest.mark.parametrize("slowness", [0.02, 0.5, 1.2, 3, HUNG_S])
def test_the_bound_holds_for_a_model_with_snapshots_and_a_fast_disk_is_used(slowness):
    rig = cached(paging=Paging((STATE,) * 3))
    rig.disk_s = slowness * BLOCK_S
    ttft_s, report = ask(rig)
    assert ttft_s <= 1.1 * COLD_S
    assert (report.cached[Tier.DISK], report.miss_reason) == (
        (CACHED, None) if slowness < 1 else (0, "recompute_faster")
    )


def test_a_load_that_hangs_midway_keeps_what_has_arrived():
    rig = cached()
    request_id = rig.submit(PROMPT)
    rig.run_until(lambda: len(rig.engine.pool.directory) >= 50)
    rig.disk_hangs = True
    assert rig.ttft_s(request_id) <= 1.1 * COLD_S
    report = rig.reports[request_id]
    assert 200 <= report.cached[Tier.DISK] < CACHED and report.miss_reason == "recompute_faster"
    assert rig.batches[-2][0][1] == report.cached[Tier.DISK] and queued_reads(rig)


def test_a_short_prompt_does_not_lose_its_hit_to_jitter():
    rig = cached()
    rig.disk_s = 0.9 * MIN_ALLOWANCE_S
    request_id = rig.submit([*PROMPT[:4], 0])
    rig.ttft_s(request_id)
    assert rig.reports[request_id].cached[Tier.DISK] == 4


def test_a_warm_up_counts_for_less_than_a_long_prefill():
    meters = Meters(0.0)
    meters.add_step(64 * 2 * TOKEN_S, [(0, 64)])
    assert meters.least_prefill_s(0, 100) == pytest.approx(100 * TOKEN_S)
    meters.add_step(512 * TOKEN_S, [(0, 512)])
    for _ in range(50):
        meters.add_step(20 * 5 * TOKEN_S, [(0, 20)])
    assert meters.least_prefill_s(0, 100) == pytest.approx(100 * TOKEN_S)


@pytest.mark.parametrize("host", [4, 700])
@pytest.mark.parametrize("other_tokens", [BATCH_TOKENS // 2, 4 * BATCH_TOKENS])
def test_the_steps_of_others_cost_a_load_neither_its_hit_nor_its_measured_speed(host, other_tokens):
    rig = cached(host=host)
    request_id = rig.submit(PROMPT)
    rig.submit([2] * other_tokens, salt=9)
    rig.ttft_s(request_id)
    assert rig.reports[request_id].cached[Tier.DISK] == CACHED
    assert rig.meters.load[Tier.DISK].unit_s < TOKEN_S / 10


def test_a_disk_that_pauses_during_full_steps_of_others_is_waited_for():
    rig = cached()
    rig.disk_hangs = True
    request_id, other = rig.submit(PROMPT), rig.submit([2] * 2 * BATCH_TOKENS, salt=9)
    rig.ttft_s(other)
    rig.disk_hangs = False
    rig.ttft_s(request_id)
    assert rig.reports[request_id].cached[Tier.DISK] == CACHED


def test_loads_that_queue_on_a_disk_faster_than_prefill_all_hit():
    rig = cached(4)
    rig.disk_s = BLOCK_S / 2
    ids = [rig.submit(PROMPT, salt=salt) for salt in range(4)]
    assert all(rig.ttft_s(request_id) <= (place + 1) * COLD_S for place, request_id in enumerate(ids))
    assert [rig.reports[request_id].cached[Tier.DISK] for request_id in ids] == [CACHED] * 4
    assert rig.meters.load[Tier.DISK].unit_s < TOKEN_S


@pytest.mark.parametrize("first_mode", [CacheMode.ON, CacheMode.READ_ONLY])
def test_a_request_behind_anothers_hung_load_is_within_a_tenth_of_two_misses(first_mode):
    times_s = []
    for salt in (7, 0):
        rig = cached()
        rig.disk_hangs = True
        rig.submit(PROMPT, salt=salt, mode=first_mode)
        times_s.append(rig.ttft_s(rig.submit([*PROMPT[:300], 0], salt=salt)))
    assert times_s[1] <= 1.1 * times_s[0]


def test_a_slow_disk_is_skipped_then_probed_and_used_again_once_it_recovers():
    rig = cached(8)
    fast_s, rig.disk_s = rig.disk_s, 20 * BLOCK_S
    reports = [ask(rig, mode=CacheMode.READ_ONLY)[1] for _ in range(12)]
    assert {report.miss_reason for report in reports} == {"recompute_faster"}
    asked = [report.load_s > 0.01 for report in reports]
    assert asked[:2] == [True, True] and 1 <= sum(asked[6:]) <= 2
    assert rig.meters.load[Tier.DISK].unit_s > TOKEN_S
    rig.disk_s = fast_s
    rig.pass_time(MAX_PROBE_GAP_S)
    assert [ask(rig, salt)[1].cached[Tier.DISK] for salt in range(1, 8)] == [CACHED] * 7


def test_one_hiccup_costs_only_its_own_hit():
    rig = cached(2)
    rig.disk_hangs = True
    assert ask(rig)[1].miss_reason == "recompute_faster"
    rig.disk_hangs = False
    assert ask(rig, salt=1)[1].cached[Tier.DISK] == CACHED


def test_a_host_pool_slower_than_prefill_is_skipped_and_a_true_miss_gives_no_reason():
    rig = cached(3, keep_host=True)
    rig.copy_s = 2 * BLOCK_S
    assert [ask(rig, salt)[1].cached[Tier.HOST] for salt in range(2)] == [CACHED] * 2
    ttft_s, report = ask(rig, salt=2, mode=CacheMode.READ_ONLY)
    assert ttft_s <= 1.01 * COLD_S and (report.cached[Tier.HOST], report.miss_reason) == (0, "recompute_faster")
    assert ask(rig, salt=9)[1].miss_reason is None


def test_reads_do_not_pile_up_behind_a_hung_disk():
    rig = cached(4)
    rig.disk_hangs = True
    for salt in range(4):
        ask(rig, salt)
    assert queued_reads(rig) == 16


def test_a_cancelled_load_is_measured():
    rig = cached()
    rig.disk_hangs = True
    request_id = rig.submit(PROMPT)
    rig.run_until(lambda: queued_reads(rig))
    rig.step_engine()
    rig.pass_time(0.1)
    rig.cancel(request_id)
    rig.step_engine()
    assert rig.meters.load[Tier.DISK].unit_s > TOKEN_S


def test_a_failed_read_is_reported():
    rig = cached()
    rig.disk_failure_rate = 1.0
    assert ask(rig)[1].miss_reason == "load_failed"


def test_always_waits_for_a_slow_disk_but_not_for_a_hung_one():
    rig = cached(3)
    rig.engine.load_policy.mode = "always"
    rig.disk_s = 5 * BLOCK_S
    ids = [rig.submit(PROMPT, salt=salt) for salt in range(2)]
    assert rig.ttft_s(ids[1]) > 2 * FETCH_STALL_S
    assert [rig.reports[request_id].cached[Tier.DISK] for request_id in ids] == [CACHED] * 2
    rig.disk_hangs = True
    ttft_s, report = ask(rig, salt=2)
    assert report.miss_reason == "load_failed" and ttft_s == pytest.approx(FETCH_STALL_S + COLD_S, abs=0.2)


def hinted(salts, **shape):
    """A rig that has measured its prefill, and whose peer holds the prompt under each salt."""
    rig = TimedRig(**shape)
    rig.cache(PROMPT, salts=[-1])
    rig.wire.peers["peer"] = cached(salts, host=4000, keep_host=True)
    return rig


@pytest.mark.parametrize("host", [4, 700])
@pytest.mark.parametrize("slowness", [0.02, 0.9, 1.2, 50, HUNG_S])
def test_a_fetch_from_a_peer_is_within_a_tenth_of_a_miss_and_leaves_the_other_meters_alone(slowness, host):
    rig = hinted(1, host=host)
    rig.peer_s = slowness * BLOCK_S
    before = rig.meters.speeds()
    ttft_s, report = ask(rig, peer=HINT)
    assert ttft_s <= 1.1 * COLD_S
    after = rig.meters.speeds()
    assert (after.disk_token_s, after.host_token_s) == (before.disk_token_s, before.host_token_s)
    if slowness < 1:
        assert (report.cached[Tier.PEER], report.miss_reason) == (CACHED, None)
        assert after.peer_token_s == pytest.approx(slowness * TOKEN_S, rel=0.2)
    else:
        assert report.miss_reason == "recompute_faster"
    rig.wire.time_out()
    rig.rest()
    rig.assert_nothing_lost()


def test_a_load_from_disk_and_then_from_a_hung_peer_is_no_verdict_on_the_disk():
    rig = hinted(3)
    rig.cache([*PROMPT[:300], 0], salts=range(3))
    rig.peer_s = HUNG_S
    assert [ask(rig, salt, peer=HINT)[1].cached[Tier.DISK] for salt in range(3)] == [300] * 3
    assert rig.meters.load[Tier.DISK].unit_s < TOKEN_S / 10 and not rig.meters.load[Tier.PEER].unit_s


def test_a_slow_peer_is_forgiven_once_then_left_alone_and_its_meter_is_forgotten():
    rig = hinted(6)
    rig.peer_s = 3 * BLOCK_S
    short = [*PROMPT[:40], 0]
    ids = []
    for salt in range(3):
        rig.ttft_s(request_id := rig.submit(short, salt=salt, peer=HINT))
        ids.append(request_id)
    assert [rig.reports[request_id].miss_reason for request_id in ids] == ["recompute_faster"] * 3
    assert len(rig.wire.fetches) == 2
    rig.peer_s = 1.5 * BLOCK_S
    rig.pass_time(MAX_PROBE_GAP_S)
    ask(rig, salt=3, peer=HINT)
    assert rig.meters.load[Tier.PEER].unit_s > TOKEN_S
    rig.peer_s = BLOCK_S / 50
    rig.pass_time(MAX_PROBE_GAP_S)
    ask(rig, salt=9)
    assert not rig.meters.load[Tier.PEER].unit_s
    assert [ask(rig, salt, peer=HINT)[1].cached[Tier.PEER] for salt in (4, 5)] == [CACHED] * 2


def test_loads_that_queue_on_a_peer_faster_than_prefill_all_hit():
    rig = hinted(4)
    rig.peer_s = BLOCK_S / 2
    ids = [rig.submit(PROMPT, salt=salt, peer=HINT) for salt in range(4)]
    assert all(rig.ttft_s(request_id) <= (place + 1) * COLD_S for place, request_id in enumerate(ids))
    assert [rig.reports[request_id].cached[Tier.PEER] for request_id in ids] == [CACHED] * 4
