"""One tenant against another in the real scheduler, on a fake clock."""

import random

import pytest

from kvtier.core.modes import CacheMode
from kvtier_workers.messages import SampledToken
from tests.workers.ahead_rig import AheadRig
from tests.workers.rig import BLOCK, expected_answer
from tests.workers.timed_rig import BATCH_TOKENS, TimedRig

POOL = 800


class QuickRig(TimedRig):
    """It does not check the KV, which would take time in the square of a prompt's length."""

    def _compute(self, work):
        return SampledToken(1) if work.samples else None

    def first_token_s(self, request_id):
        self.run_until(lambda: self.token_times[request_id])
        return self.token_times[request_id][0] - self.submitted_at[request_id]

    def run_for(self, seconds):
        until = self.now + seconds
        self.run_until(lambda: self.now >= until)

    def flood(self, count, tokens, max_tokens, tenant="noisy", **options):
        first = len(self.requests)
        return [self.submit([1] * tokens, max_tokens, first + i, tenant, **options) for i in range(count)]


def measured_rig(running=16, pool=POOL):
    rig = QuickRig(device=pool // BLOCK, host=2 * pool // BLOCK, disk=0, running=running)
    rig.first_token_s(rig.submit([1] * BATCH_TOKENS, salt=-1, tenant="quiet"))
    return rig


FLOODS = {
    "streams in every place": (16, 200, 4, 600),
    "streams in the only place": (1, 20, 4, 600),
    "streams that fill the pool": (16, 200, 90, 600),
    "one stream that fills the pool": (16, 20, POOL - 4, 600),
    "long prefills": (16, 200, 350, 1),
    "short prefills": (16, 400, 60, 1),
}


@pytest.mark.parametrize("quiet_tokens", [20, POOL * 6 // 10])
@pytest.mark.parametrize("flood", FLOODS)
def test_a_quiet_tenants_first_token_comes_within_twice_its_own_time_plus_a_second(flood, quiet_tokens):
    running, *shape = FLOODS[flood]
    rig = measured_rig(running)
    (alone,) = rig.flood(1, quiet_tokens, 1, "quiet")
    limit_s = 2 * rig.first_token_s(alone) + 1
    rig.flood(*shape)
    for pause_s in (0.05, 4.3, 3.1):
        rig.run_for(pause_s)
        (quiet,) = rig.flood(1, quiet_tokens, 2, "quiet")
        assert rig.first_token_s(quiet) < limit_s
        rig.run_until(lambda quiet=quiet: quiet in rig.finished)


def test_the_members_of_a_group_are_separate_tenants():
    rig = measured_rig()
    rig.flood(50, 4, 600, "group", tenant_id="noisy")
    rig.run_for(1)
    assert rig.first_token_s(*rig.flood(1, 20, 1, "group", tenant_id="quiet")) < 1


def test_two_busy_tenants_get_equal_places_and_then_preempt_no_more():
    rig = measured_rig()
    rig.flood(50, 4, 40, "first")
    rig.run_for(0.5)
    rig.flood(50, 4, 40, "second")
    rig.run_for(2)
    scheduler = rig.engine.scheduler
    assert sum(sequence.caller == "second" for sequence in scheduler.running) == 8
    rig.run_for(8)
    assert scheduler.preemptions == 8


def test_more_busy_tenants_than_places_take_turns_and_a_new_one_waits_for_one_round():
    rig = measured_rig(running=4)
    for number in range(100):
        rig.flood(5, 4, 1, f"busy-{number}")
    rig.run_for(0.5)
    served = len(rig.finished)
    rig.first_token_s(*rig.flood(1, 4, 1, "quiet"))
    assert len(rig.finished) - served < 150  # of 475 that were there first


def test_a_prompt_that_does_not_fit_beside_its_tenants_stream_holds_up_no_other_tenant():
    rig = measured_rig()
    (stream,) = rig.flood(1, 300, 300)
    rig.first_token_s(stream)
    (large,) = rig.flood(1, 700, 1)
    rig.run_for(0.1)
    assert rig.first_token_s(*rig.flood(1, 20, 1, "quiet")) < 0.5
    assert not (rig.token_times[large] or rig.engine.scheduler.preemptions)
    rig.first_token_s(large)


@pytest.mark.parametrize("mode", [CacheMode.ON, CacheMode.READ_ONLY, CacheMode.OFF])
def test_a_prompt_that_needs_the_whole_pool_neither_starves_nor_holds_up_streams_that_never_all_end(mode):
    rig = measured_rig(pool=4000)
    streams = rig.flood(1, 20, 100, "quiet")
    rig.run_for(1)
    (large,) = rig.flood(1, 3992, 1, mode=mode)
    waits_s = []
    while large not in rig.finished:
        assert rig.now < 150
        streams += rig.flood(1, 20, 100, "quiet")
        waits_s.append(rig.first_token_s(streams[-1]))
        rig.run_for(1)
    assert max(waits_s) < 1.2


@pytest.mark.parametrize("mode", [CacheMode.ON, CacheMode.OFF])
def test_large_guests_that_keep_coming_do_not_starve_a_prompt_that_needs_the_whole_pool(mode):
    rig = measured_rig()
    (large,) = rig.flood(1, POOL - 8, 1, mode=mode)
    while large not in rig.finished:
        assert rig.now < 60
        rig.run_for(0.1)
        rig.first_token_s(*rig.flood(1, POOL * 6 // 10, 50, "quiet"))


def check_preemptions(rig, rng, modes):
    for _ in range(40):
        tenant = rng.choice("aaabc")
        prompt = [0] * rng.choice([1, 9, 30, 50]) + [rng.randrange(3) for _ in range(3)]
        rig.submit(prompt, rng.randint(1, 10), ord(tenant), tenant, mode=rng.choice(modes))
        for _ in range(rng.randrange(6)):
            rig.now += rng.choice([0, 0.3])
            rig.turn()
    rig.settle()
    assert rig.engine.scheduler.preemptions
    assert all(rig.answers[name] == expected_answer(*request) for name, request in rig.requests.items())
    rig.assert_nothing_lost()


@pytest.mark.parametrize("modes", [[CacheMode.ON], [CacheMode.ON, CacheMode.READ_ONLY, CacheMode.OFF]])
@pytest.mark.parametrize("seed", range(12))
def test_preemptions_for_other_tenants_change_no_answer_and_lose_no_slot(seed, modes):
    rng = random.Random(seed)
    rig = AheadRig(16, rng.choice([0, 24]), running=rng.choice([1, 2, 6]), seed=seed)
    check_preemptions(rig, rng, modes)
