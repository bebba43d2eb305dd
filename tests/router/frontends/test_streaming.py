"""Requests that share one call to a worker, and their tokens on the way to HTTP clients."""

import asyncio
import json

import pytest
from grpc import StatusCode

from kvtier.runtime.refusal import Refusal
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.fleet import worker_calls
from kvtier_router.pipeline import Pipeline
from tests.router.asking import PROMPT, ask, ids, loads, rest, stream
from tests.router.frontends.scripted_http import BODIES, KEY, Followed, serving
from tests.router.mock_worker import MockWorker, continuation, serving_fleet
from tests.waiting import until

ANSWER = continuation(PROMPT, 12)


class CountingWorker(MockWorker):
    calls = 0

    async def Multiplex(self, messages, context):
        self.calls += 1
        await super().Multiplex(messages, context)


async def test_requests_share_one_call_and_one_that_nobody_reads_holds_up_no_other():
    async with serving_fleet(worker := CountingWorker()) as fleet:
        pipeline = Pipeline(fleet)
        first = await anext(slow := stream(pipeline, tokens=400))
        await until(lambda: not worker.running)
        answers = await asyncio.gather(*(ask(pipeline, [number]) for number in range(20)))
        assert list(map(ids, answers)) == [continuation([number], 12) for number in range(20)]
        late = await rest(slow)
        assert ids([first, *late]) == continuation(PROMPT, 400)
        assert [delta.more for delta in late] == [True] * 398 + [False]
        assert (worker.calls, loads(fleet)) == (1, [0])


async def test_a_client_that_catches_up_lets_other_requests_run_meanwhile():
    async with serving_fleet(worker := MockWorker()) as fleet:
        await anext(slow := stream(pipeline := Pipeline(fleet), tokens=400))
        await until(lambda: not worker.running)
        await ask(pipeline)  # on the same call, so the backlog has arrived
        unturned = []
        async for delta in slow:
            unturned.append(delta)
            asyncio.get_running_loop().call_soon(unturned.clear)
            assert len(unturned) <= 32


async def test_leaving_cancels_only_that_request():
    async with serving_fleet(worker := MockWorker()) as fleet:
        pipeline, gate = Pipeline(fleet), asyncio.Event()
        worker.fault = lambda request, sent: sent == 2 and gate
        leaving, staying = (asyncio.create_task(ask(pipeline)) for _ in range(2))
        await until(lambda: len(worker.running) == 2)
        leaving.cancel()
        await until(lambda: len(worker.running) == 1)
        gate.set()
        assert (ids(await staying), pipeline.dispatcher.failovers) == (ANSWER, {})


async def test_a_request_too_large_for_a_message_fails_alone(monkeypatch):
    monkeypatch.setattr(worker_calls, "_MAX_START_BYTES", 1000)
    monkeypatch.setattr(worker_calls, "_MESSAGE_BYTES", 300)
    async with serving_fleet(worker := CountingWorker()) as fleet:
        pipeline = Pipeline(fleet)
        asks = [ask(pipeline, grammar="g" * size) for size in (1000, 500, 0, 0, 0)]
        refusal, *answers = await asyncio.gather(*asks, return_exceptions=True)
        assert (refusal.code, list(map(ids, answers))) == (StatusCode.RESOURCE_EXHAUSTED, [ANSWER] * 4)
        assert worker.calls == 1


@pytest.mark.parametrize("code", [StatusCode.INTERNAL, StatusCode.UNAVAILABLE])
async def test_a_shared_call_that_breaks_is_opened_again_and_its_requests_resume(code):
    class Breaking(CountingWorker):
        async def Multiplex(self, messages, context):
            if not self.calls:
                self.calls += 1
                await anext(messages)
                await context.abort(code, "reset by a proxy")
            await super().Multiplex(messages, context)

    async with serving_fleet(worker := Breaking()) as fleet:
        pipeline = Pipeline(fleet, wait_s=60)
        assert list(map(ids, await asyncio.gather(ask(pipeline), ask(pipeline)))) == [ANSWER] * 2
        assert (worker.calls, pipeline.dispatcher.failovers) == (2, {"died": 2})


async def test_a_worker_cannot_queue_more_tokens_than_were_asked_for():
    class Endless(MockWorker):
        async def Generate(self, request, context):
            for _ in range(100):
                await context.write(pb.WorkerGenerateResponse(token_id=ANSWER[0]))

    async with serving_fleet(Endless()) as fleet:
        deltas = stream(Pipeline(fleet, wait_s=0), tokens=3)
        assert ids([await anext(deltas) for _ in range(3)]) == ANSWER[:1] * 3
        with pytest.raises(Refusal, match="broke off after 3 tokens"):
            await anext(deltas)


async def test_a_worker_that_leaves_the_fleet_finishes_its_answers_and_then_the_channel_closes():
    async with serving_fleet(worker := MockWorker()) as fleet:
        gate = asyncio.Event()
        worker.fault = lambda request, sent: sent == 2 and gate
        task = asyncio.create_task(ask(Pipeline(fleet, wait_s=0)))
        await until(lambda: worker.running)
        closing = asyncio.create_task(fleet.connections[0].close(3600))
        await asyncio.sleep(0)
        gate.set()
        assert ids(await task) == ANSWER
        await until(closing.done)


def texts(chunk):
    events = [json.loads(line[6:]) for line in chunk.decode().splitlines() if line.startswith("data: {")]
    parts = [event["choices"][0] if "choices" in event else event for event in events]
    deltas = [part.get("delta", part) for part in parts]
    found = [delta if isinstance(delta, str) else delta.get("text") or delta.get("content") for delta in deltas]
    return list(filter(None, found))


@pytest.mark.parametrize("path", BODIES)
async def test_tokens_that_arrive_together_are_written_together_and_none_waits_for_a_later_one(tmp_path, path):
    odd = 'a "\0\u2028\n猫'
    async with serving(tmp_path) as api:
        api.pipeline.script = ["a", Followed("b"), Followed(odd), "d", "e", asyncio.Event()]
        body = json.dumps(BODIES[path] | {"stream": True}).encode()
        async with api.socket(path, f"Content-Length: {len(body)}", body) as (reader, _):
            await reader.readuntil(b"\r\n\r\n")
            chunks = [await reader.readexactly(int(await reader.readline(), 16) + 2) for _ in range(3)]
    assert list(map(texts, chunks)) == [["a"], ["b", odd, "d"], ["e"]]


async def test_an_http_1_0_client_gets_its_events_without_chunks(tmp_path):
    async with serving(tmp_path) as api:
        body = json.dumps(BODIES["/v1/completions"] | {"stream": True}).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", api.port)
        head = f"POST /v1/completions HTTP/1.0\r\nx-api-key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        await reader.readuntil(b"\r\n\r\n")
        events = await reader.readuntil(b"data: [DONE]\n\n")
        writer.transport.abort()
    assert (texts(events), b"\r" in events) == (list("Hi!"), False)
