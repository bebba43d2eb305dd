"""Each family's answers, on its real template: parsed, held to a grammar, and taken back."""

import json

import pytest

from kvtier.core.keys import unpack_tokens
from kvtier.core.sampling import Sampling
from kvtier_router.answers.delta import Arguments, Call, Thought, assemble
from kvtier_router.answers.plan import plan_answer
from kvtier_router.answers.reader import AnswerReader
from kvtier_router.request import Chat, Output, Request, Tool
from tests.router.answers.families import FAMILIES, WITH_RESPONSE_TEMPLATE
from tests.router.answers.scripted import allows

PLACE = {
    "type": "object",
    "properties": {"tags": {"type": "array", "items": {"type": "string"}}, "x": {"type": "number"}},
    "required": ["tags", "x"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer", "maximum": 9},
        "note": {"type": "string"},
        "place": {"$ref": "#/$defs/place"},
        "unit": {"anyOf": [{"enum": ["kg", "lb"]}, {"type": "null"}]},
    },
    "required": ["code", "count"],
    "additionalProperties": False,
    "$defs": {"place": PLACE},
}
STOCK = {
    "code": "123",
    "count": 3,
    "note": '  é "a" <b> \\ {x:1}\n  two\n',
    "place": {"tags": ["a", "1"], "x": 1.5},
    "unit": "kg",
}
THOUGHT = 'Call {"name": "ping"}? No.\nStock it is.'
USER = {"role": "user", "content": "Hello"}
ALL = FAMILIES | WITH_RESPONSE_TEMPLATE
every_family = pytest.mark.parametrize("family", ALL.values(), ids=ALL)


def tools(strict=False):
    return Tool("stock", "Counts.", SCHEMA, strict), Tool("ping", None, None, strict)


def message(family, *calls, text="", thought=THOUGHT):
    made = [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    fields = {"tool_calls": made, "reasoning_content": family.thinks and thought}
    return {"role": "assistant", "content": text if family.keeps_text or not calls else ""} | {
        key: value for key, value in fields.items() if value
    }


def said(family, answer):
    """Some templates take one call a message, although their models can write more."""
    listed = [Tool(tool.name, "", tool.parameters or {"properties": {}}).for_template() for tool in tools()]
    calls = answer.get("tool_calls", [])
    joint = {"llama3_1": "; ", "gptoss": "<|call|><|start|>assistant"}.get(family.template)
    if len(calls) < 2 or not joint:
        return family.says(answer, listed)
    first = family.says(answer | {"tool_calls": calls[:1]}, listed)
    return first[: first.rindex("<|")] + joint + family.says({"tool_calls": calls[1:]}, listed)


async def prompt_of(family, messages, output):
    effort = "on" if family.thinks else ""
    chat = Chat(messages, [tool.for_template() for tool in output.tools], effort=effort)
    encoded = await family.tokenizer.encode(b"", chat, [], 100_000)
    return Request("", chat, Sampling(1), [], "", output=output), encoded.packed


async def reading(family, **options):
    request, packed = await prompt_of(family, [USER], Output(**{"tools": tools()} | options))
    plan = plan_answer(request, family.tokenizer, packed)

    def read(tokens):
        reader = AnswerReader(request, family.tokenizer, packed, plan)
        pieces = [piece for token in tokens[:-1] for piece in reader.add(token)]
        return pieces + reader.finish(tokens[-1], is_end_token=tokens[-1] in family.end_ids)

    return read, plan


def parts(pieces):
    found = assemble(pieces)
    calls = [(part.start.name, json.loads(part.arguments)) for part in found if isinstance(part, Call)]
    thought = "".join(part.text for part in found if isinstance(part, Thought))
    return thought, "".join(part for part in found if isinstance(part, str)), calls


def expected(answer):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in answer.get("tool_calls", ())]
    return answer.get("reasoning_content", ""), answer["content"], calls


def answers(family):
    return [
        message(family, text="Hello <b> [1] there"),
        message(family, ("stock", STOCK), text="Let me see."),
        message(family, ("stock", {"code": "null", "count": 0}), ("ping", {})),
    ]


@every_family
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_thought_text_and_calls_come_back_as_the_template_wrote_them(family, streamed):
    read, _ = await reading(family, streamed=streamed)
    for answer in answers(family):
        assert parts(read(family.ids(said(family, answer)))) == expected(answer)


@every_family
async def test_an_answer_cut_at_any_token_has_only_whole_calls_and_the_rest_as_text(family):
    read, _ = await reading(family, streamed=True)
    answer = message(family, ("stock", {"code": "a1", "count": 3, "place": STOCK["place"]}), ("ping", {}), text="So.")
    tokens, (thought, text, calls) = family.ids(said(family, answer))[:-1], expected(answer)
    for count in range(1, len(tokens)):
        pieces = read(tokens[:count])
        cut_thought, cut_text, cut_calls = parts(pieces)
        assert cut_calls == calls[: len(cut_calls)]
        assert sum(isinstance(piece, Call) for piece in assemble(pieces)) == sum(
            type(p).__name__ == "CallStart" for p in pieces
        )
        if "a1" in family.vocabulary.decode(tokens[:count]) and tokens[count - 1] not in family.end_ids:
            assert cut_thought == thought and cut_text.startswith(text)
            assert cut_calls or "a1" in cut_text


@every_family
async def test_long_arguments_are_streamed_as_they_come(family):
    request, packed = await prompt_of(family, [USER], Output(tools(), streamed=True))
    reader = AnswerReader(request, family.tokenizer, packed, plan_answer(request, family.tokenizer, packed))
    arguments = {"code": 'line "é" \\ 猫\n' * 100 + ".", "count": 1}
    *tokens, end = family.ids(said(family, message(family, ("stock", arguments))))
    early = [piece for token in tokens[:-300] for piece in reader.add(token)]
    late = [piece for token in tokens[-300:] for piece in reader.add(token)] + reader.finish(end, is_end_token=True)
    assert len("".join(piece.text for piece in early if isinstance(piece, Arguments))) > 1000
    assert parts(early + late)[2] == [("stock", arguments)]


@every_family
async def test_a_streamed_call_is_whole_wherever_its_strings_end(family):
    read, _ = await reading(family, streamed=True)
    for chars in range(120, 400, 31):
        for arguments in ({"code": "x" * chars, "note": "y"}, {"code": "y", "note": "x" * chars}):
            pieces = read(family.ids(said(family, message(family, ("stock", arguments)))))
            assert parts(pieces)[1:] == ("", [("stock", arguments)])
            assert max(len(piece.text) for piece in pieces if isinstance(piece, Arguments)) < 100


@every_family
async def test_the_next_turn_starts_with_the_tokens_of_the_answer(family):
    read, _ = await reading(family)
    tokens = family.ids(said(family, message(family, ("stock", STOCK), text="Let me see.")))
    found = assemble(read(tokens))
    thought, text, ((name, arguments),) = parts(read(tokens))
    call_id = "call_0123456789abcdef_" + (found[-1].start.models_id or "x")
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    answer = {"role": "assistant", "content": text, "tool_calls": [call]} | (
        {"reasoning_content": thought} if thought else {}
    )
    result = {"role": "tool", "tool_call_id": call_id, "content": "7"}
    _, first = await prompt_of(family, [USER], Output(tools()))
    _, second = await prompt_of(family, [USER, answer, result], Output(tools()))
    before = unpack_tokens(first) + tokens[:-1]
    assert family.tokenizer.decode_all(unpack_tokens(second)[: len(before)]) == family.tokenizer.decode_all(before)
    assert unpack_tokens(second)[: len(before)] == before


def without_end(family, answer):
    return family.vocabulary.decode(family.ids(said(family, answer))[:-1], skip_special_tokens=False)


@every_family
async def test_strict_tools_allow_text_and_good_calls_and_nothing_else(family):
    read, plan = await reading(family, tools=tools(strict=True))
    for answer in answers(family):
        assert allows(family, plan.grammar, without_end(family, answer)), answer
        assert parts(read(family.ids(said(family, answer)))) == expected(answer)
    if family.thinks and family.template != "gptoss":
        musing = (
            without_end(family, message(family, ("ping", {}), thought="Hm"))
            .split("Hm")[1]
            .split(plan.form.thought.close)[1]
        )
        answer = message(family, ("stock", STOCK), thought=f"Not {musing.strip()} but stock.")
        assert allows(family, plan.grammar, without_end(family, answer))
        assert parts(read(family.ids(said(family, answer)))) == expected(answer)
    wrong = [{"count": 10}, {"unit": "g"}, {"place": {"x": 1}}, {"zother": 1}]
    for call in [*(("stock", STOCK | change) for change in wrong), ("stock", {"code": "a"}), ("other", {})]:
        assert not allows(family, plan.grammar, without_end(family, message(family, call))), call


@every_family
async def test_a_forced_call_and_a_schema_start_after_the_thought(family):
    stock, ping = (without_end(family, message(family, call)) for call in [("stock", STOCK), ("ping", {})])
    text, place = (without_end(family, message(family, text=each)) for each in ["Hi", json.dumps(STOCK["place"])])
    for options, allowed in [
        ({"mode": "required"}, [stock, ping]),
        ({"mode": "required", "names": ["ping"]}, [ping]),
        ({"names": ["stock"]}, [stock, text, place]),
        ({"schema": PLACE}, [stock, ping, place]),
        ({"schema": PLACE, "tools": ()}, [place]),
    ]:
        read, plan = await reading(family, **options)
        candidates = [stock, ping, text] + ([] if family.template == "llama3_1" and "names" in options else [place])
        assert [each for each in candidates if allows(family, plan.grammar, each)] == [
            each for each in allowed if each in candidates
        ], options
    assert parts(read([*family.ids(place), family.end_ids[0]])) == expected(
        message(family, text=json.dumps(STOCK["place"]))
    )


@every_family
async def test_white_space_that_a_grammar_allows_changes_nothing(family):
    read, plan = await reading(family, schema=PLACE)
    for answer in (message(family, ("ping", {})), message(family, text=json.dumps(STOCK["place"]))):
        text, close = without_end(family, answer), plan.form.thought.close if family.thinks else "\0"
        for spaced in (text, "\n" + text, text + "\n", text.replace(close, close + "\n")):
            if spaced == text or allows(family, plan.grammar, spaced):
                thought, *rest = parts(read([*family.ids(spaced), family.end_ids[0]]))
                assert (thought.strip(), *rest) == expected(answer), spaced
