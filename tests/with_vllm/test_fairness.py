"""One tenant against another in vLLM's real scheduler. The ranks check all KV, and so every answer."""

import itertools

import pytest

from tests import tiny
from tests.with_vllm.rig import BLOCK
from tests.with_vllm.worker_rig import CLOCK, PLACES, SLOTS, running_worker

_SEEDS = itertools.count()


@pytest.fixture(scope="module", params=[False, True], ids=["sync", "async"])
def started(request, tiny_model, tmp_path_factory):
    with running_worker(tiny_model, tmp_path_factory.mktemp("data"), request.param) as worker:
        yield worker


@pytest.fixture
def worker(started):
    CLOCK.now += 3600  # the last test's turns are over
    return started


def flood(worker, tenant, count, tokens, new_tokens):
    return [worker.add(tenant, tiny.random_tokens(tokens, next(_SEEDS)), new_tokens) for _ in range(count)]


def steps_until(worker, condition):
    for steps in range(2000):
        if condition():
            return steps
        worker.rig.step()
    raise AssertionError("it did not happen")


def check_answers(worker, calls):
    worker.rig.settle()
    for call in calls:
        states = call.state_up_to(call.prompt_tokens + call.request.max_tokens - 1)
        assert call.tokens == [state[0] for state in states[call.prompt_tokens - 1 :]]


@pytest.mark.parametrize(
    "shape",
    [(3 * PLACES, 4, 40), (4, SLOTS * BLOCK // 2 - 15, 14), (1, SLOTS * BLOCK - 15, 14), (6, 150, 1)],
    ids=["every place", "the whole pool", "the whole pool with one", "every step"],
)
def test_a_quiet_tenant_gets_its_token_in_a_few_steps_when_another_holds(worker, shape):
    noisy = flood(worker, "noisy", *shape)
    steps_until(worker, lambda: noisy[0].tokens)
    (quiet,) = flood(worker, "quiet", 1, 40, 2)
    assert steps_until(worker, lambda: quiet.tokens) <= 6
    assert not noisy[-1].done
    check_answers(worker, [*noisy, quiet])


def test_a_prompt_that_does_not_fit_holds_up_only_its_own_tenant_and_gets_its_turn(worker, monkeypatch):
    monkeypatch.setattr("kvtier_workers.bridge.fair_shares._PATIENCE_S", 0.0)
    monkeypatch.setattr("kvtier_workers.vllm.scheduler.fair.CONTEST_EVERY_S", 0.0)
    (stream,) = flood(worker, "noisy", 1, 100, 30)
    steps_until(worker, lambda: stream.tokens)
    (large,) = flood(worker, "noisy", 1, SLOTS * BLOCK - 8, 1)
    (quiet,) = flood(worker, "quiet", 1, 20, 90)
    assert steps_until(worker, lambda: quiet.tokens) <= 3
    steps_until(worker, lambda: large.done)
    assert stream.done and not quiet.done
    check_answers(worker, [stream, large, quiet])


def test_one_tenants_requests_start_in_their_order(worker):
    calls, order = flood(worker, "only", 10, 70, 20), []
    steps_until(worker, lambda: order.extend(c for c in calls if c.tokens and c not in order) or len(order) == 10)
    assert order == calls
    check_answers(worker, calls)
