"""`n` and batches of prompts: several answers for one call."""

import asyncio
import contextlib
import json

import pytest
from grpc import StatusCode

from kvtier.core.keys import unpack_tokens
from kvtier_router.pipeline import Pipeline
from kvtier_router.tenancy.limits import RequestLimits
from tests import tiny
from tests.router.asking import loads
from tests.router.frontends.scripted_http import HELLO, serving
from tests.router.mock_worker import MockWorker, continuation, serving_fleet
from tests.waiting import until

PROMPTS = [[1, 2, 3], [4, 5], [6]]


@contextlib.asynccontextmanager
async def serving_workers(folder, *workers, **options):
    async with serving_fleet(*workers) as fleet, serving(folder, Pipeline(fleet, **options)) as api:
        yield api
        await until(lambda: not any(loads(fleet)))


@pytest.mark.parametrize("stream", [False, True])
async def test_each_prompt_gets_n_choices_in_order_and_counts_once(tmp_path, stream):
    async with serving_workers(tmp_path, worker := MockWorker()) as api:
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        answer = await api.openai.completions.create(model="tiny", prompt=PROMPTS, n=2, max_tokens=8, seed=5, **options)
        chunks = [chunk async for chunk in answer] if stream else [answer]
    texts = [""] * 6
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.text
    seeds = sorted({request.seed for request in worker.requests})
    assert seeds[0] == 5 and len({chunk.id for chunk in chunks}) == 1
    assert texts == [
        tiny.byte_tokenizer().decode(continuation(prompt, 8, seed=seed)) for prompt in PROMPTS for seed in seeds
    ]
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (6, 48)


async def test_the_other_choices_wait_for_the_prefill_and_go_to_its_worker(tmp_path):
    workers, gate = [MockWorker(), MockWorker()], asyncio.Event()
    for worker in workers:
        worker.fault = lambda request, sent: gate
    async with serving_workers(tmp_path, *workers) as api:
        task = asyncio.create_task(api.openai.chat.completions.create(model="tiny", messages=HELLO, n=5, max_tokens=4))
        await until(lambda: any(worker.running for worker in workers))
        await api.openai.models.list()
        assert sum(len(worker.requests) for worker in workers) == 1
        gate.set()
        assert len({choice.message.content for choice in (await task).choices}) == 5
    assert sorted(len(worker.requests) for worker in workers) == [0, 5]


async def test_a_batch_keeps_within_the_limit_on_concurrency(tmp_path):
    worker, most, ended = MockWorker(), [], set()

    def note(request, sent):
        most.append(len(worker.running - ended))  # the worker forgets a request a moment after its last token
        if sent == request.max_tokens - 1:
            ended.add(request.request_id)

    worker.fault = note
    async with serving_workers(tmp_path, worker, limits=RequestLimits(2)) as api:
        answer = await api.openai.completions.create(model="tiny", prompt=PROMPTS * 4)
    assert (len(answer.choices), max(most)) == (12, 2)


async def test_a_batch_fails_whole_and_ends_its_other_answers(tmp_path):
    worker = MockWorker()
    refusal = StatusCode.INVALID_ARGUMENT, "not this one"
    worker.fault = lambda request, sent: refusal if unpack_tokens(request.token_ids) == [6] else asyncio.Event()
    async with serving_workers(tmp_path, worker) as api:
        response = await api.post("/v1/completions", model="tiny", prompt=PROMPTS)
        assert (response.status, json.loads(response.text_body)["error"]["message"]) == (400, "not this one")
        await until(lambda: not worker.running)


async def test_echo_puts_the_prompt_before_the_answer(tmp_path):
    async with serving_workers(tmp_path, MockWorker()) as api:
        options = {"model": "tiny", "prompt": "ab", "seed": 0}
        plain, echoed, alone = [
            (await api.openai.completions.create(**options, **more)).choices[0].text
            for more in ({}, {"echo": True}, {"echo": True, "max_tokens": 0})
        ]
    assert (echoed, alone) == ("ab" + plain, "ab")


async def test_a_finished_choice_gives_up_its_place(tmp_path):
    worker, gate = MockWorker(), asyncio.Event()
    worker.fault = lambda request, sent: unpack_tokens(request.token_ids) == [6] and gate
    async with serving_workers(tmp_path, worker, limits=RequestLimits(3)) as api:
        batch = asyncio.create_task(api.post("/v1/completions", model="tiny", prompt=PROMPTS, max_tokens=1))
        await until(lambda: len(worker.requests) == 3 and len(worker.running) == 1)
        await api.openai.models.list()
        assert (await api.post("/v1/completions", model="tiny")).status == 200
        gate.set()
        assert (await batch).status == 200


async def test_the_sdk_can_follow_choices_that_begin_out_of_order(tmp_path):
    worker, gate = MockWorker(), asyncio.Event()
    worker.fault = lambda request, sent: worker.requests.index(request) == 1 and gate
    options = {"model": "tiny", "messages": HELLO, "n": 3, "max_tokens": 4, "seed": 1, "logprobs": True}
    async with serving_workers(tmp_path, worker) as api:
        async with api.openai.chat.completions.stream(**options) as stream:
            async for event in stream:
                if event.type == "chunk" and event.chunk.choices[0].index == 2 and event.chunk.choices[0].finish_reason:
                    gate.set()
            streamed = stream.current_completion_snapshot
        whole = await api.openai.chat.completions.create(**options)
    first, second = (
        [(each.message.role, each.message.content, each.logprobs.content) for each in answer.choices]
        for answer in (streamed, whole)
    )
    assert first == second
