"""Thoughts, calls and structured output in each API, from the official SDKs to a worker and back."""

import dataclasses
import json

import openai
import pydantic
import pytest

from tests.router.answers.families import FAMILIES, HERMES_3
from tests.router.answers.scripted import allows, events_of, serving_family
from tests.router.frontends.scripted_http import HELLO

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Rome"]}},
}
FUNCTIONS = [{"name": name, "parameters": SCHEMA} for name in "fg"]
CHAT = {"model": "tiny", "messages": HELLO, "tools": [{"type": "function", "function": each} for each in FUNCTIONS]}
MESSAGES = CHAT | {"tools": [{"name": name, "input_schema": SCHEMA} for name in "fg"], "max_tokens": 2000}
RESPONSES = {"model": "tiny", "input": HELLO, "tools": [{"type": "function"} | each for each in FUNCTIONS]}
CALLS = [("f", {"city": "Oslo"}), ("g", {"city": 'é "' + "long " * 60})]


def tagged(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


THOUGHT = f"Perhaps {tagged('g', {'city': 'Rome'})}? No."
ANSWER = f"<think>\n{THOUGHT}\n</think>\n\nLet me see.\n" + "\n".join(tagged(*call) for call in CALLS)
# A thought comes back as text, so the tags in it are no tokens then. The decoded prompt is the same.
NEXT_TURN = f"assistant\n{ANSWER}<|im_end|>\n<|im_start|>user\n<tool_response>\ncold\n</tool_response>"


@pytest.fixture
async def api(tmp_path):
    async with serving_family(tmp_path, "qwen3") as served:
        served.worker.script = ANSWER
        yield served


async def test_a_chat_completion_has_its_thought_and_calls_and_takes_them_back(api):
    whole = await api.openai.chat.completions.create(**CHAT)
    async with api.openai.chat.completions.stream(**CHAT) as stream:
        streamed = await stream.get_final_completion()
    assert whole.usage.completion_tokens_details.reasoning_tokens > len("Perhaps No.")
    for (choice,) in (whole.choices, streamed.choices):
        message, calls = choice.message, choice.message.tool_calls
        assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS
        assert (message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
        assert message.reasoning_content == message.reasoning == THOUGHT
        result = {"role": "tool", "tool_call_id": calls[0].id, "content": "cold"}
        await api.openai.chat.completions.create(**CHAT | {"messages": [*HELLO, message, result]})
        assert NEXT_TURN in api.worker.prompt


@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_a_message_has_its_thought_and_calls_and_takes_them_back(api, display):
    options = MESSAGES | {"thinking": {"type": "adaptive", "display": display}}
    whole = await api.anthropic.messages.create(**options)
    async with api.anthropic.messages.stream(**options) as stream:
        streamed = await stream.get_final_message()
    for message in (whole, streamed):
        thought, text, *calls = message.content
        assert [(block.name, block.input) for block in calls] == CALLS
        assert (thought.thinking, text.text) == ("" if display == "omitted" else THOUGHT, "Let me see.")
        assert message.stop_reason == "tool_use" and thought.signature
        assert len("Perhaps No.") < whole.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens
        result = {"type": "tool_result", "tool_use_id": calls[0].id, "content": "cold"}
        turns = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        await api.anthropic.messages.create(**options | {"messages": turns})
        assert NEXT_TURN in api.worker.prompt


async def test_a_response_has_its_thought_and_calls_and_takes_them_back(api):
    options = RESPONSES | {"include": ["reasoning.encrypted_content"]}
    whole = await api.openai.responses.create(**options)
    openai.types.responses.Response.model_validate(whole.to_dict())
    async with api.openai.responses.stream(**options) as stream:
        events = [event async for event in stream]
        streamed = await stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert sum(event.type == "response.function_call_arguments.delta" for event in events) > 20
    for response in (whole, streamed):
        thought, _, *calls = response.output
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert (thought.content[0].text, response.output_text, response.status) == (THOUGHT, "Let me see.", "completed")
        result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "cold"}
        for sent in (thought.model_copy(update={dropped: None}) for dropped in ("content", "encrypted_content")):
            await api.openai.responses.create(**options | {"input": [*HELLO, sent, *response.output[1:], result]})
            assert NEXT_TURN in api.worker.prompt


@pytest.mark.parametrize("stream", [False, True])
async def test_a_custom_tool_in_a_namespace_is_called_by_both_names(api, stream):
    patch = '*** Begin\n+ "é" \\ 猫\n' * 20
    api.worker.script = tagged("files__patch", {"input": patch})
    custom = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    options = RESPONSES | {"tools": [{"type": "namespace", "name": "files", "tools": [custom]}]}
    response = await api.post("/v1/responses", **options, stream=stream)
    final = events_of(response)[-1]["response"] if stream else json.loads(response.text_body)
    (call,) = final["output"]
    assert (call["type"], call["name"], call["namespace"], call["input"]) == (
        "custom_tool_call",
        "patch",
        "files",
        patch,
    )
    assert "".join(event.get("delta", "") for event in events_of(response)) == patch * stream
    assert "start: X" in api.worker.prompt and final["kvtier"]["ignored_fields"] == ["tools[].format"]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "done"}
    await api.post("/v1/responses", **options | {"input": [*HELLO, call, result]})
    assert api.worker.script in api.worker.prompt


async def test_a_deferred_tool_is_callable_once_referred_to_and_leaves_the_prefix_alone(api):
    api.worker.script = tagged("g", {"city": "Rome"})
    f, g = MESSAGES["tools"]
    options = MESSAGES | {"tools": [g | {"defer_loading": True}, f]}
    assert (await api.anthropic.messages.create(**options)).content[0].type == "text"
    first = api.worker.prompt
    search = {"type": "tool_use", "id": "t", "name": "f", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "tool_reference", "tool_name": "g"}]}
    turns = [*HELLO, {"role": "assistant", "content": [search]}, {"role": "user", "content": [found]}]
    assert (await api.anthropic.messages.create(**options | {"messages": turns})).content[0].name == "g"
    assert '"name": "g"' not in first and '"name": "g"' in api.worker.prompt and api.worker.prompt.startswith(first)


async def test_a_long_call_that_is_cut_off_ends_as_text_and_can_be_sent_back(api):
    api.worker.script, cut = tagged(*CALLS[1]), 250
    written = api.worker.family.vocabulary.decode(api.worker.family.ids(api.worker.script)[:cut])
    whole = (await api.openai.chat.completions.create(**CHAT, max_tokens=cut)).choices[0]
    assert (whole.message.tool_calls, whole.message.content, whole.finish_reason) == (None, written, "length")
    deltas = [
        each["choices"][0]
        for each in events_of(await api.post("/v1/chat/completions", **CHAT, max_tokens=cut, stream=True))
    ]
    arguments = "".join(
        call["function"]["arguments"] for each in deltas for call in each["delta"].get("tool_calls", ())
    )
    assert (deltas[-1]["delta"]["content"], deltas[-1]["finish_reason"]) == (written, "length")
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)
    call = {"id": "c", "type": "function", "function": {"name": "g", "arguments": arguments}}
    assert (
        await api.post(
            "/v1/chat/completions", **CHAT | {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]}
        )
    ).status == 200
    events = events_of(await api.post("/v1/responses", **RESPONSES, max_output_tokens=cut, stream=True))
    done = [event["item"]["type"] for event in events if event["type"] == "response.output_item.done"]
    assert (done, events[-1]["type"]) == (["message"], "response.incomplete")


async def test_the_caller_can_limit_calls_to_one_or_none(api):
    one = (await api.openai.chat.completions.create(**CHAT, parallel_tool_calls=False)).choices[0]
    none = (await api.openai.chat.completions.create(**CHAT, tool_choice="none")).choices[0].message
    assert ([call.function.name for call in one.message.tool_calls], one.finish_reason) == (["f"], "tool_calls")
    assert (none.tool_calls, none.content) == (None, ANSWER.partition("</think>\n\n")[2])


async def test_the_sdks_strict_tools_and_formats_work_together(api):
    class Stock(pydantic.BaseModel):
        item: str

    options = {
        "model": "tiny",
        "messages": HELLO,
        "tools": [openai.pydantic_function_tool(Stock)],
        "response_format": Stock,
    }
    api.worker.script = "<think>\nHm\n</think>\n\n" + tagged("Stock", {"item": "a"})
    message = (await api.openai.chat.completions.parse(**options)).choices[0].message
    assert message.tool_calls[0].function.parsed_arguments == Stock(item="a")
    api.worker.script = '<think>\nHm\n</think>\n\n{"item": "b"}'
    assert (await api.openai.chat.completions.parse(**options)).choices[0].message.parsed == Stock(item="b")
    assert (await api.openai.responses.parse(model="tiny", input="a", text_format=Stock)).output_parsed == Stock(
        item="b"
    )
    assert not allows(api.worker.family, api.worker.requests[-1].grammar, '{"item": 1}')


async def test_each_apis_tool_choice_becomes_a_grammar_of_the_chosen_tools(api):
    f, g, wrong = tagged("f", {"city": "Oslo"}), tagged("g", {"city": "Rome"}), tagged("g", {"city": "Bern"})
    api.worker.script = g
    only_g = {"type": "function", "function": {"name": "g"}}
    for path, body, choice, allowed in [
        ("chat/completions", CHAT, "required", [f, g]),
        ("chat/completions", CHAT, only_g, [g]),
        (
            "chat/completions",
            CHAT,
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [only_g]}},
            [g, wrong, "Hi"],
        ),
        ("messages", MESSAGES, {"type": "any"}, [f, g]),
        ("messages", MESSAGES, {"type": "tool", "name": "g"}, [g]),
        ("responses", RESPONSES, {"type": "function", "name": "g"}, [g]),
        (
            "responses",
            RESPONSES,
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "g"}]},
            [g],
        ),
    ]:
        assert '"name":"g"' in (await api.post(f"/v1/{path}", **body, tool_choice=choice)).text_body
        grammar = api.worker.requests[-1].grammar
        assert [text for text in (f, g, wrong, "Hi") if allows(api.worker.family, grammar, text)] == allowed


async def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_is_strict(api):
    function = {"name": "f", "parameters": {"properties": {"a": {"not": {}}}}}
    api.worker.script = tagged("f", {})
    options = CHAT | {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    answer = await api.openai.chat.completions.create(**options)
    assert answer.kvtier["ignored_fields"] == ["the schema of the tool 'f'"]
    function["strict"] = True
    with pytest.raises(openai.BadRequestError, match=r"strict tool 'f'.*'not'"):
        await api.openai.chat.completions.create(**options)


def with_template(template):
    return dataclasses.replace(FAMILIES["hermes3"], template=template)


UNKNOWN = with_template("{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}ANSWER:")


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        (with_template("qwen2"), {}, "template ignores them"),
        (UNKNOWN, {}, "--response-template"),
        ("qwen3", {"tools": CHAT["tools"] * 2}, "same name"),
        ("qwen3", {"tools": [], "tool_choice": "required"}, "no tools"),
        ("qwen3", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "custom"),
        ("qwen3", {"tool_choice": {"type": "function", "function": {"name": "h"}}}, "'h'"),
        ("qwen3", {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "schema"),
    ],
)
async def test_tools_and_formats_that_cannot_work_are_refused(tmp_path, family, options, reason):
    async with serving_family(tmp_path, family) as api:
        with pytest.raises(openai.BadRequestError, match=reason):
            await api.openai.chat.completions.create(**CHAT | options)


async def test_a_model_of_an_unknown_format_can_be_forced_to_call(tmp_path):
    async with serving_family(tmp_path, UNKNOWN) as api:
        api.worker.script = '{"name": "g", "arguments": {"city": "Rome"}}'
        answer = await api.openai.chat.completions.create(**CHAT, tool_choice="required")
    assert answer.choices[0].message.tool_calls[0].function.arguments == '{"city": "Rome"}'


async def test_a_response_template_gives_any_model_thoughts_and_calls(tmp_path):
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": {
            "open_pattern": r"CALL (?P<name>\w+) ",
            "close": " END",
            "content": "json",
            "repeats": True,
            "transform": call,
        },
        "content": {},
    }
    template = json.dumps({"start_anchor": "ANSWER:", "fields": fields})
    async with serving_family(tmp_path, UNKNOWN, response_template=template) as api:
        api.worker.script = '((CALL g {} END)) So. CALL f {"city": "Oslo END"} END'
        message = (await api.openai.chat.completions.create(**CHAT)).choices[0].message
    assert (message.reasoning, message.content) == ("CALL g {} END", "So.")
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
        ("f", '{"city": "Oslo END"}')
    ]


async def test_a_response_template_that_this_router_cannot_read_gives_way_to_the_familys_format(tmp_path, caplog):
    template = json.dumps({"start_anchor": "assistant", "fields": {"content": {"content": "from-a-later-version"}}})
    async with serving_family(tmp_path, "qwen3", response_template=template) as api:
        api.worker.script = ANSWER
        message = (await api.openai.chat.completions.create(**CHAT)).choices[0].message
    assert (message.reasoning, len(message.tool_calls)) == (THOUGHT, 2)
    assert "response template is left out" in caplog.text


async def test_a_chat_with_tools_gets_the_template_for_tools(tmp_path):
    async with serving_family(tmp_path, with_template("qwen2"), tool_chat_template=HERMES_3) as api:
        api.worker.script = tagged("f", {"city": "Oslo"})
        answer = await api.openai.chat.completions.create(**CHAT)
    assert answer.choices[0].message.tool_calls[0].function.name == "f" and "<tools>" in api.worker.prompt
