"""Tool calls and structured output."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from kvtier_router.frontends.tool_calls import BareCalls, TaggedCalls, ToolCall
from tests import tiny
from tests.router.frontends.scripted_http import HELLO, serving

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Rome"]}},
}
OPENAI_TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
ANTHROPIC_TOOLS = [{"name": name, "input_schema": SCHEMA} for name in "fg"]
CALLS = [("f", {"city": "Oslo"}), ("g", {"city": 'é "</tool_call>'})]


def bare(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


ANSWERS = {
    "hermes": (
        "Let me see.\n" + "\n".join(f"<tool_call>\n{bare(*call)}\n</tool_call>" for call in CALLS),
        "Let me see.",
    ),
    "llama": ("; ".join(bare(*call, key="parameters") for call in CALLS), ""),
}


@pytest.fixture
async def api(tmp_path):
    async with serving(tmp_path) as served:
        yield served


def allows(grammar, text):
    tokenizer = tiny.byte_tokenizer()
    matcher = LLMatcher(LLTokenizer(tokenizer.to_str(), eos_token=tiny.EOS), grammar, log_level=0)
    return matcher.consume_tokens(tokenizer.encode(text).ids) and matcher.is_accepting()


def parse(parser, chunks):
    pieces = []
    for piece in [piece for chunk in chunks for piece in parser.add(chunk, last=False)] + parser.add("", last=True):
        if pieces and isinstance(piece, str) and isinstance(pieces[-1], str):
            pieces[-1] += piece
        else:
            pieces.append(piece)
    return pieces


@pytest.mark.parametrize("model", ANSWERS)
async def test_openai_clients_get_the_calls_and_can_send_them_back(api, model):
    api.pipeline.script, text = ANSWERS[model]
    options = {"model": model, "messages": HELLO, "tools": OPENAI_TOOLS}
    whole = await api.openai.chat.completions.create(**options)
    async with api.openai.chat.completions.stream(**options) as stream:
        streamed = await stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        calls = choice.message.tool_calls
        assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS
        assert (choice.message.content or "", choice.finish_reason) == (text, "tool_calls")
        result = {"role": "tool", "tool_call_id": calls[0].id, "content": "cold"}
        await api.openai.chat.completions.create(**options | {"messages": [*HELLO, choice.message, result]})
        chat = api.request.prompt
        assert chat.messages[1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"city": "Oslo"}}
        assert (chat.messages[2], chat.tools) == (result, OPENAI_TOOLS)


@pytest.mark.parametrize("model", ANSWERS)
async def test_anthropic_clients_get_the_calls_and_can_send_them_back(api, model):
    api.pipeline.script, text = ANSWERS[model]
    options = {"model": model, "messages": HELLO, "tools": ANTHROPIC_TOOLS, "max_tokens": 500}
    whole = await api.anthropic.messages.create(**options)
    async with api.anthropic.messages.stream(**options) as stream:
        streamed = await stream.get_final_message()
    for message in (whole, streamed):
        assert [(block.name, block.input) for block in message.content[-2:]] == CALLS
        assert ("".join(block.text for block in message.content[:-2]), message.stop_reason) == (text, "tool_use")
        result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": "no", "is_error": True}
        turns = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        await api.anthropic.messages.create(**options | {"messages": turns})
        assert [turn["content"] for turn in api.request.prompt.messages] == ["Hello", text, "Error: no"]


async def test_the_caller_can_limit_calls_to_one_or_none(api):
    api.pipeline.script, _ = ANSWERS["hermes"]
    options = {"model": "hermes", "messages": HELLO, "tools": OPENAI_TOOLS}
    one = await api.openai.chat.completions.create(**options, parallel_tool_calls=False)
    none = await api.openai.chat.completions.create(**options, tool_choice="none")
    assert len(one.choices[0].message.tool_calls) == 1
    assert (none.choices[0].message.tool_calls, none.choices[0].message.content) == (None, api.pipeline.script)


@pytest.mark.parametrize(("model", "key"), [("hermes", "arguments"), ("llama", "parameters"), ("other", "arguments")])
async def test_a_forced_call_gets_a_grammar_of_the_chosen_tools(api, model, key):
    f, g, wrong = bare("f", {"city": "Oslo"}, key), bare("g", {"city": "Rome"}, key), bare("g", {"city": "Bern"}, key)
    api.pipeline.script = g
    for choice, allowed in [("required", [f, g]), ({"type": "function", "function": {"name": "g"}}, [g])]:
        answer = await api.openai.chat.completions.create(
            model=model, messages=HELLO, tools=OPENAI_TOOLS, tool_choice=choice
        )
        assert answer.choices[0].message.tool_calls[0].function.name == "g"
        assert [text for text in (f, g, wrong) if allows(api.request.grammar, text)] == allowed
    for choice, allowed in [({"type": "any"}, [f, g]), ({"type": "tool", "name": "g"}, [g])]:
        message = await api.anthropic.messages.create(
            model=model, messages=HELLO, tools=ANTHROPIC_TOOLS, tool_choice=choice, max_tokens=99
        )
        assert message.content[0].input == {"city": "Rome"}
        assert [text for text in (f, g, wrong) if allows(api.request.grammar, text)] == allowed


async def test_an_output_format_becomes_a_grammar(api):
    def allowed():
        return [allows(api.request.grammar, text) for text in ('{"city": "Oslo"}', '{"a": 1}', "[]")]

    options = {"model": "org/plain", "messages": HELLO, "max_tokens": 9}
    schema_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA, "strict": True}}
    await api.openai.chat.completions.create(**options, response_format=schema_format)
    assert allowed() == [True, False, False]
    await api.openai.chat.completions.create(**options, response_format={"type": "json_object"})
    assert allowed() == [True, True, False]
    await api.anthropic.messages.create(**options, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert allowed() == [True, False, False]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": "org/plain"}, "template ignores them"),
        ({"model": "other"}, "tool_choice auto"),
        ({"tools": OPENAI_TOOLS * 2}, "same name"),
        ({"tools": [], "tool_choice": "required"}, "no tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "custom"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        ({"tool_choice": {"type": "function", "function": {"name": "h"}}}, "'h'"),
        ({"response_format": {"type": "json_object"}}, "cannot be combined"),
        ({"tools": [], "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "schema"),
    ],
)
async def test_tools_and_formats_that_cannot_work_are_refused(api, options, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        await api.openai.chat.completions.create(
            **{"model": "hermes", "messages": HELLO, "tools": OPENAI_TOOLS} | options
        )


@pytest.mark.parametrize("parser", [TaggedCalls, BareCalls])
@pytest.mark.parametrize(
    "text",
    [
        " a < b <tool \n",
        '{"answer": 1}',
        '{"name": "unknown"}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": 3}</tool_call>',
        '<tool_call>{"name": "f", "argu',
        '{"a":' * 1500,
    ],
    ids=lambda text: text[:30],
)
def test_what_is_no_call_stays_text(parser, text):
    assert parse(parser("f"), text) == [text]


def test_a_call_that_lacks_only_its_closing_tag_counts():
    assert parse(TaggedCalls("f"), '<tool_call>{"name": "f"}\n') == [ToolCall("f", {})]


@pytest.mark.parametrize("parser", [TaggedCalls, BareCalls])
def test_plain_text_is_not_held_back(parser):
    assert parser("f").add("Hello", last=False) == ["Hello"]


@pytest.mark.parametrize("parser", [TaggedCalls, BareCalls])
@given(st.lists(st.sampled_from(["<tool_call>", "</tool_call>", '{"name": "f"}', "<", "\n", '"', "a", ";"])))
def test_the_calls_do_not_depend_on_how_the_text_is_cut(parser, parts):
    text = "".join(parts)
    assert parse(parser("f"), text) == parse(parser("f"), parts) == parse(parser("f"), [text])


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"logprobs": 1}),
        ("/v1/chat/completions", {"logprobs": True}),
        ("/v1/chat/completions", {"tools": OPENAI_TOOLS}),
        ("/v1/messages", {"tools": ANTHROPIC_TOOLS}),
    ],
)
async def test_only_tools_and_logprobs_tie_a_request_to_a_tokenizer(api, path, fields):
    assert ((await api.post(path)).status, api.pipeline.relied_on) == (200, None)
    assert (await api.post(path, **fields)).status == 200 and api.pipeline.relied_on
