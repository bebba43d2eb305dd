"""Steps that are planned and launched before the one before them has completed."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.purge_target import PurgeTarget
from kvtier.core.sampling import Sampling
from kvtier.store.messages import EndPurge, Purge
from kvtier_router.text.grammars import json_grammar
from kvtier_workers import messages as m
from tests import tiny
from tests.workers.ahead_rig import AheadRig
from tests.workers.engine.sampling.test_sampler import Operators
from tests.workers.engine.test_properties import ImpatientRig, check_random_traffic
from tests.workers.real_engine import RealEngine
from tests.workers.rig import BLOCK, expected_answer


class ImpatientAheadRig(AheadRig, ImpatientRig):
    pass


@settings(max_examples=100)
@given(
    device=st.integers(2, 16),
    host=st.integers(0, 24),
    disk=st.sampled_from([0, 10, 60]),
    batch_tokens=st.integers(1, 24),
    kind=st.sampled_from([AheadRig, ImpatientAheadRig]),
    seed=st.integers(),
)
def test_random_ends_cancels_purges_and_preemptions_lose_no_block_and_change_no_token(kind, **shape):
    check_random_traffic([kind(**shape)], shape["device"] * BLOCK)


def launched(*requests, steps=2, **shape):
    rig = AheadRig(early_ends=0, **{"host": 0} | shape)
    ids = [rig.submit(*request) for request in requests]
    for _ in range(steps):
        assert rig.launch_step()
    return rig, ids


def test_an_answer_of_known_length_takes_no_step_more():
    rig, (request_id,) = launched(([1, 2], 6))
    assert not rig.launch_step()  # two steps are the most
    rig.settle()
    assert rig.answers[request_id] == expected_answer([1, 2], 6)
    assert [end for ((_, _, end),) in rig.batches] == [2, 3, 4, 5, 6, 7]


def test_an_end_token_goes_out_at_once_and_the_step_after_it_is_thrown_away():
    rig, (request_id,) = launched(([1, 2, 0], 9))
    rig.end_early(request_id, 1)
    rig.complete_step()
    rig.step_service()
    assert rig.finished[request_id] == "stop"
    assert rig.engine.pool.available == 6  # the step writes its page, and copies its prompt's tail to another
    rig.settle()
    assert (len(rig.answers[request_id]), len(rig.batches), len(rig.engine.pool.directory)) == (1, 2, 1)
    rig.assert_nothing_lost()


def test_a_block_is_visible_only_once_its_step_has_completed():
    rig, _ = launched(([1] * 20, 1))
    sizes = [len(rig.engine.pool.directory)]
    for _ in range(2):
        rig.complete_step()
        sizes.append(len(rig.engine.pool.directory))
    assert sizes == [0, 2, 4]


def test_the_steps_under_way_at_a_purge_cache_nothing():
    rig, (request_id,) = launched(([1] * 20, 8))
    rig.engine.handle(Purge(0, PurgeTarget(everything=True)), rig.now)
    rig.engine.take_messages()
    rig.engine.handle(EndPurge(0), rig.now)
    rig.settle()
    assert rig.answers[request_id] == expected_answer([1] * 20, 8)
    assert not rig.entries()
    rig.assert_nothing_lost()


def test_equal_answers_share_their_blocks_and_still_run_ahead():
    rig, ids = launched(([1], 14), ([1], 14), device=10)
    while rig.steps:
        rig.complete_step()
        rig.launch_step()
    rig.settle()
    assert [rig.answers[request_id] for request_id in ids] == [expected_answer([1], 14)] * 2
    assert (rig.launched_ahead, len(rig.engine.pool.directory)) == (13, 4)
    rig.assert_nothing_lost()


def test_nobody_is_preempted_for_a_token_that_may_not_be_needed():
    rig, (first, _) = launched(([1] * 4, 4), ([2] * 4, 4), steps=1, device=2)
    rig.end_early(first, 1)
    assert not rig.launch_step()
    rig.settle()
    assert len(rig.finished) == 2
    assert not rig.engine.scheduler.preemptions


def test_a_stop_waits_for_the_launched_steps():
    rig, _ = launched(([1], 9))
    rig.engine.handle(m.Stop(), rig.now)
    for _ in range(2):
        assert not rig.engine.stopped
        rig.complete_step()
    assert rig.engine.stopped


def real_answers(rig, settle):
    grammar = json_grammar({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4})
    samplings = [Sampling(40), Sampling(33, 1.0, seed=1, logprobs=2), Sampling(60, 2.0, 0.9, 50, seed=2)]
    for number, sampling in enumerate(samplings):
        rig.submit(tiny.random_tokens(10 + 20 * number, number), sampling)
        rig.submit(tiny.random_tokens(30, 9), sampling, grammar=grammar)
    rig.submit([1, 2], Sampling(9), grammar="{not a grammar")
    settle()
    return rig.answers, rig.ends


@pytest.mark.parametrize("device_tokens", [1024, 128])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_real_model_gives_the_same_tokens_when_steps_run_ahead(tiny_model, tmp_path, device, device_tokens):
    plain, ahead = (RealEngine(tiny_model, tmp_path, device_tokens, device, dtype="float32") for _ in range(2))
    answers, ends = real_answers(ahead, ahead.settle_ahead)
    assert (answers, ends) == real_answers(plain, plain.settle)
    assert {"stop", "length"} < {end if isinstance(end, str) else "refused" for end in ends.values()}
    assert ahead.launched_ahead > 40
    assert bool(ahead.engine.scheduler.preemptions) == (device_tokens == 128)


def launch_two_steps(rig):
    rig.submit([1, 2, 3], Sampling(9, 1.0, logprobs=1, ignore_eos=True))
    rig.submit([4] * 30, Sampling(9, ignore_eos=True))
    step = None
    for _ in range(2):
        step = rig.setup.runner.launch(batch := rig.engine.plan(0.0, 0.0), step)
        rig.engine.launch(batch, 0.0, 0.0)
        step.sample()
    return batch


def test_launching_a_step_reads_no_value(tiny_model, tmp_path):
    rig = RealEngine(tiny_model, tmp_path)
    with Operators() as operators, mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError):
        batch = launch_two_steps(rig)
    assert [(work.start, work.end) for work in batch] == [(3, 4), (21, 30)]
    assert not [name for name, _ in operators.calls if any(read in name for read in ("item", "_scalar_", "nonzero"))]


def test_sampling_a_step_takes_no_more_operators_for_more_grammars(tiny_model, tmp_path):
    counts = []
    for rows in (2, 24):
        rig = RealEngine(tiny_model, tmp_path)
        for row in range(rows):
            rig.submit([row], Sampling(9, 1.0, 0.9, logprobs=1), grammar=json_grammar({"type": "string"}))
        rig.compile_grammars()
        step = rig.setup.runner.launch(rig.plan())
        with Operators() as operators:
            step.sample()
            sampled = step.read()
        assert [type(token) for token in sampled] == [m.SampledToken] * rows
        counts.append(len(operators.calls))
    assert counts[0] == counts[1]


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
def test_launching_a_step_does_not_wait_for_the_card(tiny_model, tmp_path, graphs):
    rig = RealEngine(tiny_model, tmp_path, device="cuda", cuda_graphs=graphs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        launch_two_steps(rig)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(rig.engine.scheduler.launched) == 2
