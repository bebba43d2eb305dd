import pytest

from kvtier.core.blocks import Tier
from kvtier.store.fetches import FETCH_STALL_S
from kvtier.store.offers import OFFER_WAIT_S
from kvtier_workers import messages as m
from tests.workers.rig import Rig, expected_answer

DOCUMENT = [1, 2] * 12  # six blocks
OTHER = [2] * 31


def computed_tokens(rig):
    return sum(end - start for batch in rig.batches for _, start, end in batch)


def test_a_prefix_falls_from_tier_to_tier_and_is_hit_in_each():
    rig = Rig(device=8, host=16, disk=60)
    assert rig.ask([*DOCUMENT, 0]) == (0, 0, 0)
    assert rig.ask([*DOCUMENT, 1]) == (24, 0, 0)
    rig.ask(OTHER)
    assert rig.ask([*DOCUMENT, 2]) == (0, 24, 0)
    for salt in (1, 2, 3):
        assert rig.ask(OTHER, salt=salt) == (0, 0, 0)
    assert rig.ask([*DOCUMENT, 2]) == (0, 0, 24)


@pytest.mark.parametrize("staging", [False, True])
def test_a_prefix_longer_than_the_host_pool_streams_through_it(staging):
    rig = Rig(device=8, host=2, disk=60, staging=staging)
    rig.ask([*DOCUMENT, 0])
    rig.ask(OTHER)
    assert rig.ask([*DOCUMENT, 0]) == (0, 0, 24)


def test_without_a_disk_a_small_host_pool_keeps_the_head():
    rig = Rig(device=8, host=3)
    rig.ask([*DOCUMENT, 0])
    assert sorted(entry.block.depth for entry in rig.host.directory) == [0, 1, 2]


def test_generated_blocks_are_cached_too():
    rig = Rig()
    rig.ask([0, 1], max_tokens=12)
    assert rig.ask([0, 1, *expected_answer([0, 1], 12)]) == (13, 0, 0)


def test_a_wholly_cached_prompt_still_computes_its_last_token():
    rig = Rig()
    rig.ask(DOCUMENT)
    assert rig.ask(DOCUMENT) == (23, 0, 0)
    assert [report.written for report in rig.reports.values()] == [24, 0]


def test_requests_that_arrive_together_prefill_their_prefix_once():
    rig = Rig(device=16, batch_tokens=64)
    for question in range(3):
        rig.submit([*DOCUMENT, question])
    rig.settle()
    assert computed_tokens(rig) == 24 + 3
    assert [report.cached[Tier.DEVICE] for report in rig.reports.values()] == [0, 24, 24]


def test_when_the_first_of_them_is_cancelled_the_next_goes_on_from_its_blocks():
    rig = Rig(device=16)
    first, second = rig.submit([*DOCUMENT, 0]), rig.submit([*DOCUMENT, 1])
    while not rig.batches:
        rig.turn()
    rig.cancel(first)
    rig.settle()
    assert (rig.answers[first], rig.reports[second].cached[Tier.DEVICE], computed_tokens(rig)) == ([], 8, 25)


def test_a_decode_gets_a_token_in_every_step_of_a_long_prefill():
    rig = Rig(device=32)
    decoding = rig.submit([0], max_tokens=30)
    rig.turn()
    prefilling = rig.submit(OTHER)
    rig.settle()
    shared = [batch for batch in rig.batches if any(work[0] == prefilling for work in batch)]
    assert len(shared) == 5
    assert all(batch[0][0] == decoding and sum(end - start for _, start, end in batch) <= 8 for batch in shared)


@pytest.mark.parametrize("host", [0, 32])
def test_preempted_work_resumes_with_the_same_tokens(host):
    rig = Rig(device=8, host=host)
    ids = [rig.submit([salt] * 6, max_tokens=20, salt=salt) for salt in range(3)]
    rig.settle()
    assert rig.engine.scheduler.preemptions > 0
    assert [rig.answers[i] for i in ids] == [expected_answer([salt] * 6, 20, salt) for salt in range(3)]
    if host:  # it came back from the cache: at most one block is computed again each time
        assert computed_tokens(rig) <= 3 * 25 + 4 * rig.engine.scheduler.preemptions


@pytest.mark.parametrize(("shape", "tokens"), [({"context": 10}, 7), ({"device": 2}, 5)])
def test_an_answer_ends_where_the_context_or_the_pool_does(shape, tokens):
    rig = Rig(**shape)
    request_id = rig.submit([0] * 4, max_tokens=99)
    rig.settle()
    assert (len(rig.answers[request_id]), rig.finished[request_id]) == (tokens, "length")


def on_disk_only():
    rig = Rig(device=12, host=2, disk=60)
    rig.ask([*DOCUMENT, 0])
    rig.ask([2] * 48)
    return rig


def test_a_hung_disk_holds_up_no_other_request_and_ends_as_a_miss():
    rig = on_disk_only()
    rig.disk_hangs = True
    stuck, other = rig.submit([*DOCUMENT, 0]), rig.submit([0, 0], max_tokens=8)
    rig.settle()
    assert other in rig.finished and stuck not in rig.finished
    rig.now += FETCH_STALL_S
    rig.settle()
    assert rig.answers[stuck] == expected_answer([*DOCUMENT, 0], 1)
    for _ in ("write-through", "spill"):
        rig.now += OFFER_WAIT_S
        rig.settle()
    assert rig.engine.pool.available == 12


def test_a_failed_load_is_recomputed_and_not_tried_for_ever():
    rig = on_disk_only()
    rig.disk_failure_rate = 1.0
    assert rig.ask([*DOCUMENT, 0]) == (0, 0, 0)
    rig.assert_nothing_lost()


@pytest.mark.parametrize("turns", range(24))
def test_a_request_can_be_cancelled_at_any_point_of_its_load(turns):
    rig = on_disk_only()
    request_id = rig.submit([*DOCUMENT, 0], max_tokens=10)
    for _ in range(turns):
        rig.turn()
    rig.cancel(request_id)
    rig.ask([1] * 48)  # it needs every slot, so it would get any that a late copy still writes to
    rig.assert_nothing_lost()


def test_a_stop_hands_over_the_blocks_of_running_requests():
    rig = Rig(disk=60)
    rig.submit([*DOCUMENT, 0], max_tokens=99)
    while not rig.answers:
        rig.turn()
    rig.to_engine.append(m.Stop())
    rig.settle()
    assert rig.engine.stopped
    assert len(rig.stored) == 6
