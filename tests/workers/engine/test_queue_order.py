"""The order of prompts in a worker's queue."""

import random

import pytest

from tests.workers.rig import Rig
from tests.workers.timed_rig import BATCH_TOKENS, TOKEN_S, TimedRig


def measured_rig():
    rig = TimedRig(device=2000, host=0, disk=0)
    rig.ttft_s(rig.submit([1] * BATCH_TOKENS, salt=-1))
    rig.batches.clear()
    return rig


def test_a_cheap_prompt_passes_an_expensive_one_that_has_begun():
    rig = measured_rig()
    expensive = rig.submit([2] * 2000)
    rig.run_until(lambda: rig.batches)
    cheap = rig.submit([0] * 10)
    rig.ttft_s(cheap)
    assert rig.batches[1] == [(cheap, 0, 10), (expensive, 256, 320)]
    rig.ttft_s(expensive)


def test_a_prompt_that_the_router_expects_to_hit_counts_as_cheap_only_until_it_misses():
    rig = measured_rig()
    first, hoped = rig.submit([2] * 600), rig.submit([1] * 2000, salt=1, expected_cached_tokens=1996)
    rig.ttft_s(hoped)
    assert rig.token_times[first][0] < rig.token_times[hoped][0] - 1000 * TOKEN_S


def test_a_flood_of_cheap_prompts_does_not_starve_an_expensive_one():
    rig = measured_rig()
    expensive, flood = rig.submit([2] * 400), []
    while expensive not in rig.finished:
        while len(flood) - sum(request_id in rig.finished for request_id in flood) < 6:
            flood.append(rig.submit([1] * 128, salt=len(flood) + 1))
        steps = len(rig.batches)
        rig.run_until(lambda steps=steps: len(rig.batches) > steps)
    assert len(flood) > 6
    assert rig.ttft_s(expensive) < 30 * 400 * TOKEN_S


def test_a_long_queue_is_admitted_in_the_order_of_its_turns():
    rig, lengths = measured_rig(), random.Random(0)
    scheduler = rig.engine.scheduler
    scheduler.arrange(rig.now)  # reads the speeds
    for number in range(200):
        rig.submit([1] * lengths.choice([5, 50, 500]), salt=number)
        rig.engine.handle(rig.to_engine.popleft(), rig.now)
        rig.now += lengths.choice([0, 1, 100]) * TOKEN_S
    in_turn = list(scheduler._waiting_in_turn("t"))
    assert len(in_turn) == 200 and in_turn != list(scheduler.waiting)
    assert in_turn == sorted(scheduler.waiting, key=scheduler._turn)


def card_sized_rig():
    return Rig(device=8000, host=0, batch_tokens=8192, running=128, context=20_000)


def first_step_tokens(rig):
    rig.step_engine()
    return [end - start for _, start, end in rig.batches[-1]]


@pytest.mark.parametrize(("count", "tokens"), [(64, 128), (70, 128), (8, 1024)])
def test_a_burst_of_short_prompts_fills_a_step(count, tokens):
    rig = card_sized_rig()
    for salt in range(count):
        rig.submit([1] * tokens, salt=salt)
    assert first_step_tokens(rig) == [tokens] * (8192 // tokens)


def test_a_burst_fills_a_step_though_each_prompt_first_asks_the_store():
    rig = TimedRig(running=16)
    for salt in range(16):
        rig.submit([1] * 16, salt=salt)
    rig.run_until(lambda: rig.batches)
    assert sum(end - start for _, start, end in rig.batches[0]) == BATCH_TOKENS


@pytest.mark.parametrize(("count", "chunk"), [(1, [1024]), (5, [512]), (20, [])])
def test_short_prompts_wait_for_no_more_than_an_eighth_of_a_step_of_a_long_one(count, chunk):
    rig = card_sized_rig()
    for salt in range(count):
        rig.submit([1] * 128, salt=salt)
    rig.submit([2] * 9000)
    assert first_step_tokens(rig) == [128] * count + chunk


def test_a_long_prompts_hit_does_not_wait_for_a_whole_burst():
    rig = card_sized_rig()
    rig.ask([2] * 2000)
    rig.submit([2] * 2001)
    for salt in range(1, 65):
        rig.submit([1] * 128, salt=salt)
    assert first_step_tokens(rig) == [1] + [128] * 8
