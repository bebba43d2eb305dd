"""Steps and transfers share the engine's thread, on a fake clock."""

import itertools

import pytest

from kvtier.core.blocks import Tier
from kvtier.store.fetches import FETCH_STALL_S
from kvtier_workers.engine.pacing import PAUSE_SHARE, PIECE_TOKENS
from tests.workers.rig import BLOCK, Rig
from tests.workers.timed_rig import BATCH_TOKENS, STEP_S, TOKEN_S, TimedRig

CACHED = 1200
PROMPT = [1, 2] * (CACHED // 2) + [0]
DECODE_S = STEP_S + TOKEN_S
COPY_S = 0.0001


def cached(*, keep_host=False, **shape):
    rig = TimedRig(**shape)
    rig.cache(PROMPT, keep_host=keep_host)
    rig.copy_s = COPY_S
    return rig


def longest_gap_s(rig, request_id):
    return max(later - earlier for earlier, later in itertools.pairwise(rig.token_times[request_id]))


@pytest.mark.parametrize("shape", [{"keep_host": True}, {}, {"host": 4}], ids=["host", "disk", "few slots"])
def test_a_load_stretches_the_gap_between_tokens_by_a_bounded_share(shape):
    rig = cached(**shape)
    decode, request_id = rig.start_decode(), rig.submit(PROMPT)
    assert rig.ttft_s(request_id) < CACHED * TOKEN_S / 4
    assert rig.reports[request_id].cached[Tier.HOST] + rig.reports[request_id].cached[Tier.DISK] == CACHED
    piece_s = COPY_S * PIECE_TOKENS / BLOCK
    assert longest_gap_s(rig, decode) <= DECODE_S * (1 + PAUSE_SHARE) + 2 * piece_s + TOKEN_S


def test_without_decodes_a_prefix_is_copied_at_full_speed():
    rig = cached(keep_host=True)
    assert rig.ttft_s(rig.submit(PROMPT)) == pytest.approx(COPY_S * CACHED / BLOCK + DECODE_S, rel=0.01)


@pytest.mark.parametrize("shape", [{"keep_host": True}, {}, {"host": 4}], ids=["host", "disk", "few slots"])
def test_a_load_does_not_crawl_behind_long_prefill_steps(shape):
    rig = cached(device=900, **shape)
    rig.start_decode()
    steps = len(rig.batches)
    request_id = rig.submit(PROMPT)
    rig.submit([2] * 8 * BATCH_TOKENS, salt=9)
    rig.ttft_s(request_id)
    assert rig.reports[request_id].cached[Tier.HOST] + rig.reports[request_id].cached[Tier.DISK] == CACHED
    assert sum(end - start for batch in rig.batches[steps:] for _, start, end in batch) <= BATCH_TOKENS


def test_the_store_reads_a_whole_prefix_while_the_engine_is_in_a_step():
    rig = cached()
    rig.submit(PROMPT)
    rig.step_engine()
    rig.pass_time(1.01 * rig.disk_s * CACHED / BLOCK)
    assert len(rig.host.directory) == CACHED // BLOCK


def test_a_load_that_is_short_of_slots_outlasts_a_step_longer_than_the_stall_limit():
    rig = cached(host=4)
    request_id = rig.submit(PROMPT)
    rig.step_engine()
    rig.pass_time(2 * FETCH_STALL_S)
    rig.ttft_s(request_id)
    assert rig.reports[request_id].cached[Tier.DISK] == CACHED


def test_a_hung_load_does_not_slow_decodes():
    rig = cached()
    rig.engine.load_policy.mode, rig.disk_hangs = "always", True
    decode = rig.start_decode()
    rig.submit(PROMPT)
    rig.run_until(lambda: len(rig.answers[decode]) > 50)
    assert longest_gap_s(rig, decode) <= 1.05 * DECODE_S


def test_copies_beside_the_engines_thread_are_not_rationed():
    rig = Rig(device=400, host=400, batch_tokens=BATCH_TOKENS, context=2000)
    rig.ask(PROMPT)
    while rig.engine.pool.directory.idle_count:
        rig.engine.pool.evict()
    rig.submit([0], max_tokens=9, salt=1)
    rig.turn()
    rig.submit(PROMPT)
    rig.turn()
    rig.step_engine()
    assert sum(len(copy.moves) for copy in rig.copies) == CACHED // BLOCK


@pytest.mark.parametrize("prompt_tokens", [1, 120], ids=["decoding", "admission"])
def test_saves_that_wait_for_a_hung_disk_hold_up_no_request(prompt_tokens):
    times_s = []
    for host in (0, 2):
        rig = TimedRig(device=32, host=host, disk=400 if host else 0)
        rig.disk_hangs = True
        for salt in range(4):
            rig.ttft_s(rig.submit([1] * prompt_tokens, max_tokens=125 - prompt_tokens, salt=salt))
        times_s.append(rig.now)
    assert times_s[1] <= 1.01 * times_s[0]
