"""The worker's end of `ExpandImages`. The test plays the engine."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from kvtier.core.costs import Speeds
from kvtier.core.incidents import Incidents
from kvtier.core.keys import pack_tokens
from kvtier.runtime.refusal import Refusal
from kvtier.v1 import worker_pb2 as pb
from kvtier_workers import messages as m
from kvtier_workers.service import expansions, requests
from kvtier_workers.service.intake import Intake
from kvtier_workers.service.requests import Requests
from kvtier_workers.templates import Templates, with_processors_template

HELLO = pb.Hello(model={"block_size": 4, "context_tokens": 64, "vocab_size": 99}, device_tokens=64, max_running=8)
IMAGE = pb.Image(digest=bytes(32), data=b"file", length=1)


class Service:
    def __init__(self, max_images=2):
        self.to_engine = []
        self.requests = Requests(self.to_engine.append, Speeds(), Incidents())
        self.intake = Intake(HELLO, self.requests, SimpleNamespace(begun=False), 50, max_images=max_images)
        self.expansions = expansions.Expansions(self.to_engine.append, HELLO.model, self.requests, self.intake)

    def generate(self, request_id, tenant="acme", images=(IMAGE,)):
        fields = {"token_ids": pack_tokens([1]), "tenant_salt": b"s", "max_tokens": 1, "top_p": 1, "tenant": tenant}
        request = pb.WorkerGenerateRequest(request_id=request_id, images=images, processed_image_bytes=900, **fields)
        self.requests.start(self.intake.to_generate(request), 0, lambda _: None)

    async def ask(self, tenant="acme"):
        request = pb.ExpandImagesRequest(token_ids=pack_tokens([1]), images=[IMAGE], root=bytes(32), tenant=tenant)
        task = asyncio.create_task(self.expansions.expand(request))
        await asyncio.sleep(0)
        return task


async def refusal(task):
    with pytest.raises(Refusal) as error:
        await task
    return error.value.code, error.value.message


async def test_a_call_ends_with_the_engines_answer_its_refusal_or_its_death():
    service = Service()
    good, bad, lost = [await service.ask() for _ in range(3)]
    service.expansions.hear(m.Expanded(service.to_engine[1].request_id, problem="image 1 is corrupt"))
    service.expansions.hear(m.Expanded(service.to_engine[0].request_id, pack_tokens([1, 1]), [(0, 2)], 900))
    service.requests.close()
    assert await good == pb.ExpandImagesResponse(
        token_ids=pack_tokens([1, 1]), images=[{"length": 2}], processed_image_bytes=900
    )
    assert await refusal(bad) == (StatusCode.INVALID_ARGUMENT, "image 1 is corrupt")
    assert (await refusal(lost))[0] == StatusCode.UNAVAILABLE


async def test_a_tenant_with_too_much_waiting_is_refused_until_a_caller_leaves_and_another_is_not(monkeypatch):
    monkeypatch.setattr(expansions, "IMAGE_FILE_BYTES", 300_000)
    service = Service()
    first, second, others = await service.ask(), await service.ask(), await service.ask("other")
    assert (await refusal(second))[0] == StatusCode.RESOURCE_EXHAUSTED
    first.cancel()
    await asyncio.wait([first])
    assert service.to_engine[-1] == m.Cancel(service.to_engine[0].request_id)
    third = await service.ask()
    assert not third.done() and not others.done()
    for task in (third, others):
        task.cancel()


def test_a_tenant_whose_requests_hold_too_many_files_is_refused_only_images_and_only_until_one_ends(monkeypatch):
    monkeypatch.setattr(requests, "IMAGE_FILE_BYTES", 3 * len(IMAGE.data))
    service = Service()
    for name in "abc":
        service.generate(name)
    with pytest.raises(Refusal, match="room for image files is full") as error:
        service.generate("d")
    assert error.value.code == StatusCode.RESOURCE_EXHAUSTED
    service.generate("text", images=())
    service.generate("others", "other")
    for name in "ab":
        service.requests.end(name)
    service.generate("d")
    taken = {each.request_id: each.processed_image_bytes for each in service.to_engine if isinstance(each, m.Submit)}
    assert taken == dict.fromkeys(["a", "b", "c", "others", "d"], 900) | {"text": 0}


async def test_an_engine_that_takes_no_images_never_gets_one():
    service = Service(max_images=0)
    assert await refusal(await service.ask()) == (
        StatusCode.INVALID_ARGUMENT,
        "the prompt has 1 images; this worker takes 0",
    )
    with pytest.raises(Refusal, match="this worker takes 0"):
        service.generate("r")
    assert not service.to_engine


def test_a_processors_template_is_for_chats_and_the_tokenizers_for_tools(tmp_path):
    assert with_processors_template(Templates("text"), tmp_path) == Templates("text")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "vision"}))
    assert with_processors_template(Templates("text"), tmp_path) == Templates("vision", "text")
    (tmp_path / "chat_template.jinja").write_text("text")
    assert with_processors_template(Templates("text"), tmp_path) == Templates("text")
