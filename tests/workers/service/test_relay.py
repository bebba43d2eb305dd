import asyncio

import pytest

from kvtier.core.incidents import Incidents
from kvtier.runtime.refusal import Refusal
from kvtier.store.catalog import Catalog
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers.service.relay import QuestionRelay
from kvtier_workers.service.watch import Publisher


@pytest.fixture
async def fleet():
    """A relay, and the streams of routers a, b and c, and of a subscriber with no id."""
    publisher = Publisher(Catalog(), pb.Hello(), pb.Load, Incidents())
    streams = {name: publisher.subscribe(name) for name in ("a", "b", "c", "")}
    for stream in streams.values():
        await anext(stream)
    yield QuestionRelay(publisher), streams
    for stream in streams.values():
        await stream.aclose()


def ask(relay, **fields):
    request = pb.AskRoutersRequest(**{"from_router": "a", "question": b"?", "timeout_s": 60} | fields)
    return asyncio.create_task(relay.ask(request))


async def answer(relay, stream, name, reply=None):
    question = await anext(response.question async for response in stream if response.HasField("question"))
    await relay.reply(pb.ReplyRequest(question_id=question.id, router_id=name, reply=reply or question.question * 2))
    return question.id


async def test_every_other_router_is_asked_and_only_their_first_replies_count(fleet):
    relay, streams = fleet
    asking = ask(relay)
    question_id = await answer(relay, streams["b"], "b")
    for name in ("a", "b", "stranger"):
        await relay.reply(pb.ReplyRequest(question_id=question_id, router_id=name, reply=b"no"))
    await answer(relay, streams["c"], "c")
    assert await asking == pb.AskRoutersResponse(replies={"b": b"??", "c": b"??"})
    assert await relay.reply(pb.ReplyRequest(question_id=question_id, router_id="c")) == pb.ReplyResponse()


async def test_a_router_that_watches_and_does_not_reply_is_named_and_an_unknown_one_is_not(fleet):
    relay, _ = fleet
    assert await ask(relay, to_router="c", timeout_s=0.01) == pb.AskRoutersResponse(silent=["c"])
    assert await ask(relay, to_router="gone") == pb.AskRoutersResponse()


async def test_questions_replies_and_waits_are_bounded(fleet):
    relay, streams = fleet
    for fields in ({"timeout_s": 0}, {"timeout_s": float("nan")}, {"timeout_s": 301}, {"question": bytes(2 << 20)}):
        with pytest.raises(Refusal, match=r"timeout_s is|the limit is"):
            await ask(relay, **fields)
    waiting = [ask(relay) for _ in range(64)]
    with pytest.raises(Refusal, match="64 questions are open"):
        await ask(relay)
    with pytest.raises(Refusal, match="bytes together"):
        await answer(relay, streams["b"], "b", bytes(4 << 20))
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    assert await ask(relay, to_router="gone") == pb.AskRoutersResponse()
