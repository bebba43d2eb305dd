"""Images from the SDKs, through the real router, to mock workers whose processor gives a token for each 400 bytes."""

import asyncio
import base64
import hashlib
import json
from types import SimpleNamespace

import anthropic
import grpc
import openai
import pytest

from kvtier import client
from kvtier.core.blocks import Block, Change, Owner, Tier
from kvtier.core.keys import Scope, block_keys, pack_tokens, unpack_tokens
from kvtier.core.media import image_extras
from kvtier.v1 import worker_pb2 as pb
from kvtier_router.frontends.grpc_api import read_request
from kvtier_router.images import inline
from tests import templates, tiny
from tests.pictures import block, chat_part, picture, response_part, url, user
from tests.router import admin_rig as rigs
from tests.router.frontends.scripted_http import serving
from tests.router.mock_worker import MockWorker
from tests.waiting import until

CAT, DOG = picture(1), picture(2)
INTRO = "A picture from a walk: "
TOKENIZER = tiny.byte_tokenizer()
TOKENIZER.add_special_tokens(["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|im_start|>", "<|im_end|>"])
PAD = TOKENIZER.token_to_id("<|image_pad|>")
CAT_TOKENS = len(CAT) // 400


class VisionWorker(rigs.ControlledWorker):
    """It hits what it has computed."""

    def __init__(self, worker, max_images=8, **model):
        super().__init__(worker, **{"vocab_size": TOKENIZER.get_vocab_size()} | model)
        self.max_images, self.held = max_images, set()

    async def GetTokenizer(self, request, context):
        files = {"tokenizer_json": TOKENIZER.to_str(), "chat_template": templates.real("qwen2_5_vl")}
        return pb.GetTokenizerResponse(**files, max_images=self.max_images)

    async def ExpandImages(self, request, context):
        answer, images, tokens = pb.ExpandImagesResponse(), iter(request.images), []
        for token in unpack_tokens(request.token_ids):
            count = len(next(images).data) // 400 if token == PAD else 1
            if token == PAD:
                answer.images.add(offset=len(tokens), length=count)
            tokens += [token] * count
        answer.token_ids, answer.processed_image_bytes = pack_tokens(tokens), 5000 * tokens.count(PAD)
        return await self._called("ExpandImages", request, context, answer)

    async def Generate(self, request, context):
        size = self.model.block_size
        root = Scope(request.fingerprint, size, request.tenant_salt, request.cache_salt).root()
        self.keys = keys = block_keys(root, request.token_ids, size, image_extras(root, request.images, size))
        cached = size * sum(key in self.held for key in keys)
        self.held.update(keys)
        for depth, key in enumerate(keys):
            self.catalog.apply(Change(Block(key, keys[depth - 1] if depth else None, depth, Owner("", "")), Tier.HOST))
        self.publisher.publish()

        async def write(response):
            if response.HasField("cache"):
                response.cache.cached_tokens = cached
            await context.write(response)

        await MockWorker.Generate(self, request, SimpleNamespace(write=write, abort=context.abort))


@pytest.fixture
async def start(admin_rig, monkeypatch, tmp_path):
    monkeypatch.setattr(rigs, "ControlledWorker", VisionWorker)

    async def started(*workers):
        workers = [await admin_rig.worker(str(number), **options) for number, options in enumerate(workers or [{}])]
        router = await admin_rig.router(*workers)
        api = await admin_rig.stack.enter_async_context(serving(tmp_path, router.pipeline))
        api.router, api.workers, api.worker = router, workers, workers[0]
        return api

    return started


async def ask(api, *messages, **options):
    options = {"max_tokens": 4, "seed": 0} | options
    return await api.openai.chat.completions.create(model="tiny", messages=list(messages), **options)


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def prompt_of(request):
    text = TOKENIZER.decode(unpack_tokens(request.token_ids), skip_special_tokens=False)
    return text.replace("<|vision_start|>" + "<|image_pad|>" * CAT_TOKENS + "<|vision_end|>", "[CAT]")


def questions(api):
    return [call for worker in api.workers for call in worker.calls if isinstance(call, pb.ExpandImagesRequest)]


@pytest.mark.parametrize("stream", [False, True])
async def test_all_three_apis_give_the_worker_the_same_prompt_and_count_its_image(start, stream):
    api, items, options = await start(), (INTRO, CAT, "What?"), {"model": "tiny", "stream": stream}
    counted = {"stream_options": {"include_usage": True}} if stream else {}
    answers = [
        await ask(api, user(*items), stream=stream, **counted),
        await api.openai.responses.create(input=[user(*items, part=response_part)], max_output_tokens=4, **options),
        await api.anthropic.messages.create(messages=[user(*items, part=block)], max_tokens=4, **options),
    ]
    if stream:
        chat, response, message = [[event async for event in answer] for answer in answers]
        answers = [chat[-1], response[-1].response, message[0].message]
    first, *others = api.worker.requests
    tokens, usage = len(unpack_tokens(first.token_ids)), answers[2].usage
    assert f"user\n{INTRO}[CAT]What?<|im_end|>" in prompt_of(first)
    assert [(each.token_ids, each.images) for each in others] == [(first.token_ids, first.images)] * 2
    assert [each.processed_image_bytes for each in api.worker.requests] == [5000 * CAT_TOKENS] * 3
    (image,) = first.images
    assert (image.data, image.digest, image.length) == (CAT, hashlib.sha256(CAT).digest(), CAT_TOKENS)
    assert answers[0].usage.prompt_tokens == answers[1].usage.input_tokens == tokens
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens == tokens
    count = await api.anthropic.messages.count_tokens(model="tiny", messages=[user(*items, part=block)])
    assert count.input_tokens == tokens and len(questions(api)) == 1


async def test_the_same_image_goes_to_its_holder_and_another_hits_only_the_text_before_it(start):
    api = await start({}, {}, {})
    intro = INTRO * 8  # so that the image lies beyond the first run of the router's cache of keys
    cold = await ask(api, user(intro, CAT, INTRO * 6))
    holder = api.workers[int(cold.kvtier["worker"])]
    await until(lambda: any(session.view.mirror.tiers_of(holder.keys[-1]) for session in api.router.fleet.sessions))
    whole, offset = cold.usage.prompt_tokens // 4 * 4, holder.requests[0].images[0].offset
    for _ in range(3):
        warm = await ask(api, user(intro, CAT, INTRO * 6))
        assert (warm.kvtier["worker"], cached(warm)) == (holder.worker, whole)
        assert holder.requests[-1].expected_cached_tokens >= whole - 4
    other = await ask(api, user(intro, DOG, INTRO * 6))
    assert cached(other) == holder.requests[-1].expected_cached_tokens == offset // 4 * 4
    assert (other.kvtier["miss_reason"], other.kvtier["divergence"]["parts"]) == ("diverged", ["messages[0] (user)"])


async def test_ever_new_images_with_new_questions_are_new_prefixes_though_the_images_tokens_are_equal(start):
    api = await start()
    answers = [await ask(api, user(picture(number) * 6, str(number) * 9)) for number in range(6)]
    assert answers[-1].kvtier["miss_reason"] == "new_prefix"


async def test_a_worker_is_asked_once_for_a_conversation_and_afresh_for_each_salt_or_without_the_cache(start):
    api, first = await start(), user(CAT, "What?")
    await ask(api, first)
    await ask(api, first, {"role": "assistant", "content": "A cat."}, user("Sure?"))
    await ask(api, user(CAT, "Where?"))
    assert len(questions(api)) == 1 and prompt_of(api.worker.requests[-1]).count("[CAT]Where?") == 1
    await ask(api, user(INTRO, CAT))
    await ask(api, first)
    assert len(questions(api)) == 2
    for extra in ({"cache_salt": "a"}, {"cache_mode": "off"}, {"cache_mode": "off"}):
        await ask(api, first, extra_body=extra)
    assert [each.keep for each in questions(api)[2:]] == [True, False, False]
    assert len({each.root for each in questions(api)[1:]}) == 4


async def test_images_in_tool_results_reach_the_model_and_a_breakpoint_after_one_counts_its_tokens(start):
    api, control = await start(), {"cache_control": {"type": "ephemeral"}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block("Shot:"), block(CAT, **control), block("!")]}
    asked = {"role": "user", "content": [block("A", **control), block(DOG, **control), block("B", **control)]}
    await api.anthropic.messages.create(model="tiny", max_tokens=1, messages=[asked, call, user(result, part=dict)])
    request = api.worker.requests[-1]
    dog, cat = request.images
    assert (dog.data, cat.data) == (DOG, CAT) and "tool\nShot:[CAT]!" in prompt_of(request)
    ends = [dog.offset - 1, dog.offset + dog.length + 1, dog.offset + dog.length + 2, cat.offset + cat.length + 1]
    assert [each.tokens for each in request.retention] == ends
    output = {"type": "function_call_output", "call_id": "c", "output": [response_part(CAT)]}
    await api.openai.responses.create(model="tiny", input=[output], max_output_tokens=1)
    assert "tool\n[CAT]" in prompt_of(api.worker.requests[-1])


async def test_a_typed_placeholder_or_marker_makes_no_image(start):
    api = await start()
    await ask(api, user("<|vision_start|><|image_pad|><|vision_end|>", CAT))
    assert unpack_tokens(api.worker.requests[-1].token_ids).count(PAD) == CAT_TOKENS
    marker = inline.RequestImages().add(CAT)
    await ask(api, user(marker))
    assert marker in prompt_of(api.worker.requests[-1])
    with pytest.raises(openai.BadRequestError, match="which mark images"):
        await ask(api, user(marker, CAT))
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": json.dumps({"at": marker})}}
    with pytest.raises(openai.BadRequestError, match="which mark images"):
        await ask(api, user(CAT), {"role": "assistant", "tool_calls": [call]}, user("So?"))


async def test_a_detail_other_than_auto_is_reported_as_ignored(start):
    api = await start()
    for detail, ignored in [("auto", False), ("low", True)]:
        chat = await ask(api, user(chat_part(CAT, detail=detail), part=dict))
        given = [user(response_part(CAT, detail=detail), part=dict)]
        response = await api.openai.responses.create(model="tiny", input=given, max_output_tokens=1)
        names = [each.kvtier.get("ignored_fields", []) for each in (chat, response)]
        assert names == [["messages[].content[].image_url.detail"] * ignored, ["input[].content[].detail"] * ignored]


async def test_what_is_no_inline_image_within_the_limits_is_refused_before_any_worker_hears_of_it(start, monkeypatch):
    api, elsewhere = await start(), "https://example.invalid/cat.png"
    monkeypatch.setattr(inline, "MAX_IMAGES", 10)
    monkeypatch.setattr(inline, "MAX_IMAGE_BYTES", 2 * len(CAT))
    monkeypatch.setattr(inline, "MAX_PROMPT_IMAGE_BYTES", 12 * len(CAT))

    def link(address):
        return user(chat_part(CAT), {"type": "image_url", "image_url": {"url": address}}, part=dict)

    for message, why in [
        (link(elsewhere), "image 2 is given as a URL, but the router fetches nothing"),
        (link("file:///cat.png"), "image 2 is given as a URL"),
        (link(url(CAT).partition(",")[2]), "image 2 has no data: URL; write it as"),
        (link("data:image/png,abc"), "without base64"),
        (link(url(CAT)[:-5] + "!"), "image 2 is not valid base64"),
        (user(b""), "no PNG, JPEG, WebP or GIF"),
        (user(picture(1, kind="TIFF")), "no PNG, JPEG, WebP or GIF"),
        (user(CAT * 3), "image 1 has 14,.* bytes; the limit is"),
        (user(*[CAT * 2] * 7), "together, the limit"),
        (user(*[CAT] * 11), "more than 10 images"),
        (user(*[CAT] * 9), "the chat has 9 images; the model 'tiny' takes 8"),
        (user(CAT) | {"role": "assistant"}, "role assistant"),
    ]:
        with pytest.raises(openai.BadRequestError, match=why):
            await ask(api, message)
    for source, why in [({"type": "url", "url": elsewhere}, "a URL"), ({"type": "file", "file_id": "f"}, "a file id")]:
        given = [user({"type": "image", "source": source}, part=dict)]
        with pytest.raises(anthropic.BadRequestError, match=why):
            await api.anthropic.messages.create(model="tiny", max_tokens=1, messages=given)
    with pytest.raises(openai.BadRequestError, match="a file id"):
        await api.openai.responses.create(
            model="tiny", input=[user({"type": "input_image", "file_id": "f"}, part=dict)]
        )
    assert not questions(api) and not api.worker.requests


async def test_images_count_towards_the_context_and_can_be_counted_beyond_it(start):
    api, huge = await start(), CAT * 50
    with pytest.raises(openai.BadRequestError, match="512") as error:
        await ask(api, user(huge))
    assert error.value.code == "context_length_exceeded"
    count = await api.anthropic.messages.count_tokens(model="tiny", messages=[user(huge, part=block)])
    assert count.input_tokens > len(huge) // 400 > 512


async def test_only_workers_that_take_images_get_them(start):
    blind = {"max_images": 0, "fingerprint": b"own", "tokenizer_digest": b"own"}
    api = await start(blind, {}, blind | {"adapters": {"text": b"lora"}})
    assert {(await ask(api, user(CAT, str(number)))).kvtier["worker"] for number in range(8)} == {"1"}
    with pytest.raises(openai.BadRequestError, match=r"'text' takes no images; .* --engine vllm"):
        await api.openai.chat.completions.create(model="text", messages=[user(CAT)])


async def test_a_workers_refusal_of_an_image_is_final_and_one_that_kills_workers_reaches_only_two(start):
    api = await start({}, {}, {})
    for code, status, asked in [(grpc.StatusCode.INVALID_ARGUMENT, 400, 1), (grpc.StatusCode.UNAVAILABLE, 500, 2)]:
        for worker in api.workers:
            worker.faults["ExpandImages"], worker.calls = code, []
        with pytest.raises(openai.APIStatusError) as error:
            await ask(api, user(CAT))
        assert (error.value.status_code, len(questions(api))) == (status, asked)
    with pytest.raises(openai.InternalServerError, match="2 workers died"):
        await ask(api, user("Once more: ", CAT))
    with pytest.raises(anthropic.InternalServerError, match="2 workers died"):
        await api.anthropic.messages.count_tokens(model="tiny", messages=[user(CAT, part=block)])
    assert len(questions(api)) == 2
    for worker in api.workers:
        worker.faults.clear()
    assert (await ask(api, user(DOG))).usage.completion_tokens == 4


async def test_images_that_kill_the_only_worker_get_two_tries_and_a_drain_is_no_death(start):
    api = await start()
    api.worker.faults["ExpandImages"], view = grpc.StatusCode.UNAVAILABLE, api.router.fleet.sessions[0].view
    statuses = []
    for draining in (True, True, False, False, False):
        api.worker.publisher.draining = draining
        await until(lambda: view.draining == api.worker.publisher.draining)
        with pytest.raises(anthropic.APIStatusError) as error:
            await api.anthropic.messages.count_tokens(model="tiny", messages=[user(CAT, part=block)])
        statuses.append(error.value.status_code)
    assert statuses == [503, 503, 503, 500, 500]
    assert len(questions(api)) == 4


async def test_both_the_expansion_and_the_answer_go_on_at_another_worker(start):
    api = await start({}, {})
    expected = await ask(api, user(CAT))
    (asked,) = [worker for worker in api.workers if set(map(type, worker.calls)) & {pb.ExpandImagesRequest}]
    asked.faults["ExpandImages"] = grpc.StatusCode.UNAVAILABLE
    for worker in api.workers:
        worker.fault = lambda request, sent: (
            sent == 2 and not request.answered_tokens and (grpc.StatusCode.UNAVAILABLE,)
        )
    answer = await ask(api, user(CAT), extra_body={"cache_salt": "new"})
    assert answer.choices[0].message.content == expected.choices[0].message.content
    (resumed,) = [request for worker in api.workers for request in worker.requests if request.answered_tokens]
    assert resumed.images[0].data == CAT and len(questions(api)) == 3


async def test_text_passes_images_that_wait_for_their_worker_and_a_caller_who_leaves_frees_it(start):
    api = await start()
    api.worker.fault = lambda request, sent: asyncio.Event() if request.images else None
    running = asyncio.create_task(ask(api, user(CAT)))
    await until(lambda: api.worker.running)
    api.worker.faults["ExpandImages"] = rigs.HANG
    waiting = asyncio.create_task(ask(api, user(DOG)))
    await until(lambda: len(questions(api)) == 2)
    assert (await ask(api, user("Hi"))).usage.completion_tokens == 4
    for task in (running, waiting):
        task.cancel()
    await until(lambda: not api.worker.running)


async def test_an_operators_prompt_with_an_image_has_the_workers_keys(start):
    api = await start()
    admin, prompt = api.router.admin, {"openai_body": json.dumps({"messages": [user(INTRO, CAT, INTRO)]})}
    await admin.Warm(prompt=prompt)
    await admin.Pin(prompt=prompt, ttl_s=60)
    assert api.worker.last(pb.WorkerPinRequest).keys == b"".join(api.worker.keys) and len(api.worker.requests) == 1
    found = await admin.Lookup(prompt=prompt)
    assert found.candidates[0].match.host == found.reusable_tokens > 0
    await admin.Warm(prompt=prompt, prefetch_tier="host")
    assert api.worker.last(pb.PrefetchRequest).request.images == api.worker.requests[0].images
    await admin.Purge(prefix=prompt)
    assert api.worker.purges("key") == api.worker.keys[:1]


@pytest.mark.parametrize("n", [1, 2])
async def test_a_request_that_a_purge_overtakes_leaves_nothing_in_the_router(start, monkeypatch, n):
    api, go_on = await start(), asyncio.Event()
    dispatcher, called = api.router.pipeline.dispatcher, api.worker._called

    async def answer_late(name, *arguments):
        response = await called(name, *arguments)
        if name == "ExpandImages":
            await go_on.wait()
        return response

    def kept():
        caches = api.router.fleet.tokenizers[0].cache, dispatcher._keys._runs
        return [bool(cache.size_bytes) for cache in caches] + [bool(dispatcher.explainer._classifier.digests)]

    monkeypatch.setattr(api.worker, "_called", answer_late)
    answer = asyncio.create_task(ask(api, chat := user(INTRO * 8, CAT), n=n))
    await until(lambda: questions(api))
    assert (await api.router.admin.Purge(all=True)).confirmed
    go_on.set()
    await answer
    assert kept() == [False] * 3
    await ask(api, chat)
    assert kept() == [True] * 3


def test_a_data_url_is_read_whatever_its_media_type_line_breaks_and_padding():
    file = picture(1, kind="JPEG")
    file += bytes(1 - len(file) % 3 + 3)  # so that its base64 is padded
    plain, lines = base64.b64encode(file).decode(), base64.encodebytes(file).decode()
    images = inline.RequestImages()
    for text in (lines, lines.replace("\n", "\r\n"), f" {plain} ", plain.removesuffix("==")):
        for header in ("data:image/png;base64,", "data:;base64,", "DATA:image/jpg;charset=utf-8;BASE64,"):
            assert images.by_marker[images.add_url(header + text)].data == file


def test_the_python_clients_images_stand_before_the_content():
    sent = client._request([{"role": "user", "content": "What?", "images": [CAT, DOG]}], {})
    request = read_request(sent.SerializeToString())
    (message,) = request.prompt.messages
    assert [request.images[marker].data for marker in inline.markers_in([message])] == [CAT, DOG]
    assert request.prompt.has_images and inline.MARKER.split(message["content"]) == ["", "", "What?"]
