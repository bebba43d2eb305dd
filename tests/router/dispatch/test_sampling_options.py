"""Which workers get a request with sampling options, and what they are sent."""

import asyncio
import contextlib

import pytest

from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier.runtime.refusal import Refusal
from kvtier_router.dispatch.dispatcher import Dispatcher
from kvtier_router.request import Request
from kvtier_router.routing.preparing import prepare
from kvtier_router.routing.request_state import RequestState
from kvtier_router.tenancy.switch import CacheSwitch
from kvtier_router.tenancy.tenants import Tenant
from tests.router.asking import PROMPT, packed
from tests.router.dispatch.test_failover import DEATH, FULL, fail, mocks
from tests.router.mock_worker import MockWorker, serving_fleet
from tests.waiting import until

TENANT = Tenant("a", "a", "", b"a", CacheSwitch())
SCORING = {"logprobs": 0, "prompt_logprobs": True}


def state_of(preferred=None, max_tokens=6, **sampling):
    request = Request("tiny", packed(PROMPT), Sampling(max_tokens, **sampling), [], "")
    return RequestState(
        "", request, "tiny", lambda group: prepare(TENANT, request, group, CacheMode.ON), preferred_worker=preferred
    )


async def answer(dispatcher, state=None, **options):
    state, tokens = state or state_of(**options), []
    state.request_id = dispatcher.new_request_id()
    async with contextlib.aclosing(dispatcher.stream(state)) as stream:
        while not (tokens and tokens[-1].finish_reason):
            tokens.append(await anext(stream))
    return tokens


async def test_a_resumed_answer_keeps_its_options_and_its_prompt_is_scored_once():
    workers = mocks(2)
    async with serving_fleet(*workers) as fleet:
        fail(workers, DEATH, 3)
        tokens = await answer(Dispatcher(fleet, 0), min_tokens=5, logit_bias=((4, 1.0),), **SCORING)
        first, second = sorted((r for worker in workers for r in worker.requests), key=lambda r: r.answered_tokens)
        assert first.sampling == second.sampling and (second.sampling.min_tokens, second.max_tokens) == (5, 3)
        assert (first.prompt_logprobs, second.prompt_logprobs) == (True, False)
        assert [-token.logprob for token in tokens[0].prompt_logprobs] == PROMPT[1:]
        assert not any(token.prompt_logprobs for token in tokens[1:])


async def test_a_scored_prompt_is_expected_to_write_but_not_to_hit():
    async with serving_fleet(worker := MockWorker()) as fleet:
        dispatcher, gate = Dispatcher(fleet, 0), asyncio.Event()
        worker.fault = lambda request, sent: gate
        tasks = []
        for options in (SCORING, {}, SCORING):
            tasks.append(asyncio.create_task(answer(dispatcher, **options)))
            await until(lambda: len(worker.requests) == len(tasks))
        gate.set()
        assert (await asyncio.gather(*tasks))[-1][0].cache.miss_reason == "disabled"
        assert [request.expected_cached_tokens for request in worker.requests] == [0, 16, 0]
        assert not worker.requests[1].HasField("sampling")


async def test_options_are_fitted_to_the_model_before_a_worker_is_asked():
    async with serving_fleet(worker := MockWorker(context_tokens=24)) as fleet:
        with pytest.raises(Refusal, match=r"in stop_token_ids is outside the vocabulary of 258"):
            await answer(Dispatcher(fleet, 0), stop_token_ids=(2**40,))
        await answer(Dispatcher(fleet, 0), max_tokens=99, min_tokens=99)
        assert [(request.sampling.min_tokens, request.max_tokens) for request in worker.requests] == [(24, 24)]


async def test_a_preferred_worker_gets_the_request_unless_it_cannot_or_has_failed_it():
    workers = [*mocks(2), MockWorker(fingerprint=b"other weights")]
    async with serving_fleet(*workers) as fleet:
        dispatcher, views = Dispatcher(fleet, 0), {session.view.name: session.view for session in fleet.sessions}

        async def served_by(name):
            return (await answer(dispatcher, preferred=views[name]))[0].cache.worker

        assert [await served_by(name) for name in "001122"] == list("001122")
        fail(workers[:1], FULL)
        assert await served_by("0") != "0"
        workers[1].announce(draining=True)
        await until(lambda: views["1"].draining)
        assert await served_by("1") != "1"
