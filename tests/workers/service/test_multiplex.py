"""The worker's end of the shared call, with the real intake and requests. The test plays the engine and gRPC."""

import asyncio
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from kvtier.core.costs import Speeds
from kvtier.core.incidents import Incidents
from kvtier.core.keys import pack_tokens
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers import messages as m
from kvtier_workers.service import multiplex
from kvtier_workers.service.intake import Intake
from kvtier_workers.service.requests import Requests
from tests.waiting import until

HELLO = pb.Hello(model={"block_size": 4, "context_tokens": 64, "vocab_size": 99}, device_tokens=64, max_running=8)


class Call:
    def __init__(self):
        self.to_engine, self.drain = [], SimpleNamespace(begun=False)
        self.requests = Requests(self.to_engine.append, Speeds(), Incidents())
        self.incoming, self.written, self.taking = asyncio.Queue(), asyncio.Queue(), asyncio.Event()
        self.read = self.incoming.get
        self.taking.set()
        intake = Intake(HELLO, self.requests, self.drain, 50)
        multiplexer = multiplex.Multiplexer(self.requests, intake, lambda token: {"token_id": token.sampled.token_id})
        self.task = asyncio.create_task(multiplexer.serve(self))

    async def write(self, message):
        self.written.put_nowait(message)
        await self.taking.wait()

    async def send(self, *handles, cancels=(), **fields):
        request = {"token_ids": pack_tokens([1]), "tenant_salt": b"s", "max_tokens": 9, "top_p": 1} | fields
        starts = [{"handle": handle, "request": request | {"request_id": f"r{handle}"}} for handle in handles]
        self.incoming.put_nowait(pb.MultiplexRequest(starts=starts, cancels=cancels))
        await until(self.incoming.empty)

    def step(self, token_id, *handles, finish_reason=None):
        for handle in handles:
            self.requests.handle(m.Token(f"r{handle}", m.SampledToken(token_id), finish_reason, None))

    def cancelled(self):
        return [message.request_id for message in self.to_engine if isinstance(message, m.Cancel)]


@pytest.fixture
async def call():
    yield (call := Call())
    call.task.cancel()
    await asyncio.gather(call.task, return_exceptions=True)


async def test_a_step_is_one_message_and_steps_during_a_write_share_the_next(call):
    await call.send(*range(48))
    call.taking.clear()
    call.step(5, *range(48))
    assert await call.written.get() == pb.MultiplexResponse(handles=range(48), token_ids=[5] * 48)
    call.step(6, 0, 1)
    call.step(7, 1, finish_reason="length")
    call.taking.set()
    details = [{"index": 2, "response": {"token_id": 7}}]
    assert await call.written.get() == pb.MultiplexResponse(handles=[0, 1, 1], token_ids=[6, 6, 7], details=details)
    assert (len(call.requests), call.cancelled()) == (47, [])


async def test_a_refusal_an_abort_and_a_cancel_end_only_their_own_request(call):
    await call.send(0, 1, 2)
    await call.send(3, max_tokens=0, cancels=[1, 77])
    call.requests.handle(m.Aborted("r2", m.SamplingError("nan")))
    failures = [failure for _ in range(2) for failure in (await call.written.get()).failures]
    codes = [(3, StatusCode.INVALID_ARGUMENT.value[0]), (2, StatusCode.INTERNAL.value[0])]
    assert [(failure.handle, failure.code) for failure in failures] == codes
    call.step(5, 0, 1, 2)
    assert ((await call.written.get()).handles, call.cancelled()) == ([0], ["r1"])


@pytest.mark.parametrize("how", ["cancelled", "closed", "a handle in use"])
async def test_requests_end_with_the_call(call, how):
    await call.send(0, 1)
    if how == "cancelled":
        call.task.cancel()
    elif how == "closed":
        call.incoming.put_nowait(None)
    else:
        await call.send(1)
    await asyncio.wait([call.task])
    assert (call.cancelled(), len(call.requests), call.requests.on_close) == (["r0", "r1"], 0, set())


async def test_a_drain_delivers_the_last_tokens_marks_what_it_cuts_and_ends_the_call(call):
    await call.send(0)
    call.step(5, 0)
    call.drain.begun = True
    call.requests.close()
    with pytest.raises(Refusal, match="draining"):
        await call.task
    message = call.written.get_nowait()
    assert (message.token_ids, [(item.handle, item.draining) for item in message.failures]) == ([5], [(0, True)])


async def test_a_router_that_takes_no_output_can_start_no_more_requests(call, monkeypatch):
    monkeypatch.setattr(multiplex, "_MAX_UNSENT", 4)
    await call.send(0)
    call.taking.clear()
    call.step(5, *[0] * 10)
    assert len((await call.written.get()).handles) == 4
    await call.send(1)
    late = asyncio.create_task(call.send(2))
    await asyncio.sleep(0.1)
    assert "r2" not in call.requests
    call.taking.set()
    await late
    assert "r2" in call.requests


async def test_large_prompt_logprobs_do_not_share_a_message(call):
    await call.send(0, 1, 2)
    for handle in range(3):
        call.requests.handle(m.Token(f"r{handle}", m.SampledToken(5), None, m.Report(), bytes(600_000)))
    assert [(await call.written.get()).handles for _ in range(2)] == [[0, 1], [2]]


def refusals(call):
    messages = [call.written.get_nowait() for _ in range(call.written.qsize())]
    failures = [failure for message in messages for failure in message.failures]
    assert {failure.code for failure in failures} <= {StatusCode.RESOURCE_EXHAUSTED.value[0]}
    return [failure.handle for failure in failures]


async def test_a_full_worker_refuses_the_newest_request_of_the_tenant_with_most_waiting(call):
    await call.send(*range(51), owner="group", tenant="noisy")
    await call.send(*range(100, 126), owner="group", tenant="quiet")
    await call.send(51, owner="group", tenant="noisy")
    await call.send()
    assert refusals(call) == [50, *range(49, 24, -1), 125, 51]
    assert (len(call.requests), call.cancelled()) == (50, [f"r{handle}" for handle in range(49, 24, -1)])


async def test_answers_under_way_are_not_cut_for_another_tenant_which_still_gets_in(call):
    await call.send(*range(50), tenant="noisy")
    for handle in range(50):
        call.requests.handle(m.Token(f"r{handle}", m.SampledToken(5), None, m.Report()))
    await call.send(100, 101, tenant="quiet")
    await call.send(50, tenant="noisy")
    await call.send()
    assert (refusals(call), call.cancelled(), "r101" in call.requests) == ([50], [], True)
