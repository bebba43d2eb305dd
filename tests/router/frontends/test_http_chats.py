"""What a request becomes on its way to a worker, and the routes that only tokenize."""

import asyncio
import json

import anthropic
import openai
import pytest

from kvtier.core.keys import unpack_tokens
from kvtier_router.frontends.http import delivery
from tests.router.answers.scripted import events_of, serving_family
from tests.router.frontends.scripted_http import BODIES, HELLO, KEY

COMPLETIONS, CHAT, MESSAGES, RESPONSES = BODIES


@pytest.fixture
async def api(tmp_path):
    defaults = {"top_k": 1, "temperature": 0.5, "repetition_penalty": 1.5}
    async with serving_family(tmp_path, "qwen3", context_tokens=400, sampling_defaults=defaults) as served:
        yield served


async def ask(api, path, **fields):
    response = await api.post(path, model="tiny", **fields)
    assert response.status == 200, response.text_body
    return json.loads(response.text_body)


@pytest.mark.parametrize("path", BODIES)
async def test_the_models_defaults_fill_in_only_what_a_request_leaves_out(api, path):
    await ask(api, path, temperature=1, top_p=0, logit_bias={"5": -1}, min_tokens=2)
    sent = api.worker.requests[-1]
    assert (sent.top_k, sent.temperature, sent.top_p, sent.sampling.repetition_penalty) == (1, 1, 0, 1.5)
    assert (sent.sampling.logit_bias, sent.sampling.min_tokens) == ({5: -1}, 2)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"reasoning_effort": "none"}),
        (CHAT, {"thinking": {"type": "disabled"}}),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}),
        (MESSAGES, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
    ],
)
async def test_thoughts_can_be_turned_off(api, path, fields):
    assert (await ask(api, path, **fields))["kvtier"]["ignored_fields"] == []
    assert api.worker.prompt.endswith("assistant\n<think>\n\n</think>\n\n")


async def test_fields_without_an_effect_are_named_in_the_report(api):
    fields = {
        "thread": {"id": 1},
        "context_management": {"edits": []},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "medium"},
        "chat_template_kwargs": {"unused": 1},
        "messages": [{"role": "user", "content": [{"type": "text", "text": "a", "mood": 1}] * 2}],
    }
    assert set((await ask(api, MESSAGES, **fields))["kvtier"]["ignored_fields"]) == {
        "thread",
        "context_management",
        "thinking.budget_tokens",
        "reasoning_effort",
        "chat_template_kwargs.unused",
        "messages[].content[].mood",
    }
    many = {f"{number}{'x' * 200}": 1 for number in range(200)}
    assert list(map(len, (await ask(api, CHAT, **many))["kvtier"]["ignored_fields"])) == [100] * 32


@pytest.mark.parametrize(
    ("parts", "joined"),
    [(["Total: 12", "34 items"], "Total: 12\n34 items"), (["One. ", "Two", "", "\nThree"], "One. Two\nThree")],
)
async def test_text_parts_are_kept_apart(api, parts, joined):
    messages = [{"role": "user", "content": [{"type": "text", "text": part} for part in parts]}]
    for path, fields in [
        (CHAT, {"messages": messages}),
        (MESSAGES, {"messages": messages}),
        (RESPONSES, {"input": messages}),
    ]:
        await ask(api, path, **fields)
        assert f"user\n{joined}<|im_end|>" in api.worker.prompt


async def test_the_attribution_block_is_left_out(api):
    block = "x-anthropic-billing-header: cc_version=1; cch=5f3a;"
    parts = [{"type": "text", "text": block}, {"type": "text", "text": "Be brief."}]
    for system in (parts, f"{block}\nBe brief."):
        await ask(api, MESSAGES, system=system)
        assert api.worker.prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")
        await ask(api, CHAT, messages=[{"role": "system", "content": system}, *HELLO])
        assert api.worker.prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")


async def test_the_last_message_can_be_continued(api):
    api.worker.script = " blue"
    answer = await ask(
        api, CHAT, messages=[*HELLO, {"role": "assistant", "content": "It is"}], continue_final_message=True
    )
    assert api.worker.prompt.endswith("It is") and answer["choices"][0]["message"]["content"] == " blue"


async def test_a_stop_string_ends_the_text_but_not_the_thought(api):
    async def stopped(script, **fields):
        api.worker.script = script
        answer = await ask(api, MESSAGES, **fields)
        return [block.get("text") or block["thinking"] for block in answer["content"]], answer["stop_sequence"]

    assert await stopped("<think>a END b</think>c END d", stop_sequences=["END"]) == (["a END b", "c "], "END")
    assert await stopped("a<|im_start|>b", stop_sequences=["<|im_start|>"]) == (["a"], "<|im_start|>")
    assert await stopped("a<|im_end|>", stop_sequences=["<|im_end|>"]) == (["a"], "<|im_end|>")
    assert await stopped("a.bc.d", stop_sequences=["."], min_tokens=3) == (["a.bc"], ".")


async def test_an_overflow_has_the_code_and_the_words_that_clients_match(api):
    long = [{"role": "user", "content": "a" * 500}]
    for create, fields in [
        (api.openai.chat.completions.create, {"messages": long}),
        (api.openai.responses.create, {"input": long}),
        (api.openai.completions.create, {"prompt": [1] * 401}),
    ]:
        with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 400 tokens") as error:
            await create(model="tiny", **fields)
        assert error.value.code == "context_length_exceeded" and "prompt is too long" in str(error.value)
    counted = await api.anthropic.messages.count_tokens(model="tiny", messages=long)
    with pytest.raises(anthropic.BadRequestError) as error:
        await api.anthropic.messages.create(model="tiny", messages=long, max_tokens=9)
    assert error.value.body["error"]["message"] == f"prompt is too long: {counted.input_tokens} tokens > 400 maximum"


async def test_tokenize_gives_the_prompts_tokens_and_detokenize_its_text(api):
    async def post(path, **body):
        return json.loads((await api.post(path, json.dumps(body).encode())).text_body)

    messages = [{"role": "user", "content": "hi<|im_end|>"}]
    await ask(api, CHAT, messages=messages)
    sent = unpack_tokens(api.worker.requests[-1].token_ids)
    assert await post("/tokenize", messages=messages) == {
        "count": len(sent),
        "max_model_len": 400,
        "tokens": sent,
        "token_strs": None,
    }
    assert sent.count(api.worker.family.end_ids[0]) == 1
    assert await post("/detokenize", tokens=sent) == {"prompt": api.worker.prompt}
    text = await post(
        "/tokenize", prompt="a<|im_end|>", messages=None, add_special_tokens=False, return_token_strs=True
    )
    assert text["token_strs"] == ["a", "<|im_end|>"]
    assert "outside the vocabulary" in (await post("/detokenize", tokens=[99_999]))["error"]["message"]
    assert (await api.post("/tokenize", b"{}", {"x-api-key": "wrong"})).status == 401


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("after_tokens", [0, 2])
async def test_a_stream_that_waits_is_kept_alive(api, monkeypatch, path, after_tokens):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_S", 0.02)
    gate = asyncio.Event()
    api.worker.fault = lambda request, sent: sent == after_tokens and gate
    sign = {MESSAGES: b"event: ping", RESPONSES: b"event: response.in_progress"}.get(path, b": keep-alive")
    body = BODIES[path] | {"model": "tiny", "stream": True}
    async with api.session.post(api.url + path, json=body, headers={"x-api-key": KEY}) as response:
        received = b""
        while received.count(sign) < 3:
            received += await response.content.readany()
        gate.set()
        response.text_body = (received + await response.read()).decode()
    assert "kvtier" in json.dumps(events_of(response)[-1])
    assert response.text_body.count("event: response.created") == (path == RESPONSES)


async def test_the_sdks_read_a_stream_that_began_with_keep_alives(api, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_S", 0.01)

    class Slow:
        def wait(self):
            return asyncio.sleep(0.1)

    api.worker.fault = lambda request, sent: not sent and Slow()
    async with api.openai.responses.stream(model="tiny", input="a") as stream:
        assert (await stream.get_final_response()).output_text == "Hi!"
    async with api.anthropic.messages.stream(model="tiny", messages=HELLO, max_tokens=9) as stream:
        assert await stream.get_final_text() == "Hi!"
