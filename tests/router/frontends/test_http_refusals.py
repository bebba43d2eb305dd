"""Bad input, refusals, and clients that leave or stall."""

import asyncio
import gzip
import itertools
import json
import logging

import anthropic
import openai
import pytest
from grpc import StatusCode

from kvtier.runtime.refusal import Refusal
from kvtier_router.tenancy.limits import RequestLimits
from kvtier_router.tenancy.switch import CacheSwitch
from kvtier_router.tenancy.tenants import Tenant
from tests.router.frontends.scripted_http import BODIES, HELLO, KEY, MAX_BODY_BYTES, serving
from tests.waiting import until

COMPLETIONS, CHAT, MESSAGES, RESPONSES = BODIES
every_route = pytest.mark.parametrize("path", BODIES)


@pytest.fixture
async def api(tmp_path, caplog):
    async with serving(tmp_path) as served:
        yield served
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


def error_of(response, status):
    """The message, once the status and the API's shape are checked."""
    assert response.status == status, response.text_body
    body = json.loads(response.text_body)
    if response.url.path.startswith(MESSAGES):
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
    else:
        assert set(body["error"]) == {"message", "type", "param", "code"}
    assert response.headers["x-request-id"] and len(body["error"]["message"]) < 500
    return body["error"]["message"]


async def status_of(reader):
    return int((await asyncio.wait_for(reader.readline(), 20)).split()[1])


@every_route
async def test_a_body_that_is_not_sound_json_gets_400(api, path):
    for data in [
        b"",
        b"{",
        b"[]",
        b'{"model": "\\ud800"}',
        b'{"model": "\xff"}',
        b'{"\xed\xa0\x80": 1}',
        b'{"temperature": NaN}',
        b'{"temperature": 1e999}',
        b'{"seed": ' + b"9" * 5000 + b"}",
        b'{"metadata": ' + b"[" * 100_000,
        b'{"metadata": [' + b"[]," * 1_100_000 + b"0]}",
    ]:
        assert "the body" in error_of(await api.post(path, data), 400)


@every_route
async def test_a_wrong_value_is_refused_by_name(api, path):
    for name, value in [
        ("model", 3),
        ("stream", "yes"),
        ("max_tokens", -1),
        ("max_tokens", 2**64),
        ("max_tokens", True),
        ("seed", 2**63),
        ("top_k", 2**63),
        ("temperature", -1),
        ("temperature", 10**400),
        ("cache_mode", "never" * 500),
        ("cache_control", {"type": "ephemeral", "ttl": "x" * 5000}),
        ("n", 0),
        ("presence_penalty", 3),
        ("logit_bias", {"a": 5}),
        ("logit_bias", {"1": 500}),
        ("stop_token_ids", [-1]),
        ("thinking", {"type": "sometimes"}),
        ("guided_json", {"type": "object"}),
        ("chat_template", "{{ messages }}"),
        ("chat_template_kwargs", {"messages": []}),
        ("chat_template_kwargs", {"chat_template": "x"}),
        ("previous_response_id", "resp_1"),
        ("extra_body", {"cache_salt": "s"}),
        ("repeat_penalty", 1.1),
        ("cachesalt", "s"),
        ("cache-salt", "s"),
        ("cacheSalt", "s"),
        ("cache_slat", "s"),
        ("salt", "s"),
        ("cache_mod", "off"),
        ("temprature", 0),
    ]:
        assert name in error_of(await api.post(path, **{name: value}), 400)
    assert api.pipeline.requests == []


async def test_content_that_cannot_be_served_is_refused(api):
    def user(part):
        return {"messages": [{"role": "user", "content": [part]}]}

    deep = json.loads('{"a":' * 200 + "1" + "}" * 200)
    call = {"type": "function", "id": "c", "function": {"name": "f", "arguments": json.dumps(deep)}}
    for path, fields, reason in [
        (COMPLETIONS, {"prompt": ["a"] * 1025, "n": 2}, "2050 choices"),
        (COMPLETIONS, {"prompt": ["a", [1]]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, -1]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (CHAT, user({"type": "input_audio", "input_audio": {}}), "input_audio"),
        (CHAT, {"messages": [{"role": "user"}]}, "no content"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [call]}]}, "arguments"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": deep}}}, "nested"),
        (MESSAGES, user({"type": "document", "source": {}}), "document"),
        (MESSAGES, user({"type": "tool_use", "id": "t", "name": "f", "input": {}}), "tool_use"),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": deep}]}, "nested"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (CHAT, {"add_generation_prompt": False}, "continue_final_message"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "hosted tool 'web_search'"),
        (RESPONSES, {"tools": [{"type": ["x"]}]}, "hosted tool"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"max_output_tokens": 0}, "at least 1"),
    ]:
        assert reason in error_of(await api.post(path, **fields), 400)


async def test_neutral_and_harmless_values_are_accepted(api):
    neutral = {"n": 1, "frequency_penalty": 0.0, "logit_bias": {}, "store": True, "stop": None, "unheard_of": None}
    assert (await api.post(CHAT, **neutral, top_k=-1)).status == 200
    assert (await api.post(CHAT, add_special_tokens=False, reasoning_format="raw", left_to_model=1)).status == 200
    assert api.pipeline.requests[-1].ignored_fields == ("left_to_model", "reasoning_format")
    assert (await api.post(MESSAGES, thinking={"type": "disabled"}, service_tier="auto")).status == 200


@every_route
async def test_the_limit_holds_for_a_declared_a_chunked_and_a_compressed_body(api, path):
    async def chunks():
        for _ in range(5):
            yield b" " * (MAX_BODY_BYTES // 4)

    async with api.socket(path, f"Content-Length: {MAX_BODY_BYTES + 1}") as (reader, _):
        assert await status_of(reader) == 413
    assert "limit" in error_of(await api.post(path, chunks()), 413)
    zipped = {"Content-Encoding": "gzip"}
    assert "limit" in error_of(await api.post(path, gzip.compress(b" " * (MAX_BODY_BYTES + 1)), zipped), 413)
    assert "gzip" in error_of(await api.post(path, b"not gzip", zipped), 400)
    assert "'br'" in error_of(await api.post(path, b"{}", {"Content-Encoding": "br"}), 415)
    assert (await api.post(path, gzip.compress(json.dumps(BODIES[path]).encode()), zipped)).status == 200


async def test_a_large_body_within_the_limit_is_served(api):
    assert (await api.post(COMPLETIONS, prompt="a" * (MAX_BODY_BYTES - 100))).status == 200


async def test_a_body_that_trickles_in_gets_408(api):
    api.pipeline.stall_s = 0.3
    async with api.socket(CHAT, "Content-Length: 100000") as (reader, writer):
        status = asyncio.create_task(status_of(reader))
        while not status.done():
            writer.write(b" ")
            await asyncio.sleep(0.02)
        assert status.result() == 408


async def test_broken_http_gets_400(api):
    async with api.socket(CHAT, "Transfer-Encoding: chunked", b"secret\r\n") as (reader, _):
        assert await status_of(reader) == 400


@every_route
@pytest.mark.parametrize("key", ["", "wrong", "\xff"])
async def test_a_bad_key_is_refused_before_the_body_is_read(api, path, key):
    async with api.socket(path, "Content-Length: 1000", key=key) as (reader, _):
        assert await status_of(reader) == 401


async def test_a_good_key_counts_beside_a_stale_one(api):
    for good, stale in [("Authorization", "x-api-key"), ("x-api-key", "Authorization")]:
        prefix = {"Authorization": "Bearer ", "x-api-key": ""}
        headers = {good: prefix[good] + KEY, stale: prefix[stale] + "stale"}
        assert (await api.post(CHAT, headers=headers)).status == 200
    assert (await api.post(CHAT, headers={"Authorization": "Bearer a", "x-api-key": "b"})).status == 401


async def test_listing_models_needs_a_key(api):
    with pytest.raises(openai.AuthenticationError):
        await api.openai.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        await api.anthropic.with_options(api_key="wrong").models.retrieve("hermes")


async def test_unknown_routes_and_methods_get_an_error_in_the_apis_shape(api):
    assert "/v1/embeddings" in error_of(await api.post("/v1/embeddings", b"{}"), 404)
    assert "batches" in error_of(await api.post("/v1/messages/batches", b"{}"), 404)
    assert "POST" in error_of(await api.post("/v1/models", b"{}"), 405)


@every_route
@pytest.mark.parametrize("stream", [False, True])
async def test_a_refusal_before_the_first_token_is_a_status(api, path, stream):
    for code, retry_after_s, status, header in [
        (StatusCode.NOT_FOUND, None, 404, None),
        (StatusCode.RESOURCE_EXHAUSTED, 2.2, 429, "3"),
        (StatusCode.UNAVAILABLE, None, 503, "1"),
        (StatusCode.INTERNAL, None, 500, None),
    ]:
        api.pipeline.script = [Refusal(code, "why", retry_after_s)]
        response = await api.post(path, stream=stream)
        assert (error_of(response, status), response.headers.get("Retry-After")) == ("why", header)


async def test_a_refusal_after_the_first_token_is_an_error_event(api):
    api.pipeline.script = ["a", Refusal(StatusCode.UNAVAILABLE, "went away")]
    options = {"model": "hermes", "messages": HELLO, "max_tokens": 9, "stream": True}
    for create in (api.openai.chat.completions.create, api.anthropic.messages.create):
        stream = await create(**options)
        with pytest.raises((openai.APIError, anthropic.APIError), match="went away"):
            _ = [event async for event in stream]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_ends_its_request(api, stream):
    api.pipeline.script = ["a", asyncio.Event()]
    body = json.dumps(BODIES[CHAT] | {"stream": stream}).encode()
    async with api.socket(CHAT, f"Content-Length: {len(body)}", body):
        await asyncio.wait_for(api.pipeline.started.wait(), 20)
        assert not api.pipeline.closed.is_set()
    await asyncio.wait_for(api.pipeline.closed.wait(), 20)


@every_route
async def test_a_client_that_stops_reading_is_dropped(api, path):
    api.pipeline.script, api.pipeline.stall_s = itertools.repeat("a" * 10_000), 0.2
    body = json.dumps(BODIES[path] | {"stream": True}).encode()
    async with api.socket(path, f"Content-Length: {len(body)}", body) as (reader, _):
        await asyncio.wait_for(api.pipeline.closed.wait(), 20)
        assert not (await asyncio.wait_for(reader.read(), 20)).endswith(b"0\r\n\r\n")


async def test_a_body_that_is_still_arriving_counts_against_the_limits(api):
    api.pipeline.limits = limits = RequestLimits(1)

    def is_full():
        try:
            with limits.running(Tenant("acme", "acme", "", b"", CacheSwitch())):
                return False
        except Refusal:
            return True

    async with api.socket("/v1/completions", "Content-Length: 100", b"{"):
        await until(is_full)
        refused = await api.post("/v1/completions")
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    await until(lambda: not is_full())
