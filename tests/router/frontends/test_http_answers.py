"""What the official SDKs send, and what they get back."""

import anthropic
import openai
import pytest

from kvtier.core.keys import pack_tokens
from kvtier.core.modes import CacheMode
from kvtier.core.sampling import Sampling
from kvtier.v1 import inference_pb2 as pb
from kvtier_router.request import AfterTool, Chat, InMessage, Retention
from tests.router.frontends.scripted_http import BODIES, HELLO, MODELS, serving

IDS = pack_tokens([1, 2])

EPHEMERAL = {"type": "ephemeral"}


@pytest.fixture
async def api(tmp_path):
    async with serving(tmp_path) as served:
        yield served


def check_report(report):
    assert set(report) == set(pb.CacheReport.DESCRIPTOR.fields_by_name)
    assert report["by_tier"] == {"device": 0, "host": 64, "disk": 0, "peer": 0}
    assert (report["cached_tokens"], report["miss_reason"], report["rollout_group"]) == (64, None, None)


async def test_a_chat_completion_has_usage_a_report_and_a_request_id(api):
    answer = await api.openai.chat.completions.create(model="hermes", messages=HELLO)
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Hi!", "stop")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (100, 4, 64)
    assert answer._request_id == "r-1"
    check_report(answer.kvtier)
    assert api.request.sampling.temperature == 1 and api.request.sampling.max_tokens > 2**32


@pytest.mark.parametrize("include_usage", [False, True])
async def test_an_openai_stream_has_the_report_in_its_last_chunk(api, include_usage):
    options = {"model": "hermes", "stream": True, "stream_options": {"include_usage": include_usage}}
    chat = [chunk async for chunk in await api.openai.chat.completions.create(messages=HELLO, **options)]
    text = [chunk async for chunk in await api.openai.completions.create(prompt="Hello", **options)]
    assert "".join(choice.delta.content or "" for chunk in chat for choice in chunk.choices) == "Hi!"
    assert "".join(choice.text for chunk in text for choice in chunk.choices) == "Hi!"
    for chunks in (chat, text):
        check_report(chunks[-1].kvtier)
        assert [chunk.usage.total_tokens for chunk in chunks if chunk.usage] == [104] * include_usage


@pytest.mark.parametrize(("prompt", "meant"), [("a", "a"), (["a"], "a"), ([1, 2], IDS), ([[1, 2]], IDS)])
async def test_a_completion_takes_text_or_token_ids(api, prompt, meant):
    extra = {"top_k": 5, "ignore_eos": True}
    await api.openai.completions.create(model="hermes", prompt=prompt, seed=-3, stop="x", top_p=0.5, extra_body=extra)
    assert (api.request.prompt, api.request.stop) == (meant, ["x"])
    assert api.request.sampling == Sampling(16, 1.0, 0.5, 5, -3, ignore_eos=True)


async def test_logprobs_come_in_each_routes_shape(api):
    text = (await api.openai.completions.create(model="hermes", prompt="a", logprobs=1)).choices[0].logprobs
    assert (text.tokens, text.token_logprobs, text.text_offset) == (list("Hi!"), [-0.5] * 3, [0, 1, 2])
    assert text.top_logprobs[0] == {"H": -0.5, "z": -9999}
    stream = await api.openai.chat.completions.create(
        model="hermes", messages=HELLO, logprobs=True, top_logprobs=1, stream=True
    )
    tokens = [token async for chunk in stream for token in chunk.choices[0].logprobs.content]
    assert [(t.token, t.bytes, t.top_logprobs[0].token) for t in tokens] == [(c, [ord(c)], "z") for c in "Hi!"]


async def test_a_message_counts_each_prompt_token_once(api):
    whole = await api.anthropic.messages.create(model="hermes", messages=HELLO, max_tokens=9)
    anthropic.types.Message.model_validate(whole.to_dict())
    async with api.anthropic.messages.stream(model="hermes", messages=HELLO, max_tokens=9) as stream:
        streamed = await stream.get_final_message()
    for message in (whole, streamed):
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (4, 64, 32)
        assert (message.content[0].text, message.stop_reason, usage.output_tokens) == ("Hi!", "end_turn", 4)
    assert whole._request_id == "r-1"
    check_report(whole.kvtier)
    raw = await api.anthropic.messages.create(model="hermes", messages=HELLO, max_tokens=9, stream=True)
    check_report([event async for event in raw][-1].kvtier)


async def test_a_message_says_why_it_stopped(api):
    async def stop(max_tokens):
        message = await api.anthropic.messages.create(model="hermes", messages=HELLO, max_tokens=max_tokens)
        return message.stop_reason, message.stop_sequence

    api.pipeline.matched_stop = "END"
    assert await stop(9) == ("stop_sequence", "END")
    api.pipeline.matched_stop, api.pipeline.finish_reason = None, pb.FINISH_REASON_LENGTH
    assert await stop(4) == ("max_tokens", None)
    assert await stop(9) == ("model_context_window_exceeded", None)


async def test_a_message_of_no_tokens_only_fills_the_cache(api):
    message = await api.anthropic.messages.create(model="hermes", messages=HELLO, max_tokens=0)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert api.request.sampling.max_tokens == 1


async def test_blocks_become_template_messages_and_breakpoints_become_positions(api):
    await api.anthropic.messages.create(
        model="hermes",
        max_tokens=9,
        cache_control=EPHEMERAL,
        tools=[{"name": "f", "input_schema": {"type": "object"}, "cache_control": EPHEMERAL | {"ttl": "1h"}}],
        system=[{"type": "text", "text": "Be é", "cache_control": EPHEMERAL}, {"type": "text", "text": " brief"}],
        messages=[
            *HELLO,
            {"role": "user", "content": [{"type": "text", "text": "again", "cache_control": EPHEMERAL}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "f", "input": {"a": 1}}]},
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "t", "content": "2", "cache_control": EPHEMERAL},
                    {"type": "text", "text": "So?"},
                ],
            },
            {"role": "assistant", "content": "It is"},
        ],
    )
    call = {"id": "t", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    assert api.request.prompt == Chat(
        [
            {"role": "system", "content": "Be é brief"},
            {"role": "user", "content": "Hello\n\nagain"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "2", "tool_call_id": "t"},
            {"role": "user", "content": "So?"},
            {"role": "assistant", "content": "It is"},
        ],
        [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
        continue_last=True,
    )
    places = [InMessage(0, 4), InMessage(1, 12), InMessage(3), None]
    assert api.request.retention == [Retention(3600, AfterTool(0)), *(Retention(300, place) for place in places)]


async def test_openais_cache_options_become_retention(api):
    async def ask(messages=HELLO, **options):
        await api.openai.chat.completions.create(model="hermes", messages=messages, **options)
        return api.request.retention, api.request.cache_mode

    part = {"type": "text", "text": "abc", "prompt_cache_breakpoint": {"mode": "explicit", "ttl": "12h"}}
    marked = [{"role": "developer", "content": [part, {"type": "text", "text": "d"}]}]
    explicit = {"prompt_cache_options": {"mode": "explicit"}}
    assert await ask() == ([], CacheMode.ON)
    assert await ask(prompt_cache_retention="24h") == ([Retention(86_400)], CacheMode.ON)
    assert not api.request.memory_only
    assert await ask(prompt_cache_retention="in_memory") == ([Retention(300)], CacheMode.ON)
    assert api.request.memory_only
    assert await ask(extra_body={"memory_only": True}) == ([], CacheMode.ON)
    assert api.request.memory_only
    assert await ask(prompt_cache_options={"ttl": "30m"}) == ([Retention(1800)], CacheMode.ON)
    assert await ask(**explicit) == ([], CacheMode.OFF)
    assert await ask(marked, **explicit) == ([Retention(43_200, InMessage(0, 3))], CacheMode.ON)
    assert api.request.prompt.messages == [{"role": "system", "content": "abc\nd"}]
    assert [each.end.index for each in (await ask(marked * 10))[0]] == [6, 7, 8, 9]


@pytest.mark.parametrize("path", BODIES)
async def test_every_route_passes_on_the_salt_the_mode_and_the_hint(api, path):
    user = {"metadata": {"user_id": "u"}} if path == "/v1/messages" else {"user": "u"}
    await api.post(path, cache_salt="s", cache_mode="read-only", top_k=3, ignore_eos=True, **user)
    request = api.request
    assert (request.cache_salt, request.cache_mode, request.routing_hint) == ("s", CacheMode.READ_ONLY, "u")
    assert (request.sampling.top_k, request.sampling.ignore_eos) == (3, True)
    await api.post(path, prompt_cache_key="k", **user)
    assert (api.request.cache_salt, api.request.routing_hint) == ("", "k")


async def test_both_sdks_list_and_fetch_models(api):
    for client in (api.openai, api.anthropic):
        assert [model.id async for model in client.models.list()] == list(MODELS)
        model = await client.models.retrieve("org/plain")
        assert type(model).model_validate(model.to_dict()).id == "org/plain"
        assert model.max_model_len == model.max_input_tokens == 512
        with pytest.raises((openai.NotFoundError, anthropic.NotFoundError)):
            await client.models.retrieve("absent")


async def test_text_cannot_break_an_event_into_lines(api):
    api.pipeline.script = "\n\r\x85\u2028\u2029"
    response = await api.post("/v1/completions", stream=True)
    assert all(line.startswith("data: ") for line in response.text_body.splitlines() if line)
